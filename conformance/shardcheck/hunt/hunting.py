"""`hunt`: screens packs of cases in simulation, and spends the backend on what fails there."""

import itertools
import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from shardcheck.backends.checker import Checker
from shardcheck.hunt.bisection import Bisection, fewest, first_culprit
from shardcheck.hunt.corpus import Corpus
from shardcheck.hunt.packing import Packer
from shardcheck.hunt.tracing import Tracer, Traces
from shardcheck.platforms import kinds
from shardcheck.platforms.options import MAX_RUNNABLE_CPU_DEVICES, available_cores
from shardcheck.running.session import Session
from shardcheck.simulation.limits import is_affordable, is_beyond_simulator
from shardcheck.simulation.machine import SCOPE
from shardcheck.triage.bench import simulated_verdict
from shardcheck.triage.catalogue import matching
from shardcheck.triage.investigation import Investigation
from shardcheck_generators import stream, topics
from shardcheck_generators.steering import Candidate, Explorer
from shardcheck_oracles.case import Case
from shardcheck_oracles.outcome import Outcome
from shardcheck_oracles.rewrite import joined
from shardcheck_oracles.run import Finding
from shardcheck_oracles.scope import SUITES

_SAMPLE_PERIOD = 1000
"""Of this many screened cases one is also run, and so is one case of `run`'s own stream."""

_PACK_SECONDS, _PACKED_AT_ONCE = 8.0, 16
_UNPACKED, _UNPACKED_CASES = topics.in_suites(("identities", "propagation")), 4
"""Cases that cannot share a compilation, and how many of them each period has."""

_ON_DEVICES = [topic for topic in topics.TOPICS if topic.name in topics.ON_DEVICES]
_SCREENS_PER_TRACING_JOB, _RUNS_PER_TRACING_JOB = 125, 3
"""The second is for a JAX that has no screen. A case that needs devices goes with each job."""
Job = list[Candidate] | Case | Traces


def default_corpus() -> Path:
    return Path(
        os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "shardcheck", "corpus.jsonl"
    )


