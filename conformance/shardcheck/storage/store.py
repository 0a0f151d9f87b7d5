"""A run's folder. Results are appended as they come, so whatever stops a run, they are there."""

import fcntl
import os
import shutil
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import msgspec
from msgspec.structs import asdict, replace

from shardcheck.errors import UsageError
from shardcheck.lowering.script import repro_script
from shardcheck.storage import formats
from shardcheck_oracles.run import Finding, FindingEntry, Plan, Result, Summary
from shardcheck_reports.bug_report import bug_report
from shardcheck_reports.report import Report

RESULTS, SUMMARY = "results.jsonl", "summary.json"
_DEFAULT_PARENT = Path("shardcheck-runs")
_COMPILER_TEXTS = ("stablehlo.mlir", "partitioned.hlo")


def default_folder() -> Path:
    return _DEFAULT_PARENT / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"


def require_unused(folder: Path) -> None:
    if any((folder / name).exists() for name in (RESULTS, SUMMARY, "findings")):
        raise UsageError(f"{folder} already holds a run; choose another folder for --out")


def _entry(number: int, finding: Finding) -> FindingEntry:
    return FindingEntry(
        finding.verdict,
        finding.known,
        len(finding.case_ids),
        finding.ops,
        f"findings/{number}/case.json",
        f"findings/{number}/repro.py",
        finding.blame,
        finding.simulated,
        finding.waiver,
        finding.outcome.compiler_pass or None,
    )


def finding_entries(findings: Iterable[Finding]) -> list[FindingEntry]:
    return [_entry(number, finding) for number, finding in enumerate(findings, 1)]


