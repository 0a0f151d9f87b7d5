"""Lowers a user's function in the user's own process. Nothing is compiled or run here."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from shardcheck.child import compat


class Traced(NamedTuple):
    text: str
    examples: list[np.ndarray[Any, Any]]


def _is_key(leaf: Any) -> bool:
    return bool(jnp.issubdtype(jax.typeof(leaf).dtype, jax.dtypes.prng_key))


def _lowered(function: Callable[..., Any], leaves: Sequence[Any]) -> Traced:
    types = map(jax.typeof, leaves)
    abstract = [jax.ShapeDtypeStruct(t.shape, t.dtype, weak_type=t.weak_type) for t in types]
    with compat.embedding_constants(), compat.plain_locations():
        text = jax.jit(function, keep_unused=True).lower(*abstract).as_text(debug_info=True)
    examples = [
        np.asarray(jax.random.key_data(leaf)) if _is_key(leaf) else np.asarray(leaf, type_.dtype)
        for leaf, type_ in zip(leaves, abstract, strict=True)
    ]
    return Traced(text, examples)


def trace(function: Callable[..., Any], args: Sequence[Any], *, gradient: bool) -> Traced:
    """With `gradient`, it traces that of a weighted sum of the results, by every float input."""
    leaves, tree = jax.tree.flatten(tuple(args))

    def flat(*inputs: Any) -> Any:
        return jax.tree.leaves(function(*jax.tree.unflatten(tree, inputs)))

    def loss(*inputs: Any) -> Any:
        results = [x for x in flat(*inputs) if jnp.issubdtype(jnp.result_type(x), jnp.floating)]
        weights = ((jnp.arange(jnp.size(x)) % 7 - 3).reshape(jnp.shape(x)) for x in results)
        return sum(jnp.sum(x * weight) for x, weight in zip(results, weights, strict=True))

    floats = [i for i, x in enumerate(leaves) if jnp.issubdtype(jax.typeof(x).dtype, jnp.floating)]
    if gradient and not floats:
        raise ValueError("gradients need a floating-point argument")
    return _lowered(jax.grad(loss, floats) if gradient else flat, leaves)
