"""`hunt`: screens packs of cases in simulation, and spends the backend on what fails there."""

import itertools
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from shardcheck.backends.checker import Checker
from shardcheck.hunt.corpus import Corpus
from shardcheck.hunt.packing import Packer
from shardcheck.platforms import kinds
from shardcheck.platforms.options import MAX_RUNNABLE_CPU_DEVICES, available_cores
from shardcheck.running.session import Session
from shardcheck.simulation.limits import is_affordable, is_beyond_simulator
from shardcheck.simulation.machine import SCOPE
from shardcheck.triage import catalogue
from shardcheck.triage.bench import simulated_verdict
from shardcheck.triage.investigation import Investigation
from shardcheck_generators import stream, topics
from shardcheck_generators.steering import Candidate, Explorer
from shardcheck_oracles.case import SUITES, Case
from shardcheck_oracles.outcome import Outcome
from shardcheck_oracles.rewrite import joined
from shardcheck_oracles.run import Finding

_SAMPLE_PERIOD = 500
"""Of this many screened cases one is also run, and so is one case of `run`'s own stream."""

_PACK_SECONDS = 8.0
_UNPACKED, _UNPACKED_CASES = topics.in_suites(("identities", "propagation")), 4
"""Cases that cannot share a compilation, and how many of them each period has."""

Job = list[Candidate] | Case


def default_corpus() -> Path:
    return Path(
        os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "shardcheck", "corpus.jsonl"
    )


@dataclass
class _Failures:
    """Whether anything of the pack at hand failed in a screen, and then by itself."""

    screened: bool = False
    confirmed: bool = False

    def clear(self) -> None:
        self.screened = self.confirmed = False


class Hand(NamedTuple):
    """What one thread works with."""

    checker: Checker
    screener: Checker
    investigation: Investigation
    failures: _Failures


class Hunt:
    def __init__(self, session: Session, seed: int, devices: int | None, corpus: Path) -> None:
        self.session, self.backend = session, session.backend
        target, found = self.backend.target, self.backend.environment
        runnable = kinds.runnable_devices(found)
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
        self._patience = _PACK_SECONDS * (1 if self.devices <= MAX_RUNNABLE_CPU_DEVICES else 2)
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
        screener = self.backend.screener(checker, self.devices)
        investigation = self.session.investigation(checker, screener)
        investigation.bench.screening = True
        return Hand(checker, screener, investigation, _Failures())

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
            return
        hand.failures.clear()
        self._screen(hand, job)
        if (
            hand.failures.screened
            and not hand.failures.confirmed
            and hand.checker.environment.target
        ):
            self._check_together(hand, job)

    def _outcomes(self, hand: Hand, pack: Sequence[Candidate]) -> list[Outcome] | Outcome:
        cases = [hand.checker.with_given_options(candidate.case) for candidate in pack]
        return hand.screener.screen(cases, self._patience)

    def _screen(self, hand: Hand, pack: list[Candidate]) -> bool:
        """Tells whether the pack held together."""
        found = self._outcomes(hand, pack)
        if isinstance(found, list) and not any(map(_was_not_simulated, found)):
            self._note_passes(hand, pack, _passes(found))
            for candidate, outcome in zip(pack, found, strict=True):
                self._screened(hand, candidate, outcome)
            return True
        if isinstance(found, list):
            found = next(filter(_was_not_simulated, found))
        self._split(hand, pack, found)
        return False

    def _note_passes(self, hand: Hand, pack: list[Candidate], passes: set[str]) -> None:
        """Finds the case behind the rarest pass, while the explorer has few for it."""
        with self._lock:
            self.explorer.changes.update(passes)
            self.session.writer.report.summary.screened_passes = dict(self.explorer.changes)
            wanted = sorted(filter(self.explorer.lacks_cases_for, passes))
            rarest = min(wanted, key=self.explorer.changes.__getitem__, default=None)
        if rarest is None:
            return
        while len(pack) > 1:
            half = pack[: len(pack) // 2]
            pack = half if rarest in _passes(self._outcomes(hand, half)) else pack[len(half) :]
        with self._lock:
            self.explorer.reached(pack[0], rarest)

    def _check_together(self, hand: Hand, pack: list[Candidate]) -> None:
        """No case fails alone, but the GPU compiler also merges the collectives of several."""

        def fails(some: list[Candidate]) -> bool:
            found = self._outcomes(hand, some)
            listed = found if isinstance(found, list) else [found]
            return any(each.failed and each.verdict != "timeout" for each in listed)

        if len(pack) == 1 or not fails(pack):
            return
        size = len(pack) // 2
        while size:
            fewer = (pack[:i] + pack[i + size :] for i in range(0, len(pack), size))
            smaller = next((some for some in fewer if some and fails(some)), None)
            pack, size = (smaller, size) if smaller else (pack, size // 2)
        self._confirm(hand, joined([candidate.case for candidate in pack]), None)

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
            ran = hand.checker.with_given_options(case)
            if screened.verdict == "mismatch":  # Only by itself can a target name its pass.
                screened = hand.screener.screen_alone(ran, self._patience)
            outcome = simulated_verdict(screened)
        else:
            result, ran = self.session.run(hand.checker, case)
            outcome = result.outcome
        if screened and screened.harness_failed and outcome.verdict == "pass":
            self.session.record(case, screened, 0)
        found = self.session.triage(investigation, ran, outcome, case.id) if outcome.failed else []
        hand.failures.screened |= bool(screened and screened.failed)
        hand.failures.confirmed |= outcome.failed
        with self._lock:
            self.packer.met(case, found)
            self.explorer.failures_by_option.update(
                name for each in found for name in catalogue.needed_options(each)
            )
            if screened and screened.verdict == "mismatch" and outcome.verdict != "unsupported":
                summary.drifted += summary.environment.builtin_cpu and not found
        return found


def _was_not_simulated(outcome: Outcome) -> bool:
    return outcome.harness_failed or is_beyond_simulator(outcome)


def _passes(found: list[Outcome] | Outcome) -> set[str]:
    outcomes = found if isinstance(found, list) else []
    return {name for outcome in outcomes for each in outcome.witnesses for name in each.passes}
