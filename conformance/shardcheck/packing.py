"""Sorts a hunt's cases into packs, by what it has learnt of the cases that spoil one."""

import random
from collections import Counter
from collections.abc import Sequence

from shardcheck.triage.investigation import remains
from shardcheck.triage.known_faults import KNOWN_FAULTS, KnownFault
from shardcheck.triage.sites import Site, sites
from shardcheck_generators.steering import Candidate
from shardcheck_oracles.case import Case
from shardcheck_oracles.run import Finding

_BY_ID = {fault.id: fault for fault in KNOWN_FAULTS}
_ENOUGH = 6
"""Cases of a fault that is certain, after which its other symptoms have shown too."""
_TOLERATED_RISK = 2
_WORTHWHILE_RISK = 0.12
"""Cases that are likelier than this to repeat a known fault are thinned out in proportion."""
_ABORT_WEIGHT = 3
"""An abort names no case, and each step of the search for it costs a new worker."""


def _traits(case: Case) -> set[object]:
    sizes = tuple(sorted(size for size in case.mesh.shape if size > 1))
    return {sizes, *(step.op.name for step in case.program.walk())}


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
        self._spoiled: Counter[object] = Counter()
        """By the hazard of the known fault that was the cause, or else by the case's traits."""

    def spoiled(self, case: Case, verdict: str, findings: Sequence[Finding]) -> None:
        fault = _BY_ID.get(findings[0].known or "") if findings else None
        if fault:
            self._faults[fault] = None
        for cause in _hazards(case, [fault]) if fault else _traits(case):
            self._spoiled[cause] += _ABORT_WEIGHT if verdict in ("crash", "timeout") else 1

    def _risk(self, case: Case, near: Sequence[KnownFault]) -> float | None:
        """How likely it is to spoil a pack. None leaves it out, in favour of fresher ground."""
        traits, hazards = _traits(case), _hazards(case, near)
        known = sum(self._spoiled[each] / (self._drawn[each] + 20) for each in hazards)
        if known * self._random.random() > _WORTHWHILE_RISK:
            return None
        self._drawn.update([*traits, *hazards])
        return known + max((self._spoiled[t] + 0.1) / (self._drawn[t] + 50) for t in traits)

    def packs(
        self, batch: Sequence[Candidate], findings: Sequence[Finding]
    ) -> list[list[Candidate]]:
        confirmed = (_BY_ID[f.known] for f in findings if f.known and len(f.case_ids) >= _ENOUGH)
        certain = [fault for fault in confirmed if fault.certain]
        rated = []
        for candidate in {each.case.id: each for each in batch}.values():
            if defused := _defused(candidate.case, certain):
                case, places = defused
                risk = self._risk(case, [f for f in self._faults if any(map(f.site, places))])
                rated += [(risk, candidate._replace(case=case))] if risk else []
        packs: list[list[Candidate]] = []
        for risk, candidate in sorted(rated, key=lambda pair: pair[0]):
            if not packs or (len(packs[-1]) + 1) ** 2 * risk > _TOLERATED_RISK:
                packs.append([])
            packs[-1].append(candidate)
        return packs
