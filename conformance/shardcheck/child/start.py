"""Starts the backend in a new server, and ends it."""

import atexit
import gc
import io
import logging
import os
import resource

import jax

from shardcheck.child import compat, probe
from shardcheck.platforms import kinds
from shardcheck.platforms.options import BackendOptions, Membership
from shardcheck.platforms.plugins import has_accelerator_plugin

_GPU_PLATFORMS = ("cuda", "rocm", "oneapi")


def _join(options: BackendOptions, membership: Membership) -> None:
    if membership.address.startswith("127."):
        compat.keep_gloo_on_loopback()
    if membership.shares_devices:
        # NCCL refuses two ranks on one GPU only if it takes them to be on one host.
        os.environ["NCCL_HOSTID"] = f"shardcheck-{membership.rank}"
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(
        membership.address,
        options.processes,
        membership.rank,
        membership.local_devices,
        cluster_detection_method="deactivate",
        coordinator_bind_address=membership.address,
    )


def _start_platform() -> None:
    try:
        jax.devices()
    except AssertionError:  # JAX skips a platform whose hardware it does not see.
        raise RuntimeError(f"there is no {jax.config.jax_platforms} device here") from None


def _start_best_platform() -> None:
    """Where a plugin fails, JAX logs that and goes on with CPU, which nobody asked to test."""
    logged = io.StringIO()
    logging.getLogger("jax").addHandler(handler := logging.StreamHandler(logged))
    jax.devices()
    logging.getLogger("jax").removeHandler(handler)
    if kinds.platform_named(probe.platform_name()) is kinds.CPU and has_accelerator_plugin():
        causes = [*compat.errors_of_platforms().values(), *logged.getvalue().splitlines()]
        told = [
            " ".join(line.split())
            for line in causes
            if line and not line.startswith((" ", "Traceback"))
        ]
        raise RuntimeError(
            f"an accelerator's plugin is installed, but JAX fell back to CPU "
            f"({' | '.join(told) or 'it saw no device'}). "
            "To test without the accelerator, give --platform cpu or --target."
        )


def _start_any_gpu() -> None:
    """For JAX, `gpu` means that every vendor's platform must start."""
    causes = []
    for name in _GPU_PLATFORMS:
        jax.config.update("jax_platforms", name)
        try:
            return _start_platform()
        except RuntimeError as error:
            causes.append(" ".join(str(error).split()))
    raise RuntimeError(f"there is no GPU here that JAX can use: {' | '.join(causes)}")


def start(options: BackendOptions, membership: Membership | None) -> bool:
    """Tells whether the devices must be left in good order."""
    # Aborts are routine here, and a core dump of JAX takes seconds and gigabytes.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if membership:
        _join(options, membership)
    if jax.config.jax_platforms == "gpu":
        _start_any_gpu()
    elif jax.config.jax_platforms:
        _start_platform()
    else:
        _start_best_platform()
    if options.planted or options.regression:
        from shardcheck.child import planted

        planted.plant(options)
    if options.exclusive is not None:
        return options.exclusive
    return kinds.platform_named(probe.platform_name()).exclusive


def leave() -> None:
    """Does what JAX does when a program ends. A TPU that is denied this may not start again."""
    atexit._run_exitfuncs()
    gc.collect()