class _Station(NamedTuple):
    """What one thread works with."""

    checker: Checker
    screener: Checker
    investigation: Investigation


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
        self.explorer, self.packer = (
            Explorer(screened, seed, self.corpus.entries()),
            Packer(seed, found),
        )
        draws = stream.plain_cases(_UNPACKED, screened, seed)
        self.unpacked = filter(is_affordable, (draw(1) for draw in draws))
        real = stream.plain_cases(_ON_DEVICES, replace(target, devices=runnable), seed)
        self.on_devices = (draw(1) for draw in real)
        self.tracer = Tracer(replace(target, devices=runnable), seed, found)
        # A slow pack is only bisected, and the backend then gives its slow case the full time.
        self._patience = _PACK_SECONDS * (1 if self.devices <= MAX_RUNNABLE_CPU_DEVICES else 2)
        self._lock = threading.Lock()
        self._passes = itertools.count(1)
        self._first_screens, self._seconds_of_first_screens = 0, 0.0

    def run(
        self,
        checkers: Sequence[Checker],
        workers: int | None,
        limit: Callable[[Iterable[Job]], Iterable[Job]],
    ) -> None:
        if not self.backend.environment.can_screen:
            self.session.spread(checkers, limit(self._unscreened_jobs()), self._do_unscreened)
            return
        self.session.ledger.standings.may_screen = True
        shared = itertools.islice(itertools.cycle(checkers), workers or available_cores())
        try:
            self.session.spread(list(map(self._station, shared)), limit(self._jobs()), self._do)
        finally:
            self.corpus.save(self.explorer.corpus)

    def _unscreened_jobs(self) -> Iterator[Job]:
        while True:
            yield from itertools.islice(self.sample, _RUNS_PER_TRACING_JOB)
            yield self.tracer.job()

    def _do_unscreened(self, checker: Checker, job: Job) -> None:
        assert not isinstance(job, list)
        for case in self._failing_traces(checker, job) if isinstance(job, Traces) else [job]:
            self.session.check(checker, case)

    def _failing_traces(self, checker: Checker, job: Traces) -> list[Case]:
        """If the worker was lost, all of them are run to find out why."""
        failures = checker.trace(job.cases)
        self.session.writer.count_screens(traced=len(failures))
        with self._lock:
            pairs = zip(job.cases, failures, strict=False)
            failing = [
                case for case, each in pairs if each and self.tracer.is_worth_running(case, each)
            ]
        return failing if failures else job.cases

    def _station(self, checker: Checker) -> _Station:
        screener = self.backend.screener(checker, self.devices)
        return _Station(checker, screener, self.session.investigation(checker, screener))

    def _jobs(self) -> Iterator[Job]:
        while True:
            drawn = traced_at = 0
            while drawn < _SAMPLE_PERIOD:
                with self._lock:
                    batch = [each for each in self.explorer.batch() if is_affordable(each.case)]
                # What the packer learns from one part, it can use for the next.
                for part in itertools.batched(batch, _PACKED_AT_ONCE, strict=False):
                    # A target's JAX is CPU's, so only that one is traced.
                    if drawn >= traced_at and self.backend.target.runs_code:
                        traced_at += _SCREENS_PER_TRACING_JOB
                        yield self.tracer.job()
                        yield next(self.on_devices)
                    with self._lock:
                        packs = self.packer.packs(part)
                    drawn += sum(len(_cases(pack)) for pack in packs)
                    yield from packs
            yield next(self.sample)
            yield from ([Candidate(next(self.unpacked), None)] for _ in range(_UNPACKED_CASES))

    def _do(self, station: _Station, job: Job) -> None:
        if isinstance(job, Case):
            self._confirm(station, job, None)
            return
        if isinstance(job, Traces):
            for case in self._failing_traces(station.screener, job):
                self._confirm(station, case, None)
            return
        # For each case that failed in a screen, what it gave by itself.
        confirmations: list[tuple[Case, list[Finding]]] = []
        started, screened_at = time.monotonic(), []

        def screen(pack: list[Candidate]) -> Outcome | None:
            found = self._outcomes(station, pack)
            screened_at.append(time.monotonic())
            if not isinstance(found, list):
                return found
            if unread := next(filter(_was_not_simulated, found), None):
                return unread
            self._note_passes(station, pack, _passes(found))
            for candidate, outcome in zip(_singly(pack), found, strict=True):
                findings = self._screened(station, candidate, outcome)
                if outcome.failed:
                    confirmations.append((candidate.case, findings))
            return None

        def blame(candidate: Candidate, failure: Outcome) -> None:
            """One variant that spoils a pack is enough. Those after it are not tried."""
            failures = [failure]

            def spoils(variants: list[Candidate]) -> bool:
                own = screen(variants)
                failures.extend([own] if own else [])
                return own is not None

            candidate, failure = first_culprit(_singly([candidate]), spoils), failures[-1]
            findings = self._confirm(station, candidate.case, failure)
            if failure.failed:
                confirmations.append((candidate.case, findings))
            with self._lock:
                self.packer.spoiled(candidate.case, failure.verdict, findings)

        # Without a backend to confirm it on, a case must fail by itself.
        can_confirm = not station.investigation.bench.too_large(job[0].case)
        Bisection(screen, self._suspects, blame, may_infer=can_confirm).holds(job)
        self._charge(job, confirmations, screened_at[0] - started, time.monotonic() - started)
        is_unexplained = confirmations and not any(findings for _, findings in confirmations)
        if is_unexplained and station.checker.environment.target:
            self._check_together(station, job)

    def _charge(
        self,
        pack: list[Candidate],
        failures: Sequence[tuple[Case, list[Finding]]],
        first_seconds: float,
        all_seconds: float,
    ) -> None:
        """A pack's failures share the time that it took after its first screen."""
        with self._lock:
            self._first_screens += len(_cases(pack))
            self._seconds_of_first_screens += first_seconds
            rate = self._first_screens / self._seconds_of_first_screens
            for case, findings in failures:
                screens = (all_seconds - first_seconds) * rate / len(failures)
                self.packer.met(case, findings, screens)

    def _outcomes(self, station: _Station, pack: Sequence[Candidate]) -> list[Outcome] | Outcome:
        cases = list(map(station.checker.with_given_options, _cases(pack)))
        return station.screener.screen(cases, self._patience)

    def _note_passes(self, station: _Station, pack: list[Candidate], passes: set[str]) -> None:
        """Finds the case behind the rarest pass, while the explorer has few for it."""
        self.session.writer.count_screens(changed_by=passes)
        with self._lock:
            self.explorer.changes.update(passes)
            wanted = sorted(filter(self.explorer.lacks_cases_for, passes))
            rarest = min(wanted, key=self.explorer.changes.__getitem__, default=None)
        if rarest is None:
            return
        cause = first_culprit(pack, lambda some: rarest in _passes(self._outcomes(station, some)))
        with self._lock:
            self.explorer.reached(cause, rarest)

    def _check_together(self, station: _Station, pack: list[Candidate]) -> None:
        """No case fails alone, but the GPU compiler also merges the collectives of several."""

        def fails(some: list[Candidate]) -> bool:
            found = self._outcomes(station, some)
            listed = found if isinstance(found, list) else [found]
            return any(each.failed and each.verdict != "timeout" for each in listed)

        if len(_cases(pack)) > 1 and fails(pack):
            self._confirm(station, joined(_cases(fewest(_singly(pack), fails))), None)

    def _suspects(self, pack: list[Candidate], failure: Outcome) -> list[Candidate]:
        if named := re.search(rf"{SCOPE}(\d+)", failure.detail):
            return [[each for each in pack for _ in each.cases][int(named[1])]]
        environment = self.backend.environment
        entries = matching.showing_as(failure, matching.in_compiler_of(environment))
        return [each for each in pack if any(matching.suspicions(entries, each.case, environment))]

    def _screened(self, station: _Station, candidate: Candidate, outcome: Outcome) -> list[Finding]:
        with self._lock:
            self.explorer.reward(candidate, outcome.witnesses)
            is_due = next(self._passes) % _SAMPLE_PERIOD == 0
        if outcome.failed or (is_due and not station.investigation.bench.too_large(candidate.case)):
            return self._confirm(station, candidate.case, outcome)
        if outcome.verdict == "pass":
            self.session.writer.count_screens(passed=1)
        elif outcome.verdict == "unsupported":
            self.session.record(candidate.case, outcome, 0)
        return []

    def _confirm(self, station: _Station, case: Case, screened: Outcome | None) -> list[Finding]:
        investigation = station.investigation
        ran = station.checker.with_given_options(case)
        if screened and (known := investigation.repeated_faults(ran, screened)):
            self.session.record(case, screened, 0)
            return self.session.store(investigation, case, known)
        if screened and investigation.bench.too_large(case):
            if screened.verdict == "mismatch":  # Only by itself can a target name its pass.
                screened = station.screener.screen_alone(ran, self._patience)
            outcome = simulated_verdict(screened)
        else:
            result, ran = self.session.run(station.checker, case)
            outcome = result.outcome
        if screened and screened.harness_failed and outcome.verdict == "pass":
            self.session.record(case, screened, 0)
        found = self.session.triage(investigation, case, ran, outcome) if outcome.failed else []
        with self._lock:
            self.explorer.failures_by_option.update(
                name for each in found for name in matching.needed_options(each)
            )
        was_wrong = screened and screened.verdict == "mismatch" and outcome.verdict != "unsupported"
        if was_wrong and not found and self.backend.environment.builtin_cpu:
            self.session.writer.count_screens(drifted=1)
        return found


def _cases(pack: Sequence[Candidate]) -> list[Case]:
    return [case for candidate in pack for case in candidate.cases]


def _singly(pack: Sequence[Candidate]) -> list[Candidate]:
    """Each variant as a candidate of its own."""
    return [
        Candidate(case, each.entry if case is each.case else None)
        for each in pack
        for case in each.cases
    ]


def _was_not_simulated(outcome: Outcome) -> bool:
    return outcome.harness_failed or is_beyond_simulator(outcome)


def _passes(found: list[Outcome] | Outcome) -> set[str]:
    outcomes = found if isinstance(found, list) else []
    return {name for outcome in outcomes for each in outcome.witnesses for name in each.passes}
