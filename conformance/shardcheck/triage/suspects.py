"""The known faults that may still explain a failure, as it is shrunk."""

from shardcheck.triage.catalogue import matching
from shardcheck.triage.catalogue.entries import Entry
from shardcheck.triage.catalogue.matching import Suspicion
from shardcheck.triage.excuses import Excuses
from shardcheck_oracles.case import Case
from shardcheck_oracles.outcome import Outcome


class Suspects:
    """A case may shrink out of a fault's condition, and is then new. It never shrinks into one."""

    def __init__(self, excuses: Excuses, case: Case, outcome: Outcome, *, may_excuse: bool) -> None:
        self._excuses, self._entries = excuses, excuses.could_explain(outcome)
        self._first = excuses.met_by(case, self._entries) if may_excuse else []
        self._first_outcome = outcome
        self.start_over()

    def start_over(self) -> None:
        self.current, self._outcome = self._first, self._first_outcome

    def follow(self, candidate: Case, outcome: Outcome) -> bool:
        """Tells whether the shrinker may move on to a candidate that fails in the same way."""
        met = self._excuses.met_by(candidate, self._entries)
        so_far = {suspicion.entry for suspicion in self.current}
        kept = [suspicion for suspicion in met if suspicion.entry in so_far]
        if met and not kept:
            return False
        self.current, self._outcome = kept, outcome
        return True

    def culprits(self) -> set[int]:
        return {value for suspicion in self.current for value in suspicion.culprits}

    def showing(self) -> list[Suspicion]:
        entries = matching.showing_as(self._outcome, (each.entry for each in self.current))
        return [each for each in self.current if each.entry in entries]

    def named_by_message(self) -> list[Suspicion]:
        return [each for each in self.showing() if each.entry.distinctive]

    def at_first(self, entry: Entry) -> Suspicion:
        return next(each for each in self._first if each.entry is entry)
