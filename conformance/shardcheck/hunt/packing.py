"""Sorts a hunt's cases into packs, by what it has learnt of the cases that spoil one."""

import random
from collections import Counter, defaultdict
from collections.abc import Sequence

from shardcheck.triage.catalogue import matching
from shardcheck.triage.catalogue.entries import ENTRIES, Entry
from shardcheck_generators import forecast, resharding
from shardcheck_generators.choices import Choices
from shardcheck_generators.steering import Candidate
from shardcheck_oracles.case import Case
from shardcheck_oracles.run import Environment, Finding

_FREE_SCREENS = 60
"""What repeats of a known fault may cost, in screened cases, before fewer near it are tried."""
_SHARE_FOR_REPEATS = 0.15
"""What they may go on costing, for each case near it."""
_LEAST_KEPT = 0.1
"""A new fault may lie beside a known one, so this share of the cases there is always tried."""
_ENOUGH_REPEATS = 6
"""Of a fault that is certain, after which its steps are taken out."""
_FIXED_COST = 4
"""Of a compilation, in cases. n cases of risk r lose about n * n * r of them to bisection."""
_ABORT_RISK = 3
"""An abort names no case, and each step of the search for it costs a new worker."""
_PRIOR_SPOILS, _PRIOR_CASES = 0.1, 50
"""Until a trait has a record, one case in 500 is taken to spoil a pack, as on stock JAX."""
_COST_OF_VARIANTS, _MOST_CASES = 300, 48
"""Each program's variants get about the same time, so a short one has 23 and a long one 3."""
_MOST_LANES = 1024
"""Cases times devices. The simulator holds every value of a pack, for each device."""


def _traits(case: Case) -> set[object]:
    sizes = tuple(sorted(size for size in case.mesh.shape if size > 1))
    return {sizes, *(step.op.name for step in case.program.walk())}


def _known(findings: Sequence[Finding]) -> list[Entry]:
    return [ENTRIES[finding.known] for finding in findings if finding.known]


def _hazards(case: Case, faults: Sequence[Entry]) -> list[object]:
    """The partitioner treats a dimension with several axes apart, so the odds differ there."""
    compound = any(len(axes) > 1 for sharding in case.shardings() for axes in sharding.dims)
    return [(fault.id, compound) for fault in faults]


class Packer:
    """A pack shares the fixed cost of a compilation, but one bad case spoils all of it."""

    def __init__(self, seed: int, environment: Environment) -> None:
        self._random, self._environment = random.Random(seed), environment
        self._repeats: Counter[Entry] = Counter()
        self._drawn: Counter[object] = Counter()
        self._spent: defaultdict[object, float] = defaultdict(float)
        self._near: Counter[object] = Counter()
        """The cases that were drawn near each hazard, tried or not."""
        self._spoiled: Counter[object] = Counter()
        """By the hazard of the known fault that was the cause, or else by the case's traits."""

    def met(self, case: Case, findings: Sequence[Finding], screens: float) -> None:
        """`screens` is what the case cost. The first of a fault says nothing of its repeats."""
        for entry in (known := _known(findings)):
            if self._repeats[entry]:
                self._spent[_hazards(case, [entry])[0]] += screens / len(known)
            self._repeats[entry] += 1

    def spoiled(self, case: Case, verdict: str, findings: Sequence[Finding]) -> None:
        for cause in _hazards(case, _known(findings[:1])) or _traits(case):
            self._spoiled[cause] += _ABORT_RISK if verdict in ("crash", "timeout") else 1

    def _defused(self, case: Case) -> Case | None:
        """Takes out the steps that are sure to set off a fault which has been met enough."""
        certain = [
            e for e, count in self._repeats.items() if e.certain and count >= _ENOUGH_REPEATS
        ]
        for suspicion in matching.suspicions(certain, case, self._environment) if certain else ():
            rest = matching.remains(case, suspicion)
            return self._defused(rest) if rest else None
        return case

    def _is_stale(self, hazards: Sequence[object]) -> bool:
        """Thins out the cases near a fault as its repeats mount up, but never all of them."""
        self._near.update(hazards)
        luck = self._random.random()
        return luck > _LEAST_KEPT and any(
            luck * self._spent[each] > max(_FREE_SCREENS, _SHARE_FOR_REPEATS * self._near[each])
            for each in hazards
        )

    def _risk(self, case: Case, hazards: Sequence[object]) -> float:
        """How likely it is to spoil a pack."""
        traits = _traits(case)
        self._drawn.update([*traits, *hazards])

        def rate(cause: object) -> float:
            return (self._spoiled[cause] + _PRIOR_SPOILS) / (self._drawn[cause] + _PRIOR_CASES)

        return sum(rate(each) for each in hazards if self._spoiled[each]) + max(map(rate, traits))

    def _rated(self, candidate: Candidate) -> tuple[float, Candidate] | None:
        case = self._defused(candidate.case)
        if case is None:
            return None
        near = matching.suspicions(self._repeats, case, self._environment)
        hazards = _hazards(case, [suspicion.entry for suspicion in near])
        if self._is_stale(hazards):
            return None
        risk = self._risk(case, hazards)
        # Near a known fault, a variant would most likely just meet it again.
        is_clear = not any(self._spent[each] or self._spoiled[each] for each in hazards)
        affordable = _COST_OF_VARIANTS // forecast.cost(case) if is_clear else 0
        count = min(affordable, _MOST_LANES // case.mesh.size - 1)
        variants = resharding.variants(Choices(self._random.randrange), case, count)
        return risk, candidate._replace(case=case, variants=variants)

    def packs(self, batch: Sequence[Candidate]) -> list[list[Candidate]]:
        rated = filter(None, map(self._rated, {each.case: each for each in batch}.values()))
        packs: list[list[Candidate]] = [[]]
        for risk, candidate in sorted(rated, key=lambda pair: pair[0]):
            programs = len(packs[-1]) + 1
            cases = sum(len(each.cases) for each in (*packs[-1], candidate))
            is_too_large = cases > _MOST_CASES or cases * candidate.case.mesh.size > _MOST_LANES
            if programs**2 * risk > _FIXED_COST or is_too_large:
                packs.append([])
            packs[-1].append(candidate)
        return [pack for pack in packs if pack]
