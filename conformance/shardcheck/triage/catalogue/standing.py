"""Asks a backend, now, whether it has a known fault."""

from typing import Literal

from msgspec.structs import replace

from shardcheck.backends.checker import Checker
from shardcheck.backends.profile import was_refused
from shardcheck.simulation.limits import can_screen
from shardcheck.triage.catalogue import entries
from shardcheck.triage.catalogue.entries import Entry
from shardcheck_oracles.case import Case
from shardcheck_oracles.outcome import Outcome

Standing = Literal["present", "absent", "different", "not run"]
"""Its reproducer fails as recorded; passes; fails otherwise, or a near miss does; cannot run."""

_ERRATIC_TRIES = 8


def _judged(entry: Entry, case: Case, checker: Checker) -> Outcome:
    outcome = checker.judged(case)
    if entry.older_options and outcome.verdict == "unsupported":
        own = dict(entries.reproducer(entry).compiler_options)
        kept = tuple(option for option in case.compiler_options if option[0] not in own)
        return checker.judged(
            replace(case, compiler_options=kept).with_options(entry.older_options)
        )
    return outcome


def reproduced(entry: Entry, checker: Checker) -> Outcome:
    case = entries.reproducer(entry)
    outcome = _judged(entry, case, checker)
    for _ in range(_ERRATIC_TRIES if entry.erratic else 0):
        if not outcome.failed:
            outcome = checker.judged(case)
    if entry.corrupts:
        checker.restart()
    return outcome


def _is_as_recorded(entry: Entry, outcome: Outcome) -> bool:
    if outcome.verdict == "mismatch" and not entry.erratic:
        return entries.wrong_values(outcome) in entries.record(entry).wrong_values
    return entry.shows_as(outcome)


def _fails(outcome: Outcome) -> bool:
    return outcome.failed and not was_refused(outcome)


def _passes_screen(case: Case, checker: Checker) -> bool:
    fits = can_screen(case) and case.devices_needed <= checker.environment.devices
    return fits and checker.screen_alone(case).verdict == "pass"


class Standings:
    """Each fault is tried once a run, on each backend that the run has."""

    def __init__(self) -> None:
        self.may_screen = False
        """Whether a near miss that passes in simulation need not run on built-in CPU too."""
        self._reproducers: dict[tuple[str, str], Standing] = {}
        self._near_misses: dict[tuple[str, str], bool] = {}

    def of_reproducer(self, entry: Entry, checker: Checker) -> Standing:
        key = entry.id, repr(checker.environment)
        if key not in self._reproducers:
            outcome = reproduced(entry, checker)
            if _fails(outcome):
                as_recorded = _is_as_recorded(entry, outcome)
                self._reproducers[key] = "present" if as_recorded else "different"
            else:
                self._reproducers[key] = "absent" if outcome.verdict == "pass" else "not run"
        return self._reproducers[key]

    def passes_near_misses(self, entry: Entry, checker: Checker) -> bool:
        key = entry.id, repr(checker.environment)
        if key not in self._near_misses:
            cases = entries.record(entry).near_misses
            if self.may_screen and checker.environment.builtin_cpu:
                cases = tuple(case for case in cases if not _passes_screen(case, checker))
            self._near_misses[key] = not any(
                _fails(_judged(entry, case, checker)) for case in cases
            )
        return self._near_misses[key]

    def of(self, entry: Entry, checker: Checker) -> Standing:
        standing = self.of_reproducer(entry, checker)
        if standing == "present" and not self.passes_near_misses(entry, checker):
            return "different"
        return standing
