"""Which backend to test, and how a process is told to start it."""

import os
import re
from pathlib import Path
from typing import Literal, NamedTuple

from msgspec import Struct

DEFAULT_CPU_DEVICES = 8
MAX_RUNNABLE_CPU_DEVICES = 64
"""Each simulated device is a thread, so a hunt only screens larger meshes."""
DEFAULT_TIMEOUT = 30.0
_PLUGIN_NAME = "plugin"


class Membership(NamedTuple):
    """One process's place in a `jax.distributed` group."""

    address: str
    rank: int


class BackendOptions(Struct, frozen=True):
    platform: str | None = None
    """None leaves it to JAX, which prefers an accelerator."""
    plugin: Path | None = None
    devices: int | None = None
    partitioner: Literal["shardy", "gspmd"] | None = None
    timeout: float = DEFAULT_TIMEOUT
    """Seconds for each case."""
    cpu_devices: int = DEFAULT_CPU_DEVICES
    """How many to simulate, unless `devices` says."""
    exclusive: bool | None = None
    """Whether only one process may use the devices at a time. None for all but CPU."""
    variables: dict[str, str] = {}
    reset: tuple[str, ...] = ()
    """A command that brings the devices back after a hang."""
    processes: int = 1
    """How many processes share the devices. Each simulates its part of them on CPU."""
    coordinator: str | None = None
    """Where the processes of a cluster meet. Without it, they are all started here."""
    planted: str | None = None
    """A fault or quirk to put under the harness, by its name in `backend.planted`."""

    def process_environment(self) -> dict[str, str]:
        defaults = {
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            "OPENBLAS_NUM_THREADS": "1",
            "PYTHONWARNINGS": "ignore",
        }
        # JAX hides warnings of XLA's that tell which partitioner really ran.
        settings = {"TF_CPP_MIN_LOG_LEVEL": "1"}
        settings["JAX_NUM_CPU_DEVICES"] = str((self.devices or self.cpu_devices) // self.processes)
        # With a platform named, JAX fails where it would otherwise fall back to CPU.
        if self.plugin:
            name = self.platform or _PLUGIN_NAME
            name = _PLUGIN_NAME if name == "cpu" else name
            settings["PJRT_NAMES_AND_LIBRARY_PATHS"] = f"{name}:{self.plugin.resolve()}"
            settings["JAX_PLATFORMS"] = name
        elif self.platform:
            settings["JAX_PLATFORMS"] = self.platform
        inherited = dict(os.environ)
        if flags := inherited.get("XLA_FLAGS"):  # JAX refuses two ways of giving the count.
            inherited["XLA_FLAGS"] = re.sub(
                r"--xla_force_host_platform_device_count=\d+", "", flags
            )
        return defaults | inherited | self.variables | settings


def available_cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1
