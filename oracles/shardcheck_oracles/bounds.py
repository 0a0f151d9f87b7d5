"""How far a right backend may be from the reference.

Each element has a slack: zero where every order of evaluation is exact, a derived error bound
where an op must round, and infinity where the spec leaves the result to the implementation.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from shardcheck_oracles.tensor import Array, Traits, traits_of, widen

Slack = Array | None
Combiner = Literal["add", "multiply", "maximum", "minimum", "and", "or", "xor"]

UFUNCS: dict[Combiner, np.ufunc] = {
    "add": np.add,
    "multiply": np.multiply,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
_FINEST_GRID = 12


class Value(NamedTuple):
    array: Array
    slack: Slack = None
    """None stands for zero everywhere."""

    @property
    def spread(self) -> Array:
        return np.zeros(self.array.shape) if self.slack is None else self.slack

    def map(self, move: Callable[[Array], Array]) -> Value:
        """Rearranges the elements along with their slack."""
        return Value(move(self.array), None if self.slack is None else move(self.slack))


def identity(kind: Combiner, like: Array) -> Any:
    """The element that `kind` ignores, in the type that `like` is computed in."""
    traits, dtype = traits_of(like), widen(like[(None, ...)][:0]).dtype
    if kind == "and":
        return np.array(-1).astype(dtype)
    if kind == "maximum":
        return np.array(-np.inf if traits.rounds else traits.lowest, dtype)
    if kind == "minimum":
        return np.array(np.inf if traits.rounds else traits.highest, dtype)
    return np.array(kind == "multiply", dtype)


def all_exact(values: Sequence[Value]) -> bool:
    return all(value.slack is None for value in values)


def undefined_where(mask: Any) -> Array:
    return np.asarray(np.where(mask, np.inf, 0.0))


def total(*slacks: Slack) -> Slack:
    present = [slack for slack in slacks if slack is not None]
    return sum(present[1:], present[0]) if present else None


def settled(array: Array, slack: Slack) -> Value:
    """Pairs a result with its slack, allowing for flushed subnormals and for overflow."""
    if slack is None or not np.any(slack):
        return Value(array)
    slack = np.broadcast_to(np.where(np.isnan(slack), np.inf, slack), array.shape)
    traits = traits_of(array)
    if traits.rounds:
        size = magnitude(array)
        slack = np.where((slack > 0) & (size < traits.tiny + slack), slack + traits.tiny, slack)
        if traits.kind == "complex":  # No distance from an infinity or a NaN says anything.
            slack = np.where((slack > 0) & ~np.isfinite(array), np.inf, slack)
        return Value(array, np.where(size + slack > traits.highest, np.inf, slack))
    return Value(array, undefined_where(slack > 0))


def magnitude(array: Array) -> Array:
    """Absolute values. NaN and infinities count as zero: no order of summation changes them."""
    wide = widen(array)
    size = abs(wide.real) + abs(wide.imag) if wide.dtype.kind == "c" else abs(wide.astype(float))
    return np.where(np.isfinite(size), size, 0.0)


def grid(array: Array) -> float:
    """The coarsest power of two, up to 1, that divides every finite element; 0 if none is near."""
    if not traits_of(array).rounds:
        return 1.0
    wide = widen(array)
    finite = wide[np.isfinite(wide)]
    for bits in (0, 1, 2, 3, 4, 8, _FINEST_GRID):
        scaled = finite * 2.0**bits
        if (scaled == np.rint(scaled)).all():
            return 2.0**-bits
    return 0.0


def rounding(size: Array, step: float, result: Traits, roundings: float) -> Slack:
    """The error of a sum of multiples of `step` whose magnitudes add up to `size`."""
    if not result.rounds:
        # The margin covers 64-bit integers, which float64 holds only roughly.
        limit = result.highest * (1 - 2.0**-50 * (result.bits > 32))
        return undefined_where(size > limit)
    if size.max(initial=0) <= step * result.capacity:
        return None
    error = np.where(size <= step * result.capacity, 0.0, relative(roundings, result) * size)
    return np.where(size + error > result.highest, np.inf, error)


def relative(roundings: float, result: Traits) -> float:
    """The relative error that this many roundings can build up."""
    return float(np.expm1(min(roundings * result.ulp, 700)))


def multiplied(
    product: Callable[[Array, Array], Array], lhs: Value, rhs: Value, result: Traits, terms: int
) -> Slack:
    """The slack of a bilinear op that adds up to `terms` products for each element."""
    left, right = magnitude(lhs.array), magnitude(rhs.array)
    size = product(left, right)
    if all_exact((lhs, rhs)):
        step = grid(lhs.array) * grid(rhs.array)
        return rounding(size, step, result, terms + 2)
    carried = product(lhs.spread, right + rhs.spread) + product(left, rhs.spread)
    return total(carried, rounding(size + carried, 0, result, terms + 2))


def combined(
    fold: Callable[..., Array], kind: Combiner, operands: Sequence[Value], terms: int
) -> Slack:
    """The slack of `fold(kind, *arrays)`, which combines up to `terms` elements in any order."""
    result = traits_of(operands[0].array)
    exact = all_exact(operands)
    spreads = () if exact else [operand.spread for operand in operands]
    if kind not in ("add", "multiply") or result.kind == "bool":
        return None if exact else np.maximum(fold("maximum", *spreads), 0)
    sizes = [magnitude(operand.array) for operand in operands]
    step = min(grid(operand.array) for operand in operands) if exact else 0.0
    if kind == "add":
        carried = None if exact else fold("add", *spreads)
        size = fold("add", *sizes)
        return total(carried, rounding(size if exact else size + carried, step, result, terms))
    size = fold("multiply", *(np.maximum(size, 1) for size in sizes))
    return rounding(size, 1, result, 2 * terms) if step == 1 else np.full(size.shape, np.inf)
