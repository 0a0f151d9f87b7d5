"""A run's results, counted in the ways that the reports need."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from shardcheck_oracles.coverage import Use
from shardcheck_oracles.outcome import Verdict, gist
from shardcheck_oracles.run import NOT_CLAIMED, Finding, Result, Summary

Counts = Counter[Verdict]


class LawRecord:
    def __init__(self) -> None:
        self.counts: Counts = Counter()
        self.witnesses: Counter[tuple[str, ...]] = Counter()
        """The collectives of each side, over the cases that passed."""


class Report:
    """Its size follows the number of failures and of kinds of case, not the number of cases."""

    def __init__(self, summary: Summary, folder: Path) -> None:
        self.summary, self.folder = summary, folder
        self.findings: list[Finding] = []
        self.counts: Counts = Counter()
        self.suites: dict[str, Counts] = defaultdict(Counter)
        self.laws: dict[tuple[str, str], LawRecord] = defaultdict(LawRecord)
        self.uses: dict[Use, Counts] = defaultdict(Counter)
        self.meshes: dict[tuple[str, str], Counts] = defaultdict(Counter)
        self.collectives: Counter[str] = Counter()
        self.partitioners: Counter[str] = Counter()
        self.reasons: Counter[tuple[Verdict, str]] = Counter()
        self.notes: dict[str, None] = {}
        self.failures: dict[str, Result] = {}
        self.harness_failures: list[str] = []
        self.topics: dict[tuple[str, str], Counts] = defaultdict(Counter)
        self.unclaimed: Counter[str] = Counter()
        self.passes: Counter[str] = Counter()
        self.sharded_verdicts = 0

    def add(self, result: Result) -> None:
        outcome, verdict = result.outcome, result.verdict
        self.counts[verdict] += 1
        self.suites[result.suite][verdict] += 1
        self.topics[result.suite, result.topic][verdict] += 1
        for use in result.uses:
            self.uses[use][verdict] += 1
        for op in {use.op for use in result.uses}:
            self.meshes[op, result.mesh][verdict] += 1
        if verdict == "pass" or outcome.failed:
            self.sharded_verdicts += outcome.sharded
            self.collectives.update({op for each in outcome.witnesses for op in each.ops})
            self.passes.update({name for each in outcome.witnesses for name in each.passes})
            self.partitioners.update({w.partitioner for w in outcome.witnesses if w.partitioner})
        elif outcome.harness_failed:
            self.harness_failures.append(f"case {result.id}: {outcome.detail}")
        elif outcome.detail.startswith(NOT_CLAIMED):
            self.unclaimed[result.suite] += 1
            self.reasons[verdict, outcome.detail] += 1
        else:
            self.reasons[verdict, gist(outcome.detail)] += 1
        if outcome.failed:
            self.failures[result.id] = result
        if outcome.note:
            self.notes[outcome.note] = None
        if result.route:
            law = self.laws[result.topic, result.route]
            law.counts[verdict] += 1
            if verdict == "pass":
                law.witnesses[tuple("+".join(w.ops) or "none" for w in outcome.witnesses)] += 1

    def unexplained(self) -> Iterator[Finding]:
        """The failures that no finding covers, because the run was stopped during triage."""
        covered = {name for finding in self.findings for name in finding.case_ids}
        for name, result in self.failures.items():
            if name not in covered:
                ops = tuple(result.case.program.op_names())
                yield Finding(
                    result.verdict, None, ops, result.case, result.outcome, (name,), shrunk=False
                )

    def all_findings(self) -> list[Finding]:
        return [*self.findings, *self.unexplained()]

    def suite_of(self, finding: Finding, case_id: str) -> str:
        return self.failures[case_id].suite if case_id in self.failures else finding.case.suite

    def conclusion(self) -> tuple[int, str]:
        """The exit status, and the reason for it."""
        findings = self.all_findings()
        new = sum(finding.is_new for finding in findings)
        if new:
            return 1, f"{plural(new, 'new finding')}"
        if findings and self.summary.strict:
            return 1, f"{plural(len(findings), 'known or waived finding')}, and --strict"
        if self.harness_failures:
            return 3, f"the harness failed on {plural(len(self.harness_failures), 'case')}"
        if self.summary.environment.devices == 1:
            return 3, "nothing proved: on one device, no communication was tested"
        if not self.sharded_verdicts and not (
            self.summary.command == "hunt" and self.summary.screened
        ):
            return 3, "nothing proved: no sharded case got a verdict"
        return 0, "nothing new failed" + (
            f"; {plural(len(findings), 'known or waived finding')}" if findings else ""
        )

    @property
    def status(self) -> int:
        return self.conclusion()[0]


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
