"""Has the oracle tell what a case's data does at one step, however deep that step lies."""

from functools import lru_cache

import numpy as np
from msgspec.structs import astuple, replace

from shardcheck_oracles import ops
from shardcheck_oracles.case import Case
from shardcheck_oracles.expected import case_values
from shardcheck_oracles.program import Step
from shardcheck_oracles.rewrite import map_steps
from shardcheck_oracles.tensor import Array, Ints, widen


class _ClampedError(Exception):
    pass


def _watch(shape: Ints, window: Ints, starts: tuple[Array, ...], *, wrap: bool) -> None:
    for size, part, given in zip(shape, window, starts, strict=True):
        start = widen(given).astype(float)
        if wrap:
            start = np.where(start < 0, start + size, start)
        if np.any((start < 0) | (start > size - part)):
            raise _ClampedError


class _WatchedSlice(ops.DynamicSlice, frozen=True):
    def reference(self, operand: Array, *starts: Array) -> Array:
        _watch(operand.shape, self.shape, starts, wrap=self.wrap)
        return super().reference(operand, *starts)


class _WatchedUpdate(ops.DynamicUpdateSlice, frozen=True):
    def reference(self, operand: Array, update: Array, *starts: Array) -> Array:
        _watch(operand.shape, update.shape, starts, wrap=self.wrap)
        return super().reference(operand, update, *starts)


class _WatchedGather(ops.Gather, frozen=True):
    def reference(self, operand: Array, indices: Array) -> Array:
        shape = tuple(operand.shape[dim] for dim in self.indexed_dims)
        window = tuple(self.window[dim] for dim in self.indexed_dims)
        _watch(shape, window, tuple(np.moveaxis(indices, -1, 0)), wrap=False)
        return super().reference(operand, indices)


_WATCHED: dict[type, type[ops.DynamicSlice | ops.DynamicUpdateSlice | ops.Gather]] = {
    ops.DynamicSlice: _WatchedSlice,
    ops.DynamicUpdateSlice: _WatchedUpdate,
    ops.Gather: _WatchedGather,
}


@lru_cache(maxsize=256)
def must_clamp(case: Case, step: Step) -> bool:
    """Whether a start of this slice, update or gather is ever out of range."""
    watched = replace(step, op=_WATCHED[type(step.op)](*astuple(step.op)))
    try:
        case_values(map_steps(case, lambda each: watched if each == step else each))
    except _ClampedError:
        return True
    return False


def holds_infinity(case: Case) -> bool:
    return any(np.isinf(widen(value.array)).any() for value in case_values(case).values())


def holds_nan(case: Case) -> bool:
    return any(np.any(value.array != value.array) for value in case_values(case).values())
