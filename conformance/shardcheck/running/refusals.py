"""Tells the refusals that are expected of a backend from those that leave a run unproved."""

import re
from collections import Counter

from shardcheck.platforms import kinds
from shardcheck.platforms.refusals import LISTED
from shardcheck.triage.catalogue.matching import is_such_a_step
from shardcheck.triage.catalogue.sites import sites
from shardcheck_oracles.case import Case
from shardcheck_oracles.outcome import Outcome, Retry, gist
from shardcheck_oracles.run import Environment, Refusals
from shardcheck_reports.report import Report


def listed_as(case: Case, outcome: Outcome, environment: Environment) -> str | None:
    platform = kinds.platform_of(environment).name
    for name, listed in LISTED.items():
        if (
            not listed.retried
            and re.match(listed.message, outcome.detail, re.DOTALL)
            and platform in (listed.platforms or (platform,))
            and any(is_such_a_step(site, listed.ops, listed.step) for site in sites(case))
        ):
            return name
    return None


def _retry_listed_as(retry: Retry) -> str | None:
    for name, listed in LISTED.items():
        is_for_op = retry.op in (listed.retried_ops or (retry.op,))
        if listed.retried and is_for_op and re.match(listed.message, retry.refusal):
            return name
    return None


def tally(report: Report) -> tuple[Refusals, ...]:
    """A row for each listed refusal that was met, and for each message of another."""
    counts: Counter[tuple[str | None, str, bool]] = Counter()
    examples: dict[str, str] = {}

    def count(name: str | None, message: str, cases: int, *, retried: bool) -> None:
        shown = examples.setdefault(name, message) if name else message
        counts[name, shown, retried] += cases

    for result in report.refused:
        name = listed_as(result.case, result.outcome, report.summary.environment)
        if result.change == "no worse":
            name = name or "as in the baseline"
        count(name, gist(result.outcome.detail), 1, retried=False)
    for retry, cases in report.retries.items():
        count(_retry_listed_as(retry), gist(retry.refusal), cases, retried=True)
    rows = (Refusals(name, text, n, retried) for (name, text, retried), n in counts.most_common())
    return tuple(sorted(rows, key=lambda row: row.listed_as is not None))
