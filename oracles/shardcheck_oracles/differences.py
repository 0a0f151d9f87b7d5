"""Derivatives of any body, as central differences in float64. No op has a rule of its own.

A step is far larger than float32's rounding, so it crosses any kink that rounding could.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from msgspec.structs import replace

from shardcheck_oracles import ops
from shardcheck_oracles.bounds import Value, settled
from shardcheck_oracles.program import Step
from shardcheck_oracles.tensor import NAMES, NUMPY, Array, narrow, traits, widen

_STEP = 2.0**-12
"""Float64 then keeps five digits of a third derivative."""
_OF_SLOPES, _OF_VALUES = 2.0**-11, 2.0**-18
"""The error allowed, as shares of the steepest slope and the largest value in the body."""
_KINK, _SMALLEST_KINK = 0.02, 0.002
"""Slopes from either side differ by this share of their own size, and of the steepest."""


class Function(Protocol):
    def __call__(self, point: Value, *, bounded: bool, trace: list[Array] | None) -> Value: ...


class _Sample(NamedTuple):
    result: Array
    values: Array
    """Everything that the body computed on its way. A kink can hide from the result alone."""


def widened(step: Step) -> Step:
    op = step.op
    if isinstance(op, ops.Convert | ops.DotGeneral | ops.Convolution) and traits(op.dtype).rounds:
        return replace(
            step, op=replace(op, dtype=NAMES[widen(np.zeros((), NUMPY[op.dtype])).dtype])
        )
    return step


def hidden_kinks(step: Step, operands: Sequence[Sequence[Value]]) -> list[Array]:
    """A clamp's derivative is open at a tie, even of two values that always move together."""
    if not isinstance(step.op, ops.Clamp) or operands[1][0].array.dtype.kind != "f":
        return []
    count = max(map(len, operands))
    by_device = ([lanes[lane % len(lanes)].array for lanes in operands] for lane in range(count))
    return [
        np.array(np.nan)
        for low, x, high in by_device
        if ((x == low) | (x == high) | (low == high)).any()
    ]


def _sample(function: Function, point: Array) -> _Sample:
    trace = [point]
    result = function(Value(point), bounded=False, trace=trace).array
    return _Sample(result, np.concatenate(trace, None))


def _slope(function: Function, at: Array, middle: _Sample, along: Array) -> tuple[Array, Array]:
    """The slope of each element of the result, and how far from it a backend's may be."""
    before, after = (_sample(function, at + by * along) for by in (-_STEP, _STEP))
    slope = (after.result - before.result) / (2 * _STEP)
    if not before.values.size == middle.values.size == after.values.size:
        return slope, np.array(np.inf)
    slopes = abs(after.values - before.values) / (2 * _STEP)
    bends = abs(after.values + before.values - 2 * middle.values) / _STEP
    steepest = slopes.max(initial=0)
    if not (bends <= _KINK * slopes + _SMALLEST_KINK * steepest).all():
        return slope, np.array(np.inf)
    bend = abs(after.result + before.result - 2 * middle.result) / _STEP
    # The square covers a jump in the second derivative, which a central step does not cancel.
    floor = (_OF_SLOPES + _STEP * steepest) * steepest + _OF_VALUES * abs(middle.values).max(
        initial=0
    )
    return slope, bend + floor


def derivative(function: Function, at: Value, seed: Value, *, reverse: bool) -> Value:
    """At a kink or a jump, any value is right."""
    point, weights, dtype = widen(at.array), widen(seed.array), at.array.dtype
    middle = _sample(function, point)
    if not reverse:
        slope, slack = _slope(function, point, middle, weights)
        return settled(narrow(slope, dtype), slack)
    gradient, slack = np.zeros(point.shape), np.zeros(point.shape)
    for index in range(point.size):
        unit = np.zeros(point.shape)
        unit.flat[index] = 1
        slope, error = _slope(function, point, middle, unit)
        gradient.flat[index] = (slope * weights).sum()
        errors = error * np.maximum(abs(weights), 1)
        slack.flat[index] = errors.max(initial=0) + errors[slope != 0].sum()
    return settled(narrow(gradient, dtype), slack)
