"""Starts the backend in a new server, and ends it."""

import atexit
import gc
import os
import resource

import jax

from shardcheck.child import compat, probe
from shardcheck.platforms import kinds
from shardcheck.platforms.options import BackendOptions, Membership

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
    else:
        _start_platform()
    if options.planted:
        from shardcheck.child import planted

        planted.plant(options.planted)
    if options.exclusive is not None:
        return options.exclusive
    return kinds.platform_named(probe.platform_name()).exclusive


def leave() -> None:
    """Does what JAX does when a program ends. A TPU that is denied this may not start again."""
    atexit._run_exitfuncs()
    gc.collect()
