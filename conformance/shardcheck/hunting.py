"""`hunt`: screens packs of cases in simulation, and spends the backend on what fails there."""

import itertools
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from shardcheck.checker import Checker
from shardcheck.corpus import Corpus
from shardcheck.options import MAX_RUNNABLE_CPU_DEVICES, available_cores
from shardcheck.packing import Packer
from shardcheck.screener import Screener
from shardcheck.session import Session
from shardcheck.simulation import SCOPE, is_affordable, is_beyond_simulator
from shardcheck.triage import catalogue
from shardcheck.triage.bench import simulated_verdict
from shardcheck.triage.investigation import Investigation
from shardcheck_generators import stream, topics
from shardcheck_generators.steering import Candidate, Explorer
from shardcheck_oracles.case import SUITES, Case
from shardcheck_oracles.outcome import Outcome
from shardcheck_oracles.run import Finding

_SAMPLE_PERIOD = 500
"""Of this many screened cases one is also run, and so is one case of `run`'s own stream."""

_PACK_SECONDS = 4.0
_UNPACKED, _UNPACKED_CASES = topics.in_suites(("identities", "propagation")), 4
"""Cases that cannot share a compilation, and how many of them each period has."""

Job = list[Candidate] | Case


def default_corpus() -> Path:
    return Path(
        os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "shardcheck", "corpus.jsonl"
    )


class Hand(NamedTuple):
    """What one thread works with."""

    checker: Checker
    screener: Screener
    investigation: Investigation


class Hunt:
    def __init__(self, session: Session, seed: int, devices: int | None, corpus: Path) -> None:
        self.session, self.backend = session, session.backend
        target, found = self.backend.target, self.backend.environment
        runnable = (
            min(found.devices, MAX_RUNNABLE_CPU_DEVICES)
            if found.platform == "cpu"
            else found.devices
        )
        self.devices = devices or found.devices
        self.sample = stream.cases(
            topics.in_suites(SUITES),
            replace(target, devices=runnable),
            seed,
            allowed=self.backend.allows,
        )
        self.corpus = Corpus(corpus)
        screened = replace(target, devices=self.devices)
        self.explorer, self.packer = Explorer(screened, seed, self.corpus.entries()), Packer(seed)
        draws = stream.plain_cases(_UNPACKED, screened, seed)
        self.unpacked = filter(is_affordable, (draw(1) for draw in draws))
        # A slow pack is only bisected, and the backend then gives its slow case the full time.
        self._patience = _PACK_SECONDS * (1 if self.devices <= runnable else 3)
        self._lock = threading.Lock()
        self._passes = itertools.count(1)

    def run(
        self,
        checkers: Sequence[Checker],
        workers: int | None,
        limit: Callable[[Iterable[Job]], Iterable[Job]],
    ) -> None:
        if not self.backend.environment.can_screen:
            cases = (job for job in limit(self.sample) if isinstance(job, Case))
            self.session.spread(checkers, cases, self.session.check)
            return
        hands = itertools.islice(itertools.cycle(checkers), workers or available_cores())
        try:
            self.session.spread(list(map(self._hand, hands)), limit(self._jobs()), self._do)
        finally:
            self.corpus.save(self.explorer.corpus)

    def _hand(self, checker: Checker) -> Hand:
        screener = self.backend.own_screener(checker) or Screener(
            self.backend.cpu_worker(self.devices),
            replace(self.backend.environment, devices=self.devices, processes=1),
        )
        investigation = self.session.investigation(checker, screener)
        investigation.bench.screening = True
        return Hand(checker, screener, investigation)

    def _jobs(self) -> Iterator[Job]:
        while True:
            yield next(self.sample)
            yield from ([Candidate(next(self.unpacked), None)] for _ in range(_UNPACKED_CASES))
            drawn = 0
            while drawn < _SAMPLE_PERIOD:
                with self._lock:
                    batch = [each for each in self.explorer.batch() if is_affordable(each.case)]
                    packs = self.packer.packs(batch, self.session.writer.findings())
                drawn += len(batch)
                yield from packs

    def _do(self, hand: Hand, job: Job) -> None:
        if isinstance(job, Case):
            self._confirm(hand, job, None)
        else:
            self._screen(hand, job)

    def _screen(self, hand: Hand, pack: list[Candidate]) -> bool:
        """Tells whether the pack held together."""
        found = hand.screener.together([candidate.case for candidate in pack], self._patience)
        if isinstance(found, list) and not any(map(is_beyond_simulator, found)):
            for candidate, outcome in zip(pack, found, strict=True):
                self._screened(hand, candidate, outcome)
            return True
        if isinstance(found, list):
            found = next(filter(is_beyond_simulator, found))
        self._split(hand, pack, found)
        return False

    def _suspects(self, pack: list[Candidate], failure: Outcome) -> list[Candidate]:
        if named := re.search(rf"{SCOPE}(\d+)", failure.detail):
            return [pack[int(named[1])]]
        environment = self.backend.environment
        return [each for each in pack if any(catalogue.matches(each.case, failure, environment))]

    def _split(self, hand: Hand, pack: list[Candidate], failure: Outcome) -> None:
        """Bisects a pack that failed as a whole. What must be at fault is not screened again."""
        if len(pack) == 1:
            findings = self._confirm(hand, pack[0].case, failure)
            with self._lock:
                self.packer.spoiled(pack[0].case, failure.verdict, findings)
            return
        suspects = self._suspects(pack, failure) or pack
        likely = suspects[len(suspects) // 2 :]
        rest = [each for each in pack if all(each is not suspect for suspect in likely)]
        # Without a backend to confirm it on, a case must fail by itself.
        confirmable = not hand.investigation.bench.too_large(pack[0].case)
        if confirmable and len(suspects) == 1:
            self._split(hand, likely, failure)
            self._screen(hand, rest)
        elif self._screen(hand, likely) and confirmable:
            self._split(hand, rest, failure)
        else:
            self._screen(hand, rest)

    def _screened(self, hand: Hand, candidate: Candidate, outcome: Outcome) -> None:
        bench = hand.investigation.bench
        with self._lock:
            self.explorer.reward(candidate, outcome.witnesses)
            sampled = next(self._passes) % _SAMPLE_PERIOD == 0 and not bench.too_large(
                candidate.case
            )
            only_simulated = not (outcome.failed or sampled)
            self.session.writer.report.summary.screened += (
                only_simulated and outcome.verdict == "pass"
            )
        if not only_simulated:
            self._confirm(hand, candidate.case, outcome)

    def _confirm(self, hand: Hand, case: Case, screened: Outcome | None) -> list[Finding]:
        summary, investigation = self.session.writer.report.summary, hand.investigation
        if screened and investigation.bench.too_large(case):
            ran, outcome = case, simulated_verdict(screened)
        else:
            result, ran = self.session.run(hand.checker, case)
            outcome = result.outcome
        found = self.session.triage(investigation, ran, outcome, case.id) if outcome.failed else []
        with self._lock:
            self.packer.met(case, found)
            if screened and screened.verdict == "mismatch" and outcome.verdict != "unsupported":
                summary.drifted += summary.environment.builtin_cpu and not found
        return found
