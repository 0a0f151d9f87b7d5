"""Rearrangements that are fixed at compile time."""

from dataclasses import replace

from shardcheck_generators import basics
from shardcheck_generators.builder import Builder, Node
from shardcheck_generators.steps.recipe import REAL, Recipe, busy_dims, movement, new_size
from shardcheck_oracles import ops
from shardcheck_oracles.ops.shape import padded_size
from shardcheck_oracles.tensor import TensorType

_MAX_RANK = 5
_NO_PADDING = (0, 0, 0)


def reshard(b: Builder, x: Node) -> Node:
    return b.reshard(x, b.any_sharding(x.shape))


def barrier(b: Builder, x: Node) -> list[Node]:
    others = [b.choose.pick(b.pool)] if b.choose.chance(0.4) else []
    varying = x.varying.union(*(node.varying for node in others))
    like = [replace(node, varying=varying) for node in (x, *others)]
    return b.add_many(ops.OptimizationBarrier(), x, *others, like=like)


def iota(b: Builder, x: Node) -> Node:
    dim = b.choose.below(x.rank)
    if x.shape[dim] > x.type.traits.capacity:
        return x
    return b.plus(x, replace(b.add(ops.Iota(x.type, dim)), scale=x.shape[dim]))


def broadcast(b: Builder, x: Node) -> Node:
    choose = b.choose
    rank = min(x.rank + choose.integer(0 if 1 in x.shape else 1, 2), max(_MAX_RANK, x.rank))
    dims = tuple(sorted(choose.shuffled(range(rank))[: x.rank]))
    kept = {dim: size for dim, size in zip(dims, x.shape, strict=True) if size != 1}
    shape = tuple(kept[dim] if dim in kept else new_size(b, 1, 4) for dim in range(rank))
    return b.add(ops.BroadcastInDim(shape, dims), x)


def reshape(b: Builder, x: Node) -> Node:
    choose, shape = b.choose, list(x.shape)
    if x.type.size and choose.chance(0.4):
        shape = list(basics.factorization(choose, x.type.size, choose.integer(1, 3)))
    for _ in range(choose.integer(shape == list(x.shape), 2)):
        dim = choose.below(len(shape) + 1)
        if dim + 1 < len(shape) and choose.chance(0.5):
            shape[dim : dim + 2] = [shape[dim] * shape[dim + 1]]
        elif len(shape) < _MAX_RANK and dim < len(shape) and shape[dim]:
            shape[dim : dim + 1] = basics.factorization(choose, shape[dim], 2)
        elif len(shape) < _MAX_RANK:
            shape.insert(choose.below(len(shape) + 1), 1)
    return b.add(ops.Reshape(tuple(shape)), x)


def transpose(b: Builder, x: Node) -> Node:
    return b.add(ops.Transpose(b.choose.shuffled(reversed(range(x.rank)))), x)


def reverse(b: Builder, x: Node) -> Node:
    return b.add(ops.Reverse(busy_dims(b, x)), x)


def concatenate(b: Builder, x: Node) -> Node:
    choose, dim = b.choose, b.choose.below(x.rank)
    sizes = [
        x.shape[dim] if choose.chance(0.4) else new_size(b, not choose.chance(0.1), 6)
        for _ in range(choose.integer(1, 2))
    ]
    parts = choose.shuffled([x, *(b.operand(x.type.resized(dim, size)) for size in sizes)])
    return b.add(ops.Concatenate(dim), *parts)


def strided_slice(b: Builder, x: Node) -> Node:
    choose = b.choose
    starts, limits, strides = [0] * x.rank, list(x.shape), [1] * x.rank
    for dim in busy_dims(b, x):
        size, stride = x.shape[dim], choose.weighted((1, 2, 3, 4, 5), (8, 4, 3, 1, 1))
        count = new_size(b, min(size, not choose.chance(0.03)), -(-size // stride))
        reach = (count - 1) * stride + 1 if count else 0
        starts[dim] = choose.integer(0, size - reach)
        limits[dim] = min(size, starts[dim] + reach + choose.below(stride if count else 1))
        strides[dim] = stride
    return b.add(ops.Slice(tuple(starts), tuple(limits), tuple(strides)), x)


def padding_value(b: Builder, x: Node) -> Node:
    if b.choose.chance(0.3):
        return b.fresh(x.type.shaped(()))
    return b.constant(x.type.dtype, b.choose.pick((7, 0, 1)))


def pad(b: Builder, x: Node) -> Node:
    choose, config = b.choose, [_NO_PADDING] * x.rank
    for dim in busy_dims(b, x):
        interior = choose.weighted((0, 1, 2, 3), (6, 3, 1, 0.5))
        size = padded_size(x.shape[dim], 0, 0, interior)
        if choose.chance(0.35):
            low = choose.integer(-min(max(size - 1, 0), 4), 3)
            high = choose.integer(-min(max(size + min(low, 0) - 1, 0), 4), 3)
        else:
            extra = new_size(b, size, size + 7) - size
            low = choose.pick((0, extra, choose.integer(0, extra)))
            high = extra - low
        config[dim] = (low, high, interior)
    return b.add(ops.Pad(tuple(config)), x, padding_value(b, x))


def roll(b: Builder, x: Node) -> Node:
    dim = b.choose.below(x.rank)
    cut, size = b.choose.below(x.shape[dim]), x.shape[dim]
    parts = [window_of(b, x, dim, *span) for span in ((cut, size), (0, cut))]
    return b.add(ops.Concatenate(dim), *parts)


def window_of(b: Builder, x: Node, dim: int, start: int, limit: int) -> Node:
    starts = tuple(start if d == dim else 0 for d in range(x.rank))
    limits = x.type.resized(dim, limit).shape
    return b.add(ops.Slice(starts, limits, (1,) * x.rank), x, sharding=False)


def random_bits(b: Builder, x: Node) -> Node:
    key = b.ranged(TensorType("u32", (2,)), 0, 2**32 - 1)
    return replace(b.add(ops.RandomBits(x.shape), key), scale=2**32, degree=0)


RECIPES = (
    movement(reshard, 2)._replace(when=lambda b, x: bool(b.free_axes)),
    movement(barrier, 0.5, least_rank=0),
    Recipe(iota, 0.6, REAL, 1, linear=True, continuous=True),
    movement(broadcast, 1.2, least_rank=0),
    movement(reshape, 3, least_rank=0),
    movement(transpose, 1.2, least_rank=2),
    movement(reverse, 1.5),
    movement(concatenate, 2),
    movement(strided_slice, 3),
    movement(pad, 3),
    movement(roll, 1, empty=False),
    Recipe(random_bits, 0.2, least_rank=1, when=lambda b, x: "u32" in b.draft.target.dtypes),
)
