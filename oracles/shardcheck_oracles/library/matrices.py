"""`linalg`. Where the signs of a factor's columns are open, its squares are judged."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from shardcheck_oracles.library.function import Function
from shardcheck_oracles.tensor import Array, require

_CLEAR_LEAD = 1.01
"""How far a pivot or an eigenvalue must be from the next, for rounding not to choose it."""


def _symmetric(x: Array) -> Array:
    return np.asarray((x + x.swapaxes(-1, -2)) / 2)


def _lu(x: Array) -> Array:
    """Both factors in one matrix, with partial pivoting."""
    factors = x.copy()
    for batch in np.ndindex(x.shape[:-2]):
        a = factors[batch]
        for k in range(len(a) - 1):
            *_, second, first = k + np.argsort(abs(a[k:, k]))
            require(abs(a[first, k]) > _CLEAR_LEAD * abs(a[second, k]), "two pivots tie")
            a[[k, first]] = a[[first, k]]
            a[k + 1 :, k] /= a[k, k]
            a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])
    return factors


def _squared(values: Array, vectors: Array) -> Any:
    gaps = abs(np.diff(values)) / abs(values).max(-1, keepdims=True)
    require((gaps > _CLEAR_LEAD - 1).all(), "two vectors have one value")
    return vectors**2


def _exponential(x: Array) -> Any:
    """Of a 64th of the matrix, by its series."""
    require(abs(x).max() < 256, "the series would be too long")
    return sum(np.linalg.matrix_power(x / 64, n) / math.factorial(n) for n in range(20))


_FACTORIZATIONS: dict[str, Callable[..., Any]] = {
    "inv": np.linalg.inv,
    "solve": np.linalg.solve,
    "det": np.linalg.det,
    "slogdet": lambda x: tuple(np.linalg.slogdet(x)),
    "cholesky": lambda x: np.linalg.cholesky(_symmetric(x)),
    "eigvalsh": lambda x: np.linalg.eigvalsh(_symmetric(x)),
    "eigh": lambda x: _squared(*np.linalg.eigh(_symmetric(x))),
    "qr": lambda x: np.linalg.qr(x).R ** 2,
    "svdvals": np.linalg.svdvals,
    "svd": lambda x: _squared(*np.linalg.svd(x)[1:]),
    "pinv": np.linalg.inv,
    "matrix_power": lambda x: np.linalg.matrix_power(x, -2),
    "cond": np.linalg.cond,
    "lstsq": np.linalg.solve,
}
_OF_SCIPY: dict[str, Callable[..., Any]] = {
    "solve_triangular": lambda a, b: np.linalg.solve(np.triu(a), b),
    "cho_solve": lambda a, b: np.linalg.solve(_symmetric(a), b),
    "lu_solve": np.linalg.solve,
    "lu": lambda x: np.triu(_lu(x)),
    "expm": _exponential,
}
FUNCTIONS = {
    "jnp.linalg.norm": Function(np.linalg.norm, "rounds", "axis keepdims"),
    **{
        f"jnp.linalg.{name}": Function(reference, "factorizes")
        for name, reference in _FACTORIZATIONS.items()
    },
    **{
        f"jax.scipy.linalg.{name}": Function(reference, "factorizes")
        for name, reference in _OF_SCIPY.items()
    },
    "lax.linalg.lu": Function(_lu, "factorizes"),
}
