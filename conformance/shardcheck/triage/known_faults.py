"""The known faults of JAX and XLA. docs/faults.md is written from this list."""

from collections.abc import Callable
from typing import NamedTuple

from shardcheck.triage.sites import Site
from shardcheck_oracles.case import Partitioner


class KnownFault(NamedTuple):
    id: str
    title: str
    versions: str
    symptom: str
    """A pattern for the start of `verdict: detail`."""
    site: Callable[[Site], object]
    """What one step of the shrunk case must be like."""
    partitioner: Partitioner | None = None
    unsharded_too: bool = False
    """Otherwise a case that is wrong unsharded has some other fault."""
    report: str = ""


KNOWN_FAULTS: tuple[KnownFault, ...] = ()
