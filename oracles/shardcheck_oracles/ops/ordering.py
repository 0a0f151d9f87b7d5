"""Ops that put elements in order."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from shardcheck_oracles.bounds import Slack, Value, all_exact, undefined_where
from shardcheck_oracles.ops.base import Op, require_alike, require_dims
from shardcheck_oracles.tensor import Array, TensorType, require, traits_of, widen


class Sort(Op, frozen=True):
    """Sorts all operands by the first `keys` of them. Zeros are equal, and NaN comes last."""

    dim: int
    keys: int = 1
    stable: bool = True

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        require_alike(*(operand.typed("bool") for operand in operands))
        require_dims([self.dim], operands[0].rank)
        require(1 <= self.keys <= len(operands), "there must be a key")
        require(self.stable or self.keys == len(operands), "ties would leave the result open")
        return operands

    def reference(self, *operands: Array) -> tuple[Array, ...]:
        order = np.lexsort([widen(key) for key in reversed(operands[: self.keys])], self.dim)
        return tuple(np.take_along_axis(operand, order, self.dim) for operand in operands)

    def slack(self, operands: Sequence[Value], result: Any) -> Slack:
        if all_exact(operands):
            return None
        worst = np.max([value.spread for value in operands], 0).max(self.dim, keepdims=True)
        # Errors can reorder a row, but no rank's value moves by more than the largest of them.
        return worst if len(operands) == 1 else undefined_where(worst > 0)


def _best(operand: Array, dim: int, k: int, largest: bool) -> tuple[Array, Array]:
    wide = widen(operand)
    if largest:  # Reversing twice keeps ties in order, and negation could overflow.
        order = wide.shape[dim] - 1 - np.flip(np.argsort(np.flip(wide, dim), dim, "stable"), dim)
    else:
        order = np.argsort(wide, dim, "stable")
    indices = order.take(range(k), dim)
    return np.take_along_axis(operand, indices, dim), indices.astype(np.int32)


def _unordered_rows(operand: Value, dim: int) -> Array:
    doubt = (operand.spread > 0) | np.isnan(widen(operand.array) * 1.0)
    return undefined_where(doubt.any(dim, keepdims=True))


class TopK(Op, frozen=True):
    """The `k` largest elements of the last dimension, and their indices, lowest first in a tie."""

    k: int

    def infer(self, operand: TensorType) -> tuple[TensorType, TensorType]:
        require(operand.rank and 0 <= self.k <= operand.shape[-1], f"{operand} has no top {self.k}")
        values = operand.resized(-1, self.k)
        return values, values.typed("s32")

    def reference(self, operand: Array) -> tuple[Array, Array]:
        return _best(operand, -1, self.k, largest=True)

    def slack(self, operands: Sequence[Value], result: Any) -> tuple[Slack, Slack]:
        (operand,) = operands
        rows, worst = _unordered_rows(operand, -1), np.zeros(())
        if operand.slack is not None:
            # Errors that are smaller than every gap among the best leave the order as it is.
            worst = operand.slack.max(-1, keepdims=True)
            best = -np.sort(-widen(operand.array) * 1.0, -1)[..., : self.k + 1]
            clear = (-np.diff(best) > 2 * worst).all(-1, keepdims=True) & np.isfinite(
                operand.array * 1.0
            ).all(-1, keepdims=True)
            rows = np.where(clear, 0, rows)
        if not traits_of(operand.array).rounds:
            return rows + worst, rows
        # Backends disagree on whether -0.0 ties with 0.0.
        several_zeros = (widen(operand.array) == 0).sum(-1, keepdims=True) > 1
        return rows + worst, rows + undefined_where(several_zeros & (widen(result[0]) == 0))


class ApproxTopK(Op, frozen=True):
    """`approx_max_k` or `approx_min_k`, judged by its promise.

    It may miss any element but the best. The second result says of each value whether it stands
    at its index, in order, and apart from the others.
    """

    k: int
    dim: int
    largest: bool

    def infer(self, operand: TensorType) -> tuple[TensorType, TensorType]:
        require_dims([self.dim], operand.rank)
        require(0 < self.k <= operand.shape[self.dim], f"{operand} has no top {self.k}")
        values = operand.resized(self.dim, self.k)
        return values, values.typed("bool")

    def reference(self, operand: Array) -> tuple[Array, Array]:
        values, _ = _best(operand, self.dim, self.k, self.largest)
        return values, np.ones(values.shape, bool)

    def slack(self, operands: Sequence[Value], result: Any) -> tuple[Slack, Slack]:
        (operand,) = operands
        wide = widen(operand.array)
        # The search starts from an infinity, which can win a tie with a real one.
        doubt = (operand.spread > 0) | ~np.isfinite(wide)
        rows = undefined_where(doubt.any(self.dim, keepdims=True))
        worst = (np.min if self.largest else np.max)(wide, self.dim, keepdims=True)
        missed = abs(widen(result[0]) - worst)
        np.moveaxis(missed, self.dim, 0)[0] = 0
        return rows + missed, rows
