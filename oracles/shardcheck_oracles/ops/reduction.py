"""Ops that combine many elements, in an order that the backend chooses."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.lib.stride_tricks import sliding_window_view

from shardcheck_oracles import bounds
from shardcheck_oracles.bounds import UFUNCS, Combiner, Slack, Value, total, undefined_where
from shardcheck_oracles.ops.base import (
    Op,
    others,
    require_alike,
    require_dims,
    require_per_dim,
    sizes,
)
from shardcheck_oracles.ops.shape import padded, padded_size
from shardcheck_oracles.tensor import Array, Ints, TensorType, cut, narrow, require, widen


def reduced(kind: Combiner, operand: Array, dims: Ints) -> Array:
    wide = widen(operand)
    initial = bounds.identity(kind, operand)[()]
    return narrow(UFUNCS[kind].reduce(wide, dims, wide.dtype, initial=initial), operand.dtype)


class Reduce(Op, frozen=True):
    """Reduces each operand over `dims` with its own combiner, in one variadic op."""

    kinds: tuple[Combiner, ...]
    dims: Ints

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        require(len(operands) == len(self.kinds), "each operand needs a combiner")
        require_alike(*(operand.typed("bool") for operand in operands))
        require_dims(self.dims, operands[0].rank)
        return tuple(x.shaped(sizes(x, others(x.rank, self.dims))) for x in operands)

    def reference(self, *operands: Array) -> tuple[Array, ...]:
        return tuple(reduced(k, x, self.dims) for k, x in zip(self.kinds, operands, strict=True))

    def slack(self, operands: Sequence[Value], result: Any) -> tuple[Slack, ...]:
        terms = math.prod(sizes(operands[0].array, self.dims))
        return tuple(
            bounds.combined(partial(reduced, dims=self.dims), kind, [operand], terms)
            for kind, operand in zip(self.kinds, operands, strict=True)
        )


class ArgReduce(Op, frozen=True):
    """The first index of the largest or smallest element. A NaN beats any number."""

    dim: int
    largest: bool

    @property
    def name(self) -> str:
        return "reduce"

    def infer(self, operand: TensorType) -> TensorType:
        require_dims([self.dim], operand.rank)
        require(operand.shape[self.dim] > 0, "there is no element to pick")
        return TensorType("s32", sizes(operand, others(operand.rank, [self.dim])))

    def reference(self, operand: Array) -> Array:
        pick = np.argmax if self.largest else np.argmin
        return np.asarray(pick(widen(operand), self.dim), np.int32)

    def slack(self, operands: Sequence[Value], result: Array) -> Slack:
        slack = operands[0].slack
        return None if slack is None else undefined_where((slack > 0).any(self.dim))


class Cumulative(Op, frozen=True):
    kind: Combiner
    dim: int
    reverse: bool = False

    @property
    def name(self) -> str:
        return "reduce_window"

    def infer(self, operand: TensorType) -> TensorType:
        require_dims([self.dim], operand.rank)
        require(self.kind in ("add", "multiply", "maximum", "minimum"), "no such cumulative op")
        return operand

    def _fold(self, kind: Combiner, operand: Array) -> Array:
        flipped = (self.dim,) * self.reverse
        wide = np.flip(widen(operand), flipped)
        running = UFUNCS[kind].accumulate(wide, self.dim, wide.dtype)
        return narrow(np.flip(running, flipped), operand.dtype)

    def reference(self, operand: Array) -> Array:
        return self._fold(self.kind, operand)

    def slack(self, operands: Sequence[Value], result: Array) -> Slack:
        return bounds.combined(self._fold, self.kind, operands, result.shape[self.dim])


class WindowDim(Struct, frozen=True, omit_defaults=True):
    """How a window slides along one dimension."""

    size: int = 1
    stride: int = 1
    low: int = 0
    high: int = 0
    base_dilation: int = 1
    window_dilation: int = 1

    @property
    def reach(self) -> int:
        return (self.size - 1) * self.window_dilation + 1

    def positions(self, size: int) -> int:
        factors = (self.size, self.stride, self.base_dilation, self.window_dilation)
        require(min(factors) > 0, "window sizes, strides and dilations must be positive")
        room = padded_size(size, self.low, self.high, self.base_dilation - 1)
        require(room >= 0, "the padding cuts more than there is")
        return max(0, (room - self.reach) // self.stride + 1)


def slide(operand: Array, fill: Any, window: Sequence[WindowDim]) -> Array:
    """Every window of the padded operand: positions first, then the dimensions within a window."""
    counts = [dim.positions(size) for dim, size in zip(window, operand.shape, strict=True)]
    if 0 in counts:
        return np.empty(counts + [dim.size for dim in window], operand.dtype)
    base = padded(operand, fill, tuple((d.low, d.high, d.base_dilation - 1) for d in window))
    view = sliding_window_view(base, tuple(dim.reach for dim in window))
    steps = [dim.stride for dim in window] + [dim.window_dilation for dim in window]
    return cut(view, (slice(None, None, step) for step in steps))


def _slid_type(operand: TensorType, window: Sequence[WindowDim]) -> TensorType:
    require_per_dim(operand, window)
    return operand.shaped(d.positions(n) for d, n in zip(window, operand.shape, strict=True))


class ReduceWindow(Op, frozen=True):
    kind: Combiner
    window: tuple[WindowDim, ...]

    def infer(self, operand: TensorType) -> TensorType:
        return _slid_type(operand, self.window)

    def _fold(self, kind: Combiner, operand: Array) -> Array:
        windows = slide(widen(operand), bounds.identity(kind, operand), self.window)
        within = tuple(range(operand.ndim, windows.ndim))
        return narrow(reduced(kind, windows, within), operand.dtype)

    def reference(self, operand: Array) -> Array:
        return self._fold(self.kind, operand)

    def slack(self, operands: Sequence[Value], result: Array) -> Slack:
        terms = math.prod(dim.size for dim in self.window)
        return bounds.combined(self._fold, self.kind, operands, terms)


class SelectAndScatter(Op, frozen=True):
    """Adds each source element at the place of its window's largest or smallest element."""

    window: tuple[WindowDim, ...]
    largest: bool

    def infer(self, operand: TensorType, source: TensorType) -> TensorType:
        require_alike(_slid_type(operand, self.window), source)
        require(operand.traits.kind == "float", "the operand must be floating-point")
        require(all(d.base_dilation == d.window_dilation == 1 for d in self.window), "dilation")
        return operand

    def _select(self, operand: Array) -> tuple[Array, Array]:
        """Each window's flat place in the operand, and the places that tie for a window."""
        terms = math.prod(dim.size for dim in self.window)
        signed = widen(operand) if self.largest else -widen(operand)
        values = slide(signed, -np.inf, self.window).reshape(-1, terms)
        flat = np.arange(operand.size).reshape(operand.shape)
        places = slide(flat, operand.size, self.window).reshape(-1, terms)
        best = values.max(1, keepdims=True)
        unclear = ((values == best).sum(1, keepdims=True) > 1) | ~np.isfinite(best)
        return places[np.arange(len(places)), values.argmax(1)], places[unclear & ~(values < best)]

    @staticmethod
    def _add(shape: Ints, places: Array, source: Array) -> Array:
        sums = np.bincount(places, widen(source).reshape(-1), math.prod(shape) + 1)
        return narrow(sums[:-1].reshape(shape), source.dtype)

    def reference(self, operand: Array, source: Array) -> Array:
        return self._add(operand.shape, self._select(operand)[0], source)

    def slack(self, operands: Sequence[Value], result: Array) -> Slack:
        operand, source = operands
        if operand.slack is not None or np.isnan(widen(operand.array)).any():
            return np.array(np.inf)
        places, tied = self._select(operand.array)
        terms = math.prod(dim.size for dim in self.window)
        own = bounds.combined(
            lambda _, x: self._add(result.shape, places, x), "add", [source], terms
        )
        ties = np.isin(np.arange(result.size), tied).reshape(result.shape)
        return total(own, undefined_where(ties))
