"""Products, convolutions, transforms and factorizations."""

import math
from dataclasses import replace

import numpy as np

from shardcheck_generators import basics
from shardcheck_generators.basics import NUMBERS
from shardcheck_generators.builder import Builder, Node
from shardcheck_generators.steps.recipe import Recipe, new_size
from shardcheck_generators.steps.reduction import window_dim
from shardcheck_oracles import ops
from shardcheck_oracles.data import Scattered, Stored
from shardcheck_oracles.mesh import Sharding
from shardcheck_oracles.ops.base import sizes
from shardcheck_oracles.ops.linalg import Precision
from shardcheck_oracles.tensor import NUMPY, Array, DType, Ints, TensorType, traits

_ACCUMULATORS: dict[DType, DType] = {"bf16": "f32", "f16": "f32", "s8": "s32", "s16": "s32"}
_LARGEST_MATRIX = 8


def _precision(b: Builder, *operands: Node) -> Precision:
    if not all(x.exact for x in operands) or b.differentiated or b.choose.chance(0.5):
        return "highest"
    for operand in operands:  # Exact even on a bfloat16 matrix unit.
        if operand.type.traits.rounds:
            b.draft.keep_exact(replace(operand, type=operand.type.typed("bf16")))
    return "default"


def _result_dtype(b: Builder, x: Node) -> DType:
    wider = _ACCUMULATORS.get(x.type.dtype)
    return wider if wider and b.choose.chance(0.3) else x.type.dtype


def _other_factor(b: Builder, type_: TensorType) -> Node:
    return b.fresh(type_) if b.linear else b.operand(type_)


def contracted(
    b: Builder,
    x: Node,
    y: Node,
    dims: tuple[Ints, Ints],
    batch: tuple[Ints, Ints] = ((), ()),
    sharding: Sharding | bool = True,
) -> Node:
    op = ops.DotGeneral(x.type.dtype, _precision(b, x, y), *dims, *batch)
    terms = math.prod(sizes(x.type, dims[0]))
    return b.multiplied(b.add(op, x, y, sharding=sharding), x, y, terms)


def dot(b: Builder, x: Node) -> Node:
    choose = b.choose
    order = choose.shuffled(range(x.rank))
    count = choose.weighted((1, 2, 0), (8, 2, 0.7))
    summed, batch = order[:count], choose.subset(order[count:], 0.3)
    own = [new_size(b, 1, 6) for _ in range(choose.weighted((1, 0, 2), (6, 1, x.rank < 4)))]
    listed = [*sizes(x.type, summed + batch), *own]
    places = choose.shuffled(range(len(listed)))
    y = _other_factor(b, x.type.shaped(n for _, n in sorted(zip(places, listed, strict=True))))
    left, right = (summed, batch), (places[: len(summed)], places[len(summed) :][: len(batch)])
    if choose.chance(0.3):
        x, y, left, right = y, x, right, left
    op = ops.DotGeneral(
        _result_dtype(b, x), _precision(b, x, y), left[0], right[0], left[1], right[1]
    )
    return b.multiplied(b.add(op, x, y), x, y, math.prod(sizes(x.type, left[0])))


def convolution(b: Builder, x: Node) -> Node:
    choose = b.choose
    while x.rank < 3:
        at = choose.below(x.rank + 1)
        x = b.add(ops.Reshape((*x.shape[:at], 1, *x.shape[at:])), x, sharding=False)
    lhs, rhs, result = (choose.shuffled(range(x.rank)) for _ in range(3))
    batch, features, *space = sizes(x.type, lhs)
    window = tuple(window_dim(b, size, dilated=True, negative=True) for size in space)
    feature_groups = choose.pick(basics.divisors(features)) if choose.chance(0.35) else 1
    grouped = feature_groups == 1 and not b.differentiated and choose.chance(0.2)
    batch_groups = choose.pick(basics.divisors(batch)) if grouped else 1
    outputs = feature_groups * batch_groups * new_size(b, 1, 3)
    kernel = [outputs, features // feature_groups, *(dim.size for dim in window)]
    y = _other_factor(b, x.type.shaped(kernel[i] for i in np.argsort(rhs)))
    op = ops.Convolution(
        x.type.dtype, _precision(b, x, y), window, lhs, rhs, result, feature_groups, batch_groups
    )
    return b.multiplied(b.add(op, x, y), x, y, math.prod(kernel[1:]))


def fft(b: Builder, x: Node) -> Node:
    choose = b.choose
    lengths = x.shape[-choose.integer(1, min(x.rank, 3)) :]
    if x.type.traits.kind == "complex":
        return b.rounded(b.add(ops.Fft("ifft" if choose.chance(0.5) else "fft", lengths), x))
    spectrum = b.rounded(b.add(ops.Fft("rfft", lengths), x))
    return b.add(ops.Fft("irfft", lengths), spectrum) if choose.chance(0.4) else spectrum


def _well_conditioned(b: Builder, shape: Ints) -> Array:
    """Square matrices of small integers, with a dominant diagonal."""
    noise = Scattered(basics.seed(b.choose), -1, 1).array(TensorType("f64", shape))
    return np.asarray(noise + (shape[-1] + 1) * np.eye(shape[-1]))


def _given(b: Builder, array: Array, dtype: DType) -> Node:
    return b.fresh(TensorType(dtype, array.shape), Stored.of(array.astype(NUMPY[dtype])))


def triangular_solve(b: Builder, x: Node) -> Node:
    op = ops.TriangularSolve(*(b.choose.chance(0.5) for _ in range(4)))
    size = x.shape[-2 if op.left_side else -1]
    matrix = _given(b, _well_conditioned(b, (*x.shape[:-2], size, size)), x.type.dtype)
    return b.rounded(b.add(op, matrix, x))


def cholesky(b: Builder, x: Node) -> Node:
    factor = _well_conditioned(b, x.type.resized(-2, x.shape[-1]).shape)
    matrix = _given(b, factor @ factor.swapaxes(-1, -2), x.type.dtype)
    return b.rounded(b.add(ops.Cholesky(), matrix))


def _full_width(b: Builder, x: Node) -> bool:
    return traits(x.type.dtype).bits >= 32


def _factorizable(b: Builder, x: Node) -> bool:
    return _full_width(b, x) and max(x.shape[-2:]) <= _LARGEST_MATRIX


def _transformable(b: Builder, x: Node) -> bool:
    wanted = "c128" if x.type.dtype in ("f64", "c128") else "c64"
    return _full_width(b, x) and wanted in b.draft.target.dtypes


RECIPES = (
    Recipe(dot, 3, NUMBERS, 1, linear=True, continuous=True, empty=True),
    Recipe(convolution, 2, ("float", "signed"), 1, True, True, when=lambda b, x: x.rank <= 4),
    Recipe(fft, 0.6, ("float", "complex"), 1, continuous=True, when=_transformable, bends=True),
    Recipe(
        triangular_solve,
        0.3,
        ("float", "complex"),
        2,
        continuous=True,
        when=_factorizable,
        bends=True,
    ),
    Recipe(cholesky, 0.2, ("float", "complex"), 2, when=_factorizable),
)
