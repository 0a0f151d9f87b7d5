"""The tables of a report, as rows that any format can show."""

from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from shardcheck_oracles import coverage
from shardcheck_oracles.compiling import COLLECTIVE_PASSES
from shardcheck_oracles.laws import LAWS, ROUTES
from shardcheck_oracles.outcome import VERDICTS
from shardcheck_oracles.run import NOT_CLAIMED
from shardcheck_oracles.tensor import DTYPES
from shardcheck_reports.report import LawRecord, Report, judged, plural

_REASONS_SHOWN = 6


class Table(NamedTuple):
    headers: list[str]
    rows: list[list[object]]


def suites(report: Report) -> Table:
    verdicts = [verdict for verdict in VERDICTS if report.counts[verdict]]
    named = [*report.suites.items(), *[("total", report.counts)] * (len(report.suites) > 1)]
    rows = [[name, *(counts[verdict] for verdict in verdicts)] for name, counts in named]
    return Table(["suite", *verdicts], rows)


def witnessed(record: LawRecord) -> str:
    return " = ".join(record.witnesses.most_common(1)[0][0]) if record.witnesses else ""


def laws(report: Report) -> Table:
    def cell(record: LawRecord | None) -> str:
        return f"{record.counts['pass']}/{record.counts.total()}" if record else "-"

    rows: list[list[object]] = []
    for name in LAWS:
        records = [report.laws.get((name, route)) for route in ROUTES]
        if any(records):
            shown = next(
                (witnessed(record) for record in records if record and record.witnesses), ""
            )
            rows.append([name, *map(cell, records), shown])
    return Table(["law (passed/run)", *ROUTES, "compiled to"], rows)


def covered(report: Report) -> Table:
    """Only cases that got a verdict count."""
    uses = [use for use, counts in report.uses.items() if judged(counts)]
    dimensions: dict[str, tuple[Collection[str], Collection[str]]] = {
        "ops": ({use.op for use in uses}, coverage.all_op_names()),
        "splits": ({use.split for use in uses}, coverage.SPLITS),
        "dtypes": ({use.dtype for use in uses}, DTYPES),
        "modes": ({use.mode for use in uses}, coverage.MODES),
        "collectives": (set(report.collectives), coverage.COLLECTIVES),
        "partitioners": (set(report.partitioners), ("shardy", "gspmd")),
    }
    rows: list[list[object]] = []
    for name, (seen, everything) in dimensions.items():
        missing = [each for each in everything if each not in seen]
        rows.append(
            [name, f"{len(everything) - len(missing)}/{len(everything)}", " ".join(missing)]
        )
    return Table(["coverage", "tested", "not tested"], rows)


def passes(report: Report) -> Table:
    """The GPU compiler's collective passes. A hunt counts a pack of cases as one module."""
    changes = report.passes + Counter(report.summary.screened_passes)
    rows: list[list[object]] = [
        [name, changes[name]] for name in COLLECTIVE_PASSES if changes[name]
    ]
    idle = [name for name in COLLECTIVE_PASSES if not changes[name]]
    if idle and (rows or report.summary.environment.target):
        rows.append([f"never changed one: {', '.join(idle)}", 0])
    return Table(["collective pass", "modules changed"], rows)


def reasons(report: Report) -> Table:
    common = Counter(report.reasons).most_common(_REASONS_SHOWN)
    return Table(["not judged", "cases", "reason"], [[v, n, why] for (v, why), n in common])


def refusals(report: Report) -> Table:
    rows: list[list[object]] = [
        [
            each.listed_as or "NOT EXPECTED",
            each.cases,
            "ran on automatic axes" if each.retried else "not judged",
            each.message,
        ]
        for each in report.conclusion.refusals
    ]
    return Table(["refusal", "cases", "so it", "message"], rows)


def levels(report: Report) -> Table:
    headers = ["level", "verdict", "cases passed", "new findings", "known", "waived"]
    return Table(
        [*headers, NOT_CLAIMED, "not judged"], [list(each) for each in report.conclusion.levels]
    )


def fixed(report: Report) -> Table:
    return Table(["fixed: its reproducer passes here"], [[name] for name in report.summary.fixed])


def waivers(report: Report) -> Table:
    rows: list[list[object]] = []
    for waiver in report.summary.waivers:
        cases = sum(len(each.case_ids) for each in report.findings if each.waiver == waiver.id)
        state = f"covers {plural(cases, 'case')}" if cases else "STALE: it covers nothing"
        rows.append([waiver.id, state, waiver.reason, waiver.bug])
    return Table(["waiver", "state", "reason", "bug"], rows)


def everything(report: Report) -> dict[str, Table]:
    makers = (levels, waivers, suites, laws, covered, passes, reasons, refusals, fixed)
    return {make.__name__: make(report) for make in makers}
