"""What a passing call has proved."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tabulate import tabulate

from shardcheck_oracles.tensor import Array, DType
from shardcheck_reports.report import plural


class Exposure(NamedTuple):
    """A known fault that other data than the user's would set off."""

    fault: str
    condition: str
    """The op, its line, and what the data must do there."""
    workaround: str
    """It was run, and cured the case."""


@dataclass
class Proof:
    judged: dict[str, dict[DType, float]] = field(default_factory=dict)
    """For each output and each type that it was computed in, the share of its judged elements."""
    meshes: list[str] = field(default_factory=list)
    runs: int = 0
    """Cases that passed on the backend."""
    screens: int = 0
    """Cases that passed in simulation alone."""
    dropped: Counter[str] = field(default_factory=Counter)
    """Why cases got no verdict, and how many."""
    exposures: list[Exposure] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add(self, names: Sequence[str], dtypes: Sequence[DType], judged: Sequence[Array]) -> None:
        """Keeps the best case of each output, since cases differ in their data."""
        for name, dtype, mask in zip(names, dtypes, judged, strict=True):
            shares = self.judged.setdefault(name, {})
            shares[dtype] = max(shares.get(dtype, 0.0), float(mask.mean()) if mask.size else 1.0)

    def add_mesh(self, mesh: str) -> None:
        if mesh not in self.meshes:
            self.meshes.append(mesh)

    @property
    def unjudged(self) -> list[str]:
        return [name for name, shares in self.judged.items() if not any(shares.values())]

    def __str__(self) -> str:
        dtypes = list(dict.fromkeys(dtype for each in self.judged.values() for dtype in each))
        rows = [
            [name, *(f"{shares[d]:.1%}" if d in shares else "" for d in dtypes)]
            for name, shares in self.judged.items()
        ]
        return "\n".join(
            [
                f"{plural(self.runs, 'case')} passed on the backend, and {self.screens} in "
                f"simulation, on the meshes {'; '.join(self.meshes) or 'none'}",
                tabulate(rows, ["judged", *dtypes]),
                *(f"dropped  {count} x {why}" for why, count in self.dropped.items()),
                *(
                    f"exposed  {each.fault}: {each.condition}. To avoid it, {each.workaround}."
                    for each in self.exposures
                ),
                *(f"note     {note}" for note in self.notes),
            ]
        )
