"""Turns the flags that were given into what a run needs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec.structs import replace

from shardcheck.backends import cluster
from shardcheck.errors import UsageError
from shardcheck.platforms.options import BackendOptions
from shardcheck.running.flags import FLAGS, Flag

if TYPE_CHECKING:
    from shardcheck.backends.profile import Profile

_OF_THE_BACKEND = (
    "platform", "plugin", "target", "devices", "partitioner", "timeout", "processes", "coordinator",
)  # fmt: skip
Given = str | Sequence[str] | bool | None


class Settings(NamedTuple):
    backend: BackendOptions
    profile: Profile | None
    rank: int
    strict: bool
    baseline: Path | None
    out: Path | None
    workers: int | None = None


def _parsed(flag: Flag, given: Given) -> Any:
    if given is None or isinstance(given, bool):
        return given
    if not isinstance(given, str):
        return [_parsed(flag, text) for text in given]
    try:
        return flag.parse(given)
    except ValueError as error:
        raise UsageError(f"--{flag.name} cannot be {given!r}: {error}") from None


def from_flags(given: Mapping[str, Given], xdist_worker: int = 0) -> Settings:
    """A flag takes precedence over the profile."""
    values = {flag.name: _parsed(flag, given[flag.name]) for flag in FLAGS}
    profile, backend = None, BackendOptions()
    if path := values["profile"]:
        from shardcheck.backends.profile import read_profile

        profile = read_profile(path)
        backend = profile.backend_options(path.parent, xdist_worker)
    backend = replace(
        backend,
        planted=values["plant"],
        compiler_options=tuple(dict(values["compiler-option"] or ()).items()),
        **{name: values[name] for name in _OF_THE_BACKEND if values[name]},
    )
    backend, rank = cluster.placed(backend, values["rank"])
    backend.validate()
    return Settings(
        backend, profile, rank, bool(values["strict"]), values["baseline"], values["out"]
    )
