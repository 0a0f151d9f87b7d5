"""Tells a deliberate refusal from an internal error, and both from a mistake of our own."""

import dis
import re
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import FrameType
from typing import Any

import jax

from shardcheck.platforms.refusals import LISTED
from shardcheck.simulation.machine import SimulatorError
from shardcheck_oracles.case import Case
from shardcheck_oracles.library import FUNCTIONS
from shardcheck_oracles.outcome import Failure
from shardcheck_oracles.scope import SUITES

SOURCE_NAME = "<case>"
_OWN_CODE = (SOURCE_NAME, str(Path(__file__).parents[1]))
_LONGEST_MESSAGE = 2000
_NO_SUCH_OPTION = "INVALID_ARGUMENT: No such compile option"
_REFUSALS = (NotImplementedError, ValueError, TypeError, RuntimeError)
_RULE = re.compile(
    r"_\w+_(transpose|batch|batching|jvp)(_rule|_fancy|_lhs|_rhs)?|\w+_(batcher|error_check)"
)
_DISAGREEMENT = re.compile(
    r"(same|incompatible|equal) sharding|must be equal|sharded the same|Incompatible types for b"
)

Retried = Iterable[tuple[str, Exception, set[Any]]]
"""Each op that was refused on explicit axes, with the refusal and its operands' specs."""


def _frames(error: Exception) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)]


def _message(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".strip()[:_LONGEST_MESSAGE]


def _is_ours(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_OWN_CODE)


def _transposed(error: Exception) -> str:
    """JAX checks a cotangent once its rule has returned, so only the backward pass names the op."""
    frames = _frames(error)
    if frames[-1].f_code.co_name != "ct_check":
        return ""
    equations = [frame.f_locals.get("eqn") for frame in frames if "cts_in" in frame.f_locals]
    names = [f"the transpose of {each.primitive.name}" for each in equations if each]
    return names[-1] if names else ""


def _internal(error: Exception, op: str = "") -> Failure:
    """Named after the function that raised it, and the rule or the op that called that."""
    *callers, raiser = (frame.f_code.co_name for frame in _frames(error))
    names = (*filter(_RULE.fullmatch, callers), _transposed(error), op)
    rules = [f", under {name}" for name in names if name]
    details = "".join(traceback.format_exception(error, limit=-4))
    summary = " ".join(str(error).split())[:300]
    return Failure(
        "error", f"{type(error).__name__} in {raiser}{''.join(rules[-1:])}\n{summary}\n{details}"
    )


def failure_of(error: Exception) -> Failure:
    frame, message = _frames(error)[-1], _message(error)
    if isinstance(error, MemoryError):
        return Failure("harness", "the worker ran out of memory")
    if isinstance(error, SimulatorError):
        return error.failure
    if isinstance(error, jax.errors.JaxRuntimeError):
        text = str(error)[:_LONGEST_MESSAGE]
        refused = text.startswith(("UNIMPLEMENTED", "RESOURCE_EXHAUSTED", _NO_SUCH_OPTION))
        return Failure("unsupported", " ".join(text.split())) if refused else Failure("error", text)
    if type(error).__name__ == "MLIRError" or "verifier errors" in message:
        return Failure("error", " ".join(message.splitlines()[:3]) + "\n" + message)
    if frame.f_code.co_name == "sharded_as" and isinstance(error, AssertionError):
        return Failure("error", f"a result has the wrong sharding\n{error}")
    raised = dis.opname[frame.f_code.co_code[frame.f_lasti]] in ("RAISE_VARARGS", "RERAISE")
    deliberate = isinstance(error, _REFUSALS) or type(error).__module__.startswith("jax")
    if raised and deliberate and (isinstance(error, NotImplementedError) or not _is_ours(frame)):
        return Failure("unsupported", message)
    if _is_ours(frame):
        return Failure("harness", "".join(traceback.format_exception(error, limit=-4)))
    return _internal(error)


def _is_expected(error: Exception, *, retried: bool) -> bool:
    message = _message(error)
    is_backward = any(
        "transpose" in frame.f_code.co_name
        for frame in _frames(error)[:-1]
        if _RULE.fullmatch(frame.f_code.co_name)
    )
    return isinstance(error, NotImplementedError) or any(
        re.match(listed.message, message, re.DOTALL)
        for listed in LISTED.values()
        if (retried or not listed.retried) and not (listed.forward and is_backward)
    )


def of_case(case: Case, retried: Retried, error: Exception | None = None) -> Failure | None:
    """A generated program is valid, so JAX may refuse to trace it only for a reason that is listed.

    A library function cannot blame its caller for shardings that disagree, if it got only one.
    """
    if case.suite not in SUITES:
        return failure_of(error) if error else None
    for name, refusal, specs in retried:
        # The sharding that `broadcast_to` is asked for is a second one.
        had_one = name in FUNCTIONS and name != "jnp.broadcast_to" and len(specs) == 1
        contradicts = had_one and _DISAGREEMENT.search(str(refusal))
        if contradicts or not _is_expected(refusal, retried=True):
            # An eager op is compiled as it is called.
            is_compilers = isinstance(refusal, jax.errors.JaxRuntimeError)
            if is_compilers or _is_ours(_frames(refusal)[-1]):
                return failure_of(refusal)
            return _internal(refusal, name)
    if error is None:
        return None
    failure = failure_of(error)
    in_program = any(frame.f_code.co_name in ("program", "lower") for frame in _frames(error))
    is_from_python = not isinstance(error, jax.errors.JaxRuntimeError)
    is_refusal = failure.verdict == "unsupported" and in_program and is_from_python
    return _internal(error) if is_refusal and not _is_expected(error, retried=False) else failure
