"""Which levels a qualification reached."""

from collections import Counter

from shardcheck.running import refusals
from shardcheck_oracles.run import LEVELS, NOT_CLAIMED, Level, LevelResult
from shardcheck_reports.report import Counts, Report, judged, plural

REACHED = "reached"
REQUIRED_OPS: dict[Level, tuple[str, ...]] = {
    "placement": ("device_put",),
    "collectives": (
        "all_reduce", "all_gather", "reduce_scatter", "all_to_all", "collective_permute",
    ),
    "programs": (
        "add", "multiply", "compare", "select", "convert", "broadcast_in_dim", "reshape",
        "transpose", "slice", "concatenate", "pad", "dynamic_slice", "dynamic_update_slice",
        "gather", "scatter", "reduce", "dot_general", "while",
    ),
    "transforms": ("grad", "jvp", "vmap", "remat"),
}  # fmt: skip
"""No profile can disclaim these, and still reach the level."""


def _shortfall(report: Report, level: Level, counts: Counts) -> str | None:
    """Why the level was not reached, though nothing in it failed."""
    suites, summary = LEVELS[level], report.summary
    unclaimed = sum(report.unclaimed[suite] for suite in suites)
    if not counts["pass"]:
        return NOT_CLAIMED if unclaimed and unclaimed == counts.total() else "unproved"
    refused = (each for each in report.refused if each.suite in suites)
    if any(
        refusals.listed_as(each.case, each.outcome, summary.environment) is None for each in refused
    ):
        return "unproved: cases were refused"
    passed = {use.op for use, verdicts in report.uses.items() if verdicts["pass"]}
    if missing := [op for op in REQUIRED_OPS[level] if op not in passed]:
        return f"incomplete: no pass of {', '.join(missing)}"
    return None


def results(report: Report, *, is_sound: bool) -> tuple[LevelResult, ...]:
    """`is_sound` is False where the run as a whole proves too little."""
    rows: list[LevelResult] = []
    findings = report.all_findings()
    for level, suites in LEVELS.items():
        counts: Counts = sum((report.suites.get(suite, Counter()) for suite in suites), Counter())
        own = [
            f for f in findings if any(report.suite_of(f, name) in suites for name in f.case_ids)
        ]
        new = sum(finding.is_new or report.summary.strict for finding in own)
        known, waived = sum(bool(f.known) for f in own), sum(bool(f.waiver) for f in own)
        unclaimed = sum(report.unclaimed[suite] for suite in suites)
        if new:
            state = "failed"
        elif shortfall := _shortfall(report, level, counts):
            state = shortfall
        elif not is_sound:
            state = "unproved"
        elif not all(row.state.startswith(REACHED) for row in rows):
            state = "passed, but not the levels below"
        else:
            state = f"{REACHED}, with {plural(waived, 'waived finding')}" if waived else REACHED
        unjudged = counts.total() - judged(counts) - unclaimed
        rows.append(
            LevelResult(level, state, counts["pass"], new, known, waived, unclaimed, unjudged)
        )
    return tuple(rows)
