"""How kinds of backend differ. Nothing else looks at a platform's name."""

from typing import NamedTuple

from shardcheck.platforms.options import MAX_RUNNABLE_CPU_DEVICES
from shardcheck_oracles.accuracy import STANDARD, Accuracy
from shardcheck_oracles.compiling import Compiler
from shardcheck_oracles.run import Environment
from shardcheck_oracles.scope import MAX_DEVICES
from shardcheck_oracles.tensor import WIDE_DTYPES, DType


class Platform(NamedTuple):
    """The defaults are those of an accelerator that nothing is known of."""

    name: str = "other"
    compiler: Compiler = "other"
    exclusive: bool = True
    """Whether processes must take turns on the devices, and leave them in good order."""
    errors_last: bool = True
    """Whether an error can spoil all that its process does afterwards, as CUDA's faults do."""
    most_runnable: int = MAX_DEVICES
    most_device_lists: int | None = None
    """XLA keeps a communicator for each ordered list of devices, until the process ends."""
    divisible: bool = False
    """Whether processes on one machine can each be given some of its devices."""
    emulated_dtypes: tuple[DType, ...] = ()
    """Those that it accepts, but computes with less precision."""
    accuracy: Accuracy = STANDARD
    shrink_seconds: float = 45
    """For one finding. CPU's compiler tries as many candidates in a third of the time."""


CPU = Platform(
    "cpu",
    "cpu",
    exclusive=False,
    errors_last=False,
    most_runnable=MAX_RUNNABLE_CPU_DEVICES,
    shrink_seconds=15,
)
GPU = Platform(
    "gpu", "gpu", most_device_lists=96, divisible=True, accuracy=Accuracy(convolution=1024)
)
# JAX's own tests allow a TPU 198 ulp for a division, and 4,030 for a logarithm.
TPU = Platform("tpu", emulated_dtypes=WIDE_DTYPES, accuracy=Accuracy(division=198, functions=4030))
TARGET = Platform("target", "gpu", exclusive=False, errors_last=False)

_BY_NAME = {"cpu": CPU, "gpu": GPU, "cuda": GPU, "rocm": GPU, "tpu": TPU}


def platform_named(platform: str) -> Platform:
    return _BY_NAME.get(platform, Platform())


def platform_of(environment: Environment) -> Platform:
    return TARGET if environment.target else platform_named(environment.platform)


def runnable_devices(environment: Environment) -> int:
    return min(environment.devices, platform_of(environment).most_runnable)
