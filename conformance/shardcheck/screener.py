"""The parent's side of screening."""

from collections.abc import Sequence
from typing import Any

from shardcheck.checker import Checker
from shardcheck.errors import HarnessError
from shardcheck.group import AnyWorker
from shardcheck.simulation import can_pack
from shardcheck.worker import WorkerLostError
from shardcheck_oracles.case import Case
from shardcheck_oracles.outcome import Failure, Outcome
from shardcheck_oracles.run import Environment


class Screener:
    def __init__(self, worker: AnyWorker | Checker, environment: Environment) -> None:
        self.worker, self.environment = worker, environment

    def together(
        self, cases: Sequence[Case], timeout: float | None = None
    ) -> list[Outcome] | Outcome:
        """An outcome for each case, or one for all if their joint compilation failed."""
        partitioner = cases[0].partitioner or self.environment.partitioner
        request: tuple[Any, ...] = ("screen.screen", cases, partitioner)
        if not can_pack(cases[0]):
            request = ("screen.imitate", *cases, self.environment)
        try:
            # What JAX caches of a case grows with its mesh.
            weight = len(cases) * (1 + cases[0].mesh.size // 64)
            found: list[Outcome] | Failure = self.worker.call(
                *request, timeout=timeout, weight=weight
            )
        except WorkerLostError as lost:
            found = Failure(lost.verdict, str(lost))
        except HarnessError as error:
            found = Failure("harness", str(error))
        return found.outcome() if isinstance(found, Failure) else found

    def alone(self, case: Case, timeout: float | None = None) -> Outcome:
        found = self.together([case], timeout)
        return found[0] if isinstance(found, list) else found
