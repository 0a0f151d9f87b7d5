"""Checks cases on one worker: runs each side, judges, and forces a law's sides apart."""

import contextlib
import hashlib
import threading
import traceback

from msgspec.structs import replace

from shardcheck.errors import HarnessError, UsageError
from shardcheck.worker import Worker, WorkerLostError
from shardcheck_oracles import routes
from shardcheck_oracles.case import Case
from shardcheck_oracles.judge import COLLAPSED, judge
from shardcheck_oracles.outcome import Failure, Observation, Outcome
from shardcheck_oracles.run import Environment
from shardcheck_oracles.tensor import InvalidCaseError

_GSPMD_FALLBACK = "Module has GSPMD attrs or ops"


def describe_backend(worker: Worker) -> Environment:
    """Starts the backend, and makes sure that it is the one that was asked for."""
    options = worker.options
    wanted = f"plugin {options.plugin}" if options.plugin else f"platform {options.platform or 'auto'}"
    try:
        found: Environment = worker.call("probe.environment", bool(options.plugin), timeout=300)
    except (HarnessError, WorkerLostError) as error:
        lines = str(error).strip().splitlines()
        cause = "\n".join(lines) if isinstance(error, WorkerLostError) else lines[-1]
        raise UsageError(f"the backend did not start ({wanted}): {cause}") from None
    partitioner = options.partitioner or found.partitioner
    if partitioner not in found.partitioners:
        raise UsageError(f"JAX {found.jax} has no {partitioner}; it has {found.partitioners[0]}")
    if options.devices and options.devices > found.devices:
        raise UsageError(f"{wanted} has {found.devices} of the {options.devices} devices asked for")
    digest = None
    if options.plugin:
        with options.plugin.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
    return replace(
        found,
        partitioner=partitioner,
        partitioners=(partitioner,) if options.partitioner else found.partitioners,
        devices=options.devices or found.devices,
        builtin_cpu=found.builtin_cpu and not options.planted,
        plugin_sha256=digest,
    )


class Checker:
    def __init__(self, worker: Worker, environment: Environment) -> None:
        self.worker, self.environment = worker, environment
        self._turn = threading.Lock()  # A hunt's threads share an accelerator's one worker.

    def observe(self, side: Case, *, texts: bool = False, timeout: float | None = None) -> Observation:
        request = (replace(side, law=None), self.environment, texts)
        try:
            with self._turn:
                seen: Observation = self.worker.call("execute.observe", *request, timeout=timeout)
                fell_back = _GSPMD_FALLBACK in self.worker.output
        except WorkerLostError as lost:
            return Observation(failure=Failure(lost.verdict, str(lost)))
        except HarnessError as error:
            return Observation(failure=Failure("harness", str(error)))
        if fell_back:
            return replace(seen, witness=replace(seen.witness, partitioner="gspmd"))
        return seen

    def lowered_texts(self, case: Case) -> dict[str, str]:
        texts: dict[str, str] = {}
        with self._turn, contextlib.suppress(WorkerLostError, HarnessError):
            texts = self.worker.call("execute.lowered_texts", case, self.environment)
        return texts

    def judged(self, case: Case, *, timeout: float | None = None) -> Outcome:
        observations = [self.observe(side, timeout=timeout) for side in case.sides]
        try:
            return judge(case, observations)
        except InvalidCaseError:
            return Outcome("inconclusive", traceback.format_exc(-3), harness_failed=True)

    def check(self, case: Case) -> tuple[Case, Outcome]:
        """Gives the case as it was last run, which for a collapsed law has barriers in it."""
        outcome = self.judged(case)
        for variant in routes.forced_apart(case) if case.law else ():
            if not outcome.detail.startswith(COLLAPSED):
                break
            second = self.judged(variant)
            if second.verdict != "unsupported":
                case, outcome = variant, second
        return case, outcome
