"""The workers of one run: on the backend under test, and on built-in CPU to compare with."""

import threading
from types import TracebackType

from shardcheck import devices
from shardcheck.checker import Checker, describe_backend
from shardcheck.errors import UsageError
from shardcheck.options import BackendOptions, available_cores
from shardcheck.screener import Screener
from shardcheck.worker import Worker, WorkerClosedError
from shardcheck_generators.target import Target
from shardcheck_oracles.case import Case
from shardcheck_oracles.outcome import Outcome


class Backend:
    """Starts at once, so that a backend that is not there fails before anything is stored."""

    def __init__(self, options: BackendOptions, first: Worker | None = None) -> None:
        self.options = options
        self._workers: list[Worker] = []
        self._closed = False
        self._guard, self._cpu_guard = threading.Lock(), threading.Lock()
        self._cpu: Checker | None = None
        self._lock = devices.device_lock(options)
        try:
            worker = self._adopt(first or Worker(options))
            if devices.may_be_exclusive(options):
                self._lock.acquire()
            self.environment = describe_backend(worker)
        except BaseException:
            self.close()
            raise
        self.exclusive = options.exclusive or (
            options.exclusive is None and self.environment.platform != "cpu"
        )
        if not self.exclusive:
            self._lock.release()
        self.first = Checker(worker, self.environment)

    def _adopt(self, worker: Worker) -> Worker:
        with self._guard:
            self._workers.append(worker)
            if self._closed:
                worker.close()
                raise WorkerClosedError
        return worker

    def checkers(self, count: int | None) -> list[Checker]:
        if self.exclusive and count and count > 1:
            raise UsageError(f"{self.environment.platform} devices take one worker, not {count}")
        count = count or (1 if self.exclusive else available_cores())
        more = (self._adopt(Worker(self.options)) for _ in range(count - 1))
        return [self.first, *(Checker(worker, self.environment) for worker in more)]

    @property
    def target(self) -> Target:
        found = self.environment
        others = tuple(each for each in found.partitioners if each != found.partitioner)
        return Target(found.devices, found.dtypes, others, found.shardy_ops)

    def cpu_worker(self, devices: int) -> Worker:
        own = self.options
        options = BackendOptions("cpu", devices=devices, partitioner=own.partitioner, timeout=own.timeout)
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
        return Screener(checker.worker, found.partitioner) if on_cpu and found.can_screen else None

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
