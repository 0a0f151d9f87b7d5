"""Runs cases on a backend with a planted fault, until one of them shows it."""

from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from shardcheck.backends.backend import Backend
from shardcheck.errors import HarnessError
from shardcheck.planting.faults import SYMPTOMS
from shardcheck.platforms.options import BackendOptions
from shardcheck_oracles.case import Case
from shardcheck_oracles.outcome import Verdict

HANG_SECONDS = 8.0


class Catch(NamedTuple):
    cases: int
    suite: str
    topic: str
    verdict: Verdict


def first_catch(
    options: BackendOptions, fault: str, cases: Iterable[Case], stock: Backend
) -> Catch | None:
    """A failure counts only if the same backend passes the case without the fault."""
    hasty = replace(options, planted=fault, timeout=min(options.timeout, HANG_SECONDS))
    with Backend(hasty) as planted:
        for count, case in enumerate(cases, 1):
            ran, outcome = planted.first.check(case)
            if outcome.failed and not stock.first.judged(ran).failed:
                if outcome.verdict != SYMPTOMS.get(fault, "mismatch"):
                    raise HarnessError(f"{fault} was planted badly: {outcome.detail}")
                return Catch(count, case.suite, case.topic, outcome.verdict)
    return None
