"""Collectives over the manual axes, with every parameter that JAX documents."""

from dataclasses import replace
from typing import Literal

import numpy as np

from shardcheck_generators import basics
from shardcheck_generators.basics import NUMBERS
from shardcheck_generators.builder import Builder, Node
from shardcheck_generators.steps.recipe import REAL, Recipe, movement
from shardcheck_oracles import ops
from shardcheck_oracles.data import Stored
from shardcheck_oracles.tensor import Ints, TensorType

Groups = tuple[Ints, ...] | None
_MAX_RANK = 5
_MAX_GATHERED = 1 << 16


def _scope(b: Builder, *, grouped: bool = True) -> tuple[tuple[str, ...], Groups, int]:
    """Axes in any order, perhaps divided into equal groups, and the size of a group."""
    choose = b.choose
    axes = choose.some(b.mesh.named("manual"))
    size = b.mesh.extent(axes)
    if not grouped or b.differentiated or not choose.chance(0.25):
        return axes, None, size
    order, each = choose.shuffled(range(size)), choose.pick(basics.divisors(size)[1:] or [1])
    if choose.chance(0.4):
        order = tuple(range(size))
    return axes, tuple(order[i : i + each] for i in range(0, size, each)), each


def _signed(b: Builder, dim: int, rank: int) -> int:
    return dim - rank if b.choose.chance(0.12) else dim


def _varying(node: Node, axes: tuple[str, ...]) -> Node:
    return replace(node, varying=node.varying | set(axes))


def _reduced(b: Builder, x: Node, kind: Literal["add", "maximum", "minimum"], mean: bool) -> Node:
    axes, groups, size = _scope(b)
    if groups and not mean and b.choose.chance(0.3):
        members = sum(groups, ())
        cut = b.choose.integer(1, len(members))
        groups = tuple(part for part in (members[:cut], members[cut:]) if part)
        size = len(members)
    result = b.add(ops.AllReduce(axes, groups, kind, mean), x)
    result = b.summed(result, size if kind == "add" else 1)
    result = _varying(result, axes) if groups else replace(result, varying=x.varying - set(axes))
    return b.rounded(result) if mean else result


def psum(b: Builder, x: Node) -> Node:
    return _reduced(b, x, "add", mean=False)


def pmax(b: Builder, x: Node) -> Node:
    return _reduced(b, x, "maximum", mean=False)


def pmin(b: Builder, x: Node) -> Node:
    return _reduced(b, x, "minimum", mean=False)


def pmean(b: Builder, x: Node) -> Node:
    return _reduced(b, x, "add", mean=True)


def all_gather(b: Builder, x: Node) -> Node:
    axes, groups, _ = _scope(b)
    tiled = x.rank >= _MAX_RANK or (x.rank > 0 and b.choose.chance(0.6))
    rank = x.rank + (not tiled)
    op = ops.AllGather(axes, groups, _signed(b, b.choose.below(rank), rank), tiled)
    if groups is None and b.choose.chance(0.2):
        result = b.add(ops.AllGather(axes, None, op.dim, tiled, "invarying"), x)
        return replace(result, varying=x.varying - set(axes))
    return _varying(b.add(op, x), axes)


def _splittable(b: Builder, x: Node, size: int) -> tuple[Node, int, bool]:
    """The value, widened if need be, a dimension that splits this many ways, and `tiled`."""
    choose = b.choose
    dims = [dim for dim, length in enumerate(x.shape) if length % size == 0]
    if dims and choose.chance(0.8):
        dim = choose.pick(dims)
    else:
        dim = choose.below(x.rank + 1)
        shape = (*x.shape[:dim], size * choose.integer(1, 2), *x.shape[dim:])
        if x.rank >= _MAX_RANK or x.type.size > 64:
            dim, shape = 0, (size * 2, 3)
        x = b.fresh(x.type.shaped(shape))
    return x, dim, x.shape[dim] != size or choose.chance(0.5)


def psum_scatter(b: Builder, x: Node) -> Node:
    axes, groups, size = _scope(b)
    x, dim, tiled = _splittable(b, x, size)
    op = ops.ReduceScatter(axes, groups, _signed(b, dim, x.rank), tiled)
    return _varying(b.summed(b.add(op, x), size), axes)


