"""Checks cases on a target, where a wrong value needs a second witness besides the simulator."""

from collections.abc import Callable

from msgspec.structs import replace

from shardcheck.backends.checker import Checker
from shardcheck.backends.worker import Channel, WorkerLostError
from shardcheck.errors import HarnessError
from shardcheck.platforms import kinds
from shardcheck.protocol import calls
from shardcheck_oracles.case import Case
from shardcheck_oracles.compiling import PARTITIONER
from shardcheck_oracles.outcome import Outcome
from shardcheck_oracles.run import Environment

_SEARCH_EFFORT = 10
"""Finding the pass takes a compilation that is dumped, and several simulations."""


class TargetChecker(Checker):
    _observe, _plan = calls.observe_on_target, calls.plan_on_target

    def __init__(
        self,
        worker: Channel,
        environment: Environment,
        builtin_cpu: Callable[[], Checker],
        *,
        has_profile: bool = False,
    ) -> None:
        super().__init__(worker, environment, has_profile=has_profile)
        self._builtin_cpu = builtin_cpu

    def judged(self, case: Case, *, timeout: float | None = None) -> Outcome:
        outcome = self._attributed(case, super().judged(case, timeout=timeout))
        if outcome.compiler_pass == PARTITIONER and self._is_misread_on_cpu(case):
            return _unwitnessed(outcome, "it also gets wrong what CPU's devices get right")
        return outcome

    def screen_alone(
        self, case: Case, timeout: float | None = None, likely_pass: str = ""
    ) -> Outcome:
        return self._attributed(case, super().screen_alone(case, timeout), likely_pass)

    def _attributed(self, case: Case, outcome: Outcome, likely_pass: str = "") -> Outcome:
        # A rule of propagation is broken in what Shardy gives, and nothing simulates that.
        broken_rule = not outcome.mismatch and not outcome.detail.startswith("wrong ")
        if outcome.verdict != "mismatch" or broken_rule:
            return outcome
        patience = _SEARCH_EFFORT * self.worker.options.timeout
        try:
            name = self.call(calls.first_wrong_pass(case, self.environment, likely_pass), patience)
        except (HarnessError, WorkerLostError) as error:
            return _unwitnessed(outcome, f"the search for its pass failed: {error}")
        if name is None:
            return _unwitnessed(outcome, "no pass was found to cause it")
        return replace(outcome, compiler_pass=name)

    def _is_misread_on_cpu(self, case: Case) -> bool:
        """No right program comes before the partitioner's, so here the simulator is tested."""
        cpu = self._builtin_cpu()
        if case.devices_needed > kinds.runnable_devices(cpu.environment):
            return False
        if cpu.judged(case).verdict != "pass" or not cpu.environment.can_screen:
            return False
        return cpu.screen_alone(case).verdict == "mismatch"


def _unwitnessed(outcome: Outcome, why: str) -> Outcome:
    detail = f"the simulator alone gives a wrong value, and {why}\n{outcome.detail}"
    return replace(
        outcome, verdict="inconclusive", detail=detail, harness_failed=True, compiler_pass=""
    )
