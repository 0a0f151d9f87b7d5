"""What a case is likely to add to a run's coverage, foreseen without compiling it.

A forecast needs no results, so a seed gives the same cases on every backend and in every shard.
"""

import itertools
import math
from typing import NamedTuple

from shardcheck_oracles import coverage
from shardcheck_oracles.case import Case
from shardcheck_oracles.coverage import Feature
from shardcheck_oracles.mesh import Mesh

_CHANCE_WHERE_WRITTEN = 0.9
_CHANCE_FOR_A_SPLIT_OP = {
    "all_gather": (0.4, 0.4),
    "all_reduce": (0.12, 0.3),
    "all_to_all": (0.2, 0.2),
    "collective_permute": (0.12, 0.3),
}
"""How often the partitioner adds each collective for an op that is split evenly, and unevenly."""


class Forecast(NamedTuple):
    case: Case
    chances: dict[Feature, float]
    cost: int


def cost(case: Case) -> int:
    """Compile time follows the number of steps."""
    return 12 + sum(1 for _ in case.program.walk())


def _collectives(used: tuple[coverage.Use, ...]) -> dict[str, float]:
    uneven = sum(use.split in ("uneven", "sparse") for use in used)
    even = sum(use.split in ("even", "unreduced") for use in used)
    added = {
        op: 1 - (1 - if_even) ** even * (1 - if_uneven) ** uneven
        for op, (if_even, if_uneven) in _CHANCE_FOR_A_SPLIT_OP.items()
    }
    return added | {use.op: _CHANCE_WHERE_WRITTEN for use in used if use.op in coverage.COLLECTIVES}


def _group_sizes(mesh: Mesh) -> set[int]:
    sizes = {1}
    for axis in mesh.shape:
        sizes |= {size * axis for size in sizes}
    return sizes - {1}


def forecast(case: Case) -> Forecast:
    used = coverage.uses(case)
    chances = dict.fromkeys(coverage.features(used, ()), 1.0)
    groups = list(itertools.product(_group_sizes(case.mesh), {use.dtype for use in used}))
    for op, chance in _collectives(used).items():
        chances |= {(use.op, use.split, op): chance for use in used}
        # A case with more kinds of group has more collectives too, but not in proportion.
        chances |= {(op, *group): chance / math.sqrt(1 + len(groups)) for group in groups}
    return Forecast(case, chances, cost(case))


class Uncovered:
    """For each feature, the chance that no case so far has had it."""

    def __init__(self) -> None:
        self._chances: dict[Feature, float] = {}

    def worth(self, offer: Forecast) -> float:
        missing = self._chances.get
        return math.fsum(p * missing(each, 1) for each, p in offer.chances.items()) / offer.cost

    def cover(self, taken: Forecast) -> None:
        for feature, chance in taken.chances.items():
            self._chances[feature] = self._chances.get(feature, 1) * (1 - chance)
