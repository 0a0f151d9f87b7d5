"""Starts the backend in a new server."""

import resource

import jax

from shardcheck.backend import compat
from shardcheck.options import BackendOptions, Membership


def start(options: BackendOptions, membership: Membership | None) -> None:
    # Aborts are routine here, and a core dump of JAX takes seconds and gigabytes.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if membership:
        local = membership.address.startswith("127.")
        if local:
            compat.keep_gloo_on_loopback()
        jax.config.update("jax_cpu_collectives_implementation", "gloo")
        jax.distributed.initialize(
            membership.address,
            options.processes,
            membership.rank,
            cluster_detection_method="deactivate",
            coordinator_bind_address=membership.address if local else None,
        )
    jax.devices()
    if options.planted:
        from shardcheck.backend import planted

        planted.plant(options.planted)
