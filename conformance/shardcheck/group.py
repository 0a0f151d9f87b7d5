"""Several processes as one worker. They run the same calls in the same order, or none do."""

import socket
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from shardcheck.options import BackendOptions, Membership
from shardcheck.worker import CALLS_BEFORE_RECYCLING, Worker, WorkerLostError

if TYPE_CHECKING:
    from shardcheck.cluster import RemoteWorker
    from shardcheck_oracles.outcome import Observation


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def _merged(seen: "Sequence[Observation]") -> "Observation":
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
            from shardcheck import cluster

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

    def call(self, function: str, *args: Any, timeout: float | None = None, weight: int = 1) -> Any:
        if self._calls_left <= 0:
            host = (self.options.coordinator or "127.0.0.1:").rpartition(":")[0]
            address = f"{host}:{_free_port()}"
            self._everywhere(lambda rank, member: member.stop())
            self._everywhere(lambda rank, member: member.start(Membership(address, rank)))
            self._calls_left = CALLS_BEFORE_RECYCLING
        self._calls_left -= weight
        results = self._everywhere(
            lambda rank, member: member.call(function, *args, timeout=timeout)
        )
        if function != "execute.observe":
            return results[0]
        if len({each.failure for each in results}) > 1:  # They are out of step.
            self._calls_left = 0
        return _merged(results)

    def stop(self) -> None:
        self._calls_left = 0

    def close(self) -> None:
        for member in self.members:
            member.close()
        self._pool.shutdown(wait=False)


AnyWorker = Worker | Group


def new_worker(options: BackendOptions) -> AnyWorker:
    return Group(options) if options.processes > 1 else Worker(options)
