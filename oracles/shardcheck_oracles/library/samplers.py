"""`jax.random`, from Threefry on. A key is given as its two words."""

import math
from collections.abc import Callable
from statistics import NormalDist
from typing import Any

import numpy as np

from shardcheck_oracles.library.function import Function
from shardcheck_oracles.tensor import Array, Ints, require

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)


def _threefry(key: Array, counters: Array) -> tuple[Array, Array]:
    require(key.shape == (2,) and key.dtype == np.uint32, "the key must be u32[2]")
    schedule = (key[0], key[1], key[0] ^ key[1] ^ _PARITY)
    low = counters.astype(np.uint32) + schedule[1]
    high = np.full_like(low, schedule[0])
    for block in range(1, 6):
        for rotation in _ROTATIONS[(block - 1) % 2]:
            high += low
            low = (low << np.uint32(rotation) | low >> np.uint32(32 - rotation)) ^ high
        high += schedule[block % 3]
        low += schedule[(block + 1) % 3] + np.uint32(block)
    return high, low


def bits(key: Array, shape: Ints) -> Array:
    """JAX's partitionable generator: Threefry-2x32 of each flat index, its two words xor-ed."""
    high, low = _threefry(key, np.arange(math.prod(shape)))
    return np.asarray(high ^ low).reshape(shape)


def _split(key: Array, shape: Ints) -> Array:
    return np.stack(_threefry(key, np.arange(math.prod(shape))), -1).reshape(*shape, 2)


def _fold_in(key: Array, numbers: Array) -> Array:
    return np.stack(_threefry(key, numbers.reshape(-1)), -1).reshape(*numbers.shape, 2)


def _uniform(key: Array, shape: Ints) -> Array:
    return np.asarray((bits(key, shape) >> 9) / 2**23)


def _normal(key: Array, shape: Ints) -> Any:
    return np.vectorize(NormalDist().inv_cdf, [float])(_uniform(key, shape) + 2.0**-25)


def _randint(key: Array, shape: Ints, minval: int, maxval: int) -> Any:
    require(minval < maxval, "the range is empty")
    high, low = (bits(each, shape).astype(np.uint64) for each in _split(key, (2,)))
    return minval + ((high << 32 | low) % (maxval - minval)).astype(int)


def _permutation(x: Array, key: Array, axis: int) -> Any:
    """One round of sorting by random bits is enough for up to 1,625 elements."""
    require(x.shape[axis] <= 1625, "it takes several rounds")
    ranks = bits(_split(key, (2,))[1], (x.shape[axis],))
    return x.take(np.argsort(ranks, stable=True), axis)


def _moved_keys(keys: Array) -> Array:
    require(keys.shape[-1] == 2, "a key has two words")
    return np.concatenate([keys, keys]).T.reshape(2, -1).T


def _folded_twice(keys: Array) -> Array:
    def folded(key: Array) -> Array:
        return _fold_in(_fold_in(key, np.array(0)), np.array(1))

    return np.apply_along_axis(folded, -1, keys)


def _for_each_key(sampler: Callable[[Array, Ints], Any]) -> Callable[..., Any]:
    def reference(keys: Array, shape: Ints) -> Any:
        if keys.ndim == 1:
            return sampler(keys, shape)
        return np.stack([sampler(key, shape) for key in keys])

    return reference


def _laplace(key: Array, shape: Ints) -> Any:
    centred = 2 * _uniform(key, shape) - 1 + 2.0**-24
    return np.sign(centred) * np.log1p(-abs(centred))


def _is_in_support(key: Array, shape: Ints) -> Any:
    return np.ones(shape, bool)


_TINY = np.finfo(np.float32).tiny
_ROUNDING: dict[str, Callable[[Array, Ints], Any]] = {
    "normal": _normal,
    "exponential": lambda key, shape: -np.log1p(-_uniform(key, shape)),
    "gumbel": lambda key, shape: -np.log(-np.log(_uniform(key, shape) + _TINY)),
    "laplace": _laplace,
}
_REJECTING = ("gamma", "beta", "dirichlet", "poisson", "binomial")
_WITHOUT_REFERENCE = (
    *_REJECTING, "truncated_normal", "multivariate_normal", "categorical", "choice", "rbg",
)  # fmt: skip
"""Only whether each sample lies in the distribution's support is judged."""

DISTRIBUTIONS = {
    "jax.random.uniform": Function(_for_each_key(_uniform), "exact", "shape", "f32"),
    "jax.random.bernoulli": Function(
        _for_each_key(lambda key, shape: _uniform(key, shape) < 0.5), "exact", "shape", "bool"
    ),
    **{
        f"jax.random.{name}": Function(_for_each_key(sampler), "rounds", "shape", "f32")
        for name, sampler in _ROUNDING.items()
    },
    **{
        f"jax.random.{name}": Function(
            _for_each_key(_is_in_support),
            "exact",
            "shape",
            "bool",
            needs_devices=name in _REJECTING,
        )
        for name in _WITHOUT_REFERENCE
    },
}
"""Each takes one key, or a row of keys under `vmap`."""
FUNCTIONS = {
    **DISTRIBUTIONS,
    "jax.random.split": Function(_split, "exact", "shape"),
    "jax.random.fold_in": Function(_fold_in, "exact", indices=1),
    "jax.random.randint": Function(_randint, "exact", "shape minval maxval", "s32"),
    "jax.random.permutation": Function(_permutation, "moves", "axis", indices=1),
    "vmap(jax.random.uniform)": DISTRIBUTIONS["jax.random.uniform"],
    "moves of keys": Function(_moved_keys, "moves"),
    "keys[i]": Function(lambda keys, i: keys[i], "moves", indices=1),
    "keys.at[0].set": Function(lambda keys: np.concatenate([keys[-1:], keys[1:]]), "moves"),
    "where of keys": Function(
        lambda keys, others, mask: np.where(mask[..., None], keys, others), "moves", indices=1
    ),
    "broadcast of keys": Function(lambda keys: np.stack([keys, keys]), "moves"),
    "cond of keys": Function(lambda keys: keys[::-1], "moves"),
    "scan of keys": Function(_folded_twice, "exact"),
}
