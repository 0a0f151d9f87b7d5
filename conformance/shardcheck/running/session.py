"""A run in progress: cases go to workers, results to the store, and failures through triage."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterable, Sequence

from msgspec.structs import replace

from shardcheck.backends.backend import Backend
from shardcheck.backends.checker import Checker
from shardcheck.backends.worker import WorkerClosedError
from shardcheck.errors import HarnessError
from shardcheck.running import verdict
from shardcheck.running.baseline import Baseline
from shardcheck.storage.store import RunWriter
from shardcheck.triage.bench import Bench
from shardcheck.triage.catalogue import matching
from shardcheck.triage.catalogue.entries import Entry
from shardcheck.triage.investigation import Investigation, Polish
from shardcheck.triage.ledger import Ledger
from shardcheck_oracles import coverage
from shardcheck_oracles.case import Case
from shardcheck_oracles.outcome import Outcome
from shardcheck_oracles.run import Finding, Plan, Result, Summary
from shardcheck_oracles.scope import SUITES
from shardcheck_reports.report import Report


def new_summary(
    backend: Backend, command: str, plan: Plan, seed: int | None = None, *, strict: bool = False
) -> Summary:
    waivers = backend.profile.waivers if backend.profile else ()
    return Summary(
        command=command,
        environment=backend.environment,
        seed=seed,
        strict=strict,
        plan=plan,
        waivers=waivers,
    )


class Session:
    """`is_excusable` can keep known faults from excusing a case."""

    def __init__(
        self,
        backend: Backend,
        writer: RunWriter,
        baseline: Baseline | None = None,
        is_excusable: Callable[[Case], bool] = lambda case: True,
    ) -> None:
        self.backend, self.writer = backend, writer
        self._baseline, self._is_excusable = baseline, is_excusable
        self.ledger = Ledger(writer.report.findings)

    def investigation(self, checker: Checker, hunting_with: Checker | None = None) -> Investigation:
        screener = hunting_with or self.backend.own_screener(checker)
        bench = Bench(self.backend, checker, screener, hunting=hunting_with is not None)
        polish: Polish = "everything" if self.writer.report.summary.strict else "new findings"
        return Investigation(bench, self.ledger, polish)

    def run(self, checker: Checker, case: Case) -> tuple[Result, Case]:
        """Gives the stored result, and the case in the form that last ran."""
        started = time.monotonic()
        missing = self.backend.unclaimed(case)
        ran, outcome = (case, Outcome("unsupported", missing)) if missing else checker.check(case)
        _restart_if_damaged(checker, case)
        return self.record(case, outcome, time.monotonic() - started), ran

    def record(self, case: Case, outcome: Outcome, seconds: float) -> Result:
        result = Result(
            case.id,
            case.suite,
            case.topic,
            outcome.verdict,
            round(seconds, 3),
            "x".join(map(str, case.mesh.shape)),
            coverage.uses_as_run(case, outcome.witnesses),
            outcome,
            case,
            case.law.route if case.law else None,
            self._baseline.change(case.id, outcome) if self._baseline else None,
        )
        self.writer.add_result(result)
        return result

    def check(self, checker: Checker, case: Case) -> tuple[Result, list[Finding]]:
        result, ran = self.run(checker, case)
        if not result.outcome.failed:
            return result, []
        return result, self.triage(self.investigation(checker), case, ran, result.outcome)

    def record_simulated(self, case: Case, outcome: Outcome, texts: dict[str, str]) -> None:
        """For another compiler's output, which this backend can neither run nor shrink."""
        self.record(case, outcome, 0)
        if outcome.failed:
            ops = tuple(dict.fromkeys(case.program.op_names()))
            finding = Finding(
                outcome.verdict, None, ops, case, outcome, (case.id,), partitioned="wrong"
            )
            self.writer.add_finding(finding, texts)

    def explain(self, checker: Checker, unshrunk: Finding) -> None:
        ran = checker.with_given_options(unshrunk.case)
        self.triage(self.investigation(checker), unshrunk.case, ran, unshrunk.outcome)

    def triage(
        self, investigation: Investigation, case: Case, ran: Case, outcome: Outcome
    ) -> list[Finding]:
        # Nothing is stored until the end: a known fault must not vouch for a case half looked at.
        found = list(investigation.findings(ran, outcome, excusable=self._is_excusable(case)))
        return self.store(investigation, case, found)

    def store(
        self, investigation: Investigation, case: Case, found: Sequence[Finding]
    ) -> list[Finding]:
        findings = [self._annotated(each, case, investigation) for each in found]
        for plain, finding in zip(found, findings, strict=True):
            wanted = self.writer.wants_files_for(finding)
            self.writer.add_finding(finding, investigation.bench.texts(finding) if wanted else {})
            self.ledger.add(replace(plain, case_ids=finding.case_ids, waiver=finding.waiver))
        _restart_if_damaged(investigation.bench.checker, case)
        return findings

    def _annotated(self, finding: Finding, case: Case, investigation: Investigation) -> Finding:
        profile = self.backend.profile
        finding = replace(
            finding,
            case_ids=(case.id,),
            has_returned=matching.has_returned(finding, self.backend.environment),
            waiver=profile.waiver(finding) if profile else None,
            exposure="" if case.suite in SUITES else investigation.exposure(case, finding),
        )
        in_baseline = self._baseline is not None and self._baseline.has(case.id, finding)
        return replace(finding, in_baseline=in_baseline)

    def look_for_fixes(self, checkers: Sequence[Checker]) -> None:
        """Runs the reproducers of the faults that this JAX is expected to have."""
        found = self.backend.environment

        def try_reproducer(checker: Checker, entry: Entry) -> None:
            if self.ledger.standings.of_reproducer(entry, checker) == "absent":
                self.writer.add_fixed(entry.id)

        if found.builtin_cpu or found.target:
            self.spread(checkers, matching.expected_of(found), try_reproducer)

    def finish(self, *, complete: bool) -> Report:
        return verdict.conclude(self.writer, complete=complete)

    def spread[Job, Tools](
        self, checkers: Sequence[Tools], jobs: Iterable[Job], do: Callable[[Tools, Job], object]
    ) -> None:
        """Makes jobs in this thread, while a thread for each worker does them."""
        pending: queue.Queue[list[Job]] = queue.Queue(len(checkers))
        errors: list[BaseException] = []

        def work(checker: Tools) -> None:
            while boxed := pending.get():
                try:
                    if not errors:
                        do(checker, boxed[0])
                except BaseException as error:
                    errors.append(error)

        threads = [threading.Thread(target=work, args=(c,), daemon=True) for c in checkers]
        for thread in threads:
            thread.start()
        try:
            for job in jobs:
                if errors:
                    break
                pending.put([job])
            _stop(threads, pending)
        except BaseException:
            errors.append(WorkerClosedError())
            self.backend.close()
            with contextlib.suppress(KeyboardInterrupt):
                _stop(threads, pending)
            raise
        if errors and isinstance(errors[0], OSError):
            raise HarnessError(
                f"cannot store results in {self.writer.folder}: {errors[0].strerror}"
            )
        if errors:
            raise errors[0]


def _restart_if_damaged(checker: Checker, case: Case) -> None:
    if matching.may_corrupt_memory(case, checker.environment):
        checker.restart()


def _stop[Job](threads: Sequence[threading.Thread], pending: queue.Queue[list[Job]]) -> None:
    while any(thread.is_alive() for thread in threads):
        with contextlib.suppress(queue.Full):
            pending.put([], timeout=0.02)
