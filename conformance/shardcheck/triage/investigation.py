"""Follows one failing case down to its causes."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from msgspec.structs import replace

from shardcheck.simulation.limits import can_screen
from shardcheck.triage import catalogue
from shardcheck.triage.bench import Bench
from shardcheck.triage.fault import KnownFault
from shardcheck.triage.shrinking.cuts import Cuts
from shardcheck.triage.shrinking.shrink import Shrinker, is_valid
from shardcheck_oracles.case import Case
from shardcheck_oracles.compiling import COLLECTIVE_PASSES
from shardcheck_oracles.outcome import Outcome
from shardcheck_oracles.rewrite import renumbered
from shardcheck_oracles.run import Finding

_HANG_SECONDS = 2.5
_CAUSES_PER_CASE = 6
_WELL_ATTESTED = 3
_FLAKY_REPEATS = 20

Suspicion = tuple[KnownFault, set[int]]


class Investigation:
    """`seen` gives the run's findings so far."""

    def __init__(
        self, bench: Bench, seen: Callable[[], Sequence[Finding]], *, polish_known: bool
    ) -> None:
        self.bench, self.seen, self.polish_known = bench, seen, polish_known

    def findings(self, case: Case, outcome: Outcome) -> Iterator[Finding]:
        """After each known fault, the rest of the program is run, so that it can hide nothing."""
        for _ in range(_CAUSES_PER_CASE):
            if not (found := self._repeat(case, outcome) or self._explain(case, outcome)):
                return
            finding, suspicion = found
            yield finding
            rest = remains(case, *suspicion) if suspicion else None
            if rest is None or not (outcome := self.bench.run_remains(rest)).failed:
                return
            case = rest

    def _suspicions(self, case: Case, outcome: Outcome) -> list[Suspicion]:
        return list(catalogue.matches(case, outcome, self.bench.environment))

    def _repeat(self, case: Case, outcome: Outcome) -> tuple[Finding, Suspicion | None] | None:
        """An earlier finding that explains this case without shrinking it."""
        seen = self.seen()
        known = {finding.known: finding for finding in seen if finding.verdict == outcome.verdict}
        fitting = [each for each in self._suspicions(case, outcome) if each[0].id in known]
        # A wrong value, or a bare signal, says too little about its cause.
        telling = outcome.verdict in ("error", "crash") and not outcome.detail.startswith("killed")
        telling |= outcome.compiler_pass in COLLECTIVE_PASSES
        fitting = [(fault, steps) for fault, steps in fitting if fault.distinctive or telling]
        for fault, culprits in sorted(fitting, key=lambda each: not each[0].distinctive):
            if self.bench.stock_has(fault, case, outcome):
                if fault.distinctive:
                    return known[fault.id], (fault, culprits)
                if self._is_cured(case, fault, culprits):
                    return known[fault.id], None
        names = set(case.program.op_names())
        for finding in seen:
            # A backend that breaks a common op fails many cases.
            attested = (
                not finding.known and len(finding.case_ids) >= _WELL_ATTESTED and finding.shrunk
            )
            if (
                attested
                and finding.outcome.symptom == outcome.symptom
                and names >= set(finding.ops)
            ):
                steps = [step for step in case.program.walk() if step.op.name in finding.ops]
                if steps and self._is_cured(case, None, {v for s in steps for v in s.results}):
                    return finding, None
        return None

    def _is_cured(self, case: Case, fault: KnownFault | None, culprits: set[int]) -> bool:
        """Whether nothing fails once these steps are gone."""
        rest = remains(case, fault, culprits)
        if rest is None:
            return not fault
        return not self.bench.run_remains(rest).failed

    def _explain(self, case: Case, outcome: Outcome) -> tuple[Finding, Suspicion | None] | None:
        """Shrinks in simulation where the failure shows there, if the backend then agrees.

        Gives nothing if only the simulator has seen the failure, and the backend disagrees.
        """
        bench, started = self.bench, time.monotonic()
        if bench.too_large(case):
            return self._shrunk(case, outcome, bench.simulate, started)
        if outcome.detail.startswith("killed by SIG"):
            # A candidate that survives may have damaged memory, and the next would get the blame.
            found = self._shrunk(case, outcome, bench.run_afresh, started)
            return found or (self._flaky(case, outcome), None)
        if outcome.verdict != "timeout" and bench.screener and can_screen(case):
            in_compiler = bench.screening and outcome.verdict != "mismatch"
            shown = outcome if in_compiler else bench.simulate(case)
            if shown.symptom == outcome.symptom and (
                found := self._shrunk(case, shown, bench.simulate, started)
            ):
                return found
        attempt = partial(
            bench.run, timeout=self._patience() if outcome.verdict == "timeout" else None
        )
        return self._shrunk(case, outcome, attempt, started) or (self._flaky(case, outcome), None)

    def _patience(self) -> float | None:
        """How long a candidate may take before it counts as hung. Each starts on a cold backend."""
        checker = self.bench.checker
        if not checker.slowest_answer:
            return None
        return min(max(_HANG_SECONDS, 2 * checker.slowest_answer), checker.worker.options.timeout)

    def _shrunk(
        self, case: Case, outcome: Outcome, attempt: Callable[[Case], Outcome], started: float
    ) -> tuple[Finding, Suspicion | None] | None:
        bench, simulated = self.bench, attempt == self.bench.simulate
        shrinker = Shrinker(case, outcome, attempt, started + bench.checker.platform.shrink_seconds)
        suspects = {value for _, values in self._suspicions(case, outcome) for value in values}
        shrinker.drop_steps(lambda step: step.results[0] in suspects, self._is_familiar)
        suspicion = self._known(shrinker.case, shrinker.outcome, simulated=simulated)
        if not (suspicion or shrinker.reproduced or attempt(case).failed):
            return None
        finding = _finding(shrinker, suspicion)
        earlier = next((each for each in self.seen() if each.cause == finding.cause), None)
        if earlier and (earlier.known or len(earlier.ops) <= len(finding.ops)):
            return earlier, suspicion
        if not suspicion or self.polish_known or bench.too_large(shrinker.case):
            fitting = [fault.id for fault, _ in self._suspicions(shrinker.case, shrinker.outcome)]
            # A case must not drift from a new fault to a known one, or the other way.
            shrinker.acceptable = lambda *candidate: (
                [fault.id for fault, _ in self._suspicions(*candidate)][:1] == fitting[:1]
            )
            shrinker.simplify()
            if fitting and not suspicion and bench.environment.target:
                # Its partitioner is CPU's, but gets the program simplified in another way.
                suspicion = self._known(shrinker.case, shrinker.outcome, simulated=simulated)
        finding = _finding(shrinker, suspicion)
        if simulated:
            finding = replace(finding, outcome=bench.run(finding.case))
            if finding.outcome.symptom != outcome.symptom:
                return None
        return self._blamed(replace(finding, shrink_seconds=time.monotonic() - started)), suspicion

    def _is_familiar(self, case: Case, outcome: Outcome) -> bool:
        """Whether nothing is left but one step that fits a fault which has been shrunk before."""
        known = {finding.known for finding in self.seen() if finding.verdict == outcome.verdict}
        fitting = self._suspicions(case, outcome)
        top_level = replace(
            case.program, steps=tuple(replace(s, regions=()) for s in case.program.steps)
        )
        if not fitting or fitting[0][0].id not in known:
            return False
        return len(top_level.op_names()) <= (
            fitting[0][0].steps if outcome.verdict == "error" else 1
        )

    def _flaky(self, case: Case, outcome: Outcome) -> Finding:
        repeated = replace(case, repeats=_FLAKY_REPEATS)
        again = None if outcome.verdict == "timeout" else self.bench.run(repeated)
        if again and again.failed:
            case, outcome = repeated, again
        ops = tuple(case.program.op_names())
        return Finding(outcome.verdict, None, ops, case, outcome, (), recurs=case is repeated)

    def _known(self, case: Case, outcome: Outcome, *, simulated: bool) -> Suspicion | None:
        for fault, culprits in self._suspicions(case, outcome):
            by_value = outcome.verdict == "mismatch" and not fault.unsharded_too
            if by_value and self.bench.unsharded(case, simulated=simulated) == "wrong":
                continue
            if self.bench.stock_has(fault, case, outcome):
                return fault, culprits
        return None

    def _blamed(self, finding: Finding) -> Finding:
        bench, case = self.bench, finding.case
        return replace(
            finding,
            unsharded=bench.unsharded(case) if finding.verdict != "timeout" else "not run",
            builtin_cpu=bench.builtin_cpu(case, finding.outcome),
            partitioned=bench.partitioned(case, finding.outcome),
            simulated=bench.too_large(case),
            stock_gpu=bench.stock_gpu(case),
        )


def _finding(shrinker: Shrinker, suspicion: Suspicion | None) -> Finding:
    case, outcome = renumbered(shrinker.case), shrinker.outcome
    finding = Finding(outcome.verdict, None, tuple(case.program.op_names()), case, outcome, ())
    if suspicion:
        return replace(finding, known=suspicion[0].id, explanation=suspicion[0].title)
    return finding


def remains(case: Case, fault: KnownFault | None, culprits: set[int]) -> Case | None:
    """The case without what sets a fault off, if anything of it is left."""
    if case.law:
        return None
    if fault and fault.option:
        others = tuple(each for each in case.compiler_options if each[0] != fault.option)
        return replace(case, compiler_options=others)
    rest = fault.avoid(case) if fault and fault.avoid else Cuts(case).without(culprits)
    return rest if rest.program.steps and rest != case and is_valid(rest) else None
