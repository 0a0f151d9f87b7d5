"""Follows one failing case down to its causes."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from shardcheck.checker import Checker
from shardcheck.errors import HarnessError
from shardcheck.triage import blame, catalogue
from shardcheck.triage.cuts import Cuts
from shardcheck.triage.known_faults import KnownFault
from shardcheck.triage.shrink import Shrinker, is_valid
from shardcheck.worker import WorkerLostError
from shardcheck_oracles.case import Case
from shardcheck_oracles.outcome import Outcome
from shardcheck_oracles.rewrite import renumbered
from shardcheck_oracles.run import Finding, Trial

SHRINK_SECONDS = 16.0
_HANG_SECONDS = 3.0
_CAUSES_PER_CASE = 6
_WELL_ATTESTED = 3
_FLAKY_REPEATS = 20


class Investigation:
    """`on_builtin_cpu` runs a case there, and `seen` gives the findings so far."""

    def __init__(
        self,
        checker: Checker,
        on_builtin_cpu: Callable[[Case], Outcome | None],
        seen: Callable[[], Sequence[Finding]],
        *,
        polish_known: bool,
    ) -> None:
        self.checker, self.environment = checker, checker.environment
        self.on_builtin_cpu, self.seen = on_builtin_cpu, seen
        self.polish_known = polish_known

    def findings(self, case: Case, outcome: Outcome) -> Iterator[Finding]:
        """After each known fault, the rest of the program is run, so that it can hide nothing."""
        origin = (case.id,)
        for _ in range(_CAUSES_PER_CASE):
            if repeat := self._repeat_of_new_finding(case, outcome):
                yield replace(repeat, case_ids=origin)
                return
            finding, culprits = self._explain(case, outcome)
            yield replace(finding, case_ids=origin)
            rest = self._rest(case, culprits) if finding.known else None
            if rest is None or not (outcome := self.attempt(rest)).failed:
                return
            case = rest

    def attempt(self, case: Case, timeout: float | None = None) -> Outcome:
        return self.checker.judged(case, timeout=timeout)

    @staticmethod
    def _rest(case: Case, culprits: set[int]) -> Case | None:
        if case.law:
            return None
        rest = Cuts(case).without(culprits)
        return rest if rest.program.steps and rest != case and is_valid(rest) else None

    def _repeat_of_new_finding(self, case: Case, outcome: Outcome) -> Finding | None:
        """A backend that breaks a common op fails many cases, which need not all be shrunk."""
        names = set(case.program.op_names())
        for finding in self.seen():
            attested = finding.is_new and len(finding.case_ids) >= _WELL_ATTESTED and finding.shrunk
            if attested and finding.outcome.symptom == outcome.symptom and names >= set(finding.ops):
                steps = [step for step in case.program.walk() if step.op.name in finding.ops]
                rest = self._rest(case, {value for step in steps for value in step.results})
                if rest is None or not self.attempt(rest).failed:
                    return finding
        return None

    def _explain(self, case: Case, outcome: Outcome) -> tuple[Finding, set[int]]:
        started = time.monotonic()
        limit = min(_HANG_SECONDS, self.checker.worker.options.timeout)
        timeout = limit if outcome.verdict == "timeout" else None
        shrinker = Shrinker(case, outcome, lambda c: self.attempt(c, timeout), started + SHRINK_SECONDS)
        suspects = {v for _, values in catalogue.matches(case, outcome, self.environment) for v in values}
        shrinker.drop_steps(lambda step: step.results[0] in suspects)
        fault, culprits = self._known(shrinker.case, shrinker.outcome)
        if not (fault or shrinker.reproduced or self.attempt(case, timeout).failed):
            return self._flaky(case, outcome, timeout), set()
        finding = self._finding(shrinker, fault)
        earlier = next((each for each in self.seen() if each.cause == finding.cause), None)
        if earlier:
            return (finding if len(finding.ops) < len(earlier.ops) else earlier), culprits
        if fault is None or self.polish_known:
            fitting = self._fitting(shrinker.case, shrinker.outcome)
            # A shrunk case must not drift from a new fault to a known one, or the other way.
            shrinker.acceptable = lambda *candidate: self._fitting(*candidate)[:1] == fitting[:1]
            shrinker.simplify()
        return replace(
            self._blamed(self._finding(shrinker, fault)), shrink_seconds=time.monotonic() - started
        ), culprits

    def _flaky(self, case: Case, outcome: Outcome, timeout: float | None) -> Finding:
        repeated = replace(case, repeats=_FLAKY_REPEATS)
        again = self.attempt(repeated) if timeout is None else outcome
        recurs = again.failed and timeout is None
        case, outcome = (repeated, again) if recurs else (case, outcome)
        ops = tuple(case.program.op_names())
        return Finding(outcome.verdict, None, ops, case, outcome, (), recurs=recurs)

    def _fitting(self, case: Case, outcome: Outcome) -> list[str]:
        return [fault.id for fault, _ in catalogue.matches(case, outcome, self.environment)]

    def _known(self, case: Case, outcome: Outcome) -> tuple[KnownFault | None, set[int]]:
        for fault, culprits in catalogue.matches(case, outcome, self.environment):
            by_value = outcome.verdict == "mismatch" and not fault.unsharded_too
            if by_value and self._unsharded(case) == "wrong":
                continue
            if self._builtin_cpu(case, outcome) == "wrong":
                return fault, culprits
        return None, set()

    def _unsharded(self, case: Case) -> Trial:
        alone = blame.unsharded(case)
        return blame.trial(alone and self.attempt(alone, _HANG_SECONDS * 2))

    def _builtin_cpu(self, case: Case, outcome: Outcome) -> Trial:
        return blame.trial(outcome if self.environment.builtin_cpu else self.on_builtin_cpu(case))

    @staticmethod
    def _finding(shrinker: Shrinker, fault: KnownFault | None) -> Finding:
        case, outcome = renumbered(shrinker.case), shrinker.outcome
        ops = tuple(case.program.op_names())
        title = fault.title if fault else ""
        return Finding(outcome.verdict, fault and fault.id, ops, case, outcome, (), explanation=title)

    def _blamed(self, finding: Finding) -> Finding:
        return replace(
            finding,
            unsharded=self._unsharded(finding.case),
            builtin_cpu=self._builtin_cpu(finding.case, finding.outcome),
        )

    def texts(self, finding: Finding) -> dict[str, str]:
        """What the compiler was given and what it made, as far as it got."""
        if finding.verdict in ("mismatch", "error") and not finding.simulated:
            return self.checker.observe(finding.case, texts=True).texts
        texts: dict[str, str] = {}
        with contextlib.suppress(WorkerLostError, HarnessError):
            request = ("execute.lowered_texts", finding.case, self.environment)
            texts = self.checker.worker.call(*request, timeout=_HANG_SECONDS * 2)
        return texts