class RunWriter:
    """Safe to use from several threads."""

    def __init__(self, folder: Path, summary: Summary, earlier: Report | None = None) -> None:
        self.report = earlier or Report(summary, folder)
        self.folder = folder
        self._lock = threading.RLock()
        self._started = time.monotonic() - summary.seconds
        if not earlier:
            require_unused(folder)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._results = (folder / RESULTS).open("ab" if earlier else "xb", buffering=0)
            fcntl.flock(self._results, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.save_summary()
        except BlockingIOError:
            raise UsageError(f"another run is writing to {folder}") from None
        except FileExistsError:
            require_unused(folder)
            raise UsageError(f"{folder} is a file, not a folder") from None
        except OSError as error:
            raise UsageError(f"cannot write to {folder}: {error.strerror}") from None

    def add_result(self, result: Result) -> None:
        line = memoryview(msgspec.json.encode(result) + b"\n")
        with self._lock:
            while line:
                line = line[self._results.write(line) :]
            self.report.add(result)

    def add_all_of(self, run: Path) -> None:
        for result in read_results(run):
            self.add_result(result)
        for folder in _finding_folders(run):
            present = [folder / name for name in _COMPILER_TEXTS if (folder / name).exists()]
            self.add_finding(_read_finding(folder), {p.name: formats.read_text(p) for p in present})

    def add_note(self, text: str) -> None:
        with self._lock:
            if text not in self.report.summary.notes:
                self.report.summary.notes.append(text)

    def add_gap(self, text: str) -> None:
        """Something that the run set out to test, and cannot try."""
        with self._lock:
            plan = self.report.summary.plan or Plan()
            self.report.summary.plan = replace(plan, gaps=(*plan.gaps, text))

    def add_fixed(self, name: str) -> None:
        with self._lock:
            self.report.summary.fixed = sorted({*self.report.summary.fixed, name})

    def count_screens(
        self, *, passed: int = 0, traced: int = 0, drifted: int = 0, changed_by: Iterable[str] = ()
    ) -> None:
        with self._lock:
            summary = self.report.summary
            summary.screened += passed
            summary.traced += traced
            summary.drifted += drifted
            for name in changed_by:
                summary.screened_passes[name] = summary.screened_passes.get(name, 0) + 1

    def wants_files_for(self, finding: Finding) -> bool:
        """Whether it is the first of its cause, or smaller than the one that stands for it."""
        with self._lock:
            rivals = [each for each in self.report.findings if each.cause == finding.cause]
        return all(len(finding.ops) < len(rival.ops) for rival in rivals)

    def add_finding(self, finding: Finding, texts: Mapping[str, str]) -> None:
        with self._lock:
            findings, leads = self.report.findings, self.wants_files_for(finding)
            causes = [each.cause for each in findings]
            if finding.cause not in causes:
                causes.append(finding.cause)
                findings.append(finding)
            index = causes.index(finding.cause)
            earlier = findings[index]
            ids = tuple(dict.fromkeys(earlier.case_ids + finding.case_ids))
            findings[index] = finding = replace(finding if leads else earlier, case_ids=ids)
            folder = self.folder / "findings" / str(index + 1)
            if leads:
                folder.mkdir(parents=True, exist_ok=True)
                environment = self.report.summary.environment
                script = repro_script(finding, environment)
                files = {
                    "case.json": formats.case_text(finding.case),
                    "repro.py": script,
                    "report.md": bug_report(finding, environment, script),
                }
                for name in _COMPILER_TEXTS:
                    (folder / name).unlink(missing_ok=True)
                for name, text in {**files, **texts}.items():
                    formats.write_atomically(folder / name, text)
            formats.write_atomically(folder / "finding.json", msgspec.json.encode(finding).decode())
            if leads:
                self.save_summary()

    def save_summary(self, status: int | None = None) -> None:
        with self._lock:
            report, summary = self.report, self.report.summary
            summary.status = status
            summary.seconds = round(time.monotonic() - self._started, 2)
            summary.counts = dict(report.counts)
            summary.findings = finding_entries(report.findings)
            formats.write_atomically(self.folder / SUMMARY, formats.pretty(summary))

    def finish(self, *, complete: bool) -> Report:
        with self._lock:
            if not self._results.closed:
                os.fsync(self._results.fileno())
            self._results.close()
            for finding in self.report.unexplained():
                self.add_finding(finding, {})
            self.report.summary.complete = complete
        return self.report


def read_summary(folder: Path) -> Summary:
    if not (folder / RESULTS).is_file():
        raise UsageError(f"{folder} is not a run: it has no {RESULTS}")
    return formats.versioned(formats.read_text(folder / SUMMARY), Summary, folder / SUMMARY)


def read_results(folder: Path) -> Iterator[Result]:
    """A last line without its line end was cut short by a kill, and is left out."""
    with (folder / RESULTS).open("rb") as lines:
        for number, line in enumerate(lines, 1):
            try:
                if line.strip():
                    yield formats.decoded(line, Result, f"{folder / RESULTS}, line {number},")
            except UsageError:
                if line.endswith(b"\n"):
                    raise


def _finding_folders(folder: Path) -> list[Path]:
    folders = [path.parent for path in folder.glob("findings/*/finding.json")]
    return sorted(folders, key=lambda path: (len(path.name), path.name))


def _read_finding(folder: Path) -> Finding:
    path = folder / "finding.json"
    return formats.decoded(formats.read_text(path), Finding, path)


def read_run(folder: Path) -> Report:
    summary, results, findings = read_run_lazily(folder)
    report = Report(summary, folder)
    for result in results:
        report.add(result)
    report.findings = findings
    return report


def read_run_lazily(folder: Path) -> tuple[Summary, Iterator[Result], list[Finding]]:
    findings = [_read_finding(each) for each in _finding_folders(folder)]
    return read_summary(folder), read_results(folder), findings


def reopen(folder: Path, wanted: Summary) -> RunWriter:
    """Continues a run that was stopped, on the same backend with the same waivers."""
    report = read_run(folder)
    before, now = (
        asdict(each.environment) | {"waivers": each.waivers, "strict": each.strict}
        for each in (report.summary, wanted)
    )
    if changed := [f"{k} was {before[k]}, and is {now[k]}" for k in now if before[k] != now[k]]:
        raise UsageError(f"cannot resume {folder}: {'; '.join(changed)}")
    report.summary.complete, report.summary.plan = False, wanted.plan
    writer = RunWriter(folder, report.summary, report)
    with (folder / RESULTS).open("r+b") as results:
        results.truncate(sum(len(line) for line in results if line.endswith(b"\n")))
    # Failures that were not shrunk are looked into again. They are the last findings.
    writer.report = read_run(folder)
    writer.report.summary = report.summary
    writer.report.findings = [finding for finding in report.findings if finding.shrunk]
    for unfinished in _finding_folders(folder)[len(writer.report.findings) :]:
        shutil.rmtree(unfinished)
    return writer
