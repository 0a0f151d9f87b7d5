"""Exclusive use of accelerators, among xdist workers and among whole runs."""

import hashlib
import importlib.metadata
import importlib.util
import os
import tempfile
from pathlib import Path

from filelock import BaseFileLock, FileLock

from shardcheck.options import BackendOptions


def may_be_exclusive(options: BackendOptions) -> bool:
    """Answers without starting a backend, which on a busy accelerator would fail."""
    if options.exclusive is not None:
        return options.exclusive
    platform = options.platform or os.environ.get("JAX_PLATFORMS")
    if options.plugin or platform:
        return bool(options.plugin) or platform != "cpu"
    return bool(
        importlib.metadata.entry_points(group="jax_plugins")
        or any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))
        or os.environ.get("PJRT_NAMES_AND_LIBRARY_PATHS")
    )


def device_lock(options: BackendOptions) -> BaseFileLock:
    """Workers that were given different groups of devices get different locks."""
    group = hashlib.sha256(repr(sorted(options.variables.items())).encode()).hexdigest()[:12]
    path = Path(tempfile.gettempdir(), f"shardcheck-{os.getuid()}-{group}.lock")
    return FileLock(path, thread_local=False)
