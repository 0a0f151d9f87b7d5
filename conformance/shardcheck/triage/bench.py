"""The places where triage can try a case."""

from collections.abc import Callable

from shardcheck.backends.checker import Checker
from shardcheck.platforms import kinds
from shardcheck.simulation import limits, machine
from shardcheck.triage import catalogue
from shardcheck.triage.fault import KnownFault
from shardcheck_oracles.case import Case
from shardcheck_oracles.outcome import Outcome, Witness
from shardcheck_oracles.rewrite import on_one_device
from shardcheck_oracles.run import Finding, Trial


def _trial(outcome: Outcome | None) -> Trial:
    if outcome and outcome.failed:
        return "wrong"
    return "right" if outcome and outcome.verdict == "pass" else "not run"


def simulated_verdict(outcome: Outcome) -> Outcome:
    """A screen that runs out of time may be waiting for the simulator, and not for XLA."""
    return Outcome("inconclusive", outcome.detail) if outcome.verdict == "timeout" else outcome


class Bench:
    def __init__(
        self,
        checker: Checker,
        screener: Checker | None,
        builtin_cpu: Callable[[], Checker],
        nearest_target: Callable[[], Checker | None],
    ) -> None:
        self.checker, self.screener, self.environment = checker, screener, checker.environment
        self._builtin_cpu, self._nearest_target = builtin_cpu, nearest_target
        self.screening = False
        """Whether a hunt found the case, so that a screen is as good as a run for its remains."""

    def too_large(self, case: Case) -> bool:
        return self.screening and case.devices_needed > kinds.runnable_devices(self.environment)

    def run(self, case: Case, timeout: float | None = None) -> Outcome:
        """On the backend, wherever the mesh fits."""
        if self.screener and self.too_large(case):
            return simulated_verdict(self.screener.screen_alone(case, timeout))
        return self.checker.judged(case, timeout=timeout)

    def run_afresh(self, case: Case) -> Outcome:
        self.checker.restart()
        return self.run(case)

    def simulate(self, case: Case, timeout: float | None = None) -> Outcome:
        """In simulation, wherever that can be done."""
        if self.screener and limits.can_screen(case):
            outcome = self.screener.screen_alone(case, timeout)
            if not limits.is_beyond_simulator(outcome):
                return outcome
        return self.run(case, timeout)

    def run_remains(self, case: Case) -> Outcome:
        if self.screening and not (outcome := self.simulate(case)).failed:
            return outcome
        return self.run(case)

    def unsharded(self, case: Case, *, simulated: bool = False) -> Trial:
        alone = on_one_device(case)
        return _trial((self.simulate if simulated else self.run)(alone) if alone else None)

    def builtin_cpu(self, case: Case, outcome: Outcome) -> Trial:
        if self.environment.builtin_cpu:
            return _trial(outcome)
        cpu = self._builtin_cpu()
        if case.devices_needed <= kinds.runnable_devices(cpu.environment):
            return _trial(cpu.judged(case))
        if case.devices_needed <= cpu.environment.devices and cpu.environment.can_screen:
            return _trial(simulated_verdict(cpu.screen_alone(case)))
        on_cpu = self.screener and self.screener.environment.builtin_cpu
        return _trial(outcome) if on_cpu else "not run"

    def stock_gpu(self, case: Case) -> Trial:
        target = self._nearest_target()
        return _trial(target.judged(case) if target else None)

    def stock_has(self, fault: KnownFault, case: Case, outcome: Outcome) -> bool:
        """Whether XLA as it is released fails this case, in a compiler that has the fault."""
        if "cpu" in fault.compilers:
            # Each compiler simplifies a program in its own way before the partitioner gets it.
            # So an error needs only its message, but a wrong value says too little by itself.
            by_message = outcome.verdict != "mismatch"
            if (by_message and self.environment.target) or self.builtin_cpu(
                case, outcome
            ) == "wrong":
                return True
            if not by_message:
                return False
        if self.environment.target:
            return True
        target = self._nearest_target()
        if target is None:
            return False
        fitting = catalogue.matches(case, target.judged(case), target.environment)
        return any(each is fault for each, _ in fitting)

    def partitioned(self, case: Case, outcome: Outcome) -> Trial:
        """Whether the very program that the backend compiled is right."""
        if outcome.verdict != "mismatch" or not limits.can_screen(case):
            return "not run"
        if self.too_large(case) or self.environment.target:
            return "wrong"
        texts = self.checker.observe(case, texts=True).texts if limits.can_pack(case) else {}
        text = texts.get("partitioned.hlo")
        found = _trial(machine.judged([case], text, Witness())[0] if text else None)
        if found == "not run" and self.screener and self.environment.builtin_cpu:
            return _trial(self.screener.screen_alone(case))
        return found

    def texts(self, finding: Finding) -> dict[str, str]:
        """What the compiler was given and what it made, as far as it got."""
        if finding.verdict in ("mismatch", "error") and not finding.simulated:
            return self.checker.observe(finding.case, texts=True).texts
        return self.checker.lowered_texts(finding.case)
