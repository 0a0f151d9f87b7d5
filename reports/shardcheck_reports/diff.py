"""What changed between two runs of the same cases."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from shardcheck_oracles.outcome import FAILURES, Verdict, gist, is_worse
from shardcheck_oracles.run import Conclusion, Finding, Result, Summary
from shardcheck_reports.finding import title
from shardcheck_reports.report import plural
from shardcheck_reports.tables import Table
from shardcheck_reports.text import table

Run = tuple[Summary, Iterable[Result], Sequence[Finding]]
_ROWS_SHOWN = 10


class Brief(NamedTuple):
    """What is compared of a result."""

    topic: str
    verdict: Verdict
    is_new: bool
    """Whether it is a failure that nothing excuses."""
    reason: str
    collectives: str
    moved: int
    memory: int


def _briefs(results: Iterable[Result], findings: Sequence[Finding]) -> dict[str, Brief]:
    causes = {
        name: finding.known or f"{title(finding)} (finding {number})"
        for number, finding in reversed(list(enumerate(findings, 1)))
        for name in finding.case_ids
    }
    excused = {name for each in findings if not each.is_new for name in each.case_ids}
    excused -= {name for each in findings if each.is_new for name in each.case_ids}
    briefs = {}
    for result in results:
        witnesses = result.outcome.witnesses
        listed = [each for witness in witnesses for each in witness.collectives]
        counts = sorted(Counter(each.op for each in listed).items())
        briefs[result.id] = Brief(
            f"{result.suite}/{result.topic}",
            result.verdict,
            result.outcome.failed and result.id not in excused,
            causes.get(result.id) or gist(result.outcome.detail),
            ", ".join(f"{count} {op}" for op, count in counts) or "none",
            sum(each.nbytes for each in listed),
            sum(witness.memory for witness in witnesses),
        )
    return briefs


class Diff:
    def __init__(self, before: Run, after: Run) -> None:
        self.environments = before[0].environment, after[0].environment
        self.is_finished = after[0].complete
        old, new = _briefs(*before[1:]), _briefs(*after[1:])
        self.shared = {name: (old[name], new[name]) for name in old if name in new}
        self.alone = len(old) - len(self.shared), len(new) - len(self.shared)
        self.changes: dict[str, dict[tuple[str, ...], list[str]]] = defaultdict(
            lambda: defaultdict(list)
        )
        for name, (a, b) in self.shared.items():
            if (a.verdict, a.is_new) != (b.verdict, b.is_new):
                cause = b.reason if b.verdict in FAILURES or a.verdict == "pass" else a.reason
                self.changes[_kind(a, b)][a.verdict, b.verdict, cause].append(name)

    @property
    def regressed(self) -> bool:
        return "broke" in self.changes or "no longer judged" in self.changes

    def _verdicts(self, kind: str) -> Table:
        groups = sorted(self.changes.get(kind, {}).items(), key=lambda item: -len(item[1]))
        rows: list[list[object]] = [
            [cause, f"{a} -> {b}", len(names), names[0]] for (a, b, cause), names in groups
        ]
        return Table([kind, "verdict", "cases", "for example"], rows)

    def _measure(self, label: str, field: str) -> list[str]:
        values: dict[str, Any] = {
            name: (a.topic, getattr(a, field), getattr(b, field))
            for name, (a, b) in self.shared.items()
            if a.verdict == b.verdict == "pass"
        }
        changed: list[list[Any]] = [
            [name, *row] for name, row in values.items() if row[1] != row[2]
        ]
        line = (
            f"{label}: changed in {len(changed)} of {plural(len(values), 'case')} that passed twice"
        )
        if field != "collectives":
            totals = (sum(row[place] for row in values.values()) for place in (1, 2))
            line += "; {:,} -> {:,} in all".format(*totals)
            changed.sort(key=lambda row: -abs(row[3] - row[2]))
        return [line, table(Table(["case", "topic", "A", "B"], changed[:_ROWS_SHOWN]))]

    def text(self, conclusion: Conclusion) -> str:
        kinds = ("broke", "fixed", "no longer judged", "changed")
        counts = {kind: sum(map(len, self.changes.get(kind, {}).values())) for kind in kinds}
        parts = [
            "A: {}\nB: {}\n".format(*self.environments)
            + f"{plural(len(self.shared), 'case')} in both, "
            + "{} only in A, {} only in B".format(*self.alone),
            "\n".join(dict.fromkeys(each.caveat for each in self.environments if each.caveat)),
            *(table(self._verdicts(kind)) for kind in kinds),
            *self._measure("collectives", "collectives"),
            *self._measure("bytes moved on each device", "moved"),
            *self._measure("planned memory in bytes", "memory"),
            f"{conclusion.reason}: "
            + ", ".join(f"{count} {kind}" for kind, count in counts.items()),
        ]
        return "\n\n".join(filter(None, parts))


def _kind(before: Brief, after: Brief) -> str:
    if is_worse(before.verdict, after.verdict) or (after.is_new and not before.is_new):
        return "broke" if after.verdict in FAILURES else "no longer judged"
    return "fixed" if before.verdict in FAILURES and after.verdict == "pass" else "changed"
