"""The workers of one run: on the backend under test, and on stock XLA to compare with."""

import threading
from functools import cached_property
from types import TracebackType

from shardcheck.backends import devices
from shardcheck.backends.checker import Checker, describe_backend
from shardcheck.backends.group import new_worker
from shardcheck.backends.profile import Profile
from shardcheck.backends.target_checker import TargetChecker
from shardcheck.backends.worker import Channel, Worker, WorkerClosedError
from shardcheck.errors import UsageError
from shardcheck.platforms import kinds
from shardcheck.platforms.options import BackendOptions, available_cores
from shardcheck.simulation.limits import is_affordable
from shardcheck_generators import tunings
from shardcheck_generators.target import Target
from shardcheck_oracles.case import Case
from shardcheck_oracles.run import Environment

DEVICES_FOR_REPRODUCERS = 16


class Backend:
    """Starts at once, so that a backend that is not there fails before anything is stored."""

    def __init__(
        self,
        options: BackendOptions,
        first: Channel | None = None,
        profile: Profile | None = None,
    ) -> None:
        self.options, self.profile = options, profile
        self._workers: list[Channel] = []
        self._closed = False
        self._guard, self._stock_guard = threading.Lock(), threading.RLock()
        self._stock: dict[str | None, Checker] = {}
        self._lock = devices.DeviceLock(options)
        try:
            worker = self._adopt(first or new_worker(options))
            if devices.may_be_exclusive(options):
                self._lock.acquire()
            self.environment = describe_backend(worker)
        except BaseException:
            self.close()
            raise
        self.platform = kinds.platform_of(self.environment)
        exclusive = self.platform.exclusive if options.exclusive is None else options.exclusive
        self.exclusive = exclusive or options.coordinator is not None
        if not self.exclusive:
            self._lock.release()
        self.first = self._own_checker(worker)

    def _adopt(self, worker: Channel) -> Channel:
        with self._guard:
            self._workers.append(worker)
            if self._closed:
                worker.close()
                raise WorkerClosedError
        return worker

    def _checker(
        self, worker: Channel, environment: Environment, *, has_profile: bool = False
    ) -> Checker:
        if environment.target:
            return TargetChecker(worker, environment, self.builtin_cpu, has_profile=has_profile)
        return Checker(worker, environment, has_profile=has_profile)

    def _own_checker(self, worker: Channel) -> Checker:
        return self._checker(worker, self.environment, has_profile=self.profile is not None)

    def checkers(self, count: int | None, most: int | None = None) -> list[Checker]:
        if self.exclusive and count and count > 1:
            raise UsageError(f"{self.environment.platform} devices take one worker, not {count}")
        count = count or (
            1
            if self.exclusive
            else max(1, min(available_cores() // self.options.processes, most or 1 << 16))
        )
        more = (self._adopt(new_worker(self.options)) for _ in range(count - 1))
        return [self.first, *map(self._own_checker, more)]

    @cached_property
    def target(self) -> Target:
        found, given = self.environment, dict(self.options.compiler_options)
        offered = [each for each in tunings.offered(self.platform.compiler) if each[0] not in given]
        target = Target(
            found.devices,
            found.dtypes,
            tuple(each for each in found.partitioners if each != found.partitioner),
            all_devices=found.processes > 1,
            compiler_options=self.first.accepted(offered) if offered else (),
            compiles_only=bool(found.target),
            few_device_orders=bool(self.platform.most_device_lists),
        )
        return self.profile.claims.narrowed(target) if self.profile else target

    def allows(self, case: Case) -> bool:
        """A target's cases are all simulated, which for some on large meshes takes too long."""
        too_costly = self.environment.target and not is_affordable(case)
        return not (too_costly or self.unclaimed(case))

    def unclaimed(self, case: Case) -> str | None:
        return self.profile.claims.missing(case) if self.profile else None

    def _stock_checker(self, target: str | None, count: int) -> Checker:
        """On built-in CPU or a target, with nothing of the vendor's."""
        own = self.options
        options = BackendOptions(
            None if target else "cpu",
            devices=count,
            partitioner=own.partitioner,
            timeout=own.timeout,
            target=target,
            regression=own.regression,
        )
        worker = self._adopt(Worker(options))
        return self._checker(worker, describe_backend(worker))

    def _shared_stock(self, target: str | None) -> Checker:
        with self._stock_guard:
            if target not in self._stock:
                count = max(self.environment.devices, DEVICES_FOR_REPRODUCERS)
                self._stock[target] = self._stock_checker(target, count)
            return self._stock[target]

    def builtin_cpu(self) -> Checker:
        return self._shared_stock(None)

    def stock_gpu(self) -> Checker | None:
        """For a target or real NVIDIA GPUs, XLA's compiler for them, with nothing else."""
        name = self.environment.target or self.environment.nearest_target
        return self._shared_stock(name) if name else None

    def own_screener(self, checker: Checker) -> Checker | None:
        """CPU's compiler and a target's can be stopped early in the very worker that runs them."""
        found = self.environment
        stock_cpu = self.platform is kinds.CPU and not self.options.plugin
        can = (stock_cpu or found.target) and found.processes == 1 and found.can_screen
        return checker if can else None

    def screener(self, checker: Checker, count: int) -> Checker:
        """Where the backend's compiler cannot screen, the stock one that is most like it does."""
        nearest = self.environment.nearest_target
        return self.own_screener(checker) or self._stock_checker(nearest, count)

    def close(self) -> None:
        with self._guard:
            self._closed = True
        for worker in self._workers:
            worker.close()
        self._lock.release()

    def __enter__(self) -> Backend:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self.close()
