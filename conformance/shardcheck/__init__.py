"""Property-based conformance tests for the sharding semantics of JAX backends."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shardcheck import strategies
    from shardcheck.api.conforming import assert_conforms
    from shardcheck.api.equivalence import assert_equivalent
    from shardcheck.api.proof import Proof
    from shardcheck.errors import UnprovedError

__all__ = ["Proof", "UnprovedError", "assert_conforms", "assert_equivalent", "strategies"]
_HOMES = {
    "assert_equivalent": "shardcheck.api.equivalence",
    "Proof": "shardcheck.api.proof",
    "assert_conforms": "shardcheck.api.conforming",
    "UnprovedError": "shardcheck.errors",
}


def __getattr__(name: str) -> Any:
    """Loads late, so that the command line and the pytest plugin start quickly."""
    if name not in __all__:
        raise AttributeError(f"module 'shardcheck' has no attribute {name!r}")
    module = importlib.import_module(_HOMES.get(name, "shardcheck.strategies"))
    return getattr(module, name) if name in _HOMES else module
