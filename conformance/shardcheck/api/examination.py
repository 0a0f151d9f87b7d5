"""What both assertions share: a backend, a stored run, a time limit, and the final verdict."""

import shutil
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypedDict

from shardcheck.api.proof import Exposure, Proof
from shardcheck.backends.backend import Backend
from shardcheck.backends.checker import Checker
from shardcheck.errors import UnprovedError
from shardcheck.hlo.importing.module import Module, read_module
from shardcheck.inputs.modules.parsing import PARSING_SECONDS
from shardcheck.inputs.workload import DEFAULT_MEMORY, Context
from shardcheck.platforms.options import DEFAULT_CPU_DEVICES, BackendOptions
from shardcheck.protocol import calls
from shardcheck.running.session import Session, new_summary
from shardcheck.storage import store
from shardcheck_oracles.case import Case, Partitioner
from shardcheck_oracles.compiling import OptionValue
from shardcheck_oracles.expected import expected_outputs
from shardcheck_oracles.measuring import FEW_SAMPLES, is_judged
from shardcheck_oracles.mesh import Mesh
from shardcheck_oracles.outcome import Outcome
from shardcheck_oracles.run import Finding, Plan
from shardcheck_oracles.tensor import NAMES, require
from shardcheck_reports import text
from shardcheck_reports.finding import finding_lines
from shardcheck_reports.report import Report

if TYPE_CHECKING:
    from shardcheck.child.tracing import Traced

_LONGEST_REASON = 300
_USERS_CALL = 5
"""Frames up from `_conclude`."""


class Options(TypedDict, total=False):
    """The keywords that both assertions take. `docs/models.md` describes them."""

    platform: str | None
    plugin: str | Path | None
    devices: int | None
    partitioner: Partitioner | None
    target: str | None
    compiler_options: Mapping[str, OptionValue] | None
    out: str | Path | None
    strict: bool
    workers: int | None
    seconds: float | None
    progress: bool | None


class Job(NamedTuple):
    case: Case
    names: Sequence[str] = ()
    """Those of the function's outputs, if the case gives these."""


def first_line(error: object) -> str:
    return str(error).strip().partition("\n")[0][:_LONGEST_REASON]


class Examination:
    def __init__(self, backend: Backend, writer: store.RunWriter, options: Options) -> None:
        self.backend, self.session, self.proof = backend, Session(backend, writer), Proof()
        self.context = Context(
            backend.first,
            DEFAULT_MEMORY,
            writer.add_note,
            writer.add_gap,
            self.session.record_simulated,
        )
        self._options, self._started = options, time.monotonic()
        # A second worker measures the tolerances anew, which costs about as much as it saves.
        self._checkers = backend.checkers(options.get("workers") or 1)
        self.passed_meshes: list[Mesh] = []
        self._has_failed = False
        self._lock = threading.Lock()

    def module(self, traced: Traced, name: str) -> Module:
        return read_module(
            self.backend.first.call(calls.as_hlo(traced.text), PARSING_SECONDS), name
        )

    def tell(self, what: str) -> None:
        wanted = self._options.get("progress")
        if sys.stderr.isatty() if wanted is None else wanted:
            print(f"shardcheck {time.monotonic() - self._started:5.1f} s  {what}", file=sys.stderr)

    def in_time[T](self, jobs: Iterable[T]) -> Iterator[T]:
        """Stops at the first failure. What is left at the time limit is counted as dropped."""
        limit = self._options.get("seconds")
        for job in jobs:
            if self._has_failed:
                return
            if limit is not None and time.monotonic() - self._started > limit:
                self.drop(f"the limit of {limit:g} s was reached")
            else:
                yield job

    def drop(self, why: str) -> None:
        with self._lock:
            self.proof.dropped[why] += 1

    def _credit(self, job: Job, outcome: Outcome) -> None:
        if job.names and outcome.sharded:
            wanted = expected_outputs(job.case, self.backend.platform.accuracy, FEW_SAMPLES)
            dtypes = [NAMES[value.array.dtype] for value in wanted]
            with self._lock:
                self.proof.add(job.names, dtypes, list(map(is_judged, wanted)))

    def _run(self, checker: Checker, job: Job) -> None:
        result, findings = self.session.check(checker, job.case)
        self.tell(f"{job.case.topic} on {job.case.mesh}: {result.verdict}")
        if result.verdict == "pass":
            self._credit(job, result.outcome)
            with self._lock:
                self.proof.runs += 1
                self.passed_meshes.append(job.case.mesh)
        elif not result.outcome.failed:
            self.drop(first_line(result.outcome.detail))
        self._has_failed |= any(not finding.exposure for finding in findings)

    def run(self, jobs: Iterable[Job], *, is_due: bool = False) -> None:
        """With `is_due`, the time limit does not hold."""
        wanted = jobs if is_due and not self._has_failed else self.in_time(jobs)
        self.session.spread(self._checkers, wanted, self._run)

    def look_for_exposures(self, cases: Iterable[Case]) -> None:
        """A topic is left alone once it has shown a fault."""
        shown: set[str] = set()

        def look(checker: Checker, case: Case) -> None:
            if case.topic not in shown and self.session.check(checker, case)[1]:
                shown.add(case.topic)

        self.session.spread(self._checkers, self.in_time(cases), look)

    @property
    def can_screen(self) -> bool:
        return self.backend.own_screener(self.backend.first) is not None

    def screen(self, jobs: Iterable[Job]) -> dict[int, Outcome]:
        """Gives the passes by their places. What does not pass is run at once."""
        passed: dict[int, Outcome] = {}

        def screen(checker: Checker, numbered: tuple[int, Job]) -> None:
            place, job = numbered
            outcome = checker.screen_alone(checker.with_given_options(job.case))
            self.tell(f"{job.case.topic} on {job.case.mesh}, simulated: {outcome.verdict}")
            if outcome.verdict != "pass":
                self._run(checker, job)
                return
            self.session.writer.count_screens(passed=1)
            with self._lock:
                passed[place] = outcome
                self.proof.screens += 1
                self.passed_meshes.append(job.case.mesh)

        self.session.spread(self._checkers, self.in_time(enumerate(jobs)), screen)
        return passed


