"""The options and the frame that all commands that run cases share."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click
from msgspec.structs import replace

from shardcheck.platforms import gpus
from shardcheck.platforms.options import (
    DEFAULT_CPU_DEVICES,
    DEFAULT_TIMEOUT,
    BackendOptions,
    compiler_option,
)

if TYPE_CHECKING:
    from shardcheck.backends.profile import Profile

_BACKEND_FLAGS = (
    "platform", "plugin", "devices", "partitioner", "timeout",
    "processes", "coordinator", "planted", "target", "compiler_options",
)  # fmt: skip
MAX_DEVICES = 4096
SUITES = (
    "placement",
    "identities",
    "collectives",
    "programs",
    "transforms",
    "propagation",
    "training",
)

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
SECONDS = click.FloatRange(min=0, min_open=True)


class Settings(NamedTuple):
    backend: BackendOptions
    profile: "Profile | None"
    workers: int | None
    strict: bool
    out: Path | None


_OPTIONS = (
    click.option("--platform", help="cpu, cuda, tpu and so on. [default: the accelerator, if any]"),
    click.option("--plugin", type=FILE, help="A PJRT library, or JAX's JSON file for one."),
    click.option(
        "--target",
        type=click.Choice(list(gpus.TARGETS), case_sensitive=False),
        help="Compile for GPUs that are not there, and simulate the result.",
    ),
    click.option(
        "--compiler-option",
        "compiler_options",
        metavar="KEY=VALUE",
        multiple=True,
        callback=lambda context, parameter, texts: tuple(dict(map(compiler_option, texts)).items()),
        help="Give XLA this option in every compilation. May be repeated.",
    ),
    click.option(
        "--devices",
        type=click.IntRange(1, MAX_DEVICES),
        help=f"Use this many devices. [default: all, or {DEFAULT_CPU_DEVICES} on CPU]",
    ),
    click.option(
        "--partitioner",
        type=click.Choice(["shardy", "gspmd"], case_sensitive=False),
        help="Use only this one. [default: JAX's, and now and then the other]",
    ),
    click.option(
        "--workers",
        type=click.IntRange(1),
        help="Worker processes. [default: one a core on CPU, else one]",
    ),
    click.option(
        "--timeout",
        type=SECONDS,
        help=f"Seconds for each case. [default: {DEFAULT_TIMEOUT:g}]",
    ),
    click.option("--strict", is_flag=True, help="Fail on known faults too."),
    click.option(
        "--out",
        type=click.Path(path_type=Path),
        help="A folder that holds no run yet. [default: a new one in shardcheck-runs]",
    ),
    click.option(
        "--profile", type=FILE, help="A backend's profile: how to start it, and its claims."
    ),
    click.option(
        "--processes",
        type=click.IntRange(1, MAX_DEVICES),
        help="Share the devices among processes.",
    ),
    click.option("--coordinator", metavar="HOST:PORT", help="On a cluster, where rank 0 listens."),
    click.option(
        "--rank",
        type=click.IntRange(0),
        help="This host's, on a cluster. [default: the launcher's]",
    ),
    click.option("--plant", "planted", hidden=True),
)


def with_settings(command: Callable[..., int]) -> Callable[..., int]:
    """Adds the backend's options, and passes them on as one `Settings`."""

    @functools.wraps(command)
    def wrapper(**given: Any) -> int:
        profile, backend = None, BackendOptions()
        if path := given.pop("profile"):
            from shardcheck.backends.profile import read_profile

            profile = read_profile(path)
            backend = profile.backend_options(path.parent)
        flags = {name: given.pop(name) for name in _BACKEND_FLAGS}
        backend = replace(backend, **{name: value for name, value in flags.items() if value})
        if (rank := given.pop("rank")) is not None or backend.coordinator:
            from shardcheck.backends import cluster

            backend, rank = cluster.placed(backend, rank)
            if rank:
                return cluster.follow(backend, rank)
        backend.validate()
        workers, strict, out = (given.pop(name) for name in ("workers", "strict", "out"))
        return command(Settings(backend, profile, workers, strict, out), **given)

    return functools.reduce(lambda inner, option: option(inner), reversed(_OPTIONS), wrapper)


suite_option = click.option(
    "--suite",
    "suites",
    type=click.Choice(SUITES, case_sensitive=False),
    multiple=True,
    help="May be repeated. [default: all]",
)


def _parse_shard(context: click.Context, parameter: click.Parameter, text: str) -> tuple[int, int]:
    index, _, count = text.partition("/")
    if not (index.isdecimal() and count.isdecimal() and 1 <= int(index) <= int(count)):
        raise click.BadParameter(f"{text!r} is not I/N with I from 1 to N")
    return int(index) - 1, int(count)


shard_option = click.option(
    "--shard", metavar="I/N", default="1/1", callback=_parse_shard, help="Do part I of N."
)
