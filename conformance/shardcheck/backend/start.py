"""Starts the backend in a new server."""

import resource

import jax

from shardcheck.options import BackendOptions


def start(options: BackendOptions) -> None:
    # Aborts are routine here, and a core dump of JAX takes seconds and gigabytes.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    jax.devices()
