"""What every kind of input is read into."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from shardcheck.backends.checker import Checker
from shardcheck_oracles.case import Case
from shardcheck_oracles.outcome import Outcome

MAX_FILE_BYTES = 512 << 20
DEFAULT_MEMORY = 4 << 30


class Context(NamedTuple):
    checker: Checker
    memory: int
    note: Callable[[str], None]
    """Tells the user what was scaled, emulated, inferred or left out."""
    gap: Callable[[str], None]
    """Records a part of the input that gets no case, and so leaves the run unproved."""
    judged: Callable[[Case, Outcome, dict[str, str]], None]
    """Records a verdict that needed no backend, with the files that show it."""

    @property
    def devices(self) -> int:
        return self.checker.environment.devices


class Workload(NamedTuple):
    devices: int
    """How many the input was written for."""
    cases: Callable[[Context], Iterator[Case]]
