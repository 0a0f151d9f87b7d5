"""Cases that a hunt only traces. JAX's own rules break before anything is compiled."""

import random
from collections import Counter
from typing import NamedTuple

from msgspec.structs import replace

from shardcheck.running.refusals import listed_as
from shardcheck_generators import topics
from shardcheck_generators.choices import Choices
from shardcheck_generators.target import Target
from shardcheck_oracles.case import Case
from shardcheck_oracles.outcome import Failure, Symptom
from shardcheck_oracles.run import Environment

_TOPICS = [
    topic
    for topic in topics.in_suites(("programs", "transforms"))
    if topic.name not in topics.NOT_FOR_TRACING
]
_CASES_A_JOB = 40
_ALWAYS_FOLLOWED, _THEN_ONE_IN = 3, 8


class Traces(NamedTuple):
    cases: list[Case]


def _has_rules_to_break(case: Case) -> bool:
    """On automatic axes, an op by itself has no rule about shardings."""
    return bool(case.mesh.named("explicit")) or any(step.regions for step in case.program.steps)


class Tracer:
    def __init__(self, target: Target, seed: int, environment: Environment) -> None:
        self._target = replace(target, only_traced=True, compiler_options=())
        self._environment, self._random = environment, random.Random(seed)
        self._shares = topics.shares(_TOPICS)
        self._met: Counter[Symptom] = Counter()

    def job(self) -> Traces:
        cases: list[Case] = []
        while len(cases) < _CASES_A_JOB:
            (topic,) = self._random.choices(_TOPICS, self._shares)
            case = topic.case(Choices(self._random.randrange), self._target)
            cases += [case] * _has_rules_to_break(case)
        return Traces(cases)

    def is_worth_running(self, case: Case, failure: Failure) -> bool:
        """Repeats of one error are thinned out, but another cause may share its message."""
        outcome = failure.outcome()
        if outcome.verdict == "unsupported" and listed_as(case, outcome, self._environment):
            return False
        self._met[outcome.symptom] += 1
        count = self._met[outcome.symptom]
        return count <= _ALWAYS_FOLLOWED or count % _THEN_ONE_IN == 0
