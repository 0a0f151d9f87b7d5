"""Reads the list of what JAX and the built-in platforms are expected to refuse."""

from importlib import resources

import msgspec
from msgspec import Struct


class Listed(Struct, frozen=True, forbid_unknown_fields=True):
    message: str
    """A pattern for its start."""
    platforms: tuple[str, ...] = ()
    """None are given for what JAX itself refuses."""
    ops: tuple[str, ...] = ()
    step: tuple[str, ...] = ()
    """What one step of the case must be like, as in the catalogue of faults."""
    forward: bool = False
    """Whether it is expected only of an op itself, and not of its transpose."""
    retried: bool = False
    retried_ops: tuple[str, ...] = ()


LISTED = msgspec.toml.decode(
    resources.files(__package__).joinpath("refusals.toml").read_bytes(), type=dict[str, Listed]
)
