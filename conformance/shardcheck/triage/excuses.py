"""Decides whether a known fault may excuse a failure."""

from collections.abc import Callable, Iterable
from functools import cache

from shardcheck.platforms import kinds
from shardcheck.triage.bench import Bench
from shardcheck.triage.catalogue import cures, matching
from shardcheck.triage.catalogue.entries import Entry
from shardcheck.triage.catalogue.matching import Suspicion
from shardcheck.triage.catalogue.nodes import Node, nodes
from shardcheck.triage.catalogue.standing import Standings
from shardcheck.triage.shrinking.shrink import is_valid
from shardcheck_oracles.case import Case
from shardcheck_oracles.judge import NOTHING_JUDGED
from shardcheck_oracles.outcome import Outcome


class Excuses:
    def __init__(self, bench: Bench, standings: Standings) -> None:
        self.bench, self._standings = bench, standings
        self._entries = matching.in_compiler_of(bench.environment)

    def could_explain(self, outcome: Outcome) -> list[Entry]:
        """As a case shrinks, another of its wrong values may come first, such as a NaN."""
        if outcome.verdict != "mismatch":
            return matching.showing_as(outcome, self._entries)
        wrong = [e for e in self._entries if e.gives_wrong_values or e.gives_wrong_shapes]
        return [entry for entry in wrong if outcome.compiler_pass in ("", *entry.passes)]

    def met_by(self, case: Case, entries: Iterable[Entry]) -> list[Suspicion]:
        """Those that this backend has now, and whose whole condition the case meets."""

        @cache
        def sharded() -> list[Node]:
            return [node for text in self.bench.partitioner_inputs(case) for node in nodes(text)]

        return [
            suspicion
            for suspicion in matching.suspicions(entries, case, self.bench.environment, widely=True)
            if not suspicion.entry.condition or matching.meets_condition(suspicion.entry, sharded())
            if self._is_attested(suspicion.entry, case)
        ]

    def _is_attested(self, entry: Entry, case: Case) -> bool:
        """Stock XLA speaks for a backend only where the reproducer says nothing about it."""
        judge, backend = self.bench.judge_of(case), self.bench.backend
        standing = self._standings.of(entry, judge)
        is_shared = "cpu" in entry.compilers
        # The GPU compiler may simplify a reproducer that was shrunk on CPU, or abort on it sooner.
        is_borrowed = is_shared and kinds.platform_of(judge.environment).compiler == "gpu"
        says_nothing = standing == "absent" or (standing == "different" and entry.distinctive)
        if standing == "not run" or (is_borrowed and says_nothing):
            stock = backend.builtin_cpu() if is_shared else backend.stock_gpu()
            has_it = stock is not None and self._standings.of(entry, stock) == "present"
            return has_it and self._standings.passes_near_misses(entry, judge)
        return standing == "present"

    def is_cured(
        self, case: Case, outcome: Outcome, suspicion: Suspicion, attempt: Callable[[Case], Outcome]
    ) -> bool:
        """An error that names its check must go away with its steps, as the remains then show."""
        if not suspicion.entry.gives_wrong_values and suspicion.entry.distinctive:
            return True

        def is_well(cured: Case) -> bool:
            after = attempt(cured)
            ran_to_its_end = after.detail == NOTHING_JUDGED and outcome.verdict != "mismatch"
            return after.verdict == "pass" or ran_to_its_end

        return all(
            cured != case and is_valid(cured) and is_well(cured)
            for cured in cures.cured(case, *suspicion)
        )

    def stock_has(self, entry: Entry, case: Case, outcome: Outcome) -> bool:
        """Whether XLA as it is released fails this very case, in a compiler with the fault."""
        bench = self.bench
        if bench.environment.target:
            return True
        if "cpu" in entry.compilers and bench.builtin_cpu(case, outcome) == "wrong":
            return True
        on_target = bench.stock_gpu(case)
        return on_target is not None and bool(matching.showing_as(on_target, [entry]))
