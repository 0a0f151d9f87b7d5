"""Finds out whether JAX would look for an accelerator, without importing JAX."""

import importlib.metadata
import importlib.util
import os
import pkgutil


def has_accelerator_plugin() -> bool:
    # An uninstalled plugin can leave the namespace's folder behind.
    namespace = importlib.util.find_spec("jax_plugins")
    folders = list(namespace.submodule_search_locations or ()) if namespace else []
    return bool(
        importlib.metadata.entry_points(group="jax_plugins")
        or any(pkgutil.iter_modules(folders))
        or importlib.util.find_spec("libtpu")
        or os.environ.get("PJRT_NAMES_AND_LIBRARY_PATHS")
    )
