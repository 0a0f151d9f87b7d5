"""The tables of a report, as rows that any format can show."""

from collections import Counter
from typing import NamedTuple

from shardcheck_oracles import coverage
from shardcheck_oracles.laws import LAWS, ROUTES
from shardcheck_oracles.outcome import FAILURES, VERDICTS
from shardcheck_oracles.tensor import DTYPES
from shardcheck_reports.report import Counts, LawRecord, Report

_REASONS_SHOWN = 6


class Table(NamedTuple):
    headers: list[str]
    rows: list[list[object]]


def judged(counts: Counts) -> int:
    return counts["pass"] + sum(counts[verdict] for verdict in FAILURES)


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
            shown = next((witnessed(record) for record in records if record and record.witnesses), "")
            rows.append([name, *map(cell, records), shown])
    return Table(["law (passed/run)", *ROUTES, "compiled to"], rows)


def covered(report: Report) -> Table:
    """Only cases that got a verdict count."""
    uses = [use for use, counts in report.uses.items() if judged(counts)]
    moves = ("all_gather", "all_reduce", "all_to_all", "collective_permute", "reduce_scatter")
    dimensions = {
        "ops": ({use.op for use in uses}, coverage.all_op_names()),
        "splits": ({use.split for use in uses}, coverage.SPLITS),
        "dtypes": ({use.dtype for use in uses}, DTYPES),
        "modes": ({use.mode for use in uses}, coverage.MODES),
        "collectives": (set(report.collectives), (*moves, "collective_broadcast", "ragged_all_to_all")),
        "partitioners": (set(report.partitioners), ("shardy", "gspmd")),
    }
    rows: list[list[object]] = []
    for name, (seen, everything) in dimensions.items():
        missing = [each for each in everything if each not in seen]
        rows.append([name, f"{len(everything) - len(missing)}/{len(everything)}", " ".join(missing)])
    return Table(["coverage", "tested", "not tested"], rows)


def reasons(report: Report) -> Table:
    common = Counter(report.reasons).most_common(_REASONS_SHOWN)
    return Table(["not judged", "cases", "reason"], [[v, n, why] for (v, why), n in common])
