"""Ops that work on each element by itself."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from shardcheck_oracles import bounds
from shardcheck_oracles.bounds import Slack, Value, all_exact, magnitude, total, undefined_where
from shardcheck_oracles.ops.base import Op, require_alike
from shardcheck_oracles.tensor import (
    NUMPY,
    Array,
    DType,
    TensorType,
    Traits,
    narrow,
    require,
    traits,
    traits_of,
    widen,
)

UnaryKind = Literal[
    "negate", "abs", "sign", "floor", "ceil", "round_nearest_even", "round_nearest_afz",
    "not", "popcnt", "count_leading_zeros", "is_finite", "real", "imag",
    "sqrt", "rsqrt", "cbrt", "exponential", "exponential_minus_one", "log", "log_plus_one",
    "logistic", "tanh", "erf", "sine", "cosine",
]  # fmt: skip
BinaryKind = Literal[
    "add", "multiply", "maximum", "minimum", "and", "or", "xor", "subtract", "divide", "remainder",
    "power", "atan2", "complex", "shift_left", "shift_right_logical", "shift_right_arithmetic",
]  # fmt: skip
Direction = Literal["eq", "ne", "lt", "le", "gt", "ge"]


def _as(kind: str, array: Array) -> Array:
    return array.view(f"{kind}{array.itemsize}")


def _each(function: Callable[[Any], Any], dtype: type) -> Callable[[Array], Array]:
    return np.vectorize(function, otypes=[dtype])


def _divide(lhs: Array, rhs: Array) -> Any:
    if lhs.dtype.kind in "fc":
        return lhs / rhs
    return (lhs - np.fmod(lhs, rhs)) // rhs


_EXACT_UNARY: dict[str, Callable[[Array], Any]] = {
    "negate": np.negative,
    "abs": np.abs,
    "sign": np.sign,
    "floor": np.floor,
    "ceil": np.ceil,
    "round_nearest_even": np.rint,
    "round_nearest_afz": lambda x: np.copysign(np.floor(abs(x) + 0.5), x),
    "not": np.invert,
    "popcnt": lambda x: _each(int.bit_count, int)(_as("u", x).astype(object)),
    "count_leading_zeros": lambda x: (
        8 * x.itemsize - _each(int.bit_length, int)(_as("u", x).astype(object))
    ),
    "is_finite": np.isfinite,
    "real": np.real,
    "imag": np.imag,
}
APPROXIMATED: dict[str, Callable[[Array], Any]] = {
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "cbrt": np.cbrt,
    "exponential": np.exp,
    "exponential_minus_one": np.expm1,
    "log": np.log,
    "log_plus_one": np.log1p,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "tanh": np.tanh,
    "erf": _each(math.erf, float),
    "sine": np.sin,
    "cosine": np.cos,
}
_UNARY = _EXACT_UNARY | APPROXIMATED
_NEVER_STEEPER_THAN_ONE = ("negate", "abs", "real", "imag", "sine", "cosine")
_ACCURATE_NEAR_ZERO = ("sqrt", "rsqrt", "cbrt", "exponential")

_BINARY: dict[str, Callable[[Array, Array], Any]] = {
    **{str(kind): ufunc for kind, ufunc in bounds.UFUNCS.items()},
    "subtract": np.subtract,
    "divide": _divide,
    "remainder": np.fmod,
    "power": np.power,
    "atan2": np.arctan2,
    "complex": lambda real, imag: np.stack(np.broadcast_arrays(real, imag), -1).view(complex)[
        ..., 0
    ],
    "shift_left": np.left_shift,
    "shift_right_logical": lambda x, by: _as("u", x) >> _as("u", by),
    "shift_right_arithmetic": lambda x, by: _as("i", x) >> _as("i", by),
}
_COMPARISONS: dict[Direction, np.ufunc] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_PARTS: dict[DType, DType] = {"c64": "f32", "c128": "f64"}


def _approximation(result: Array, scale: Any) -> Array:
    """The error allowed to a library function, whose accuracy the spec does not fix."""
    kind = traits_of(result)
    error = (1024 if kind.bits > 16 else 4) * kind.ulp * scale + kind.tiny
    return np.asarray(error)


def _overflowed(ideal: Array, result: Array) -> Array:
    return undefined_where(np.isfinite(ideal) & ~np.isfinite(widen(result)))


def _out_of_range(ideal: Array, kind: Traits) -> Array:
    return undefined_where(~((ideal >= kind.lowest) & (ideal < float(kind.highest + 1))))


class Elementwise(Op, frozen=True):
    """The reference accepts any shape, so many devices' operands can be stacked."""


