"""Several hosts. A launcher starts the same command on each; rank 0 leads, and the rest follow."""

import contextlib
import os
import queue
import threading
import time
from multiprocessing import AuthenticationError
from multiprocessing.connection import (
    Client,
    Connection,
    Listener,
    answer_challenge,
    deliver_challenge,
)
from typing import Any, cast

from msgspec.structs import replace

from shardcheck.backends.worker import STARTUP_SECONDS, Worker, WorkerClosedError, WorkerLostError
from shardcheck.errors import HarnessError, ResetError, UsageError
from shardcheck.platforms.options import BackendOptions, Membership
from shardcheck.protocol.calls import Request

KEY_VARIABLE = "SHARDCHECK_CLUSTER_KEY"
_SHORTEST_KEY = 16
_LAUNCHERS = (("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"), ("SLURM_PROCID", "SLURM_NTASKS"))


def placed(options: BackendOptions, rank: int | None) -> tuple[BackendOptions, int]:
    """The options with the number of hosts in them, and this one's rank."""
    if not options.coordinator:
        if rank is not None:
            raise UsageError("--rank needs --coordinator")
        return options, 0
    if rank is None:
        rank, count = _place_from_launcher()
        return replace(options, processes=count), rank
    if not 0 <= rank < options.processes or options.processes < 2:
        raise UsageError(
            f"--rank {rank} needs the number of hosts as --processes, and must be below it"
        )
    return options, rank


def _place_from_launcher() -> tuple[int, int]:
    for rank, count in _LAUNCHERS:
        if rank in os.environ and count in os.environ:
            return int(os.environ[rank]), int(os.environ[count])
    if "TPU_WORKER_ID" in os.environ and "TPU_WORKER_HOSTNAMES" in os.environ:
        return int(os.environ["TPU_WORKER_ID"]), len(os.environ["TPU_WORKER_HOSTNAMES"].split(","))
    raise UsageError(
        "--coordinator needs --rank and --processes, or a rank from Slurm, Open MPI or GKE"
    )


def _meeting_point(options: BackendOptions) -> tuple[tuple[str, int], bytes]:
    host, _, port = (options.coordinator or "").rpartition(":")
    if not (host and port.isdecimal()):
        raise UsageError(f"--coordinator {options.coordinator} is not HOST:PORT")
    key = os.environ.get(KEY_VARIABLE, "")
    if len(key) < _SHORTEST_KEY:
        raise UsageError(
            f"the hosts run what rank 0 sends them, so set {KEY_VARIABLE} on each "
            f"to the same secret of at least {_SHORTEST_KEY} characters"
        )
    return (host, int(port)), key.encode()


class RemoteWorker:
    """A follower's worker, as the leader sees it."""

    output = ""

    def __init__(self, rank: int, connection: Connection[Any, Any], timeout: float) -> None:
        self.rank, self._connection, self._timeout = rank, connection, timeout

    def _ask(self, method: str, *args: Any, **keywords: Any) -> Any:
        patience = 2 * STARTUP_SECONDS + (keywords.get("timeout") or self._timeout)
        try:
            self._connection.send((method, args, keywords))
            if not self._connection.poll(patience):
                raise EOFError
            kind, result = self._connection.recv()
        except EOFError, OSError:
            if method == "call":
                raise WorkerLostError("its host went away", timed_out=False) from None
            raise ResetError(f"the host of process {self.rank} went away") from None
        if kind == "harness":
            raise HarnessError(result)
        if kind != "done":
            raise WorkerLostError(result, timed_out=kind == "timeout")
        return result

    def call[Answer](self, request: Request[Answer], timeout: float | None = None) -> Answer:
        return cast(Answer, self._ask("call", request, timeout=timeout))

    def start(self, membership: Membership) -> None:
        self._ask("start", membership)

    def stop(self) -> None:
        self._ask("stop")

    def interrupt(self) -> None:
        with contextlib.suppress(OSError):
            self._connection.send(("interrupt", (), {}))

    def close(self) -> None:
        self._connection.close()


def await_followers(options: BackendOptions) -> list[RemoteWorker]:
    address, key = _meeting_point(options)
    arrivals: queue.Queue[RemoteWorker] = queue.Queue()
    try:
        listener = Listener(address, backlog=4 * options.processes)
    except OSError as error:
        raise UsageError(f"cannot listen on {options.coordinator}: {error.strerror}") from None

    def admit(connection: Connection[Any, Any]) -> None:
        try:
            deliver_challenge(connection, key)
            answer_challenge(connection, key)
            arrivals.put(RemoteWorker(connection.recv(), connection, options.timeout))
        except AuthenticationError, AssertionError, EOFError, OSError:
            connection.close()

    def listen() -> None:
        """A caller that says nothing, as a port scanner does, holds up only its own thread."""
        with contextlib.suppress(OSError):
            while arrivals.unfinished_tasks < options.processes - 1:
                threading.Thread(target=admit, args=(listener.accept(),), daemon=True).start()

    threading.Thread(target=listen, daemon=True).start()
    try:
        followers = [arrivals.get(timeout=STARTUP_SECONDS) for _ in range(1, options.processes)]
    except queue.Empty:
        raise UsageError(
            f"not all {options.processes} processes came to {options.coordinator}"
        ) from None
    finally:
        listener.close()
    followers.sort(key=lambda follower: follower.rank)
    if (ranks := [each.rank for each in followers]) != list(range(1, options.processes)):
        raise UsageError(f"each host needs a rank of its own, but these came: {ranks}")
    return followers


def _join(options: BackendOptions) -> Connection[Any, Any]:
    address, key = _meeting_point(options)
    deadline = time.monotonic() + STARTUP_SECONDS
    while True:
        try:
            return Client(address, authkey=key)
        except AuthenticationError:
            raise UsageError(f"{KEY_VARIABLE} differs from rank 0's") from None
        except OSError as error:
            if time.monotonic() > deadline:
                raise UsageError(f"cannot reach {options.coordinator}: {error}") from None
            time.sleep(0.2)


def follow(options: BackendOptions, rank: int) -> int:
    """Does what the leader asks until it hangs up."""
    with _join(options) as leader, contextlib.closing(Worker(options)) as worker:
        leader.send(rank)

        def answer(method: str, args: Any, keywords: Any) -> None:
            with contextlib.suppress(OSError, WorkerClosedError):
                try:
                    leader.send(("done", getattr(worker, method)(*args, **keywords)))
                except WorkerLostError as lost:
                    leader.send((lost.verdict, str(lost)))
                except (HarnessError, ResetError) as error:
                    leader.send(("harness", str(error)))

        with contextlib.suppress(EOFError, OSError):
            while request := leader.recv():
                if request[0] == "interrupt":
                    worker.interrupt()
                else:
                    threading.Thread(target=answer, args=request, daemon=True).start()
    return 0
