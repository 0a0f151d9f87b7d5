"""The workers of one run: on the backend under test, and on built-in CPU to compare with."""

import threading
from types import TracebackType

from shardcheck import devices
from shardcheck.checker import Checker, describe_backend
from shardcheck.errors import UsageError
from shardcheck.group import AnyWorker, new_worker
from shardcheck.options import BackendOptions, available_cores
from shardcheck.profile import Profile, refusals_fail
from shardcheck.screener import Screener
from shardcheck.worker import Worker, WorkerClosedError
from shardcheck_generators.target import Target
from shardcheck_oracles.case import Case
from shardcheck_oracles.outcome import Outcome
from shardcheck_oracles.run import Summary


class Backend:
    """Starts at once, so that a backend that is not there fails before anything is stored."""

    def __init__(
        self,
        options: BackendOptions,
        first: AnyWorker | None = None,
        profile: Profile | None = None,
    ) -> None:
        self.options, self.profile = options, profile
        self._workers: list[AnyWorker] = []
        self._closed = False
        self._guard, self._cpu_guard = threading.Lock(), threading.Lock()
        self._cpu: Checker | None = None
        self._lock = devices.device_lock(options)
        try:
            worker = self._adopt(first or new_worker(options))
            if devices.may_be_exclusive(options):
                self._lock.acquire()
            self.environment = describe_backend(worker)
        except BaseException:
            self.close()
            raise
        self.exclusive = (
            options.exclusive
            or (options.exclusive is None and self.environment.platform != "cpu")
            or (options.coordinator is not None)
        )
        if not self.exclusive:
            self._lock.release()
        self.first = self._checker(worker)

    def _adopt(self, worker: AnyWorker) -> AnyWorker:
        with self._guard:
            self._workers.append(worker)
            if self._closed:
                worker.close()
                raise WorkerClosedError
        return worker

    def _checker(self, worker: AnyWorker) -> Checker:
        checker = Checker(worker, self.environment)
        if self.profile:
            checker.reconsider = refusals_fail
        return checker

    def checkers(self, count: int | None, most: int | None = None) -> list[Checker]:
        if self.exclusive and count and count > 1:
            raise UsageError(f"{self.environment.platform} devices take one worker, not {count}")
        count = count or (
            1
            if self.exclusive
            else max(1, min(available_cores() // self.options.processes, most or 1 << 16))
        )
        more = (self._adopt(new_worker(self.options)) for _ in range(count - 1))
        return [self.first, *map(self._checker, more)]

    @property
    def target(self) -> Target:
        found = self.environment
        others = tuple(each for each in found.partitioners if each != found.partitioner)
        target = Target(found.devices, found.dtypes, others, all_devices=found.processes > 1)
        return self.profile.claims.narrowed(target) if self.profile else target

    def summary(self, command: str, seed: int | None, *, strict: bool) -> Summary:
        waivers = self.profile.waivers if self.profile else ()
        return Summary(
            command=command, environment=self.environment, seed=seed, strict=strict, waivers=waivers
        )

    def allows(self, case: Case) -> bool:
        return not self.unclaimed(case)

    def unclaimed(self, case: Case) -> str | None:
        return self.profile.claims.missing(case) if self.profile else None

    def cpu_worker(self, devices: int) -> AnyWorker:
        own = self.options
        options = BackendOptions(
            "cpu", devices=devices, partitioner=own.partitioner, timeout=own.timeout
        )
        return self._adopt(Worker(options))

    def on_builtin_cpu(self, case: Case) -> Outcome:
        with self._cpu_guard:
            if self._cpu is None:
                worker = self.cpu_worker(self.environment.devices)
                self._cpu = Checker(worker, describe_backend(worker))
        return self._cpu.judged(case)

    def own_screener(self, checker: Checker) -> Screener | None:
        """XLA's CPU compiler can be stopped early in the very worker that runs it."""
        found = self.environment
        on_cpu = found.platform == "cpu" and not self.options.plugin and found.processes == 1
        return Screener(checker, found) if on_cpu and found.can_screen else None

    def close(self) -> None:
        with self._guard:
            self._closed = True
        for worker in self._workers:
            worker.close()
        self._lock.release()

    def __enter__(self) -> "Backend":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self.close()