def all_to_all(b: Builder, x: Node) -> Node:
    axes, groups, size = _scope(b)
    x, dim, tiled = _splittable(b, x, size)
    dims = (_signed(b, each, x.rank) for each in (dim, b.choose.below(x.rank)))
    return _varying(b.add(ops.AllToAll(axes, groups, next(dims), next(dims), tiled), x), axes)


def ppermute(b: Builder, x: Node) -> Node:
    choose = b.choose
    axes, _, size = _scope(b, grouped=False)
    if not choose.chance(0.15):  # Recent JAX refuses axes against the mesh's order.
        axes = tuple(name for name in b.mesh.names if name in axes)
    shift = choose.below(size)
    ring = [(index + shift) % size for index in range(size)]
    pairs = choose.shuffled(enumerate(choose.shuffled(range(size)) if choose.chance(0.6) else ring))
    if choose.chance(0.35):
        pairs = pairs[: choose.integer(1, size)]
    return _varying(b.add(ops.CollectivePermute(axes, None, pairs), x), axes)


def pbroadcast(b: Builder, x: Node) -> Node:
    axes, _, size = _scope(b, grouped=False)
    return _varying(b.add(ops.CollectiveBroadcast(axes, None, b.choose.below(size)), x), axes)


def axis_index(b: Builder, x: Node) -> Node:
    axes, _, size = _scope(b, grouped=False)
    index = replace(_varying(b.add(ops.AxisIndex(axes, None)), axes), scale=size)
    if size > x.type.traits.capacity:
        return index
    index = b.add(ops.Convert(x.type.dtype), index)
    return b.plus(x, b.add(ops.BroadcastInDim(x.shape, ()), index))


def ragged_all_to_all(b: Builder, x: Node) -> Node:
    choose = b.choose
    axes, _, size = _scope(b, grouped=False)
    each = choose.integer(1, 2)
    counts = np.array([choose.below(3) for _ in range(size * size * each)]).reshape(
        size, size, each
    )
    sent, received = counts.reshape(size, -1), counts.swapaxes(0, 1).reshape(size, -1)
    landing = (received.cumsum(1) - received).reshape(size, size, each).swapaxes(0, 1)
    tables = (sent.cumsum(1) - sent, sent, landing.reshape(size, -1), received)
    index, zero = _varying(b.add(ops.AxisIndex(axes, None)), axes), b.constant("s32", 0)
    plan = []
    for table in tables:
        whole = ops.Constant(TensorType("s32", table.shape), Stored.of(table.astype(np.int32)))
        row = b.add(ops.DynamicSlice((1, size * each)), b.add(whole), index, zero)
        plan.append(b.add(ops.Reshape((size * each,)), row))
    operand, output = (
        b.fresh(x.type.shaped((int(table.sum(1).max()) + 1, *x.shape[1:3])))
        for table in (sent, received)
    )
    return b.add(ops.RaggedAllToAll(axes, None), operand, output, *plan)


def _small(b: Builder, x: Node) -> bool:
    return x.type.size * b.mesh.size <= _MAX_GATHERED


RECIPES = (
    Recipe(psum, 4, NUMBERS, linear=True, continuous=True, empty=True, moves=True),
    Recipe(pmax, 1, (*REAL, "bool"), continuous=True, empty=True, moves=True),
    Recipe(pmin, 1, (*REAL, "bool"), continuous=True, empty=True, moves=True),
    Recipe(pmean, 1, ("float", "complex"), continuous=True, empty=True, bends=True),
    movement(all_gather, 3, least_rank=0)._replace(when=_small),
    Recipe(psum_scatter, 3, NUMBERS, linear=True, continuous=True, empty=True, moves=True),
    movement(all_to_all, 3, least_rank=0),
    movement(ppermute, 3, least_rank=0),
    Recipe(axis_index, 1, REAL, linear=True, continuous=True),
)
# CPU has neither. Outside their own topics, they would only keep other steps from running.
RARE_RECIPES = (movement(pbroadcast, least_rank=0), movement(ragged_all_to_all, empty=False))