class Unary(Elementwise, frozen=True):
    kind: UnaryKind

    @property
    def name(self) -> str:
        return self.kind

    def infer(self, operand: TensorType) -> TensorType:
        if self.kind == "is_finite":
            return operand.typed("bool")
        if self.kind in ("abs", "real", "imag"):
            return operand.typed(_PARTS.get(operand.dtype, operand.dtype))
        return operand

    def reference(self, operand: Array) -> Array:
        dtype = self.infer(TensorType.of(operand)).dtype
        return narrow(_UNARY[self.kind](widen(operand)), NUMPY[dtype])

    def slack(self, operands: Sequence[Value], result: Array) -> Slack:
        (operand,) = operands
        x, kind, function = widen(operand.array), traits_of(operand.array), _UNARY[self.kind]
        if not kind.rounds:
            signed = self.kind in ("negate", "abs")
            overflow = _out_of_range(function(x.astype(float)), kind) if signed else None
            return total(operand.slack, overflow)
        moved = self._moved(operand)
        if self.kind in APPROXIMATED or (kind.kind == "complex" and self.kind in ("abs", "sign")):
            scale = magnitude(result) + (self.kind not in _ACCURATE_NEAR_ZERO)
            scale = scale if moved is None else scale + moved
            if self.kind.startswith(("exp", "sine", "cosine")):
                scale = scale * (1 + magnitude(x) / 16)
            own = _approximation(result, scale) + _overflowed(function(x), result)
            # The sign of a zero is not tracked.
            return total(moved, own, undefined_where(x == 0) if self.kind == "rsqrt" else None)
        return moved

    def _moved(self, operand: Value) -> Slack:
        """How far the operand's slack can move the ideal result."""
        if operand.slack is None or self.kind in _NEVER_STEEPER_THAN_ONE:
            return operand.slack
        if traits_of(operand.array).kind == "complex" or self.kind == "is_finite":
            return undefined_where(operand.slack > 0)
        # The rest are monotonic, so the ends of the interval are the worst.
        x, function = widen(operand.array), _UNARY[self.kind]
        moved = abs(function(x + operand.slack) - function(x - operand.slack))
        # What may be anything may be NaN, which no bounded function tames.
        return total(
            np.where(operand.slack > 0, moved, 0), undefined_where(operand.slack == np.inf)
        )


