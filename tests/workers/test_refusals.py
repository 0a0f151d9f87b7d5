"""A refusal proves nothing, unless it is one that this backend is expected to make."""

import pytest

from shardcheck.backends.backend import Backend
from shardcheck.platforms.options import BackendOptions
from shardcheck.running import verdict
from shardcheck.storage import store
from shardcheck_oracles import ops
from shardcheck_oracles.program import Step
from support import (
    DATA,
    case_of,
    given,
    mapped,
    mesh,
    psum_case,
    session_in,
    shardcheck,
    spec,
    stand_in,
    under_stock,
)

REFUSING = """
import re
compile_ = jax.stages.Lowered.compile
def refusing(lowered, *args, **options):
    compiled = compile_(lowered, *args, **options)
    if re.search(r" (all-\\w+|all-to-all|reduce-scatter|collective-\\w+)\\(", compiled.as_text()):
        raise {error}
    return compiled
jax.stages.Lowered.compile = refusing
"""
UNIMPLEMENTED = "jax.errors.JaxRuntimeError('UNIMPLEMENTED: no collectives here')"
UNSPLIT = case_of(
    mesh(x=2), [given([1, 2], spec("x"))], [Step((1,), ops.Unary("negate"), (0,))], spec("x")
)


def run_of(cases, backend, folder):
    session = session_in(folder, backend)
    for case in cases:
        session.check(backend.first, case)
    return session.finish(complete=True)


@pytest.mark.long
def test_a_backend_that_refuses_every_collective_does_not_qualify(tmp_path):
    variables = under_stock(tmp_path, REFUSING.format(error=UNIMPLEMENTED))
    ran = shardcheck("qualify", "--devices", 2, "--out", tmp_path / "out", env=variables)
    assert ran.returncode in (1, 3), ran.stdout + ran.stderr
    levels = verdict.read_run(tmp_path / "out").conclusion.levels
    assert not any(each.state.startswith("reached") for each in levels[1:])
    verified = shardcheck("verify", tmp_path / "out")
    assert (verified.returncode, "VERIFIED" in verified.stdout) == (ran.returncode, True)
    assert shardcheck("verify", "--integrity-only", tmp_path / "out").returncode == 0


@pytest.mark.parametrize(
    "error",
    [
        UNIMPLEMENTED,
        "jax.errors.JaxRuntimeError('RESOURCE_EXHAUSTED: Out of memory allocating 8 bytes')",
        "ValueError('not today')",
        # These are listed, but for other cases.
        "jax.errors.JaxRuntimeError('UNIMPLEMENTED: Unsupported reduction computation')",
        "NotImplementedError('Please open a feature request')",
    ],
)
def test_one_refusal_that_is_not_listed_leaves_a_run_unproved(error, tmp_path):
    variables = stand_in(tmp_path, REFUSING.format(error=error))
    with Backend(BackendOptions("cpu", variables=variables)) as backend:
        report = run_of([UNSPLIT, psum_case()], backend, tmp_path / "out")
    assert (report.counts, report.status) == ({"pass": 1, "unsupported": 1}, 3)


def test_a_listed_refusal_is_counted_and_shown(backend, tmp_path):
    broadcast = ops.CollectiveBroadcast(("x",), None, 0)
    refused = mapped(broadcast, mesh(x=2), given([1, 2], spec("x")))
    conclusion = run_of([psum_case(), refused], backend, tmp_path).conclusion
    assert conclusion.status == 0
    assert [(each.listed_as, each.cases) for each in conclusion.refusals] == [
        ("cpu-collective-broadcast", 1)
    ]


def test_a_retry_on_automatic_axes_is_recorded_and_covers_no_explicit_ones(backend, tmp_path):
    sort = Step((1,), ops.Sort(0), (0,), (spec("x"),))
    case = case_of(mesh("explicit", x=2), [given([2, 1], spec("x"))], [sort], spec("x"))
    report = run_of([case], backend, tmp_path)
    (result,) = store.read_results(tmp_path)
    assert [each.op for each in result.outcome.witnesses[0].retries] == ["sort"]
    assert {use.mode for use in result.uses if use.op == "sort"} == {"auto"}
    assert [(each.retried, each.cases) for each in report.conclusion.refusals] == [(True, 1)]


def test_empty_claims_reach_no_level(tmp_path):
    profile = DATA / "claims_no_collectives.toml"
    ran = shardcheck("qualify", "--profile", profile, "--workers", 1, "--out", tmp_path)
    reached = [each.state == "reached" for each in verdict.read_run(tmp_path).conclusion.levels]
    assert (ran.returncode, reached) == (3, [True, False, False, False]), ran.stdout + ran.stderr
