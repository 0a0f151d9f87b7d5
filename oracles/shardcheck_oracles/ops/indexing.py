"""Ops that read or write at indices known only at run time."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from shardcheck_oracles import bounds
from shardcheck_oracles.bounds import Combiner, Slack, Value, all_exact, total, undefined_where
from shardcheck_oracles.ops.base import Movement, Op, others, require_dims, require_per_dim, sizes
from shardcheck_oracles.tensor import Array, Ints, TensorType, cut, narrow, require, widen

FILL_VALUE = 1
"""What a gather in `fill` mode gives for a slice that is out of range."""

OutOfRange = Literal["clip", "fill", "promise_in_bounds"]


def _require_window(operand: TensorType, window: Ints) -> None:
    require_per_dim(operand, window)
    fits = all(0 <= part <= size for part, size in zip(window, operand.shape, strict=True))
    require(fits, f"a window of {window} does not fit {operand}")


def _require_starts(operand: TensorType, starts: Sequence[TensorType]) -> None:
    require_per_dim(operand, starts)
    scalars = all(start.rank == 0 and start.traits.integral for start in starts)
    require(scalars and len(set(starts)) <= 1, "starts must be integer scalars of one type")


def _clamped(shape: Ints, window: Ints, starts: Sequence[Array], wrap: bool) -> tuple[slice, ...]:
    slices = []
    for size, part, start in zip(shape, window, map(int, starts), strict=True):
        first = min(max(start + size if wrap and start < 0 else start, 0), size - part)
        slices.append(slice(first, first + part))
    return tuple(slices)


class DynamicSlice(Movement, frozen=True):
    """Starts are clamped so that the slice fits. With `wrap`, negative ones count from the end."""

    shape: Ints
    wrap: bool = False

    @property
    def carried(self) -> int:
        return 1

    def infer(self, operand: TensorType, *starts: TensorType) -> TensorType:
        _require_window(operand, self.shape)
        _require_starts(operand, starts)
        return operand.shaped(self.shape)

    def reference(self, operand: Array, *starts: Array) -> Array:
        return cut(operand, _clamped(operand.shape, self.shape, starts, self.wrap))


class DynamicUpdateSlice(Movement, frozen=True):
    wrap: bool = False

    @property
    def carried(self) -> int:
        return 2

    def infer(self, operand: TensorType, update: TensorType, *starts: TensorType) -> TensorType:
        require(operand.dtype == update.dtype, "the update has another element type")
        _require_window(operand, update.shape)
        _require_starts(operand, starts)
        return operand

    def reference(self, operand: Array, update: Array, *starts: Array) -> Array:
        result = operand.copy()
        result[_clamped(operand.shape, update.shape, starts, self.wrap)] = update
        return result


class Windowed(Op, frozen=True):
    """The dimension numbers that gather and scatter share. Index vectors are the last dimension.

    Gather's result and scatter's updates are the "slices": one window for each index vector.
    """

    window_dims: Ints
    """The dimensions of the slices that run within a window."""
    collapsed_dims: Ints
    """The operand's dimensions where the window has size 1 and is dropped."""
    indexed_dims: Ints
    """The operand's dimension for each entry of an index vector."""
    operand_batching_dims: Ints
    index_batching_dims: Ints
    mode: OutOfRange

    def _kept_dims(self, rank: int) -> Ints:
        return others(rank, self.collapsed_dims + self.operand_batching_dims)

    def slices_shape(self, operand: TensorType, indices: TensorType, window: Ints) -> Ints:
        _require_window(operand, window)
        require(indices.traits.integral, "indices must be integers")
        require(indices.shape[-1:] == (len(self.indexed_dims),), "index vectors do not fit")
        dropped = self.collapsed_dims + self.operand_batching_dims
        require_dims(dropped, operand.rank)
        require_dims(self.indexed_dims + self.operand_batching_dims, operand.rank)
        require_dims(self.index_batching_dims, indices.rank - 1)
        require(all(window[dim] == 1 for dim in dropped), "a dropped dimension must have size 1")
        require(
            sizes(operand, self.operand_batching_dims) == sizes(indices, self.index_batching_dims),
            "batching dimensions differ",
        )
        kept = [window[dim] for dim in self._kept_dims(operand.rank)]
        require(len(kept) == len(self.window_dims), "window dimensions do not fit")
        require_dims(self.window_dims, indices.rank - 1 + len(kept))
        shape = list(indices.shape[:-1])
        for dim, size in zip(self.window_dims, kept, strict=True):
            shape.insert(dim, size)
        return tuple(shape)

    def _locate(self, shape: Ints, indices: Array, window: Ints) -> tuple[Array, Array, Array]:
        """For each element of the slices, three things.

        They are its flat place in the operand once its window is clamped, whether the window
        needed no clamping, and its flat place without clamping (-1 if it has none).
        """
        kept = self._kept_dims(len(shape))
        batch = indices.shape[:-1]
        grids = np.indices(batch + tuple(window[dim] for dim in kept), sparse=True)
        full = np.broadcast_shapes(*(grid.shape for grid in grids))
        vectors = np.clip(widen(indices).astype(float), -(2**40), 2**40).astype(np.int64)
        place, unclamped = np.zeros(full, np.int64), np.zeros(full, np.int64)
        fits, inside = np.ones(full, bool), np.ones(full, bool)
        for dim, size in enumerate(shape):
            start = np.zeros((), np.int64)
            if dim in self.indexed_dims:
                start = vectors[..., self.indexed_dims.index(dim)].reshape(batch + (1,) * len(kept))
            elif dim in self.operand_batching_dims:
                start = grids[self.index_batching_dims[self.operand_batching_dims.index(dim)]]
            offset = grids[len(batch) + kept.index(dim)] if dim in kept else 0
            clamped = np.clip(start, 0, size - window[dim])
            fits &= clamped == start
            inside &= (start + offset >= 0) & (start + offset < size)
            place = place * size + clamped + offset
            unclamped = unclamped * size + np.clip(start + offset, 0, size)
        tail = tuple(range(len(batch), len(full)))
        located = (np.asarray(place), fits, np.where(inside, unclamped, -1))
        place, fits, unclamped = (np.moveaxis(a, tail, self.window_dims) for a in located)
        return place, fits, unclamped


