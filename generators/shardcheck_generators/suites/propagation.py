"""Modules with open dimensions, priorities and sub-axes, for Shardy's propagation."""

import math

from msgspec.structs import replace

from shardcheck_generators import basics, growth
from shardcheck_generators.builder import Builder, Draft, Node, first_input
from shardcheck_generators.choices import Choices
from shardcheck_generators.steps import elementwise, linalg, shape
from shardcheck_generators.steps.recipe import Recipe
from shardcheck_generators.suites.identities import maybe_with_sub_axes
from shardcheck_generators.target import Target
from shardcheck_oracles import ops
from shardcheck_oracles.case import Case
from shardcheck_oracles.mesh import Sharding
from shardcheck_oracles.tensor import TensorType


def _sum(b: Builder, x: Node) -> Node:
    dim = b.choose.below(x.rank)
    return b.summed(b.add(ops.Reduce(("add",), (dim,)), x), x.shape[dim])


def _negate(b: Builder, x: Node) -> Node:
    return b.add(ops.Unary("negate"), x)


_MENU = (
    Recipe(_negate),
    Recipe(elementwise.add, 2),
    Recipe(shape.reshape, 3),
    Recipe(shape.broadcast, 0.5),
    Recipe(shape.transpose, least_rank=2),
    Recipe(shape.concatenate, 0.5, least_rank=1),
    Recipe(linalg.dot, 2, least_rank=1),
    Recipe(_sum, least_rank=1),
)


def _builder(choose: Choices, target: Target, annotating: float, real_axes: int = 1) -> Builder:
    mesh = basics.mesh(choose, target, ["auto"], real_axes=real_axes)
    return Builder(Draft(choose, target, mesh, annotating, uneven=False))


def _module(b: Builder, topic: str, returns: list[Node]) -> Case:
    return replace(b.case("propagation", topic, returns), execution="shardy_propagation")


def _loosened(choose: Choices, sharding: Sharding | None) -> Sharding | None:
    if sharding is None:
        return None
    rank = len(sharding.dims)
    priorities = tuple(choose.below(3) for _ in range(rank)) if choose.chance(0.4) else ()
    return replace(sharding, open_dims=choose.subset(range(rank)), priorities=priorities)


def annotations(choose: Choices, target: Target) -> Case:
    b = _builder(choose, target, 0.5)
    first_input(b, "f32", least_rank=1, most_rank=4)
    growth.grow(b, _MENU, choose.integer(1, 5))
    case = _module(b, "annotations", b.unused())
    steps = tuple(
        replace(step, shardings=tuple(_loosened(choose, each) for each in step.shardings))
        for step in case.program.steps
    )
    case = replace(case, program=replace(case.program, steps=steps))
    return maybe_with_sub_axes(choose, target, case)


def open_dimensions(choose: Choices, target: Target) -> Case:
    b = _builder(choose, target, 0)
    x = first_input(b, "f32", least_rank=1, most_rank=4)
    op = (
        ops.Transpose(choose.shuffled(range(x.rank))) if choose.chance(0.5) else ops.Unary("negate")
    )
    wide_open = replace(Sharding.replicated(x.rank), open_dims=tuple(range(x.rank)))
    case = _module(b, "open_dimensions", [b.add(op, x, sharding=wide_open)])
    return maybe_with_sub_axes(
        choose, target, replace(case, outputs=(Sharding.replicated(x.rank),))
    )


def priorities(choose: Choices, target: Target) -> Case:
    b = _builder(choose, target, 0, real_axes=2)
    type_ = TensorType("f32", (b.mesh.size * choose.integer(1, 2), choose.integer(1, 3)))
    axes = sorted(choose.shuffled(b.mesh.names), key=lambda name: b.mesh.axis(name).size == 1)
    lhs, rhs = (
        b.fresh(type_, sharding=Sharding(((axis,), ()), priorities=(priority, 0)))
        for axis, priority in zip((axes * 2)[:2], choose.shuffled(range(3)), strict=False)
    )
    return _module(b, "priorities", [b.plus(lhs, rhs)])


def sub_axes(choose: Choices, target: Target) -> Case:
    """A reshape that leaves its first dimension smaller than the axis that split the operand."""
    b = _builder(choose, target, 0)
    axis = max(b.mesh.axes, key=lambda axis: axis.size)
    rows = choose.pick(basics.divisors(axis.size)[1:-1] or [axis.size])
    shape_ = (rows, axis.size // rows * choose.integer(1, 3))
    x = b.fresh(TensorType("f32", (math.prod(shape_),)), sharding=Sharding(((axis.name,),)))
    return _module(b, "sub_axes", [b.add(ops.Reshape(shape_), x)])


def whole_dimension(topic: str, choose: Choices, target: Target) -> Case:
    """An op that needs a dimension whole, which arrives split. Only a wrong value fails."""
    b = _builder(choose, target, 0.3)
    x = first_input(b, "f32", least_rank=1, most_rank=3)
    dim = max(range(x.rank), key=b.draft.inputs[x.number].sharding.counts(b.mesh).__getitem__)
    if topic == "sort":
        returns = b.add_many(ops.Sort(dim), x, b.fresh(x.type))
    else:
        returns = b.add_many(ops.ApproxTopK(choose.integer(1, x.shape[dim]), dim, True), x)
    return b.case("propagation", topic, returns)
