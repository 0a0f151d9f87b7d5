"""A run's results, counted in the ways that the reports need."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from shardcheck_oracles.coverage import Use
from shardcheck_oracles.outcome import FAILURES, Retry, Verdict, gist
from shardcheck_oracles.run import NOT_CLAIMED, Conclusion, Finding, Result, Summary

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
        self.conclusion = Conclusion(3, "the run has no verdict yet")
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
        self.refused: list[Result] = []
        self.retries: Counter[Retry] = Counter()
        self.on_explicit_axes = self.retried = 0
        self.worse: Counts = Counter()
        """Than in the baseline."""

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
        elif verdict == "unsupported":
            self.refused.append(result)
        else:
            self.reasons[verdict, gist(outcome.detail)] += 1
        if verdict != "unsupported":  # A retry that is refused too counts as that refusal.
            self._add_retries(result)
        if result.change == "worse":
            self.worse[verdict] += 1
        if outcome.failed:
            self.failures[result.id] = result
        if outcome.note:
            self.notes[outcome.note] = None
        if result.route:
            law = self.laws[result.topic, result.route]
            law.counts[verdict] += 1
            if verdict == "pass":
                law.witnesses[tuple("+".join(w.ops) or "none" for w in outcome.witnesses)] += 1

    def _add_retries(self, result: Result) -> None:
        retries = {retry for witness in result.outcome.witnesses for retry in witness.retries}
        one_of_each_kind = {(each.op, gist(each.refusal)): each for each in retries}
        self.retries.update(one_of_each_kind.values())
        if result.case.mesh.named("explicit"):
            self.on_explicit_axes += 1
            self.retried += bool(retries)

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

    @property
    def status(self) -> int:
        return self.conclusion.status


def judged(counts: Counts) -> int:
    return counts["pass"] + sum(counts[verdict] for verdict in FAILURES)


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
