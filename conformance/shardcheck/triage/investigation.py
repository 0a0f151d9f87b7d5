"""Follows one failing case down to its causes: reproduce, shrink, match, blame."""

import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Literal, NamedTuple

from msgspec.structs import replace

from shardcheck.simulation.limits import can_screen
from shardcheck.triage.bench import Bench, trial
from shardcheck.triage.catalogue import cures, matching
from shardcheck.triage.catalogue.entries import ENTRIES, record
from shardcheck.triage.catalogue.matching import Suspicion
from shardcheck.triage.excuses import Excuses
from shardcheck.triage.ledger import Ledger
from shardcheck.triage.origins import origin_of
from shardcheck.triage.shrinking.cuts import Cuts
from shardcheck.triage.shrinking.shrink import Shrinker, is_valid
from shardcheck.triage.suspects import Suspects
from shardcheck_oracles.case import IF, Case
from shardcheck_oracles.outcome import Outcome
from shardcheck_oracles.rewrite import renumbered
from shardcheck_oracles.run import Finding

_HANG_SECONDS = 2.5
_CAUSES_PER_CASE = 6
_WELL_ATTESTED = 3
_FLAKY_REPEATS = 20
_PATIENCE_WITH_SUSPECTS = 6
"""A known fault excuses only a fully shrunk case, so a slow machine must not cut that short."""

Polish = Literal["nothing", "new findings", "everything"]
"""What is shrunk further than its verdict needs, for people to read."""


class _Way(NamedTuple):
    """How to try a candidate."""

    attempt: Callable[[Case], Outcome]
    is_simulated: bool = False


class _Explanation(NamedTuple):
    finding: Finding
    suspicion: Suspicion | None = None