class Binary(Elementwise, frozen=True):
    kind: BinaryKind

    @property
    def name(self) -> str:
        return self.kind

    def infer(self, lhs: TensorType, rhs: TensorType) -> TensorType:
        require_alike(lhs, rhs)
        if self.kind == "complex":
            return lhs.typed("c128" if lhs.dtype == "f64" else "c64")
        return lhs

    def reference(self, lhs: Array, rhs: Array) -> Array:
        dtype = np.result_type(lhs, np.complex64) if self.kind == "complex" else lhs.dtype
        return narrow(_BINARY[self.kind](widen(lhs), widen(rhs)), dtype)

    def slack(self, operands: Sequence[Value], result: Array) -> Slack:
        lhs, rhs = operands
        kind = traits_of(result)
        x, y = widen(lhs.array), widen(rhs.array)
        carried = total(lhs.slack, rhs.slack)
        if self.kind in ("add", "subtract"):
            slack = bounds.combined(lambda _, a, b: a + b, "add", operands, 1)
            wraps = kind.kind == "unsigned" and self.kind == "subtract"
            return total(slack, undefined_where(x < y) if wraps else None)
        if self.kind == "multiply":
            slack = bounds.multiplied(np.multiply, lhs, rhs, kind, 1)
            # An infinity times a number of uncertain sign, or a complex one, can be anything.
            fragile = carried is not None or kind.kind == "complex"
            return total(slack, undefined_where(~np.isfinite(widen(result))) if fragile else None)
        if self.kind in ("maximum", "minimum"):
            return None if carried is None else np.maximum(lhs.spread, rhs.spread)
        if self.kind == "divide" and kind.rounds:
            ideal = x / y
            margin = np.maximum(abs(y) - rhs.spread, 0)
            moved = (lhs.spread + magnitude(ideal) * rhs.spread) / margin
            own = 8 * kind.ulp * (magnitude(ideal) + moved) + _overflowed(ideal, result)
            return total(moved, own, undefined_where((rhs.spread > 0) & ~np.isfinite(ideal)))
        if self.kind == "power" and kind.kind == "float":
            ideal = x**y
            ends = [(x + i * lhs.spread) ** (y + j * rhs.spread) for i in (-1, 1) for j in (-1, 1)]
            moved = np.where(lhs.spread + rhs.spread > 0, np.max(abs(ends - ideal), 0), 0)
            own = _approximation(result, (magnitude(ideal) + moved) * (1 + abs(y)))
            # The ends miss a pole at zero, and the NaN of a negative base to a fractional power.
            pole = (lhs.spread > 0) & (abs(x) <= lhs.spread) & (y < 0)
            rooted = (rhs.spread > 0) & (x <= lhs.spread)
            return total(moved, own, _overflowed(ideal, result), undefined_where(pole | rooted))
        spoiled = None if carried is None else undefined_where(carried > 0)
        if self.kind in ("divide", "remainder") and kind.integral:
            overflow = (x == kind.lowest) & (y.astype(float) == -1)
            return total(spoiled, undefined_where((y == 0) | overflow))
        if self.kind.startswith("shift"):
            return total(spoiled, undefined_where((y < 0) | (y >= kind.bits)))
        if self.kind == "atan2":
            return total(spoiled, _approximation(result, 4), undefined_where(x == 0))
        if self.kind == "power":
            return np.array(np.inf)
        return carried if self.kind == "complex" else spoiled


def total_order_keys(array: Array) -> Array:
    """Integers that sort as IEEE 754's total order does."""
    bits = _as("i", np.asarray(array, order="C"))
    return np.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


class Compare(Elementwise, frozen=True):
    direction: Direction
    total_order: bool = False

    def infer(self, lhs: TensorType, rhs: TensorType) -> TensorType:
        require_alike(lhs, rhs)
        return lhs.typed("bool")

    def reference(self, lhs: Array, rhs: Array) -> Array:
        key = total_order_keys if self.total_order else widen
        return np.asarray(_COMPARISONS[self.direction](key(lhs), key(rhs)))

    def slack(self, operands: Sequence[Value], result: Array) -> Slack:
        lhs, rhs = operands
        if all_exact(operands):
            return None
        doubt = lhs.spread + rhs.spread
        gap = abs(widen(lhs.array) * 1.0 - widen(rhs.array))
        return undefined_where((doubt > 0) & ~(gap > doubt))


class Select(Elementwise, frozen=True):
    def infer(self, pred: TensorType, on_true: TensorType, on_false: TensorType) -> TensorType:
        require_alike(on_true, on_false)
        require(pred.dtype == "bool" and pred.shape in ((), on_true.shape), "bad predicate")
        return on_true

    def reference(self, pred: Array, on_true: Array, on_false: Array) -> Array:
        return np.where(pred, on_true, on_false)

    def slack(self, operands: Sequence[Value], result: Array) -> Slack:
        if all_exact(operands):
            return None
        pred, on_true, on_false = operands
        gap = abs(widen(on_true.array) * 1.0 - widen(on_false.array))
        chosen = np.where(pred.array, on_true.spread, on_false.spread)
        return np.where(pred.spread > 0, gap + on_true.spread + on_false.spread, chosen)


