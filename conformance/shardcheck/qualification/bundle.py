"""A bundle is a run of a must-pass list, with a manifest that `verify` checks it against."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec import Struct

from shardcheck.backends.profile import Claims, covers
from shardcheck.errors import UsageError
from shardcheck.qualification import mustpass
from shardcheck.storage import formats, store
from shardcheck.triage.catalogue import matching
from shardcheck.triage.catalogue.entries import ENTRIES
from shardcheck_oracles.case import Case
from shardcheck_oracles.rewrite import on_one_device
from shardcheck_oracles.run import FORMAT, NOT_CLAIMED, Environment, Finding, Plan, Summary
from shardcheck_reports import documents
from shardcheck_reports.report import Report

MANIFEST = "manifest.json"
_EXAMPLES = 3


class Manifest(Struct, kw_only=True):
    """It leaves out how the profile starts the backend, which may hold secrets."""

    format: int = FORMAT
    list_version: int
    list_sha256: str
    tier: int
    profile: str | None
    claims: Claims | None
    files: dict[str, str] = {}
    """The SHA-256 of every other file, once the run has finished."""


def required_cases(manifest: Manifest, environment: Environment) -> list[Case]:
    cases = mustpass.load(manifest.list_version).for_tier(manifest.tier)
    if environment.devices == 1:
        cases = [folded for case in cases if (folded := on_one_device(case))]
    return list({case.id: case for case in cases}.values())


def plan(manifest: Manifest, required: Sequence[Case]) -> Plan:
    claims = manifest.claims or Claims()
    return Plan(dict(Counter(case.suite for case in required)), level=claims.level)


def write_manifest(folder: Path, manifest: Manifest) -> None:
    formats.write_atomically(folder / MANIFEST, formats.pretty(manifest))


def read_manifest(folder: Path) -> Manifest:
    if not (folder / MANIFEST).is_file():
        raise UsageError(f"{folder} is not a bundle: it has no {MANIFEST}")
    return formats.versioned(formats.read_text(folder / MANIFEST), Manifest, folder / MANIFEST)


def _checksums(folder: Path) -> dict[str, str]:
    sums = {}
    for path in sorted(folder.rglob("*")):
        if path.is_file() and path != folder / MANIFEST:
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256")
            sums[path.relative_to(folder).as_posix()] = digest.hexdigest()
    return sums


def seal(report: Report, manifest: Manifest) -> None:
    for kind in documents.FORMATS.values():
        if kind.file_name:
            formats.write_atomically(report.folder / kind.file_name, kind.render(report))
    manifest.files = _checksums(report.folder)
    write_manifest(report.folder, manifest)


def _some(problem: str, names: list[str]) -> list[str]:
    listed = ", ".join(names[:_EXAMPLES]) + ", ..." * (len(names) > _EXAMPLES)
    return [f"{problem} ({len(names)}): {listed}"] if names else []


def altered_files(folder: Path, manifest: Manifest) -> list[str]:
    if not manifest.files:
        return ["the run did not finish; continue it with qualify --resume"]
    found = _checksums(folder)
    names = sorted({*found, *manifest.files})
    changed = [name for name in names if found.get(name) != manifest.files.get(name)]
    return _some("files that were changed, added or removed", changed)


def _result_problems(folder: Path, manifest: Manifest, report: Report) -> Iterator[str]:
    required = {case.id for case in required_cases(manifest, report.summary.environment)}
    seen: Counter[str] = Counter()
    odd = []
    for result in store.read_results(folder):
        seen[result.id] += 1
        case, outcome = result.case, result.outcome
        unclaimed = manifest.claims.missing(case) if manifest.claims else None
        if (
            (result.id, result.suite, result.verdict) != (case.id, case.suite, outcome.verdict)
            or bool(unclaimed) != outcome.detail.startswith(NOT_CLAIMED)
            or (result.verdict == "pass" and (outcome.detail or outcome.mismatch))
            or (result.verdict == "pass" and len(outcome.witnesses) != len(case.sides))
        ):
            odd.append(result.id)
    yield from _some("cases of the list that have no result", sorted(required - set(seen)))
    yield from _some("results that are not of the list", sorted(set(seen) - required))
    yield from _some("cases with several results", [name for name, n in seen.items() if n > 1])
    yield from _some("results that contradict themselves or the claims", odd)


def _fits_its_entry(finding: Finding, summary: Summary) -> bool:
    """What can be told without running anything. A run with no plan had broader entries."""
    entry = ENTRIES.get(finding.known or "")
    if entry is None or "wrong" not in (finding.builtin_cpu, finding.stock_gpu):
        return False
    if summary.plan is None:
        return entry.shows_as(finding.outcome)
    showing = matching.showing_as(finding.outcome, [entry])
    return any(matching.suspicions(showing, finding.case, summary.environment))


def _finding_problems(report: Report) -> Iterator[str]:
    summary = report.summary
    named = {name for finding in report.findings for name in finding.case_ids}
    yield from _some("failures without a finding", sorted(set(report.failures) - named))
    yield from _some("findings' cases that did not fail", sorted(named - set(report.failures)))
    for number, finding in enumerate(report.findings, 1):
        waivers = [waiver.id for waiver in summary.waivers if covers(waiver, finding)]
        if finding.waiver and finding.waiver not in waivers:
            yield f"finding {number} is not covered by the waiver that it names"
        if finding.known and not _fits_its_entry(finding, summary):
            yield f"finding {number} is not the known fault that it names"


def inconsistencies(folder: Path, manifest: Manifest, report: Report) -> list[str]:
    summary = report.summary
    checks = {
        "the list is not the one that this shardcheck ships": (
            manifest.list_sha256 == mustpass.load(manifest.list_version).sha256
        ),
        "the tier does not fit the devices": (
            manifest.tier == mustpass.tier_for(summary.environment.devices)
        ),
        "the summary's counts differ from the results": summary.counts == dict(report.counts),
        "the summary's findings differ from the stored ones": (
            summary.findings == store.finding_entries(report.findings)
        ),
        # A run with no plan was judged by rules that have since become stricter.
        "the summary's status does not follow from the results": (
            summary.status == report.status or (summary.plan is None and summary.status == 0)
        ),
    }
    problems = [problem for problem, fine in checks.items() if not fine]
    return [*_result_problems(folder, manifest, report), *_finding_problems(report), *problems]
