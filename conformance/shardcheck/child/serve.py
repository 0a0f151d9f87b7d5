"""The worker's side of `shardcheck.backends.worker`.

This process imports JAX but starts no backend. It forks a server for each connection that it is
handed, so a server that aborts is replaced without another import.
"""

import gc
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

from shardcheck.child import (
    attribution,
    compat,
    execute,
    parsers,
    probe,
    reach,
    screen,
    sharded_module,
    start,
    target,
)
from shardcheck.platforms.options import TARGET_VARIABLE
from shardcheck.protocol import calls

_ANSWERS = dict(
    [
        calls.start.answered_by(start.start),
        calls.describe.answered_by(probe.environment),
        calls.local_devices.answered_by(probe.local_devices),
        calls.refused_options.answered_by(probe.refused_options),
        calls.observe.answered_by(execute.observe),
        calls.observe_on_target.answered_by(target.observe),
        calls.plan.answered_by(execute.plan),
        calls.plan_on_target.answered_by(target.plan),
        calls.lowered_texts.answered_by(execute.lowered_texts),
        calls.partitioner_inputs.answered_by(sharded_module.partitioner_inputs),
        calls.dump_each_pass.answered_by(sharded_module.dump_each_pass),
        calls.primitives.answered_by(reach.primitives),
        calls.all_primitives.answered_by(reach.all_primitives),
        calls.screen.answered_by(screen.screen),
        calls.trace.answered_by(screen.trace),
        calls.first_wrong_pass.answered_by(attribution.first_wrong_pass),
        calls.parsed.answered_by(parsers.entries),
        calls.as_hlo.answered_by(parsers.as_hlo),
        calls.as_stablehlo.answered_by(parsers.as_stablehlo),
    ]
)


def _serve(connection: Connection) -> None:
    """Answers each request with `(succeeded, result or traceback)`."""
    while True:
        try:
            request = connection.recv()
        except EOFError:
            return None
        if request == calls.leave():
            return start.leave()
        try:
            connection.send((True, _ANSWERS[request.name](*request.arguments)))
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
