"""Derivatives as exact differences, so that the oracle shares no differentiation rule with JAX.

A unit step gives the exact slope of an affine function, and a central one that of a quadratic.
"""

from typing import Protocol

import numpy as np

from shardcheck_oracles import bounds
from shardcheck_oracles.bounds import Value, settled
from shardcheck_oracles.tensor import Array, narrow, require, traits_of, widen


class Function(Protocol):
    def __call__(self, point: Value, *, bounded: bool) -> Value: ...


def _checked_slope(function: Function, at: Value, direction: Value, quadratic: bool) -> Value:
    """The slope along `direction`, with slack wherever an evaluation was not exact."""
    start, step = widen(at.array), widen(direction.array)
    points = [start + k * step for k in (-1, 0, 1, 2)]
    samples = [function(Value(narrow(x, at.array.dtype)), bounded=True) for x in points]
    values = [widen(sample.array) for sample in samples]
    doubt = np.asarray(sum(sample.spread for sample in samples) + ~np.isfinite(sum(values)))
    whole = bounds.all_exact([at, direction]) and all(bounds.grid(x) == 1 for x in points)
    if not whole or np.abs(points).max(initial=0) > traits_of(at.array).capacity:
        doubt = doubt + 1
    bend = np.diff(values, 3 if quadratic else 2, axis=0)
    require(not (bend * (doubt == 0) != 0)[:, doubt == 0].any(), "the body's degree is too high")
    slope = narrow((values[2] - values[0]) / 2, samples[0].array.dtype)
    return settled(slope, bounds.undefined_where(doubt > 0))


def jvp(function: Function, at: Value, tangent: Value, *, quadratic: bool) -> Value:
    return _checked_slope(function, at, tangent, quadratic)


def vjp(function: Function, at: Value, cotangent: Value, *, quadratic: bool) -> Value:
    shape, dtype = at.array.shape, at.array.dtype
    probe = Value(narrow(np.arange(at.array.size).reshape(shape) % 3 + 1, dtype))
    certain = bounds.all_exact([_checked_slope(function, at, probe, quadratic), cotangent])
    weights = widen(cotangent.array)
    if not certain or not np.isfinite(weights).all():
        return Value(np.zeros(shape, dtype), np.full(shape, np.inf))

    def stepped(index: int, by: int) -> Array:
        point = at.array.copy()
        point.flat[index] += by
        return widen(function(Value(point), bounded=False).array)

    centre = widen(function(at, bounded=False).array)
    gradient, size = np.zeros(shape), np.zeros(shape)
    for index in range(at.array.size):
        after = stepped(index, 1)
        column = (after - stepped(index, -1)) / 2 if quadratic else after - centre
        gradient.flat[index] = (column * weights).sum()
        size.flat[index] = abs(column * weights).sum()
    step = bounds.grid(gradient) * bounds.grid(weights)
    slack = bounds.rounding(size, step, traits_of(at.array), weights.size)
    return settled(narrow(gradient, dtype), slack)
