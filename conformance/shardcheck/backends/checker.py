"""Checks cases on one worker: runs each side, judges, and forces a law's sides apart."""

import contextlib
import hashlib
import json
import threading
import time
import traceback
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from shardcheck.backends.profile import refusals_fail
from shardcheck.backends.worker import BUSY, STARTUP_SECONDS, Channel, WorkerLostError
from shardcheck.errors import BusyError, HarnessError, UsageError
from shardcheck.platforms import kinds
from shardcheck.platforms.options import BackendOptions
from shardcheck.protocol import calls
from shardcheck.protocol.calls import Request
from shardcheck.simulation.limits import loss_of_worker
from shardcheck_oracles import routes
from shardcheck_oracles.case import Case
from shardcheck_oracles.compiling import Option, is_storable, option_text
from shardcheck_oracles.judge import COLLAPSED, judge
from shardcheck_oracles.outcome import Failure, Observation, Outcome
from shardcheck_oracles.run import Environment
from shardcheck_oracles.tensor import Ints, InvalidCaseError

_BYTES_PER_TIMEOUT, _STEPS_PER_TIMEOUT = 32 << 20, 500
_GSPMD_FALLBACK = "Module has GSPMD attrs or ops"


def _library_digest(plugin: Path) -> str:
    if plugin.suffix == ".json":
        plugin = Path(json.loads(plugin.read_bytes())["library_path"])
    with plugin.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _not_started(options: BackendOptions, error: Exception) -> UsageError:
    lines = str(error).strip().splitlines()
    cause = "\n".join(lines) if isinstance(error, WorkerLostError) else lines[-1]
    kind = BusyError if BUSY.search(str(error)) else UsageError
    return kind(f"the backend did not start ({_wanted(options)}): {cause}")


def _wanted(options: BackendOptions) -> str:
    if options.target:
        return f"target {options.target}"
    return (
        f"plugin {options.plugin}" if options.plugin else f"platform {options.platform or 'auto'}"
    )


def describe_backend(worker: Channel) -> Environment:
    """Starts the backend, and makes sure that it is the one that was asked for."""
    options, wanted = worker.options, _wanted(worker.options)
    try:
        found = worker.call(calls.describe(options), STARTUP_SECONDS)
        refused: dict[Option, str] = {}
        if given := options.compiler_options:
            refused = worker.call(calls.refused_options(given, options.target), STARTUP_SECONDS)
    except (HarnessError, WorkerLostError) as error:
        raise _not_started(options, error) from None
    for option in refused:
        raise UsageError(f"the compiler refuses {option_text(*option)}: {refused[option]}")
    if found.processes != options.processes:
        raise UsageError(
            f"the backend spans {found.processes} processes; start this command on each host, "
            "with --coordinator"
        )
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
        compiler_options=options.compiler_options,
    )