class Investigation:
    def __init__(self, bench: Bench, ledger: Ledger, polish: Polish) -> None:
        self.bench, self._ledger, self._polish = bench, ledger, polish
        self._excuses = Excuses(bench, ledger.standings)

    def findings(
        self, case: Case, outcome: Outcome, *, excusable: bool = True
    ) -> Iterator[Finding]:
        def explain(case: Case, outcome: Outcome, suspects: Suspects) -> _Explanation | None:
            return (
                self._repeat(case, outcome, suspects)
                or self._recognize(case, outcome, suspects)
                or self._explain(case, outcome, suspects)
            )

        causes = self._causes(case, outcome, explain, self.bench.run_remains, excusable=excusable)
        return filter(None, causes)

    def repeated_faults(self, case: Case, screened: Outcome) -> list[Finding]:
        """What explains a failed screen, if only known faults do, which the backend has shown."""
        if not (screened.failed and self._may_hurry):
            return []
        found = []
        for finding in self._causes(case, screened, self._recognize, self.bench.simulate):
            if not (finding and finding.known and self._ledger.like(finding)):
                return []
            found.append(finding)
        return found

    def _causes(
        self,
        case: Case,
        outcome: Outcome,
        explain: Callable[[Case, Outcome, Suspects], _Explanation | None],
        attempt: Callable[[Case], Outcome],
        *,
        excusable: bool = True,
    ) -> Iterator[Finding | None]:
        """After each known fault, the rest of the program is tried, so that it can hide nothing.

        It ends with None if a failure could not be explained.
        """
        for round_ in range(1, _CAUSES_PER_CASE + 1):
            may_excuse = excusable and round_ < _CAUSES_PER_CASE
            suspects = Suspects(self._excuses, case, outcome, may_excuse=may_excuse)
            found = explain(case, outcome, suspects)
            yield found.finding if found else None
            rest = _remains(case, found.suspicion, suspects) if found and found.suspicion else None
            if rest is None or not (outcome := attempt(rest)).failed:
                return
            case = rest

    @property
    def _may_hurry(self) -> bool:
        environment = self.bench.environment
        is_stock = environment.builtin_cpu or environment.target is not None
        return self.bench.hunting and is_stock and self._polish != "everything"

    def exposure(self, case: Case, finding: Finding) -> str:
        """Where and on what data, if it is the harness's own data that set the fault off."""
        entry = ENTRIES.get(finding.known or "")
        if entry is None or not entry.only_if:
            return ""
        tame = cures.with_tame_data(case)
        is_tamed = is_valid(tame) and not self._excuses.met_by(tame, [entry])
        if not is_tamed:
            return ""
        if IF in case.topic:
            return case.topic
        steps = matching.culprit_steps(entry, case)
        return f"{steps[0].op.name} at {steps[0].source}{IF}{entry.only_if}" if steps else ""

    def _repeat(self, case: Case, outcome: Outcome, suspects: Suspects) -> _Explanation | None:
        """An earlier finding that explains this case without shrinking it."""
        for suspicion in suspects.named_by_message():
            earlier = self._ledger.like(_finding(case, outcome, suspicion))
            if earlier and self._excuses.stock_has(suspicion.entry, case, outcome):
                return _Explanation(earlier, suspicion)
        # A backend that breaks a common op fails many cases.
        for finding in self._ledger.findings(_WELL_ATTESTED):
            alike = finding.is_new and finding.shrunk and finding.outcome.symptom == outcome.symptom
            if alike and self._fails_only_with(case, finding.ops):
                return _Explanation(finding)
        return None

    def _recognize(self, case: Case, outcome: Outcome, suspects: Suspects) -> _Explanation | None:
        """A hunt on stock XLA cuts a case down to the suspect step, and shrinks it no further."""
        bench = self.bench
        if not (self._may_hurry and suspects.showing()) or outcome.detail.startswith(
            "killed by SIG"
        ):
            return None
        attempt = partial(bench.simulate, likely_pass=outcome.compiler_pass)
        shrinker = Shrinker(case, outcome, attempt, suspects.follow, math.inf)
        if not suspects.named_by_message() and not shrinker.isolate(suspects.culprits()):
            return None
        if (suspicion := self._matched(shrinker, suspects)) is None:
            return None
        finding = _finding(shrinker.case, shrinker.outcome, suspicion)
        stock = replace(
            finding, builtin_cpu="wrong" if bench.environment.builtin_cpu else "not run"
        )
        return _Explanation(
            self._as_good(finding) or replace(stock, simulated=bench.too_large(case)), suspicion
        )

    def _fails_only_with(self, case: Case, names: tuple[str, ...]) -> bool:
        if not names or not set(names) <= set(case.program.op_names()):
            return False
        steps = [step for step in case.program.walk() if step.op.name in names]
        rest = None if case.law else Cuts(case).without({v for s in steps for v in s.results})
        if rest is None or not rest.program.steps or not is_valid(rest):
            return True
        return not self.bench.run_remains(rest).failed

    def _explain(self, case: Case, outcome: Outcome, suspects: Suspects) -> _Explanation | None:
        """Gives nothing if only the simulator has seen the failure, and the backend disagrees."""
        started = time.monotonic()
        for way in self._ways_to_reproduce(case, outcome):
            suspects.start_over()
            shrinker = self._shrunk(case, outcome, way, suspects)
            suspicion = self._matched(shrinker, suspects)
            if not (suspicion or shrinker.reproduced or way.attempt(case).failed):
                continue
            finding = _finding(shrinker.case, shrinker.outcome, suspicion)
            if earlier := self._as_good(finding):
                return _Explanation(earlier, suspicion)
            if way.is_simulated:
                finding = replace(finding, outcome=self.bench.run(finding.case))
            if finding.outcome.symptom == outcome.symptom:
                finding = replace(finding, shrink_seconds=time.monotonic() - started)
                return _Explanation(self._blamed(finding), suspicion)
        return None if self.bench.too_large(case) else _Explanation(self._flaky(case, outcome))

    def _ways_to_reproduce(self, case: Case, outcome: Outcome) -> Iterator[_Way]:
        """In simulation first, if the failure shows there."""
        bench = self.bench
        simulated = _Way(partial(bench.simulate, likely_pass=outcome.compiler_pass), True)
        if bench.too_large(case):
            yield simulated
        elif outcome.detail.startswith("killed by SIG"):
            # A candidate that survives may have damaged memory, and the next would get the blame.
            yield _Way(bench.run_afresh)
        elif outcome.verdict == "timeout":
            yield _Way(partial(bench.run, timeout=self._seconds_until_hung()))
        else:
            was_screened = bench.hunting and outcome.verdict != "mismatch"
            can_simulate = bench.screener and can_screen(case)
            if can_simulate and (
                was_screened or simulated.attempt(case).symptom == outcome.symptom
            ):
                yield simulated
            yield _Way(bench.run)

    def _seconds_until_hung(self) -> float | None:
        """Each candidate starts on a cold backend."""
        checker = self.bench.checker
        if not checker.slowest_answer:
            return None
        return min(max(_HANG_SECONDS, 2 * checker.slowest_answer), checker.worker.options.timeout)

    def _shrunk(self, case: Case, outcome: Outcome, way: _Way, suspects: Suspects) -> Shrinker:
        seconds = self.bench.checker.platform.shrink_seconds
        if suspects.current:
            seconds *= _PATIENCE_WITH_SUSPECTS
        shrinker = Shrinker(case, outcome, way.attempt, suspects.follow, time.monotonic() + seconds)
        if self._polish == "nothing":
            shrinker.is_done = lambda: not suspects.current
        shrinker.drop_steps(suspects.culprits())
        if suspects.named_by_message():
            wanted = self._polish == "everything" or self.bench.too_large(shrinker.case)
        elif suspects.current:
            wanted = True
        else:
            wanted = not self._as_good(_finding(shrinker.case, shrinker.outcome, None))
        if wanted:
            shrinker.simplify()
        return shrinker

    def _matched(self, shrinker: Shrinker, suspects: Suspects) -> Suspicion | None:
        case, outcome, excuses = shrinker.case, shrinker.outcome, self._excuses
        for suspicion in suspects.showing():
            is_cured = excuses.is_cured(case, outcome, suspicion, shrinker.attempt)
            if is_cured and excuses.stock_has(suspicion.entry, case, outcome):
                return suspicion
        return None

    def _as_good(self, finding: Finding) -> Finding | None:
        earlier = self._ledger.like(finding)
        if earlier and (earlier.known or len(earlier.ops) <= len(finding.ops)):
            return earlier
        return None

    def _blamed(self, finding: Finding) -> Finding:
        bench, case = self.bench, finding.case
        finding = replace(
            finding,
            unsharded=bench.unsharded(case) if finding.verdict != "timeout" else "not run",
            builtin_cpu=bench.builtin_cpu(case, finding.outcome),
            partitioned=bench.partitioned(case, finding.outcome),
            simulated=bench.too_large(case),
            stock_gpu=trial(bench.stock_gpu(case)),
        )
        is_wanted = not finding.known or self._polish == "everything"
        return replace(finding, origin=origin_of(finding, bench)) if is_wanted else finding

    def _flaky(self, case: Case, outcome: Outcome) -> Finding:
        repeated = replace(case, repeats=_FLAKY_REPEATS)
        again = None if outcome.verdict == "timeout" else self.bench.run(repeated)
        if again and again.failed:
            case, outcome = repeated, again
        ops = tuple(case.program.op_names())
        return Finding(outcome.verdict, None, ops, case, outcome, (), recurs=case is repeated)


def _finding(case: Case, outcome: Outcome, suspicion: Suspicion | None) -> Finding:
    case = renumbered(case)
    finding = Finding(outcome.verdict, None, tuple(case.program.op_names()), case, outcome, ())
    if suspicion is None:
        return finding
    entry = suspicion.entry
    return replace(
        finding,
        known=entry.id,
        explanation=entry.title,
        workaround=cures.workaround(entry),
        versions=entry.versions or "all",
        seen_on=record(entry).releases,
    )


def _remains(case: Case, shrunk: Suspicion, suspects: Suspects) -> Case | None:
    """Shrinking keeps a step's number, but a cure or a cut may have made the step anew."""
    whole = suspects.at_first(shrunk.entry)
    same_steps = whole.culprits & shrunk.culprits
    return matching.remains(case, whole._replace(culprits=same_steps or whole.culprits))
