"""Whatever an op's operands may rightly be, its slack allows for the result."""

import contextlib

import numpy as np
import pytest

from shardcheck_oracles import ops
from shardcheck_oracles.bounds import Value, magnitude, settled
from shardcheck_oracles.evaluate import apply
from shardcheck_oracles.expected import case_values
from shardcheck_oracles.judge import differs
from shardcheck_oracles.ops.elementwise import APPROXIMATED
from shardcheck_oracles.tensor import NUMPY, InvalidCaseError, narrow, traits_of, widen
from support import generated


def doubted(array, random):
    """The array with some slack, and another that a right backend could have in its place."""
    wide, rounds = widen(array), traits_of(array).rounds
    scale = random.choice([0, 0.01, 0.3, 2, np.inf] if rounds else [0, np.inf])
    doubtful = random.random(array.shape) < random.choice([0.1, 0.6])
    value = settled(array, np.where(doubtful, scale * (magnitude(array) + 1), 0))
    if rounds and scale < np.inf:
        moved = wide + random.choice([-1, -0.4, 0.4, 1], array.shape) * value.spread
    else:
        anything = [np.nan, np.inf, -np.inf, 0, 0.01, -3] if rounds else [0, 1, 3]
        moved = random.choice(anything, array.shape)
    moved = narrow(moved, array.dtype)
    other = np.where(differs(widen(moved), wide, value.slack), array, moved)
    return value, Value(other)


def holds(op, pairs):
    wanted, found = (apply(op, side) for side in zip(*pairs, strict=True))
    return not any(
        differs(widen(other.array), widen(one.array), one.slack).any()
        for one, other in zip(wanted, found, strict=True)
    )


@np.errstate(all="ignore")
def test_operands_within_their_slack_give_results_within_theirs():
    random, tried = np.random.default_rng(0), set()
    for case in generated(600, ["programs"]):
        values = case_values(case)
        for step in (each for each in case.program.steps if each.operands and not each.regions):
            pairs = [doubted(values[each].array, random) for each in step.operands]
            with contextlib.suppress(InvalidCaseError):  # A matrix may have become singular.
                assert holds(step.op, pairs), (case.id, step.op)
                tried.add(type(step.op))
    assert tried >= {ops.Convert, ops.TopK, ops.DotGeneral, ops.Scatter, ops.Sort}


ARITHMETIC = [
    *(ops.Unary(kind) for kind in (*APPROXIMATED, "sign", "floor", "is_finite")),
    *map(ops.Binary, ("add", "multiply", "divide", "remainder", "power", "atan2", "maximum")),
    *map(ops.Convert, ("f8e4m3fn", "f16", "s8", "bool", "c64")),
]


@pytest.mark.parametrize("op", ARITHMETIC, ids=str)
@np.errstate(all="ignore")
def test_each_elementwise_bound_holds_around_zero_and_at_special_values(op):
    random = np.random.default_rng(0)
    points = [*range(-6, 13), 0.5, -0.25, 40, np.inf, -np.inf, np.nan]
    for dtype in ("f32", "bf16", "f16", "f64") * 10:
        arrays = narrow(random.choice(points, (1 + isinstance(op, ops.Binary), 300)), NUMPY[dtype])
        assert holds(op, [doubted(array, random) for array in arrays]), dtype
