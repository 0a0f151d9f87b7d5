"""The options of whatever runs cases, for the command line and for pytest alike."""

import math
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

from shardcheck.platforms import gpus
from shardcheck.platforms.options import DEFAULT_CPU_DEVICES, DEFAULT_TIMEOUT, compiler_option
from shardcheck_oracles.scope import LONGEST_SECONDS, MAX_DEVICES


class Flag(NamedTuple):
    name: str
    metavar: str | None
    """None for a switch."""
    help: str
    parse: Callable[[str], object] = str
    """Raises `ValueError`, with what the text should have been."""
    repeats: bool = False


def seconds(text: str) -> float:
    if not 0 < float(text) <= LONGEST_SECONDS:
        raise ValueError(f"it must be above 0, and at most {LONGEST_SECONDS}")
    return float(text)


def whole_number(least: int, most: float = math.inf) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not least <= int(text) <= most:
            raise ValueError(f"it must be from {least} to {most}")
        return int(text)

    return parse


def _one_of(names: Collection[str]) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in names:
            raise ValueError(f"there are: {', '.join(names)}")
        return text.lower()

    return parse


def _file(text: str) -> Path:
    if not Path(text).is_file():
        raise ValueError("there is no such file")
    return Path(text)


FLAGS = (
    Flag("platform", "NAME", "cpu, cuda, tpu and so on. [default: the accelerator, if any]"),
    Flag("plugin", "FILE", "A PJRT library, or JAX's JSON file for one.", _file),
    Flag(
        "target",
        "|".join(gpus.TARGETS),
        "Compile for GPUs that are not there, and simulate the result.",
        _one_of(gpus.TARGETS),
    ),
    Flag(
        "compiler-option",
        "KEY=VALUE",
        "Give XLA this option in every compilation. May be repeated.",
        compiler_option,
        repeats=True,
    ),
    Flag(
        "devices",
        "N",
        f"Use this many devices. [default: all, or {DEFAULT_CPU_DEVICES} on CPU]",
        whole_number(1, MAX_DEVICES),
    ),
    Flag(
        "partitioner",
        "shardy|gspmd",
        "Use only this one. [default: JAX's, and now and then the other]",
        _one_of(("shardy", "gspmd")),
    ),
    Flag("timeout", "T", f"Seconds for each case. [default: {DEFAULT_TIMEOUT:g}]", seconds),
    Flag("strict", None, "Fail on known faults too."),
    Flag("baseline", "RUN", "Fail only on what is worse than in this run.", Path),
    Flag("out", "DIR", "A folder that holds no run yet. [default: in shardcheck-runs]", Path),
    Flag("profile", "FILE", "A backend's profile: how to start it, and its claims.", _file),
    Flag("processes", "N", "Share the devices among processes.", whole_number(1, MAX_DEVICES)),
    Flag("coordinator", "HOST:PORT", "On a cluster, where rank 0 listens."),
    Flag("rank", "N", "This host's, on a cluster. [default: the launcher's]", whole_number(0)),
    Flag("plant", "FAULT", "Put one of selftest's faults under the backend."),
)
