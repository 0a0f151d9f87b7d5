"""Checks a gradient against differences of the oracle's own forward values."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from shardcheck_oracles import rounding
from shardcheck_oracles.bounds import Value
from shardcheck_oracles.case import Case
from shardcheck_oracles.data import Scattered, Stored
from shardcheck_oracles.promotion import promoted
from shardcheck_oracles.tensor import Array, Ints, TensorType

_STEP = 2.0**-20
"""Relative to the size of the argument. Float64 then keeps about nine digits of a slope."""
_AGREEMENT = 1e-4
"""Slopes from either side that differ by more than this share have a kink between them."""


class Slope(NamedTuple):
    """Of the weighted sum of the results, along one direction."""

    by_gradient: float
    by_differences: float
    tolerance: float

    @property
    def is_wrong(self) -> bool:
        return not abs(self.by_gradient - self.by_differences) <= self.tolerance


def cotangent_weights(shape: Ints, numpy: Any = np) -> Any:
    return (numpy.arange(math.prod(shape)) % 7 - 3).reshape(shape)


def _weighted(case: Case) -> Array:
    values = rounding.undisturbed(case).values
    results = (values[number] for number in case.program.returns)
    terms = [(x * cotangent_weights(x.shape)).ravel() for x in results if x.dtype.kind == "f"]
    return np.concatenate(terms)


def slopes(
    forward: Case, places: Sequence[int], gradients: Sequence[Value], seed: int
) -> Slope | None:
    """Along a random direction in these inputs. None where the function is not smooth there."""
    wide = promoted(forward, "f64")
    points = {place: wide.inputs[place].content(wide.mesh) for place in places}
    directions = {}
    for place, point in points.items():
        random = Scattered(seed + place, -(2**16), 2**16, fraction_bits=16)
        # Each element moves by a share of itself, so that no second moment turns negative.
        scale = np.where(np.isfinite(point), abs(point), 0)
        directions[place] = random.array(TensorType.of(point)) * scale

    def at(distance: float) -> Array:
        inputs = list(wide.inputs)
        for place, point in points.items():
            moved = Stored.of(np.asarray(point + distance * directions[place]))
            inputs[place] = replace(inputs[place], data=moved)
        return _weighted(replace(wide, inputs=tuple(inputs)))

    with np.errstate(all="ignore"):
        before, middle, after = at(-_STEP), at(0), at(_STEP)
        left, right = ((middle - before).sum() / _STEP, (after - middle).sum() / _STEP)
        pairs = list(zip(gradients, directions.values(), strict=True))
        terms = np.concatenate([(value.array * along).ravel() for value, along in pairs])
        doubt = math.hypot(*(np.linalg.norm(value.spread * along) for value, along in pairs))
        size = max(float(np.linalg.norm(terms)), abs(left), abs(right))
        lost = 2.0**-44 * float(np.linalg.norm(middle)) / _STEP
    if not abs(left - right) <= _AGREEMENT * size + lost or not math.isfinite(doubt + size):
        return None
    return Slope(float(terms.sum()), (left + right) / 2, 2 * _AGREEMENT * size + 4 * doubt + lost)
