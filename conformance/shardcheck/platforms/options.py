"""Which backend to test, and how a process is told to start it."""

import os
import re
from pathlib import Path
from typing import Literal, NamedTuple

from msgspec import Struct

from shardcheck.errors import UsageError
from shardcheck.platforms import gpus
from shardcheck_oracles.compiling import Option, Options, OptionValue

DEFAULT_CPU_DEVICES = 8
MAX_RUNNABLE_CPU_DEVICES = 64
"""Each simulated device is a thread, so a hunt only screens larger meshes."""
MAX_TARGET_DEVICES = 512
MAX_LOCAL_PROCESSES = 64
DEFAULT_TIMEOUT = 30.0
TARGET_VARIABLE = "SHARDCHECK_WORKER_TARGET"
_PLUGIN_NAME = "plugin"


class Membership(NamedTuple):
    """One process's place in a `jax.distributed` group."""

    address: str
    rank: int
    local_devices: tuple[int, ...] | None = None
    """Which of its machine's accelerators it takes. None leaves that to JAX."""
    shares_devices: bool = False


class Regression(NamedTuple):
    """Doubles the result of some ops on several devices."""

    ops: tuple[str, ...]
    dtype: str | None = None
    rank: int | None = None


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
    device_group: dict[str, str] = {}
    """More variables, which a profile says pick some of the devices."""
    reset: tuple[str, ...] = ()
    """A command that brings the devices back after a hang."""
    processes: int = 1
    """How many processes share the devices. Each simulates its part of them on CPU."""
    coordinator: str | None = None
    """Where the processes of a cluster meet. Without it, they are all started here."""
    planted: str | None = None
    """A fault or quirk to put under the harness, by its name in `planting.faults`."""
    regression: Regression | None = None
    """Unlike a planted fault, it is in the stock backends too, as one of a new JAX would be."""
    target: str | None = None
    """A GPU to compile for, in place of a backend to run on."""
    compiler_options: Options = ()

    def validate(self) -> None:
        if self.target and self.target not in gpus.TARGETS:
            raise UsageError(
                f"there is no target {self.target!r}; there are: {', '.join(gpus.TARGETS)}"
            )
        others = self.platform or self.plugin or self.planted or self.processes > 1
        if self.target and others:
            raise UsageError(
                "a target needs no devices, so it goes with no platform, plugin or other process"
            )
        if self.target and (self.devices or 0) > MAX_TARGET_DEVICES:
            raise UsageError(f"a target has {MAX_TARGET_DEVICES} devices at most")
        if self.processes > MAX_LOCAL_PROCESSES and not self.coordinator:
            raise UsageError(f"one machine takes {MAX_LOCAL_PROCESSES} processes at most")
        if self.devices and self.devices % self.processes:
            raise UsageError("--devices must be a multiple of the number of processes")

    def process_environment(self) -> dict[str, str]:
        defaults = {
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            "OPENBLAS_NUM_THREADS": "1",
            "PYTHONWARNINGS": "ignore",
        }
        # JAX hides warnings of XLA's that tell which partitioner really ran.
        settings = {"TF_CPP_MIN_LOG_LEVEL": "1"}
        settings["JAX_NUM_CPU_DEVICES"] = str(
            max(1, (self.devices or self.cpu_devices) // self.processes)
        )
        # With a platform named, JAX fails where it would otherwise fall back to CPU.
        if self.plugin:
            name = self.platform or _PLUGIN_NAME
            name = _PLUGIN_NAME if name == "cpu" else name
            settings["PJRT_NAMES_AND_LIBRARY_PATHS"] = f"{name}:{self.plugin.resolve()}"
            settings["JAX_PLATFORMS"] = name
        elif self.target:  # CPU devices hold the data.
            settings |= {"JAX_PLATFORMS": "cpu", TARGET_VARIABLE: self.target}
        elif self.platform:
            settings["JAX_PLATFORMS"] = self.platform
        inherited = dict(os.environ)
        if flags := inherited.get("XLA_FLAGS"):  # JAX refuses two ways of giving the count.
            kept = re.sub(r"--xla_force_host_platform_device_count=\d+", "", flags)
            inherited["XLA_FLAGS"] = kept.strip()  # XLA takes anything else for a file's name.
        return defaults | inherited | self.variables | self.device_group | settings


def compiler_option(text: str) -> Option:
    """Reads KEY=VALUE, also as it stands in XLA_FLAGS."""
    name, equals, word = (part.strip() for part in text.strip().removeprefix("--").partition("="))
    if not (name and equals):
        raise UsageError(f"the compiler option {text!r} is not KEY=VALUE")
    value: OptionValue = word
    if word.lower() in ("true", "false"):
        value = word.lower() == "true"
    elif re.fullmatch(r"-?\d+", word):
        value = int(word)
    elif re.fullmatch(r"-?\d*\.\d+", word):
        value = float(word)
    return name.lower(), value


def available_cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1
