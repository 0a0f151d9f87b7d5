"""The worker's side of `shardcheck.worker`.

This process imports JAX but starts no backend. It forks a server for each connection that it is
handed, so a server that aborts is replaced without another import.
"""

import gc
import importlib
import os
import select
import signal
import socket
import sys
import tempfile
import traceback
from multiprocessing.connection import Connection

import jax
from jax.interpreters.mlir import make_ir_context

from shardcheck.backend import compat, start
from shardcheck.options import TARGET_VARIABLE

_PRELOADED = ("attribution", "execute", "probe", "screen", "target")


def _serve(connection: Connection) -> None:
    """Answers `("module.function", args)` with `(succeeded, result or traceback)`."""
    while True:
        try:
            name, args = connection.recv()
        except EOFError:
            return None
        if name == "leave":
            return start.leave()
        module, _, function = name.partition(".")
        try:
            call = getattr(importlib.import_module(f"shardcheck.backend.{module}"), function)
            connection.send((True, call(*args)))
        except Exception:
            connection.send((False, traceback.format_exc()))


def _supervise(control: socket.socket, channel: int, log: int) -> None:
    """Runs one server until it ends, or until the parent writes to `control` or dies."""
    ended, held = os.pipe()
    scratch = tempfile.TemporaryDirectory(prefix="shardcheck-worker-", ignore_cleanup_errors=True)
    server = os.fork()
    if server == 0:
        try:
            control.close()
            # A server that aborts cannot remove what it and the compiler wrote.
            tempfile.tempdir = os.environ["TMPDIR"] = scratch.name
            os.dup2(log, 1)
            os.dup2(log, 2)
            _serve(Connection(channel))
        finally:
            os._exit(0)
    for descriptor in (held, channel, log):
        os.close(descriptor)
    select.select([ended, control.fileno()], [], [])
    os.close(ended)
    os.kill(server, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(server, 0)[1])
    scratch.cleanup()
    control.recv(1)
    control.sendall(b"%d\n" % status)


def main() -> None:
    control = socket.socket(fileno=int(sys.argv[1]))
    jax.config.update("jax_traceback_filtering", "off")
    jax.config.update("jax_enable_compilation_cache", False)
    jax.config.update("jax_threefry_partitionable", True)
    for module in _PRELOADED:
        importlib.import_module(f"shardcheck.backend.{module}")
    compat.can_transform_modules()  # It imports the hook.
    compat.verify_on_one_thread()
    if os.environ.get(TARGET_VARIABLE):
        compat.load_plugins()
    make_ir_context()  # The first one loads MLIR's dialects, and starts no thread.
    gc.freeze()
    gc.set_threshold(20_000, 20, 20)  # Tracing makes many objects, and few of them are cycles.
    try:
        while descriptors := socket.recv_fds(control, 1, 2)[1]:
            _supervise(control, *descriptors)
    except ConnectionError:
        pass
    os._exit(0)


if __name__ == "__main__":
    main()
