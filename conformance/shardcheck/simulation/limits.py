"""What the simulator can take, and how its own limits are told from the compiler's faults."""

import contextlib
import os
from collections.abc import Iterator
from typing import Literal

from shardcheck_oracles import effort, ops
from shardcheck_oracles.case import Case
from shardcheck_oracles.infer import case_types
from shardcheck_oracles.judge import is_bitwise
from shardcheck_oracles.library import FUNCTIONS
from shardcheck_oracles.outcome import Failure, Outcome

LACKING = "the simulator lacks"

_ENTERED, _LEFT = "[simulating]\n", "[simulated]\n"
"""A worker writes these to its log, so that the simulator's time is not charged to XLA."""

_MOST_HELD = 1 << 22
"""Elements of all of a case's values, if every device holds them whole."""
_MOST_REFERENCES = 1 << 15


def _needs_devices(op: ops.Op) -> bool:
    if isinstance(op, ops.Library):
        return FUNCTIONS[op.function].needs_devices
    return isinstance(op, ops.Callback | ops.FarSlice)


def can_screen(case: Case) -> bool:
    """Plain transfers compile nothing, and eager programs compile out of sight."""
    if is_bitwise(case) or case.execution == "eager":
        return False
    return not any(_needs_devices(step.op) for step in case.program.walk())


def can_pack(case: Case) -> bool:
    return (
        case.execution == "jit"
        and not (case.law or case.original)
        and not any(i.sharding.unreduced for i in case.inputs)
    )


def is_affordable(case: Case) -> bool:
    """On hundreds of devices, a few cases would take longer than all the others together."""
    types = case_types(case)
    held = sum(type_.size for type_ in types.values()) * case.mesh.size
    return held <= _MOST_HELD and effort.references(case) <= _MOST_REFERENCES


def is_beyond_simulator(outcome: Outcome) -> bool:
    return outcome.verdict == "inconclusive" and outcome.detail.startswith(LACKING)


@contextlib.contextmanager
def marked_in_log() -> Iterator[None]:
    os.write(2, _ENTERED.encode())
    try:
        yield
    finally:
        os.write(2, _LEFT.encode())


def loss_of_worker(verdict: Literal["timeout", "crash"], message: str) -> Failure:
    """`message` ends with the worker's log."""
    log = message + "\n"
    if log.rfind(_ENTERED) <= log.rfind(_LEFT):
        return Failure(verdict, log.replace(_ENTERED, "").replace(_LEFT, "").strip())
    if verdict == "timeout":
        return Failure("inconclusive", f"{LACKING}: the time for so large a program")
    return Failure("harness", f"the simulator failed\n{message}")
