"""A child process that runs JAX, so that an abort or a hang costs one case and no more."""

import contextlib
import fcntl
import os
import re
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Connection
from typing import Literal, Protocol, cast

from shardcheck.errors import HarnessError, ResetError
from shardcheck.platforms.options import BackendOptions, Membership
from shardcheck.protocol import calls
from shardcheck.protocol.calls import Request

STARTUP_SECONDS = 120.0
CALLS_BEFORE_RECYCLING = 3000
_RESET_SECONDS = 600
_LEAVING_SECONDS = 30
_BUSY_PAUSES = (1, 2, 4, 8)
BUSY = re.compile(r"already in use|busy|lockfile|temporarily unavailable|OUT_OF_MEMORY", re.I)
"""How a backend fails to start while another process has its devices, or is letting go of them."""
_LOG_TAIL = 1 << 16
_LOG_LIMIT = 1 << 26
_POLL_SECONDS = 0.015
_ABORTING = re.compile(rb"^F\d{4} [\d:.]+ +\d+ \S+:\d+\] .*\n", re.M)
"""Abseil logs this, spends 0.1 s on naming its stack frames, and then always aborts."""
_FATAL = re.compile(
    r"Check failed: .*|^(?:F\d{4}|\S+ \S+: F) .*?\] .*|^LLVM ERROR.*|^.*Assertion .* failed.*", re.M
)


class WorkerLostError(Exception):
    def __init__(self, message: str, *, timed_out: bool) -> None:
        super().__init__(message)
        self.verdict: Literal["timeout", "crash"] = "timeout" if timed_out else "crash"


class WorkerClosedError(Exception):
    """The run is being stopped, so what the worker was doing says nothing about the backend."""


class Channel(Protocol):
    """Where requests go: to one process, or to several in step."""

    options: BackendOptions

    @property
    def output(self) -> str:
        """The end of what was written to stderr during the last call."""

    def call[Answer](
        self, request: Request[Answer], timeout: float | None = None, weight: int = 1
    ) -> Answer: ...

    def stop(self) -> None:
        """The next call gets a new backend."""

    def close(self) -> None: ...


