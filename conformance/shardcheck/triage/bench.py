"""The places where triage can try a case."""

from shardcheck.backends.backend import Backend
from shardcheck.backends.checker import Checker
from shardcheck.platforms import kinds
from shardcheck.simulation import limits, machine
from shardcheck_oracles.case import Case
from shardcheck_oracles.outcome import Outcome, Witness
from shardcheck_oracles.rewrite import on_one_device
from shardcheck_oracles.run import Finding, Trial


def trial(outcome: Outcome | None) -> Trial:
    if outcome and outcome.failed:
        return "wrong"
    return "right" if outcome and outcome.verdict == "pass" else "not run"


def simulated_verdict(outcome: Outcome) -> Outcome:
    """A screen that runs out of time may be waiting for the simulator, and not for XLA."""
    return Outcome("inconclusive", outcome.detail) if outcome.verdict == "timeout" else outcome


class Bench:
    """With `hunting`, a screen is as good as a run for what is left of a case."""

    def __init__(
        self, backend: Backend, checker: Checker, screener: Checker | None, *, hunting: bool
    ) -> None:
        self.backend, self.checker, self.screener = backend, checker, screener
        self.environment, self.hunting = checker.environment, hunting

    def too_large(self, case: Case) -> bool:
        return self.hunting and case.devices_needed > kinds.runnable_devices(self.environment)

    def judge_of(self, case: Case) -> Checker:
        """Whose verdict on this case is the last word."""
        return self.screener if self.screener and self.too_large(case) else self.checker

    def run(self, case: Case, timeout: float | None = None) -> Outcome:
        """On the backend, wherever the mesh fits."""
        if self.screener and self.too_large(case):
            return simulated_verdict(self.screener.screen_alone(case, timeout))
        return self.checker.judged(case, timeout=timeout)

    def run_afresh(self, case: Case) -> Outcome:
        self.checker.restart()
        return self.run(case)

    def simulate(self, case: Case, likely_pass: str = "") -> Outcome:
        """In simulation, wherever that can be done."""
        if self.screener and limits.can_screen(case):
            outcome = self.screener.screen_alone(case, None, likely_pass)
            if not limits.is_beyond_simulator(outcome):
                return outcome
        return self.run(case)

    def run_remains(self, case: Case) -> Outcome:
        if self.hunting and not (outcome := self.simulate(case)).failed:
            return outcome
        return self.run(case)

    def partitioner_inputs(self, case: Case) -> list[str]:
        """Another vendor's compiler may not show them, so a stock one stands in."""
        is_cpu = self.environment.builtin_cpu and self.environment.processes == 1
        stock = self.screener or (self.checker if is_cpu else self.backend.builtin_cpu())
        return stock.partitioner_inputs(case)

    def unsharded(self, case: Case) -> Trial:
        alone = on_one_device(case)
        return trial(self.run(alone) if alone else None)

    def builtin_cpu(self, case: Case, outcome: Outcome) -> Trial:
        if self.environment.builtin_cpu:
            return trial(outcome)
        cpu = self.backend.builtin_cpu()
        if case.devices_needed <= kinds.runnable_devices(cpu.environment):
            return trial(cpu.judged(case))
        if case.devices_needed <= cpu.environment.devices and cpu.environment.can_screen:
            return trial(simulated_verdict(cpu.screen_alone(case)))
        on_cpu = self.screener and self.screener.environment.builtin_cpu
        return trial(outcome) if on_cpu else "not run"

    def stock_gpu(self, case: Case) -> Outcome | None:
        """On real GPUs, what the case gives on the nearest target."""
        is_hardware = self.environment.nearest_target
        target = self.backend.stock_gpu() if is_hardware else None
        return target.judged(case) if target else None

    def partitioned(self, case: Case, outcome: Outcome) -> Trial:
        """Whether the very program that the backend compiled is right."""
        if outcome.verdict != "mismatch" or not limits.can_screen(case):
            return "not run"
        if self.too_large(case) or self.environment.target:
            return "wrong"
        texts = self.checker.observe(case, texts=True).texts if limits.can_pack(case) else {}
        text = texts.get("partitioned.hlo")
        found = trial(machine.judged([case], text, Witness())[0] if text else None)
        if found == "not run" and self.screener and self.environment.builtin_cpu:
            return trial(self.screener.screen_alone(case))
        return found

    def texts(self, finding: Finding) -> dict[str, str]:
        """What the compiler was given and what it made, as far as it got."""
        if finding.verdict in ("mismatch", "error") and not finding.simulated:
            return self.checker.observe(finding.case, texts=True).texts
        return self.checker.lowered_texts(finding.case)
