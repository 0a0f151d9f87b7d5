"""What the oracle knows of one function."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from shardcheck_oracles.tensor import DType

Kind = Literal["moves", "exact", "polynomial", "rounds", "factorizes"]
"""It copies elements; never rounds; adds products; rounds a little; or as its matrix makes it."""


class Function(NamedTuple):
    reference: Callable[..., Any]
    kind: Kind
    keywords: str = ""
    """The names that a call may give, with spaces between them."""
    dtype: DType | None = None
    """Of its results, if that is not the first operand's."""
    indices: int = 0
    """How many of its last operands are indices or masks."""
    is_gentle: bool = False
    """Whether no result moves more than twice as far as the operand that moves most."""
    needs_devices: bool = False
    """Whether it calls Python, or loops until it succeeds."""
