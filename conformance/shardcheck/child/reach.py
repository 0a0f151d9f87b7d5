"""What of JAX, and of XLA's partitioner, a case reaches."""

import gc
from collections.abc import Iterator
from typing import Any

import jax

from shardcheck.child import absent, compat, execute
from shardcheck_oracles.case import Case
from shardcheck_oracles.run import Environment


def all_primitives() -> list[str]:
    """JAX keeps no list of them."""
    from jax.extend.core import Primitive

    gc.unfreeze()
    return sorted({each.name for each in gc.get_objects() if issubclass(type(each), Primitive)})


def _names(jaxpr: Any) -> Iterator[str]:
    yield from (equation.primitive.name for equation in jaxpr.eqns)
    for inner in compat.inner_jaxprs(jaxpr):
        yield from _names(inner)


def primitives(case: Case, environment: Environment) -> list[str]:
    """Those that are left once JAX's transforms have run. Nothing is compiled."""
    found: set[str] = set()

    def trace(function: Any, args: Any, shardings: Any, *rest: Any, **more: Any) -> list[Any]:
        with jax.set_mesh(shardings[0].mesh):
            traced = jax.jit(function, out_shardings=tuple(shardings)).trace(*args)
        found.update(_names(traced.jaxpr.jaxpr))
        return absent.zeros_on(traced.out_info, shardings)

    for side in case.sides:
        execute.run_side(
            side, environment, False, jit_call=trace, eager_call=trace, module_call=lambda *_: []
        )
    return sorted(found)
