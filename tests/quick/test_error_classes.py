"""What an exception in a worker says of the backend."""

import jax
import pytest

from shardcheck.child.failures import failure_of

RUNTIME = jax.errors.JaxRuntimeError


def failure_when(source, file):
    try:
        exec(compile(source, file, "exec"), {"RUNTIME": RUNTIME})
    except Exception as error:
        return failure_of(error)
    raise AssertionError("nothing was raised")


@pytest.mark.parametrize(
    ("source", "in_jax", "in_a_case"),
    [
        ("raise RUNTIME('UNIMPLEMENTED: no')", "unsupported", "unsupported"),
        ("raise RUNTIME('RESOURCE_EXHAUSTED: full')", "unsupported", "unsupported"),
        ("raise RUNTIME('INTERNAL: is UNIMPLEMENTED')", "error", "error"),
        ("raise RUNTIME('INVALID_ARGUMENT: bad shape')", "error", "error"),
        ("raise ValueError('it has verifier errors')", "error", "error"),
        ("raise NotImplementedError", "unsupported", "unsupported"),
        ("raise ValueError('on purpose')", "unsupported", "harness"),
        ("int('by accident')", "error", "harness"),
        ("assert False", "error", "harness"),
        ("{}[0]", "error", "harness"),
        ("raise MemoryError", "harness", "harness"),
    ],
)
def test_an_exception_is_classed_by_its_kind_and_by_who_raised_it(source, in_jax, in_a_case):
    assert failure_when(source, "/lib/jax/lax.py").verdict == in_jax
    assert failure_when(source, "<case>").verdict == in_a_case


def test_a_traceback_is_stored_without_folders():
    detail = failure_when("{}[0]", "/home/a b/jax/lax.py").outcome().detail
    assert ("lax.py" in detail, "home" in detail) == (True, False)
