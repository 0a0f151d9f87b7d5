"""Functions of each element that JAX builds from several primitives.

One that is defined on only some numbers is given the sigmoid of its operand, or 1 plus the square.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from shardcheck_oracles.library.function import Function
from shardcheck_oracles.library.networks import sigmoid
from shardcheck_oracles.tensor import Array

_log_gamma, _erfc = np.vectorize(math.lgamma, [float]), np.vectorize(math.erfc, [float])


def _positive(x: Array) -> Any:
    return 1 + x * x


def _log_beta(x: Array, y: Array) -> Any:
    a, b = _positive(x), _positive(y)
    return _log_gamma(a) + _log_gamma(b) - _log_gamma(a + b)


def _beta_of_2_and_3(x: Array) -> Any:
    p = sigmoid(x)
    return p * p * (6 - 8 * p + 3 * p * p)


_GENTLE: dict[str, Callable[..., Any]] = {
    "jnp.arctan": np.arctan,
    "jnp.arcsinh": np.arcsinh,
    "jnp.deg2rad": np.deg2rad,
    "jnp.nan_to_num": np.nan_to_num,
    "jnp.clip": lambda x: np.clip(x, -1, 2),
    "jnp.log2": lambda x: np.log2(_positive(x)),
    "jnp.arccos": lambda x: np.arccos(sigmoid(x) / 2),
    "jnp.arctanh": lambda x: np.arctanh(sigmoid(x) / 2),
    "jnp.tan": lambda x: np.tan(sigmoid(x)),
    "1 - 2 * x": lambda x: 1 - 2 * x,
    "lax.erfc": _erfc,
    "lax.betainc": _beta_of_2_and_3,
    "lax.igamma": lambda x: 1 - (1 + _positive(x)) * np.exp(-_positive(x)),
    "jax.scipy.special.ndtr": lambda x: _erfc(-x / np.sqrt(2)) / 2,
    "jax.scipy.special.entr": lambda x: -(p := 1 + sigmoid(x)) * np.log(p),
    "jax.scipy.special.logit": lambda x: np.log((p := (1 + sigmoid(x)) / 3) / (1 - p)),
    "lax.erf_inv": sigmoid,
}
_STEEP: dict[str, Callable[..., Any]] = {
    "jnp.square": np.square,
    "jnp.exp2": np.exp2,
    "jnp.sinh": np.sinh,
    "jnp.cosh": np.cosh,
    "jnp.sinc": np.sinc,
    "jnp.i0": lambda x: np.i0(_positive(np.tanh(x))),
    "x ** 3": lambda x: x**3,
    "jnp.polyval": lambda x: np.polyval([1, -2, 3], x),
    "jnp.interp": lambda x: np.interp(x, [-1.5, 0.5, 2.5], [1, -1, 2]),
    "lax.lgamma": lambda x: _log_gamma(_positive(x)),
    "jax.scipy.stats.norm.logpdf": lambda x: -(x * x + np.log(2 * np.pi)) / 2,
}
_OF_TWO: dict[str, Callable[..., Any]] = {
    "jnp.logaddexp2": np.logaddexp2,
    "jnp.fmax": np.fmax,
    "jnp.hypot": lambda x, y: np.hypot(x, _positive(y)),
    "jnp.power": lambda x, y: _positive(x) ** np.tanh(y),
    "jax.scipy.special.xlogy": lambda x, y: x * np.log(_positive(y)),
    "jax.scipy.special.betaln": _log_beta,
}

GENTLE = {name: Function(f, "rounds", is_gentle=True) for name, f in _GENTLE.items()}
STEEP = {name: Function(f, "rounds") for name, f in _STEEP.items()}
OF_TWO = {
    "jnp.logaddexp": Function(np.logaddexp, "rounds", is_gentle=True),
    **{name: Function(f, "rounds") for name, f in _OF_TWO.items()},
}
STEPWISE = {
    "x // 2": Function(lambda x: x // 2, "exact"),
    "x % 3": Function(lambda x: x % 3, "exact"),
    "jnp.round": Function(np.round, "exact"),
    "jnp.trunc": Function(np.trunc, "exact"),
    "jnp.isclose": Function(lambda x: x == 1, "exact", dtype="bool"),
    "jnp.heaviside": Function(lambda x: np.heaviside(x, 0.5), "exact", dtype="f32"),
    "jnp.gcd": Function(lambda x: np.gcd(x.astype(np.int32), 6), "exact", dtype="s32"),
    "jnp.digitize": Function(lambda x: np.digitize(x, [-1, 0, 2]), "exact", dtype="s32"),
}
FUNCTIONS = GENTLE | STEEP | OF_TWO | STEPWISE
