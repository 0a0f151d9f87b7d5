"""Sorts a hunt's cases into packs, by what it has learnt of the cases that spoil one."""

import math
import random
from collections import Counter
from collections.abc import Sequence

from shardcheck.triage.fault import KnownFault
from shardcheck.triage.investigation import remains
from shardcheck.triage.known_faults import KNOWN_FAULTS
from shardcheck.triage.sites import Site, sites
from shardcheck_generators.steering import Candidate
from shardcheck_oracles.case import Case
from shardcheck_oracles.run import Finding

_BY_ID = {fault.id: fault for fault in KNOWN_FAULTS}
_ENOUGH = 6
"""Cases of a known fault, after which a hunt spends less on it."""
_REPEAT_RATE = 0.015
"""The cases near a known fault are thinned until those drawn repeat it this often."""
_COSTLY_WEIGHT = 2
"""An error is soon told from a new one. A wrong value or an abort takes more runs."""
_TOLERATED_RISK = 4
_MOST_LANES = 1024
"""Cases times devices. The simulator holds every value of a pack, for each device."""
_ABORT_WEIGHT = 3
"""An abort names no case, and each step of the search for it costs a new worker."""


def _traits(case: Case) -> set[object]:
    sizes = tuple(sorted(size for size in case.mesh.shape if size > 1))
    return {sizes, *(step.op.name for step in case.program.walk())}


def _known(findings: Sequence[Finding]) -> list[KnownFault]:
    return [_BY_ID[finding.known] for finding in findings if finding.known]


def _hazards(case: Case, faults: Sequence[KnownFault]) -> list[object]:
    """The partitioner treats a dimension with several axes apart, so the odds differ there."""
    compound = any(len(axes) > 1 for sharding in case.shardings() for axes in sharding.dims)
    return [(fault.id, compound) for fault in faults]


def _defused(case: Case, certain: Sequence[KnownFault]) -> tuple[Case, list[Site]] | None:
    """Takes out the steps that are sure to set off one of these faults."""
    places = sites(case)
    for fault in certain:
        if culprits := {v for site in places if fault.site(site) for v in site.step.results}:
            rest = remains(case, fault, culprits)
            return _defused(rest, certain) if rest else None
    return case, places


class Packer:
    """A pack shares the fixed cost of a compilation, but one bad case spoils all of it."""

    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed)
        self._faults: dict[KnownFault, None] = {}
        self._drawn: Counter[object] = Counter()
        self._met: Counter[object] = Counter()
        self._spoiled: Counter[object] = Counter()
        """By the hazard of the known fault that was the cause, or else by the case's traits."""

    def met(self, case: Case, findings: Sequence[Finding]) -> None:
        self._faults |= dict.fromkeys(_known(findings))
        for finding in findings:
            for hazard in _hazards(case, _known([finding])):
                self._met[hazard] += 1 if finding.verdict == "error" else _COSTLY_WEIGHT

    def spoiled(self, case: Case, verdict: str, findings: Sequence[Finding]) -> None:
        for cause in _hazards(case, _known(findings[:1])) or _traits(case):
            self._spoiled[cause] += _ABORT_WEIGHT if verdict in ("crash", "timeout") else 1

    def _is_stale(self, hazards: Sequence[object]) -> bool:
        """Thins out the cases near a fault as its repeats mount up, but never all of them."""
        luck = self._random.random()
        return any(
            luck * self._met[each] > max(_ENOUGH, _REPEAT_RATE * self._drawn[each])
            for each in hazards
        )

    def _risk(self, case: Case, hazards: Sequence[object]) -> float:
        """How likely it is to spoil a pack."""
        traits = _traits(case)
        self._drawn.update([*traits, *hazards])
        known = sum(self._spoiled[each] / (self._drawn[each] + 20) for each in hazards)
        return known + max((self._spoiled[t] + 0.1) / (self._drawn[t] + 50) for t in traits)

    def packs(
        self, batch: Sequence[Candidate], findings: Sequence[Finding]
    ) -> list[list[Candidate]]:
        confirmed = _known([each for each in findings if len(each.case_ids) >= _ENOUGH])
        certain = [fault for fault in confirmed if fault.certain]
        rated = []
        for candidate in {each.case: each for each in batch}.values():
            if defused := _defused(candidate.case, certain):
                case, places = defused
                hazards = _hazards(case, [f for f in self._faults if any(map(f.site, places))])
                if not self._is_stale(hazards):
                    rated.append((self._risk(case, hazards), candidate._replace(case=case)))
        packs: list[list[Candidate]] = []
        for risk, candidate in sorted(rated, key=lambda pair: pair[0]):
            size = len(packs[-1]) + 1 if packs else math.inf
            if size**2 * risk > _TOLERATED_RISK or size * candidate.case.mesh.size > _MOST_LANES:
                packs.append([])
            packs[-1].append(candidate)
        return packs
