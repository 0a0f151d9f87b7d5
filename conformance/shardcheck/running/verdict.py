"""The one place that decides a run's verdict: it compares the plan with what was judged."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from shardcheck.running import levels, refusals
from shardcheck.storage import store
from shardcheck_oracles.case import IF
from shardcheck_oracles.outcome import FAILURES
from shardcheck_oracles.run import Conclusion, Finding, Plan
from shardcheck_oracles.scope import SUITES
from shardcheck_reports.diff import Diff
from shardcheck_reports.report import Report, judged, plural

PASSED, FAILED, UNPROVED = 0, 1, 3
WHOLE_MODULE = "whole"
"""The topic of a checked module in one piece. Each of its instructions is a case as well."""

_FEW_CASES = 8
"""Shares say little of fewer cases than this."""
_MOST_INCONCLUSIVE, _MOST_RETRIED = 0.5, 0.8
"""Stock JAX leaves at most 0.05 of a suite open, and retries 0.35 of the cases on explicit axes."""


def _fails(report: Report, finding: Finding, *, with_baseline: bool) -> bool:
    if finding.in_baseline and with_baseline:
        return False
    is_users_own = finding.case.suite not in SUITES and not finding.exposure
    got_worse = any(
        report.failures[name].change == "worse"
        for name in finding.case_ids
        if name in report.failures
    )
    return finding.is_new or report.summary.strict or is_users_own or got_worse


def _unfinished(report: Report, plan: Plan) -> Iterator[str]:
    if not report.summary.complete:
        yield "the run did not finish"
    if report.harness_failures:
        yield f"the harness failed on {plural(len(report.harness_failures), 'case')}"
    yield from plan.gaps
    short = {
        suite: missing
        for suite, planned in plan.cases.items()
        if (missing := planned - report.suites.get(suite, Counter()).total()) > 0
    }
    if short:
        planned = plural(sum(short.values()), "planned case")
        yield f"{planned} did not run ({', '.join(short)})"


def _unjudged(report: Report) -> Iterator[str]:
    if report.summary.environment.devices == 1:
        yield "nothing proved: on one device, no communication was tested"
    if not report.sharded_verdicts and not report.summary.screened:
        yield "nothing proved: no sharded case got a verdict"
    if lost := sum(count for verdict, count in report.worse.items() if verdict not in FAILURES):
        yield f"{plural(lost, 'case')} that passed in the baseline got no verdict"
    for suite, counts in report.suites.items():
        open_, tried = counts["inconclusive"], counts["inconclusive"] + judged(counts)
        if tried >= _FEW_CASES and open_ > _MOST_INCONCLUSIVE * tried:
            yield f"{open_} of the {tried} cases of {suite} are inconclusive"
    explicit = report.on_explicit_axes
    if explicit >= 4 * _FEW_CASES and report.retried > _MOST_RETRIED * explicit:
        yield f"JAX refused an op in {report.retried} of the {explicit} cases on explicit axes"
    for (suite, topic), counts in report.topics.items():
        is_extra = topic.startswith(WHOLE_MODULE) or IF in topic
        if suite not in SUITES and not is_extra and not judged(counts):
            yield f"no case of {topic} got a verdict"


def _passing_reason(findings: list[Finding]) -> str:
    kinds = Counter(
        "exposure" if each.exposure
        else "finding of the baseline" if each.in_baseline
        else "known or waived finding"
        for each in findings
    )  # fmt: skip
    return "; ".join(["nothing new failed", *(plural(n, kind) for kind, n in kinds.items())])


def _failing_reason(report: Report, failing: list[Finding]) -> str:
    if new := sum(finding.is_new for finding in failing):
        return plural(new, "new finding")
    counted = plural(len(failing), "known or waived finding")
    if report.summary.strict:
        return f"{counted}, and --strict"
    return f"{counted} in {'cases that got worse' if report.worse else 'your own program'}"


def conclusion(report: Report, *, with_baseline: bool = True) -> Conclusion:
    summary, findings = report.summary, report.all_findings()
    plan, refused = summary.plan or Plan(), refusals.tally(report)
    doubts = [*_unfinished(report, plan), *_unjudged(report)]
    reached = levels.results(report, is_sound=not doubts) if summary.command == "qualify" else ()
    if unexpected := sum(each.cases for each in refused if each.listed_as is None):
        doubts.append(f"{plural(unexpected, 'refusal')} that this backend is not expected to make")
    for each in reached:
        if each.level == plan.level and not each.state.startswith(levels.REACHED):
            doubts.append(f"the level {plan.level} is claimed, and was not reached")
    failing = {
        place: finding
        for place, finding in enumerate(findings)
        if _fails(report, finding, with_baseline=with_baseline)
    }
    if failing:
        status, reason = FAILED, _failing_reason(report, list(failing.values()))
    elif doubts:
        status, reason = UNPROVED, "; ".join(doubts)
    else:
        status, reason = PASSED, _passing_reason(findings)
    return Conclusion(status, reason, frozenset(failing), reached, refused)


def conclude(writer: store.RunWriter, *, complete: bool) -> Report:
    """Ends a run, and stores its verdict."""
    report = writer.finish(complete=complete)
    report.conclusion = conclusion(report)
    writer.save_summary(report.status)
    return report


def read_run(folder: Path) -> Report:
    """The verdict is made anew, and never taken from the summary."""
    report = store.read_run(folder)
    report.conclusion = conclusion(report)
    return report


def of_diff(diff: Diff) -> Conclusion:
    if diff.regressed:
        return Conclusion(FAILED, "REGRESSED")
    if not diff.is_finished:
        return Conclusion(UNPROVED, "UNPROVED, since B did not finish")
    if missing := diff.alone[0]:
        return Conclusion(UNPROVED, f"UNPROVED, since B lacks {plural(missing, 'case')} of A")
    return Conclusion(PASSED, "NO REGRESSION")