class Gather(Windowed, frozen=True):
    window: Ints

    def infer(self, operand: TensorType, indices: TensorType) -> TensorType:
        return operand.shaped(self.slices_shape(operand, indices, self.window))

    def reference(self, operand: Array, indices: Array) -> Array:
        place, fits, _ = self._locate(operand.shape, indices, self.window)
        result = np.asarray(operand.reshape(-1)[place])
        if self.mode == "fill":
            return np.where(fits, result, narrow(FILL_VALUE, operand.dtype))
        return result

    def slack(self, operands: Sequence[Value], result: Array) -> Slack:
        operand, indices = operands
        if indices.slack is not None:
            return np.array(np.inf)
        if operand.slack is None and self.mode != "promise_in_bounds":
            return None
        place, fits, _ = self._locate(operand.array.shape, indices.array, self.window)
        moved = operand.spread.reshape(-1)[place]
        outside = 0.0 if self.mode == "fill" else np.inf
        return np.asarray(np.where(fits | (self.mode == "clip"), moved, outside))


class Scatter(Windowed, frozen=True):
    """Combines updates into the operand. In `fill` mode, windows that do not fit are dropped."""

    combiner: Combiner | None
    """None overwrites."""

    def _window(self, rank: int, updates: Ints) -> Ints:
        require_dims(self.window_dims, len(updates))
        window = [updates[dim] for dim in self.window_dims]
        require(len(window) == len(self._kept_dims(rank)), "window dimensions do not fit")
        kept = dict(zip(self._kept_dims(rank), window, strict=True))
        return tuple(kept.get(dim, 1) for dim in range(rank))

    def infer(self, operand: TensorType, indices: TensorType, updates: TensorType) -> TensorType:
        shape = self.slices_shape(operand, indices, self._window(operand.rank, updates.shape))
        require(updates == operand.shaped(shape), f"updates must be {operand.shaped(shape)}")
        return operand

    def _targets(self, operand: Array, indices: Array, updates: Array) -> tuple[Array, ...]:
        window = self._window(operand.ndim, updates.shape)
        place, fits, unclamped = self._locate(operand.shape, indices, window)
        return place, fits | (self.mode == "clip"), unclamped

    @staticmethod
    def _write(kind: Combiner | None, operand: Array, place: Array, updates: Array) -> Array:
        result = widen(operand).flatten()
        if kind is None:
            result[place] = widen(updates)
        else:
            bounds.UFUNCS[kind].at(result, place, widen(updates))
        return narrow(result, operand.dtype).reshape(operand.shape)

    def reference(self, operand: Array, indices: Array, updates: Array) -> Array:
        place, applied, _ = self._targets(operand, indices, updates)
        return self._write(self.combiner, operand, place[applied], updates[applied])

    def slack(self, operands: Sequence[Value], result: Array) -> Slack:
        operand, indices, updates = operands
        place, applied, unclamped = self._targets(*(value.array for value in operands))
        if indices.slack is not None or (self.mode == "promise_in_bounds" and not applied.all()):
            return np.array(np.inf)

        def fold(kind: Combiner | None, into: Array, written: Array) -> Array:
            return self._write(kind, into, place[applied], written[applied])

        hits = np.bincount(place[applied], minlength=result.size).reshape(result.shape)
        # StableHLO writes the part of a window that fits, and XLA drops all of it.
        disputed = np.isin(np.arange(result.size), unclamped[~applied]).reshape(result.shape)
        if self.combiner is None:
            moved = None if all_exact(operands) else fold(None, operand.spread, updates.spread)
            return total(moved, undefined_where(disputed | (hits > 1)))
        own = bounds.combined(fold, self.combiner, (operand, updates), int(hits.max(initial=0)))
        return total(own, undefined_where(disputed))
