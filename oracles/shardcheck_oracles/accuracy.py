"""What a kind of hardware may lose on top of the bounds that hold for every backend."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardcheck_oracles import ops
from shardcheck_oracles.bounds import Slack, Value, magnitude, settled, total
from shardcheck_oracles.ops.elementwise import APPROXIMATED
from shardcheck_oracles.tensor import Array, traits, traits_of, widen


class Accuracy(NamedTuple):
    """Errors are in ulp of float32, in which such hardware also computes narrower types."""

    division: int = 0
    """Where this is set, a float remainder is taken to come from a rounded quotient."""
    functions: int = 0
    convolution: int = 0
    """Winograd and FFT algorithms round even where every sum of products is exact."""

    def slack(self, op: ops.Op, operands: Sequence[Value], result: Array) -> Slack:
        kind = traits_of(result)
        if not kind.rounds:
            return None
        ulp = min(kind.ulp, traits("f32").ulp)
        if self.convolution and isinstance(op, ops.Convolution):
            return _fast_convolution(op, operands, self.convolution * ulp)
        if self.division and op.name == "divide":
            return self.division * ulp * magnitude(result)
        if self.division and op.name == "remainder":
            return _rounded_remainder(operands, result, self.division * ulp)
        if self.functions and (op.name in APPROXIMATED or op.name in ("power", "atan2")):
            return self.functions * ulp * magnitude(result)
        return None


STANDARD = Accuracy()


def _fast_convolution(op: ops.Convolution, operands: Sequence[Value], error: float) -> Array:
    """A transform mixes a whole image with a whole filter, so the error follows their norms."""
    kind = traits_of(operands[0].array)
    if op.precision == "default" and kind.bits < 64:  # The transforms are rounded to TF32.
        error = max(error, 4 * traits("f16").ulp)
    error = max(error, 4 * kind.ulp)
    for operand, layout in zip(operands, (op.lhs_layout, op.rhs_layout), strict=True):
        error *= np.sqrt((magnitude(operand.array) ** 2).sum(layout[1:]).max(initial=0))
    return np.array(error)


def _rounded_remainder(operands: Sequence[Value], result: Array, error: float) -> Array:
    """Next to a multiple of the divisor, the quotient may be off by one."""
    dividend, divisor = (magnitude(operand.array) for operand in operands)
    lost, size = error * dividend, magnitude(result)
    wraps = (lost > 0) & ((size <= lost) | (divisor - size <= lost))
    return np.asarray(lost + np.where(wraps, divisor, 0))


def maybe_flushed(value: Value) -> Value:
    """Any backend may read a subnormal number as zero."""
    kind = traits_of(value.array)
    if not kind.rounds or kind.bits < 16:
        return value
    wide = widen(value.array)
    parts = [abs(wide.real), abs(wide.imag)] if kind.kind == "complex" else [abs(wide)]
    lost = np.asarray(sum(np.where(part < kind.tiny, part, 0) for part in parts))
    return settled(value.array, total(value.slack, lost)) if lost.any() else value
