"""A run in progress: cases go to workers, results to the store, and failures through triage."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from msgspec.structs import replace

from shardcheck.backends.backend import Backend
from shardcheck.backends.checker import Checker
from shardcheck.backends.worker import WorkerClosedError
from shardcheck.errors import HarnessError
from shardcheck.storage.store import RunWriter
from shardcheck.triage import catalogue
from shardcheck.triage.bench import Bench
from shardcheck.triage.investigation import Investigation
from shardcheck_oracles import coverage
from shardcheck_oracles.case import Case
from shardcheck_oracles.outcome import Outcome
from shardcheck_oracles.run import Finding, Result

Job = TypeVar("Job")
Hand = TypeVar("Hand")


class Session:
    def __init__(self, backend: Backend, writer: RunWriter) -> None:
        self.backend, self.writer = backend, writer

    def investigation(self, checker: Checker, screener: Checker | None = None) -> Investigation:
        backend = self.backend
        screener = screener or backend.own_screener(checker)
        return Investigation(
            Bench(checker, screener, backend.builtin_cpu, backend.nearest_target),
            self.writer.findings,
            polish_known=self.writer.report.summary.strict,
        )

    def run(self, checker: Checker, case: Case) -> tuple[Result, Case]:
        """Gives the stored result, and the case in the form that last ran."""
        started = time.monotonic()
        missing = self.backend.unclaimed(case)
        ran, outcome = (case, Outcome("unsupported", missing)) if missing else checker.check(case)
        if catalogue.may_corrupt_memory(case, checker.environment):
            checker.restart()
        return self.record(case, outcome, time.monotonic() - started), ran

    def record(self, case: Case, outcome: Outcome, seconds: float) -> Result:
        result = Result(
            case.id,
            case.suite,
            case.topic,
            outcome.verdict,
            round(seconds, 3),
            "x".join(map(str, case.mesh.shape)),
            coverage.uses(case),
            outcome,
            case,
            case.law.route if case.law else None,
        )
        self.writer.add_result(result)
        return result

    def check(self, checker: Checker, case: Case) -> tuple[Result, list[Finding]]:
        result, ran = self.run(checker, case)
        if not result.outcome.failed:
            return result, []
        return result, self.triage(self.investigation(checker), ran, result.outcome, result.id)

    def explain(self, checker: Checker, unshrunk: Finding) -> None:
        self.triage(
            self.investigation(checker), unshrunk.case, unshrunk.outcome, unshrunk.case_ids[0]
        )

    def triage(
        self, investigation: Investigation, case: Case, outcome: Outcome, case_id: str
    ) -> list[Finding]:
        # Nothing is stored until the end: a known fault must not vouch for a case half looked at.
        profile = self.backend.profile
        findings = [
            replace(
                finding, case_ids=(case_id,), waiver=profile.waiver(finding) if profile else None
            )
            for finding in investigation.findings(case, outcome)
        ]
        for finding in findings:
            wanted = self.writer.wants_files_for(finding)
            self.writer.add_finding(finding, investigation.bench.texts(finding) if wanted else {})
        return findings

    def spread(
        self, checkers: Sequence[Hand], jobs: Iterable[Job], do: Callable[[Hand, Job], object]
    ) -> None:
        """Makes jobs in this thread, while a thread for each worker does them."""
        pending: queue.Queue[list[Job]] = queue.Queue(len(checkers))
        errors: list[BaseException] = []

        def work(checker: Hand) -> None:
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


def _stop(threads: Sequence[threading.Thread], pending: queue.Queue[list[Job]]) -> None:
    while any(thread.is_alive() for thread in threads):
        with contextlib.suppress(queue.Full):
            pending.put([], timeout=0.02)
