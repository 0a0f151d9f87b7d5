"""What the catalogue records of a fault."""

from collections.abc import Callable
from typing import NamedTuple

from shardcheck.triage.sites import Site
from shardcheck_oracles.case import Case, Partitioner
from shardcheck_oracles.compiling import PARTITIONER, Compiler

WRONG_VALUE = r"mismatch: (output \d+, )?(device|the sum)"


class KnownFault(NamedTuple):
    id: str
    title: str
    versions: str
    """A specifier that leaves out the versions on which its reproducer was seen to be fixed."""
    symptom: str
    """A pattern for the start of `verdict: detail`."""
    site: Callable[[Site], object]
    """What one step of the shrunk case must be like."""
    partitioner: Partitioner | None = None
    unsharded_too: bool = False
    """Otherwise a case that is wrong unsharded has some other fault."""
    distinctive: bool = False
    """Whether the message alone identifies it, so that only its first case need be shrunk."""
    corrupts: bool = False
    """Whether it damages the worker's memory, so that a later case could crash in its place."""
    steps: int = 1
    """How many steps its error needs, so that a repeat is not shrunk any further than that."""
    certain: bool = False
    """Whether each such step fails, so that a hunt learns nothing from trying another."""
    avoid: Callable[[Case], Case] | None = None
    """The case without the fault's trigger, where taking a step out would not do that."""
    report: str = ""
    compilers: tuple[Compiler, ...] = ("cpu", "gpu")
    """Those that have it. A vendor's own is taken to be able to inherit CPU's."""
    passes: tuple[str, ...] = (PARTITIONER,)
    """On a target, a wrong value must come from one of these."""
    check: str = ""
    """Where the GPU compiler fails, for a fault of its own that is no wrong value."""
    option: str = ""
    """A compiler option without which it cannot happen."""


def is_op(
    kind: type | object, condition: Callable[[Site], object] = bool
) -> Callable[[Site], object]:
    return lambda site: isinstance(site.op, kind) and condition(site)  # type: ignore[arg-type]
