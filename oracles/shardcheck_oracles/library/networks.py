"""`jax.nn`, and the other functions that neural networks are made of."""

from collections.abc import Callable
from typing import Any

import numpy as np

from shardcheck_oracles.library.function import Function
from shardcheck_oracles.tensor import Array, require


def sigmoid(x: Array) -> Any:
    return (1 + np.tanh(x / 2)) / 2


def _softplus(x: Array) -> Any:
    return np.logaddexp(x, 0)


def _logsumexp(x: Array, axis: int, keepdims: bool) -> Any:
    return np.logaddexp.reduce(x, axis, keepdims=keepdims)


def _log_softmax(x: Array, axis: int) -> Any:
    return x - _logsumexp(x, axis, keepdims=True)


def _masked_softmax(x: Array, mask: Array, axis: int) -> Any:
    require(mask.dtype == np.bool_, "the mask must be of bools")
    return np.where(mask, np.exp(_log_softmax(np.where(mask, x, -1e30), axis)), 0)


def _glu(x: Array, axis: int) -> Any:
    value, gate = np.split(x, 2, axis)
    return value * sigmoid(gate)


def _one_hot(x: Array, num_classes: int, axis: int) -> Any:
    return np.moveaxis(x[..., None] == np.arange(num_classes), -1, axis)


def _attention(queries: Array, keys: Array, values: Array, is_causal: bool) -> Any:
    scores = np.einsum("btnh,bsnh->bnts", queries, keys) / np.sqrt(queries.shape[-1])
    if is_causal:
        scores = np.where(np.tri(*scores.shape[-2:], dtype=np.bool_), scores, -np.inf)
    return np.einsum("bnts,bsnh->btnh", np.exp(_log_softmax(scores, -1)), values)


def _ragged_dot(rows: Array, experts: Array, sizes: Array) -> Array:
    require((sizes >= 0).all() and sizes.sum() <= len(rows), "the groups do not fit")
    require(rows.ndim == 2 and sizes.shape == experts.shape[:-2], "an expert for each group")
    result = np.zeros((len(rows), experts.shape[2]), rows.dtype)
    for expert, size, end in zip(experts, sizes, np.cumsum(sizes), strict=True):
        result[end - size : end] = rows[end - size : end] @ expert
    return result


ACTIVATIONS: dict[str, Callable[[Array], Any]] = {
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "leaky_relu": lambda x: np.maximum(x, x / 100),
    "hard_tanh": lambda x: np.clip(x, -1, 1),
    "elu": lambda x: np.maximum(x, 0) + np.expm1(np.minimum(x, 0)),
    "selu": lambda x: 1.050701 * (np.maximum(x, 0) + 1.673263 * np.expm1(np.minimum(x, 0))),
    "hard_silu": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "squareplus": lambda x: (x + np.sqrt(x * x + 4)) / 2,
    "sigmoid": sigmoid,
    "log_sigmoid": lambda x: -_softplus(-x),
    "softplus": _softplus,
    "soft_sign": lambda x: x / (abs(x) + 1),
    "silu": lambda x: x * sigmoid(x),
    "mish": lambda x: x * np.tanh(_softplus(x)),
    "gelu": lambda x: x * sigmoid(np.sqrt(8 / np.pi) * (x + 0.044715 * x**3)),
}
FUNCTIONS = {
    **{f"jax.nn.{n}": Function(f, "rounds", is_gentle=True) for n, f in ACTIVATIONS.items()},
    "jax.nn.softmax": Function(
        lambda x, axis: np.exp(_log_softmax(x, axis)), "rounds", "axis", is_gentle=True
    ),
    "jax.nn.log_softmax": Function(_log_softmax, "rounds", "axis", is_gentle=True),
    "jax.nn.logsumexp": Function(_logsumexp, "rounds", "axis keepdims", is_gentle=True),
    "jax.nn.glu": Function(_glu, "rounds", "axis"),
    "jax.nn.one_hot": Function(_one_hot, "exact", "num_classes axis", "f32"),
    "jax.nn.dot_product_attention": Function(_attention, "rounds", "is_causal"),
    "masked softmax": Function(_masked_softmax, "rounds", "axis", indices=1, is_gentle=True),
    "lax.cumlogsumexp": Function(np.logaddexp.accumulate, "rounds", "axis", is_gentle=True),
    "lax.associative_scan": Function(np.cumsum, "polynomial", "axis"),
    "lax.ragged_dot": Function(_ragged_dot, "polynomial", indices=1),
}
