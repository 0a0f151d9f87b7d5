"""Several processes as one worker. They run the same calls in the same order, or none do."""

import socket
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

from msgspec.structs import replace

from shardcheck.backends import cluster
from shardcheck.backends.cluster import RemoteWorker
from shardcheck.backends.worker import (
    CALLS_BEFORE_RECYCLING,
    STARTUP_SECONDS,
    Channel,
    Worker,
    WorkerLostError,
)
from shardcheck.platforms.options import BackendOptions, Membership
from shardcheck.protocol import calls
from shardcheck.protocol.calls import Request

if TYPE_CHECKING:
    from shardcheck_oracles.outcome import Observation


def _free_address(host: str) -> str:
    with socket.create_server((host, 0)) as probe:
        return f"{host}:{probe.getsockname()[1]}"


def memberships(address: str, processes: int, present: int, wanted: int | None) -> list[Membership]:
    """Deals out a machine's GPUs. Where there are too few, processes share them."""
    each = min(present, max(1, (wanted or present) // processes))
    shared = each * processes > present
    return [
        Membership(address, rank, tuple((rank * each + i) % present for i in range(each)), shared)
        for rank in range(processes)
    ]


def _merged(seen: Sequence[Observation]) -> Observation:
    """Every process reports the buffers of its own devices."""
    if failed := [each for each in seen if each.failure]:
        return failed[0]
    runs = tuple(
        tuple(
            {device: buffer for part in parts for device, buffer in part.items()}
            for parts in zip(*(each.runs[place] for each in seen), strict=True)
        )
        for place in (0, -1)[: max(len(each.runs) for each in seen)]
    )
    return replace(seen[0], runs=runs)


class Group:
    def __init__(self, options: BackendOptions) -> None:
        self.options = options
        self.members: list[Worker | RemoteWorker] = [Worker(options)]
        if options.coordinator:
            self.members += cluster.await_followers(options)
        else:
            self.members += [Worker(options) for _ in range(1, options.processes)]
        self._pool = ThreadPoolExecutor(len(self.members))
        self._calls_left = 0

    @property
    def output(self) -> str:
        return self.members[0].output

    def _everywhere(self, act: Callable[[int, Any], Any]) -> list[Any]:
        """If one process fails, the others would wait for it forever, so they are stopped."""
        futures = [self._pool.submit(act, *pair) for pair in enumerate(self.members)]
        done, waiting = wait(futures, return_when=FIRST_EXCEPTION)
        errors = [(futures.index(each), error) for each in done if (error := each.exception())]
        if not errors:
            return [future.result() for future in futures]
        self._calls_left = 0
        for future in waiting:
            self.members[futures.index(future)].interrupt()
        wait(futures)
        rank, error = min(errors, key=lambda pair: pair[0])
        if isinstance(error, WorkerLostError):
            message = f"{error}\nin process {rank} of {len(futures)}"
            raise WorkerLostError(message, timed_out=error.verdict == "timeout") from None
        raise error

    @cached_property
    def _devices_to_divide(self) -> int:
        """On a cluster each host has its own, and each CPU process makes its own."""
        from shardcheck.platforms import kinds

        if self.options.coordinator:
            return 0
        name, count = self.members[0].call(calls.local_devices(), STARTUP_SECONDS)
        self.members[0].stop()
        return count if kinds.platform_named(name).divisible else 0

    def _memberships(self) -> list[Membership]:
        options, present = self.options, self._devices_to_divide
        address = _free_address((options.coordinator or "127.0.0.1:").rpartition(":")[0])
        if present:
            return memberships(address, options.processes, present, options.devices)
        return [Membership(address, rank) for rank in range(options.processes)]

    def call[Answer](
        self, request: Request[Answer], timeout: float | None = None, weight: int = 1
    ) -> Answer:
        if self._calls_left <= 0:
            self._everywhere(lambda rank, member: member.stop())
            places = self._memberships()
            self._everywhere(lambda rank, member: member.start(places[rank]))
            self._calls_left = CALLS_BEFORE_RECYCLING
        self._calls_left -= weight
        results: list[Answer] = self._everywhere(lambda rank, member: member.call(request, timeout))
        if request.name != calls.observe.name:
            return results[0]
        seen = cast("list[Observation]", results)
        if len({each.failure for each in seen}) > 1:  # They are out of step.
            self._calls_left = 0
        return cast(Answer, _merged(seen))

    def stop(self) -> None:
        self._calls_left = 0

    def close(self) -> None:
        # Each waits for the others as it leaves, so they must all be told at once.
        with ThreadPoolExecutor(len(self.members)) as closing:
            list(closing.map(lambda member: member.close(), self.members))
        self._pool.shutdown(wait=False)


def new_worker(options: BackendOptions) -> Channel:
    options.validate()
    return Group(options) if options.processes > 1 else Worker(options)
