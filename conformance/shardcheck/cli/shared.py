"""The options that several commands share."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from shardcheck.backends import cluster
from shardcheck.running import flags, settings
from shardcheck.running.flags import FLAGS, Flag
from shardcheck_oracles.scope import SUITES

FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
SECONDS = flags.seconds


def _option(flag: Flag) -> Callable[[Any], Any]:
    if flag.metavar is None:
        return click.option(f"--{flag.name}", is_flag=True, help=flag.help)
    return click.option(
        f"--{flag.name}", metavar=flag.metavar, multiple=flag.repeats, help=flag.help
    )


def with_settings(command: Callable[..., int]) -> Callable[..., int]:
    """Adds the options of whatever runs cases, and passes them on as one `Settings`."""

    @click.option(
        "--workers",
        type=click.IntRange(1),
        help="Worker processes. [default: one a core on CPU, else one]",
    )
    @functools.wraps(command)
    def wrapper(workers: int | None, **given: Any) -> int:
        found = settings.from_flags({f.name: given.pop(f.name.replace("-", "_")) for f in FLAGS})
        if found.rank:
            return cluster.follow(found.backend, found.rank)
        return command(found._replace(workers=workers), **given)

    return functools.reduce(lambda inner, flag: _option(flag)(inner), reversed(FLAGS), wrapper)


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
    return int(index), int(count)


shard_option = click.option(
    "--shard", metavar="I/N", default="1/1", callback=_parse_shard, help="Do part I of N."
)