def _message(report: Report, number: int, finding: Finding) -> str:
    lines = finding_lines(finding, report.summary.environment)
    steps = [
        step for step in finding.case.program.walk() if step.source and step.op.name in finding.ops
    ]
    first = [f"{steps[-1].op.name} goes wrong first, at {steps[-1].source}"] if steps else []
    return "\n".join([*first, *lines, f"  files   {report.folder / 'findings' / str(number)}"])


def _conclude(report: Report, proof: Proof, unproved_is_fine: bool) -> None:
    __tracebackhide__ = True
    findings = report.all_findings()
    for place in sorted(report.conclusion.failing):
        raise AssertionError(_message(report, place + 1, findings[place]))
    proof.exposures = [Exposure(f.known or "", f.exposure, f.workaround) for f in findings]
    proof.notes += report.summary.notes
    doubts = [f"never judged: {', '.join(proof.unjudged)}"] if proof.unjudged else []
    if report.harness_failures or (report.status and not unproved_is_fine):
        doubts += [text.verdict(report), *report.harness_failures[:1]]
    if doubts or not proof.judged:
        raise UnprovedError("\n".join([*(doubts or ["no output was judged"]), str(proof)]))
    for note in report.summary.notes:
        warnings.warn(note, stacklevel=_USERS_CALL)
    for each in proof.exposures:
        warnings.warn(f"exposed to {each.fault}: {each.condition}", stacklevel=_USERS_CALL)


@contextmanager
def examining(
    command: str, options: Options, *, cpu_devices: int = 0, needs_backend: bool = True
) -> Iterator[Examination]:
    """On leaving, raises unless the examination has passed."""
    __tracebackhide__ = True
    from shardcheck.child import compat

    for unknown in options.keys() - Options.__optional_keys__:
        raise TypeError(f"{command}() got an unexpected keyword argument {unknown!r}")
    seconds, workers, plugin = options.get("seconds"), options.get("workers"), options.get("plugin")
    require(seconds is None or seconds > 0, "seconds must be above 0")
    require(workers is None or workers > 0, "workers must be above 0")
    chosen = BackendOptions(
        options.get("platform"),
        Path(plugin) if plugin else None,
        options.get("devices"),
        options.get("partitioner"),
        cpu_devices=max(DEFAULT_CPU_DEVICES, cpu_devices),
        target=options.get("target"),
        compiler_options=tuple((options.get("compiler_options") or {}).items()),
    )
    chosen.validate()
    with ExitStack() as stack:
        backend = stack.enter_context(Backend(chosen))
        folder = Path(options.get("out") or tempfile.mkdtemp(prefix="shardcheck-"))
        summary = new_summary(backend, command, Plan(), strict=options.get("strict", False))
        writer = store.RunWriter(folder, summary)

        def keep_only_findings() -> None:
            if not (options.get("out") or writer.report.conclusion.failing):
                shutil.rmtree(folder)

        stack.callback(keep_only_findings)
        # Lowering starts a backend, which would keep a TPU, or most of a GPU, from the worker.
        stack.enter_context(compat.on_cpu_alone(chosen.devices or chosen.cpu_devices))
        examination, is_complete = Examination(backend, writer, options), False
        try:
            yield examination
            is_complete = True
        finally:
            report = examination.session.finish(complete=is_complete)
    _conclude(report, examination.proof, unproved_is_fine=not needs_backend)
