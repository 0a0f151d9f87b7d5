"""Makes a failing case smaller while it keeps failing in the same way."""

import contextlib
import itertools
import time
from collections.abc import Callable, Collection, Iterable, Iterator

from msgspec.structs import replace

from shardcheck.triage.shrinking import simplify
from shardcheck.triage.shrinking.cuts import Cuts
from shardcheck_oracles import ops
from shardcheck_oracles.case import Case
from shardcheck_oracles.evaluate import MAX_ITERATIONS
from shardcheck_oracles.expected import case_values
from shardcheck_oracles.infer import case_types
from shardcheck_oracles.outcome import Outcome
from shardcheck_oracles.program import Step
from shardcheck_oracles.rewrite import pruned, renumbered
from shardcheck_oracles.tensor import InvalidCaseError, require

Edit = Callable[[Case], Iterator[Case]]
_FEW_TRIPS = 32
"""Many a cut leaves a loop endless, and the oracle takes seconds to reach its usual limit."""


def _effort(case: Case) -> tuple[int, int]:
    steps = [step for step in case.program.walk() if not isinstance(step.op, ops.Constant)]
    return sum(1 if isinstance(step.op, ops.Reshard) else 3 for step in steps), len(case.outputs)


def _results_within(step: Step) -> set[int]:
    inner = (each for region in step.regions for each in region.walk())
    return {value for each in (step, *inner) for value in each.results}


def is_valid(case: Case, most_trips: int = MAX_ITERATIONS) -> bool:
    try:
        case_types(case)
        if case.execution in ("stepwise", "shardy_ops"):
            _require_fixed_layouts(case)
        case_values(case, most_trips=most_trips)
    except InvalidCaseError:
        return False
    return True


def _require_fixed_layouts(case: Case) -> None:
    """These executions leave no sharding to propagation, and reshard nothing on the way out."""
    known = dict(zip(case.program.params, (given.sharding for given in case.inputs), strict=True))
    for step in case.program.steps:
        sharding = step.sharding()
        require(sharding and len(step.results) == 1, "a step has no sharding")
        assert sharding
        known[step.results[0]] = sharding
    require(tuple(map(known.get, case.program.returns)) == case.outputs, "an output has moved")


class Shrinker:
    """`attempt` runs a case. `may_adopt` can veto a candidate that fails in the same way."""

    def __init__(
        self,
        case: Case,
        outcome: Outcome,
        attempt: Callable[[Case], Outcome],
        may_adopt: Callable[[Case, Outcome], bool],
        deadline: float,
    ) -> None:
        self.case, self.outcome, self.attempt = case, outcome, attempt
        self._may_adopt, self._deadline = may_adopt, deadline
        self.is_done: Callable[[], bool] = lambda: False
        self.reproduced = False
        self._most_trips = _FEW_TRIPS if is_valid(case, _FEW_TRIPS) else MAX_ITERATIONS
        self._tried = {renumbered(case).id}

    @property
    def _frozen(self) -> bool:
        """An opaque op's results hold for its very inputs alone, and a user's text for its case."""
        is_opaque = any(isinstance(step.op, ops.Opaque) for step in self.case.program.steps)
        return is_opaque or self.case.original is not None

    def _adopts(self, candidate: Case) -> bool:
        name = renumbered(candidate).id
        if name in self._tried or not is_valid(candidate, self._most_trips):
            return False
        self._tried.add(name)
        outcome = self.attempt(candidate)
        if outcome.symptom != self.outcome.symptom or not self._may_adopt(candidate, outcome):
            return False
        self.case, self.outcome, self.reproduced = candidate, outcome, True
        return True

    def _first(self, candidates: Iterable[Case]) -> bool:
        if self.is_done():
            return False
        in_time = itertools.takewhile(lambda _: time.monotonic() < self._deadline, candidates)
        # An edit that trips over its own invalid candidate must not cost the finding.
        with contextlib.suppress(InvalidCaseError):
            return any(map(self._adopts, in_time))
        return False

    def _smaller(self, candidates: Iterable[Case]) -> bool:
        effort = _effort(self.case)
        return self._first(case for case in map(pruned, candidates) if _effort(case) < effort)

    def isolate(self, suspects: Collection[int]) -> bool:
        """Tells whether the case is now just one of the suspect steps."""
        if self.case.law or self._frozen:
            return False
        working = [s for s in self.case.program.steps if not isinstance(s.op, ops.Constant)]
        if len(working) == 1:
            return True
        cuts = Cuts(self.case)
        steps = (step for step in working if not _results_within(step).isdisjoint(suspects))
        return self._smaller(case for step in steps for case in cuts.isolated(step))

    def drop_steps(self, suspects: Collection[int] = ()) -> None:
        """Tries each step by itself, the suspects first, and then smaller cuts."""
        if self.case.law and not self._first(replace(side, law=None) for side in self.case.sides):
            return
        if self.case.compiler_options:
            self._first([replace(self.case, compiler_options=())])
        if self.case.original:
            self._first([replace(self.case, original=None)])
        if self._frozen:
            return
        cuts = Cuts(self.case)
        steps = [step for step in self.case.program.steps if not isinstance(step.op, ops.Constant)]
        steps.sort(key=lambda step: _results_within(step).isdisjoint(suspects))
        self._smaller(case for step in steps for case in cuts.isolated(step))
        # Without its options, each of the many candidates to come is compiled sooner.
        while self._first(simplify.options(self.case)):
            pass
        edits = (
            Cuts.fewer_outputs, Cuts.endings, Cuts.beginnings,
            Cuts.unwrappings, Cuts.region_cuts, Cuts.bypasses,
        )  # fmt: skip
        self._first([pruned(self.case)])
        while any(self._smaller(edit(Cuts(self.case))) for edit in edits):
            pass

    def simplify(self) -> None:
        # Each of Shardy's collectives fixes how its operand and its result are sharded.
        fixed = self.case.execution == "shardy_ops"
        edits = (
            (simplify.options, simplify.settings, simplify.dtypes, simplify.data)
            if fixed
            else simplify.EDITS
        )
        before = None
        while before != self.case and not (self.case.law or self._frozen):
            before = self.case
            for edit in edits:
                while self._first(edit(self.case)):
                    pass
            self.drop_steps()