class Clamp(Elementwise, frozen=True):
    def infer(self, low: TensorType, operand: TensorType, high: TensorType) -> TensorType:
        require({low, high} <= {operand, operand.shaped(())}, "bounds must be scalar or alike")
        return operand

    def reference(self, low: Array, operand: Array, high: Array) -> Array:
        clamped = np.minimum(np.maximum(widen(operand), widen(low)), widen(high))
        return narrow(clamped, operand.dtype)

    def slack(self, operands: Sequence[Value], result: Array) -> Slack:
        return total(*(operand.slack for operand in operands))


class Convert(Elementwise, frozen=True):
    dtype: DType

    def infer(self, operand: TensorType) -> TensorType:
        return operand.typed(self.dtype)

    def reference(self, operand: Array) -> Array:
        x, target = widen(operand), traits(self.dtype)
        if target.kind not in ("complex", "bool"):
            x = x.real
        if target.integral and x.dtype.kind == "f":
            x = np.trunc(x).astype(np.uint64 if self.dtype == "u64" else np.int64)
        return narrow(x, NUMPY[self.dtype])

    def slack(self, operands: Sequence[Value], result: Array) -> Slack:
        (operand,) = operands
        x, target = widen(operand.array), traits(self.dtype)
        if target.kind == "bool":
            return None if operand.slack is None else undefined_where(operand.slack > 0)
        if target.integral:
            whole = np.trunc(x.real) if x.dtype.kind in "fc" else x.astype(float)
            return total(operand.slack, _out_of_range(whole, target))
        x = x if target.kind == "complex" else x.real
        y, size = widen(result), magnitude(x)
        kept = (x == y) & (x.dtype.kind in "fc" or size <= target.capacity) | np.isnan(x * 1.0)
        if operand.slack is not None and target.ulp > traits_of(operand.array).ulp:
            kept = kept & (operand.slack == 0)
        reach = size + operand.spread
        own = np.where(kept & ((size == 0) | (size >= target.tiny)), 0, target.ulp * reach)
        return total(operand.slack, own, undefined_where(~kept & ~np.isfinite(y)))


class BitcastConvert(Op, frozen=True):
    """Reinterprets bits. A change of width adds or removes a last dimension."""

    dtype: DType

    def infer(self, operand: TensorType) -> TensorType:
        old, new = operand.traits.bits, traits(self.dtype).bits
        require(min(old, new) >= 8, "bitcasts need whole bytes")
        if old < new:
            require(operand.shape[-1:] == (new // old,), "the last dimension must fill an element")
            return TensorType(self.dtype, operand.shape[:-1])
        return TensorType(self.dtype, operand.shape + (old // new,) * (old > new))

    def reference(self, operand: Array) -> Array:
        shape = self.infer(TensorType.of(operand)).shape
        return np.frombuffer(operand.tobytes(), NUMPY[self.dtype]).reshape(shape)

    def slack(self, operands: Sequence[Value], result: Array) -> Slack:
        (operand,) = operands
        doubt = operand.spread > 0
        if traits_of(operand.array).rounds:  # Zeros and NaNs have several encodings.
            doubt = doubt | ~(abs(widen(operand.array)) > 0)
        if result.ndim < doubt.ndim:
            doubt = doubt.any(-1)
        elif result.ndim > doubt.ndim:
            doubt = doubt[..., None]
        target = traits(self.dtype)
        if target.rounds:
            size = abs(widen(result))
            doubt = doubt | ~((size >= target.tiny) | (size == 0))
        return undefined_where(doubt)