class Worker:
    """Sends requests to a server, which it replaces as needed."""

    def __init__(self, options: BackendOptions) -> None:
        self.options = options
        self.output = ""
        """The end of what the server wrote during the last call."""
        self._log = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        fcntl.fcntl(self._log, fcntl.F_SETFL, os.O_APPEND)  # So that truncating leaves no hole.
        self._server: Connection | None = None
        self._calls = 0
        self._closed = False
        self._leaves_in_order = False
        self._spawn()

    def _spawn(self) -> None:
        self._control, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "shardcheck.child.serve", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env=self.options.process_environment(),
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                start_new_session=True,  # Ctrl-C is for the parent, which then stops us.
            )

    def call[Answer](
        self, request: Request[Answer], timeout: float | None = None, weight: int = 1
    ) -> Answer:
        """`weight` is the number of cases in the call, whose traces JAX's caches keep."""
        if self._calls >= CALLS_BEFORE_RECYCLING:
            self.stop()
        if self._server is None:
            self._start_when_free()
        self._calls += weight
        try:
            return self._exchange(request, timeout or self.options.timeout)
        except WorkerLostError as lost:
            if lost.verdict == "timeout" and self.options.reset:
                _reset_devices(self.options.reset)
            raise

    def _start_when_free(self) -> None:
        for pause in _BUSY_PAUSES:
            try:
                self.start(None)
                return
            except (HarnessError, WorkerLostError) as error:
                if not BUSY.search(str(error)):
                    raise
            time.sleep(pause)
        self.start(None)

    def start(self, membership: Membership | None) -> None:
        self.stop()
        if self._closed:
            raise WorkerClosedError
        if self._process.returncode is not None:
            self._control.close()
            self._spawn()
        ours, theirs = socket.socketpair()
        with theirs, contextlib.suppress(OSError):
            socket.send_fds(self._control, [b"s"], [theirs.fileno(), self._log.fileno()])
        self._server, self._calls = Connection(ours.detach()), 0
        self._leaves_in_order = False
        try:
            request = calls.start(self.options, membership)
            self._leaves_in_order = self._exchange(request, STARTUP_SECONDS)
        except HarnessError:
            self.stop()
            raise

    def stop(self) -> None:
        if self._server:
            self._let_leave()
            self._stop_server()

    def _let_leave(self) -> None:
        """Gives the server time to finish what it is doing, and to hand its devices back."""
        server = self._server
        if not (server and self._leaves_in_order):
            return
        with contextlib.suppress(OSError):
            server.send(calls.leave())
            hanging_up = select.poll()
            hanging_up.register(server.fileno(), select.POLLHUP)
            hanging_up.poll(1000 * _LEAVING_SECONDS)

    def interrupt(self) -> None:
        """Makes a call in another thread fail, as if the server had died."""
        with contextlib.suppress(OSError):
            if server := self._server:
                with socket.socket(fileno=os.dup(server.fileno())) as channel:
                    channel.shutdown(socket.SHUT_RDWR)

    def _exchange[Answer](self, request: Request[Answer], timeout: float) -> Answer:
        assert self._server
        try:
            self._server.send(request)
            if not self._wait(self._server, timeout):
                self._stop_server()
                message = f"no answer within {timeout:g} s\n{self._read_log()[-2000:]}"
                raise WorkerLostError(message.strip(), timed_out=True)
            succeeded, result = self._server.recv()
        except EOFError, OSError, ValueError:
            status = self._stop_server()
            if self._closed:
                raise WorkerClosedError from None
            raise WorkerLostError(
                _cause_of_death(status, self._read_log()), timed_out=False
            ) from None
        self.output = self._read_log()
        if not succeeded:
            raise HarnessError(result)
        return cast(Answer, result)

    def _wait(self, server: Connection, timeout: float) -> bool:
        # Counting polls keeps time that the machine spent suspended from looking like a hang.
        for _ in range(max(1, round(timeout / _POLL_SECONDS))):
            if server.poll(_POLL_SECONDS):
                return True
            if _ABORTING.search(self._log_tail()):
                self._stop_server()
                raise WorkerLostError(
                    _cause_of_death(-signal.SIGABRT, self._read_log()), timed_out=False
                )
            if os.fstat(self._log.fileno()).st_size > _LOG_LIMIT:
                self._log.truncate(0)
        return False

    def _log_tail(self) -> bytes:
        size = os.fstat(self._log.fileno()).st_size
        return os.pread(self._log.fileno(), min(size, _LOG_TAIL), max(0, size - _LOG_TAIL))

    def _read_log(self) -> str:
        if tail := self._log_tail():
            self._log.truncate(0)
        return tail.decode(errors="replace")

    def _stop_server(self) -> int:
        """Gives the server's exit status."""
        if self._server:
            self._server.close()
            self._server = None
        try:
            self._control.sendall(b"k")
            return int(self._control.recv(16))
        except OSError, ValueError:
            self._kill_all()
            return self._process.wait()

    def _kill_all(self) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        """May be called from another thread, to interrupt a call."""
        if self._closed:
            return
        self._closed = True
        self._let_leave()
        # Letting the supervisor reap its server keeps the server's CPU time in our children's.
        with contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_WR)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_LEAVING_SECONDS if self._server else 0)
        self._kill_all()
        self._process.wait()

    def __del__(self) -> None:
        self._control.close()
        self._log.close()


def _reset_devices(command: tuple[str, ...]) -> None:
    try:
        subprocess.run(command, check=True, capture_output=True, timeout=_RESET_SECONDS)
    except (OSError, subprocess.SubprocessError) as error:
        raise ResetError(f"the profile's reset command failed: {error}") from None


def _cause_of_death(status: int, log: str) -> str:
    how = f"killed by {signal.Signals(-status).name}" if status < 0 else f"exit status {status}"
    if status == -signal.SIGKILL:
        how += ", perhaps for want of memory"
    fatal = _FATAL.search(log)
    cause = re.sub(r"^(?:F\d{4}|\S+ \S+: F) .*?\] ", "", fatal[0]) if fatal else ""
    frames = re.compile(r"\s+@\s+0x|\*\*\* Check failure")
    tail = "\n".join(line for line in log.splitlines() if not frames.match(line))[-2000:]
    return "\n".join(filter(None, (cause[:500], how, tail.strip())))
