"""Checks cases on one worker: runs each side, judges, and forces a law's sides apart."""

import contextlib
import hashlib
import json
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from shardcheck.errors import HarnessError, UsageError
from shardcheck.group import AnyWorker
from shardcheck.worker import STARTUP_SECONDS, WorkerLostError
from shardcheck_oracles import routes
from shardcheck_oracles.case import Case
from shardcheck_oracles.judge import COLLAPSED, judge
from shardcheck_oracles.outcome import Failure, Observation, Outcome
from shardcheck_oracles.run import Environment
from shardcheck_oracles.tensor import InvalidCaseError

_BYTES_PER_TIMEOUT, _STEPS_PER_TIMEOUT = 32 << 20, 500
_GSPMD_FALLBACK = "Module has GSPMD attrs or ops"


def _library_digest(plugin: Path) -> str:
    if plugin.suffix == ".json":
        plugin = Path(json.loads(plugin.read_bytes())["library_path"])
    with plugin.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def describe_backend(worker: AnyWorker) -> Environment:
    """Starts the backend, and makes sure that it is the one that was asked for."""
    options = worker.options
    wanted = (
        f"plugin {options.plugin}" if options.plugin else f"platform {options.platform or 'auto'}"
    )
    try:
        found: Environment = worker.call(
            "probe.environment", bool(options.plugin), timeout=STARTUP_SECONDS
        )
    except (HarnessError, WorkerLostError) as error:
        lines = str(error).strip().splitlines()
        cause = "\n".join(lines) if isinstance(error, WorkerLostError) else lines[-1]
        raise UsageError(f"the backend did not start ({wanted}): {cause}") from None
    partitioner = options.partitioner or found.partitioner
    if partitioner not in found.partitioners:
        raise UsageError(f"JAX {found.jax} has no {partitioner}; it has {found.partitioners[0]}")
    if options.devices and options.devices > found.devices:
        raise UsageError(f"{wanted} has {found.devices} of the {options.devices} devices asked for")
    return replace(
        found,
        partitioner=partitioner,
        partitioners=(partitioner,) if options.partitioner else found.partitioners,
        devices=options.devices or found.devices,
        builtin_cpu=found.builtin_cpu and not options.planted,
        plugin_sha256=_library_digest(options.plugin) if options.plugin else None,
    )


class Checker:
    def __init__(self, worker: AnyWorker, environment: Environment) -> None:
        self.worker, self.environment = worker, environment
        self.reconsider: Callable[[Outcome], Outcome] = lambda outcome: outcome
        """Lets a profile turn a refusal of something that it claims into a failure."""
        self._turn = threading.RLock()  # The thread that makes cases may ask questions too.

    def call(self, function: str, *args: Any, timeout: float | None = None, weight: int = 1) -> Any:
        with self._turn:
            return self.worker.call(function, *args, timeout=timeout, weight=weight)

    def restart(self) -> None:
        with self._turn:
            self.worker.stop()

    def _observation(self, function: str, *args: Any, timeout: float) -> Observation:
        try:
            with self._turn:
                seen: Observation = self.call(function, *args, timeout=timeout)
                fell_back = _GSPMD_FALLBACK in self.worker.output
        except WorkerLostError as lost:
            return Observation(failure=Failure(lost.verdict, str(lost)))
        except HarnessError as error:
            return Observation(failure=Failure("harness", str(error)))
        return (
            replace(seen, witness=replace(seen.witness, partitioner="gspmd")) if fell_back else seen
        )

    def _time_for(self, side: Case, timeout: float | None) -> float:
        nbytes = sum(given.type.nbytes for given in side.inputs) * side.repeats
        steps = sum(1 for _ in side.program.walk())
        effort = min(nbytes / _BYTES_PER_TIMEOUT + steps / _STEPS_PER_TIMEOUT, 20)
        return (timeout or self.worker.options.timeout) * (1 + effort)

    def observe(
        self, side: Case, *, texts: bool = False, timeout: float | None = None
    ) -> Observation:
        request = (replace(side, law=None), self.environment, texts)
        return self._observation("execute.observe", *request, timeout=self._time_for(side, timeout))

    def plan(self, case: Case) -> Observation:
        """Compiles a case of any size, and runs nothing."""
        return self._observation(
            "execute.plan", case, self.environment, timeout=self._time_for(case, None)
        )

    def lowered_texts(self, case: Case) -> dict[str, str]:
        texts: dict[str, str] = {}
        with contextlib.suppress(WorkerLostError, HarnessError):
            texts = self.call("execute.lowered_texts", case, self.environment)
        return texts

    def judged(self, case: Case, *, timeout: float | None = None) -> Outcome:
        observations = [self.observe(side, timeout=timeout) for side in case.sides]
        try:
            return self.reconsider(judge(case, observations))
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
