"""A report for the terminal."""

import shlex

from tabulate import tabulate

from shardcheck_reports import tables
from shardcheck_reports.finding import finding_lines, title
from shardcheck_reports.markup import printable
from shardcheck_reports.report import Report, plural

_WIDEST_COLUMN = 72
_OUTCOMES = {0: "PASS", 1: "FAIL", 3: "UNPROVED"}


def table(shown: tables.Table) -> str:
    if not shown.rows:
        return ""
    cells = [[str(cell) for cell in row] for row in shown.rows]
    return printable(tabulate(cells, shown.headers, maxcolwidths=_WIDEST_COLUMN))


def header(report: Report) -> str:
    summary = report.summary
    seed = "" if summary.seed is None else f", seed {summary.seed}"
    devices = plural(summary.environment.devices, "device")
    return f"shardcheck {summary.command}: {summary.environment}, {devices}{seed}"


def progress(report: Report) -> str:
    new = sum(finding.is_new for finding in report.findings)
    screened = f", {report.summary.screened} screened" if report.summary.screened else ""
    findings = f"{new} new and {len(report.findings) - new} known findings"
    return f"{plural(report.counts.total(), 'case')}{screened}, {findings}"


def findings(report: Report) -> list[str]:
    """Known faults get a line each, unless they are what the run is about."""
    summary, blocks = report.summary, []
    known = tables.Table(["known fault", "verdict", "cases", "in", "folder"], [])
    for number, finding in enumerate(report.findings, 1):
        is_shown_whole = number - 1 in report.conclusion.failing or finding.exposure
        if finding.known and not is_shown_whole and report.counts.total() > 1:
            row = [finding.known, finding.verdict, len(finding.case_ids), title(finding)]
            known.rows.append([*row, f"findings/{number}"])
            continue
        path = shlex.quote(str(report.folder / "findings" / str(number) / "case.json"))
        lines = finding_lines(finding, summary.environment)
        blocks.append("\n".join([*lines, f"  replay  shardcheck replay {path}"]))
    return [table(known), *blocks]


def verdict(report: Report) -> str:
    status, reason, summary = report.status, report.conclusion.reason, report.summary
    screened = f" and {summary.screened} screened" if summary.screened else ""
    screened += f", with {summary.traced} only traced," if summary.traced else ""
    work = f"{plural(report.counts.total(), 'case')}{screened} in {summary.seconds:.0f} s"
    work += f" ({summary.drifted} failed in simulation alone)" if summary.drifted else ""
    stopped = "" if summary.complete else ", stopped early"
    return f"{_OUTCOMES[status]}: {reason}. {work}{stopped}. {summary.environment.caveat}".strip()


def body(report: Report) -> str:
    shown = [
        tables.suites(report),
        tables.laws(report),
        tables.reasons(report),
        tables.refusals(report),
    ]
    if report.summary.command not in ("replay", "check"):
        shown.append(tables.covered(report))
    shown += [tables.passes(report), tables.waivers(report), tables.fixed(report)]
    parts = [
        *map(table, shown),
        "\n".join([*report.summary.notes, *report.notes]),
        *findings(report),
        *(f"The harness failed on {failure}" for failure in report.harness_failures[:3]),
        table(tables.levels(report)),
        f"{verdict(report)} Results are in {report.folder}",
    ]
    return printable("\n" + "\n\n".join(filter(None, parts)))
