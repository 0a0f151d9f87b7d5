"""Ops of compiled modules that no case holds: LAPACK's factorizations, and a few functions."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shardcheck.hlo.text import Instruction
from shardcheck_oracles.ops.base import Op
from shardcheck_oracles.tensor import NUMPY, Array, TensorType, narrow, widen


def _getrf(a: Array) -> tuple[Array, Array]:
    """Both factors of LU, and the row that each was swapped with, counted from 1."""
    a, pivots = a.copy(), []
    for k in range(min(a.shape)):
        pivot = k + int(abs(a[k:, k]).argmax())
        pivots.append(pivot + 1)
        a[[k, pivot]] = a[[pivot, k]]
        a[k + 1 :, k] /= a[k, k] or 1
        a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])
    return a, np.array(pivots)


def _syevd(a: Array) -> tuple[Array, Array]:
    values, vectors = np.linalg.eigh(a)
    return vectors, values


def _geqrf(a: Array) -> tuple[Array, Array]:
    reflectors, scales = np.linalg.qr(a, "raw")
    return reflectors.T, scales


def _orgqr(reflectors: Array, scales: Array) -> tuple[Array]:
    q = np.eye(*reflectors.shape)
    vectors = np.tril(reflectors, -1) + q
    for k in reversed(range(len(scales))):
        q -= scales[k] * np.outer(vectors[:, k], vectors[:, k] @ q)
    return (q,)


def _gesdd(a: Array) -> tuple[Array, ...]:
    left, values, right = np.linalg.svd(a)
    return a, values, left, right


_ROUTINES: dict[str, Callable[..., Sequence[Array]]] = {
    "getrf": _getrf,
    "syevd": _syevd,
    "geqrf": _geqrf,
    "orgqr": _orgqr,
    "gesdd": _gesdd,
}


def _log_gamma(x: float) -> float:
    is_pole = x <= 0 and x.is_integer()
    return math.inf if is_pole or x > 1e300 else math.lgamma(x)


def _digamma(x: float) -> float:
    step = 2.0**-16 * abs(x)
    return (_log_gamma(x + step) - _log_gamma(x - step)) / (2 * step) if step else math.nan


_FUNCTIONS: dict[str, Callable[[Array], Any]] = {
    "tan": np.tan,
    "log2": np.log2,
    "acos": np.arccos,
    "atanh": np.arctanh,
    "lgamma": np.vectorize(_log_gamma, [float]),
    "digamma": np.vectorize(_digamma, [float]),
}


class Elementary(Op, frozen=True):
    function: str

    def reference(self, operand: Array) -> Array:
        return narrow(_FUNCTIONS[self.function](widen(operand)), operand.dtype)


class Routine(Op, frozen=True):
    """Applies to each matrix of a batch. A last result that it lacks is a status of zero."""

    routine: str
    types: tuple[TensorType, ...]

    def reference(self, *operands: Array) -> Any:
        results = tuple(np.zeros(type_.shape, NUMPY[type_.dtype]) for type_ in self.types)
        for batch in np.ndindex(operands[0].shape[:-2]):
            # The padding of an uneven batch may hold anything.
            given = (np.nan_to_num(each[batch]).astype(float) for each in operands)
            for result, found in zip(results, _ROUTINES[self.routine](*given), strict=False):
                result[batch] = found
        return results


def op_of(i: Instruction) -> Op | None:
    """A matrix must be square, and a symmetric one must be given by its lower half."""
    if i.opcode != "custom-call":
        return Elementary(i.opcode) if i.opcode in _FUNCTIONS else None
    target = i.get("custom_call_target").strip('"')
    if gamma := re.fullmatch(r"\w+_(lgamma|digamma)_ffi", target):
        return Elementary(gamma[1])
    named = re.fullmatch(r"lapack_[sd](\w+)_ffi", target)
    if not named or named[1] not in _ROUTINES:
        return None
    rows, columns = i.types[0].shape[-2:]
    is_upper = f"uplo = {ord('U')}" in i.attributes
    return Routine(named[1], i.types) if rows == columns and not is_upper else None