class Checker:
    """What the rest of the harness sees of a real backend, a group of processes or a target."""

    _observe, _plan = calls.observe, calls.plan

    def __init__(
        self, worker: Channel, environment: Environment, *, has_profile: bool = False
    ) -> None:
        self.worker, self.environment = worker, environment
        self.platform = kinds.platform_of(environment)
        self._has_profile = has_profile
        self.slowest_answer = 0.0
        """The most seconds that a side has taken, those on a cold backend included."""
        self._device_lists: set[Ints] = set()
        self._turn = threading.RLock()  # The thread that makes cases may ask questions too.

    def call[Answer](
        self, request: Request[Answer], timeout: float | None = None, weight: int = 1
    ) -> Answer:
        with self._turn:
            return self.worker.call(request, timeout, weight)

    def restart(self) -> None:
        with self._turn:
            self.worker.stop()
            self._device_lists.clear()

    def accepted(self, options: Sequence[Option]) -> tuple[Option, ...]:
        """Those of the options that this compiler has."""
        refused = self.call(
            calls.refused_options(options, self.environment.target), STARTUP_SECONDS
        )
        return tuple(option for option in options if option not in refused)

    def _needs_restart(self, seen: Observation) -> bool:
        self._device_lists |= seen.device_lists if self.platform.most_device_lists else set()
        if len(self._device_lists) > (self.platform.most_device_lists or 0):
            return True
        return self.platform.errors_last and bool(seen.failure and seen.failure.verdict == "error")

    def _observation(self, request: Request[Observation], timeout: float) -> Observation:
        try:
            with self._turn:
                started = time.monotonic()
                seen = self.call(request, timeout)
                self.slowest_answer = max(self.slowest_answer, time.monotonic() - started)
                fell_back = _GSPMD_FALLBACK in self.worker.output
                if self._needs_restart(seen):
                    self.restart()
        except WorkerLostError as lost:
            return Observation(failure=loss_of_worker(lost.verdict, str(lost)))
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
        request = self._observe(replace(side, law=None), self.environment, texts)
        return self._observation(request, self._time_for(side, timeout))

    def plan(self, case: Case) -> Observation:
        """Compiles a case of any size, and runs nothing."""
        request = self._plan(self.with_given_options(case), self.environment)
        return self._observation(request, self._time_for(case, None))

    def lowered_texts(self, case: Case) -> dict[str, str]:
        texts: dict[str, str] = {}
        with contextlib.suppress(WorkerLostError, HarnessError):
            texts = self.call(calls.lowered_texts(case, self.environment))
        return texts

    def partitioner_inputs(self, case: Case) -> list[str]:
        """Each module of a case, with the shardings that propagation gave it."""
        texts: list[str] = []
        with contextlib.suppress(WorkerLostError, HarnessError):
            texts = self.call(calls.partitioner_inputs(case, self.environment))
        return texts

    def dump_each_pass(self, case: Case, folder: str) -> None:
        with contextlib.suppress(WorkerLostError, HarnessError):
            self.call(calls.dump_each_pass(replace(case, law=None), self.environment, folder))

    def judged(self, case: Case, *, timeout: float | None = None) -> Outcome:
        observations = [self.observe(side, timeout=timeout) for side in case.sides]
        try:
            outcome = judge(case, observations, self.platform.accuracy)
        except InvalidCaseError:
            return Outcome("inconclusive", traceback.format_exc(-3), harness_failed=True)
        return refusals_fail(outcome) if self._has_profile else outcome

    def with_given_options(self, case: Case) -> Case:
        """The user's compiler options become the case's own, so that they are shrunk with it."""
        given = self.environment.compiler_options
        return (
            case.with_options(tuple(each for each in given if is_storable(*each)))
            if given
            else case
        )

    def screen(
        self, cases: Sequence[Case], timeout: float | None = None
    ) -> list[Outcome] | Outcome:
        """An outcome in simulation for each case, or one for all if their compilation failed."""
        # What JAX caches of a case grows with its mesh.
        weight = len(cases) * (1 + cases[0].mesh.size // 64)
        try:
            found = self.call(calls.screen(cases, self.environment), timeout, weight)
        except WorkerLostError as lost:
            found = loss_of_worker(lost.verdict, str(lost))
        except HarnessError as error:
            found = Failure("harness", str(error))
        return found.outcome() if isinstance(found, Failure) else found

    def trace(self, cases: Sequence[Case]) -> list[Failure | None]:
        """Gives nothing if the worker was lost."""
        found: list[Failure | None] = []
        with contextlib.suppress(WorkerLostError):
            found = self.call(calls.trace(cases, self.environment), None, len(cases))
        return found

    def screen_alone(
        self, case: Case, timeout: float | None = None, likely_pass: str = ""
    ) -> Outcome:
        """`likely_pass` spares a target the search for the pass behind a wrong value."""
        found = self.screen([case], timeout)
        return found[0] if isinstance(found, list) else found

    def check(self, case: Case) -> tuple[Case, Outcome]:
        """Gives the case as it was last run, which for a collapsed law has barriers in it."""
        case = self.with_given_options(case)
        outcome = self.judged(case)
        for variant in routes.forced_apart(case) if case.law else ():
            if not outcome.detail.startswith(COLLAPSED):
                break
            second = self.judged(variant)
            if second.verdict != "unsupported":
                case, outcome = variant, second
        return case, outcome
