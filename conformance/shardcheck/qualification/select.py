"""Chooses a must-pass list: `python -m shardcheck.qualification.select FILE`.

Choices come from a seeded generator and not from Hypothesis, so the same source and JAX give the
same list. A candidate is kept if it adds coverage, and built-in CPU gets it right.
"""

import gzip
import itertools
import random
import sys
from collections.abc import Iterator
from pathlib import Path

import msgspec

from shardcheck.backends.backend import Backend
from shardcheck.backends.checker import Checker
from shardcheck.platforms.options import BackendOptions
from shardcheck.qualification.mustpass import TIERS
from shardcheck.triage.catalogue.entries import ENTRIES, reproducer
from shardcheck_generators import forecast, stream, sweeps, topics
from shardcheck_generators.choices import Choices
from shardcheck_generators.target import Target
from shardcheck_oracles import coverage
from shardcheck_oracles.case import Case
from shardcheck_oracles.scope import SUITES

_CASES = {2: 500, 4: 550, 8: 1100}
_CANDIDATES = 8
_NOT_ON_CPU = ("pbroadcast", "ragged_all_to_all")


def _features(case: Case) -> set[coverage.Feature]:
    used = coverage.uses(case)
    return coverage.features(used, ()) | {
        (use.op, str(case.mesh.shape), case.topic) for use in used
    }


def _generated(checker: Checker, tier: int) -> Iterator[Case]:
    choose, seen = Choices(random.Random(tier).randrange), set[coverage.Feature]()
    for topic in itertools.islice(stream.schedule(topics.in_suites(SUITES)), _CASES[tier]):
        candidates = [topic.case(choose, Target(tier)) for _ in range(_CANDIDATES)]
        # A case that fits a lower tier is not much use in this one.
        candidates.sort(
            key=lambda c: (2 * c.mesh.size <= tier, -len(_features(c) - seen) / forecast.cost(c))
        )
        for case in candidates[:3]:
            verdict = checker.check(case)[1].verdict
            if verdict == "pass" or (verdict == "unsupported" and topic.name in _NOT_ON_CPU):
                seen |= _features(case)
                yield case
                break


def chosen_cases(checker: Checker) -> list[Case]:
    cases = [case for tier in TIERS for case in _generated(checker, tier)]
    reproducers = map(reproducer, ENTRIES.values())
    cases += [case for case in reproducers if case.devices_needed <= max(TIERS)]
    cases += [case for tier in TIERS for case in sweeps.cases(tier)]
    return list({case.id: case for case in cases}.values())


def main() -> None:
    with Backend(BackendOptions("cpu")) as backend:
        lines = msgspec.json.Encoder().encode_lines(chosen_cases(backend.first))
    Path(sys.argv[1]).write_bytes(gzip.compress(lines, mtime=0))


if __name__ == "__main__":
    main()
