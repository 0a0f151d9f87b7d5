"""Cases that a hunt only traces. JAX's own rules break before anything is compiled."""

import random
from collections import Counter
from typing import NamedTuple

from shardcheck_generators import topics
from shardcheck_generators.choices import Choices
from shardcheck_generators.target import Target
from shardcheck_oracles.case import Case
from shardcheck_oracles.outcome import Failure, Symptom

_TOPICS = [
    topic
    for topic in topics.in_suites(("programs", "transforms"))
    if topic.name not in ("far_offsets", "eager", "eager_transforms")
]
_CASES_A_JOB = 40
_ALWAYS_FOLLOWED, _THEN_ONE_IN = 3, 8


class Traces(NamedTuple):
    cases: list[Case]


def _has_rules_to_break(case: Case) -> bool:
    """On automatic axes, an op by itself has no rule about shardings."""
    return bool(case.mesh.named("explicit")) or any(step.regions for step in case.program.steps)


class Tracer:
    def __init__(self, target: Target, seed: int) -> None:
        self._target, self._random = target, random.Random(seed)
        self._shares = topics.shares(_TOPICS)
        self._met: Counter[Symptom] = Counter()

    def job(self) -> Traces:
        cases: list[Case] = []
        while len(cases) < _CASES_A_JOB:
            (topic,) = self._random.choices(_TOPICS, self._shares)
            case = topic.case(Choices(self._random.randrange), self._target)
            cases += [case] * _has_rules_to_break(case)
        return Traces(cases)

    def is_worth_running(self, failure: Failure) -> bool:
        """Repeats of one error are thinned out, but another cause may share its message."""
        symptom = failure.outcome().symptom
        self._met[symptom] += 1
        count = self._met[symptom]
        return failure.verdict != "unsupported" and (
            count <= _ALWAYS_FOLLOWED or count % _THEN_ONE_IN == 0
        )
