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
from shardcheck.screener import Screener
from shardcheck.session import Session
from shardcheck.simulation import CANNOT_SIMULATE, SCOPE
from shardcheck.triage import catalogue
from shardcheck.triage.investigation import Investigation, remains
from shardcheck.triage.known_faults import KNOWN_FAULTS
from shardcheck.triage.sites import sites
from shardcheck_generators import stream, topics
from shardcheck_generators.steering import Candidate, Explorer
from shardcheck_oracles.case import SUITES, Case
from shardcheck_oracles.outcome import Outcome

_SAMPLE_PERIOD = 300
"""Of this many screened cases one is also run, and so is one case of `run`'s own stream."""

_PACK_SECONDS = 4.0
_ENOUGH = 6
"""Cases of a fault that is certain, after which its other symptoms have shown too."""
_CERTAIN = [fault for fault in KNOWN_FAULTS if fault.certain]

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
        self.explorer = Explorer(replace(target, devices=self.devices), seed, self.corpus.entries())
        # A slow pack is only bisected, and the backend then gives its slow case the full time.
        self._patience = _PACK_SECONDS if self.devices <= runnable else None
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
            self.backend.cpu_worker(self.devices), self.backend.environment.partitioner
        )
        investigation = self.session.investigation(checker, screener)
        investigation.bench.screening = True
        return Hand(checker, screener, investigation)

    def _jobs(self) -> Iterator[Job]:
        while True:
            yield next(self.sample)
            drawn = 0
            while drawn < _SAMPLE_PERIOD:
                with self._lock:
                    packs = self.explorer.packs()
                drawn += sum(map(len, packs))
                for pack in packs:
                    if defused := [
                        each for candidate in pack if (each := self._defused(candidate))
                    ]:
                        yield defused

    def _defused(self, candidate: Candidate) -> Candidate | None:
        """Takes out the steps that are sure to set off a fault which this hunt has confirmed."""
        confirmed = {f.known for f in self.session.writer.findings() if len(f.case_ids) >= _ENOUGH}
        for fault in (each for each in _CERTAIN if each.id in confirmed):
            culprits = {
                v for site in sites(candidate.case) if fault.site(site) for v in site.step.results
            }
            if culprits:
                rest = remains(candidate.case, fault, culprits)
                return self._defused(candidate._replace(case=rest)) if rest else None
        return candidate

    def _do(self, hand: Hand, job: Job) -> None:
        if isinstance(job, Case):
            self._confirm(hand, job, None)
        else:
            self._screen(hand, job)

    def _screen(self, hand: Hand, pack: list[Candidate]) -> None:
        found = hand.screener.together([candidate.case for candidate in pack], self._patience)
        if not isinstance(found, list):
            self._split(hand, pack, found)
        elif lacking := [each for each in found if each.detail.startswith(CANNOT_SIMULATE)]:
            self._split(hand, pack, lacking[0])
        else:
            for candidate, outcome in zip(pack, found, strict=True):
                self._screened(hand, candidate, outcome)

    def _suspects(self, pack: list[Candidate], failure: Outcome) -> list[Candidate]:
        if named := re.search(rf"{SCOPE}(\d+)", failure.detail):
            return [pack[int(named[1])]]
        environment = self.backend.environment
        return [each for each in pack if any(catalogue.matches(each.case, failure, environment))]

    def _split(self, hand: Hand, pack: list[Candidate], failure: Outcome) -> None:
        """Bisects a pack that failed as a whole. A lone suspect goes straight to the backend."""
        if len(pack) == 1:
            self._confirm(hand, pack[0].case, failure)
            with self._lock:
                self.explorer.spoiled(pack[0])
            return
        suspects = self._suspects(pack, failure)
        first = suspects if 0 < len(suspects) < len(pack) else pack[: len(pack) // 2]
        if len(suspects) == 1 and not hand.investigation.bench.too_large(first[0].case):
            self._split(hand, first, failure)
        else:
            self._screen(hand, first)
        self._screen(hand, [candidate for candidate in pack if candidate not in first])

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

    def _confirm(self, hand: Hand, case: Case, screened: Outcome | None) -> None:
        summary = self.session.writer.report.summary
        if screened and hand.investigation.bench.too_large(case):
            if screened.failed:
                self.session.triage(hand.investigation, case, screened, case.id)
            return
        result, ran = self.session.run(hand.checker, case)
        if result.outcome.failed:
            self.session.triage(hand.investigation, ran, result.outcome, result.id)
        elif screened and screened.verdict == "mismatch" and summary.environment.builtin_cpu:
            with self._lock:
                summary.drifted += 1
