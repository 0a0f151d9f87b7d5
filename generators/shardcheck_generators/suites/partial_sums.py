"""`reduced` and `unreduced` values: made, used twice, passed through regions, and summed."""

from collections.abc import Callable
from dataclasses import replace

from msgspec import structs

from shardcheck_generators import basics, growth
from shardcheck_generators.builder import Builder, Draft, Node, first_input
from shardcheck_generators.choices import Choices
from shardcheck_generators.steps import collectives, shape, wrappers
from shardcheck_generators.steps.linalg import contracted
from shardcheck_generators.steps.recipe import Recipe
from shardcheck_generators.steps.regions import ManualBuilder
from shardcheck_generators.suites import transforms
from shardcheck_generators.suites.library import LIBRARY
from shardcheck_generators.target import Target
from shardcheck_oracles import ops
from shardcheck_oracles.case import Case
from shardcheck_oracles.mesh import Sharding
from shardcheck_oracles.tensor import Ints

Names = tuple[str, ...]


def _along(b: Builder, shape_: Ints, axes: Names) -> Sharding:
    """A sharding that leaves these axes free."""
    others = [axis for axis in b.free_axes if axis not in axes]
    return basics.fitting_sharding(b.choose, shape_, b.mesh, others, density=0.5)


def _region_for(b: Builder, *specs: Sharding) -> ManualBuilder:
    """Manual over the axes that the specs name, and often over the others too."""
    named = {axis for spec in specs for axis in (*spec.splitting, *spec.reduced, *spec.unreduced)}
    axes = tuple(axis for axis in b.free_axes if axis in named or b.choose.chance(0.6))
    return ManualBuilder(b, axes)


def _stack_for(b: Builder, x: Node, axes: Names) -> tuple[Node, Sharding]:
    """Copies of the value, each scaled, in a new first dimension that the axes split."""
    rest = _along(b, x.shape, axes)
    whole = Sharding((axes, *rest.dims))
    type_ = x.type.shaped((b.mesh.extent(axes), *x.shape))
    copies = b.add(ops.BroadcastInDim(type_.shape, tuple(range(1, x.rank + 1))), x, sharding=whole)
    scales = b.ranged(type_, -2, 2, whole)
    return b.multiplied(b.add(ops.Binary("multiply"), copies, scales), copies, scales), rest


def _unreduced(b: Builder, x: Node, axes: Names) -> Node:
    """By each of the ways that JAX has."""
    way, size = b.choose.below(4), b.mesh.extent(axes)
    if way == 0:
        rest = _along(b, x.shape, axes)
        dims = [d for d, n in enumerate(x.shape) if n % (size * b.mesh.extent(rest.dims[d])) == 0]
        if dims:
            x = b.reshard(x, rest.with_dim(dim := b.choose.pick(dims), rest.dims[dim] + axes))
            return b.reshard(x, structs.replace(rest, unreduced=axes))
    stack, rest = _stack_for(b, x, axes)
    pending = structs.replace(rest, unreduced=axes)
    if way == 1:
        weights = b.ranged(x.type.shaped((size,)), -2, 2, Sharding((axes,)))
        return contracted(b, stack, weights, ((0,), (0,)), sharding=pending)
    if way == 2:
        return b.summed(b.add(ops.Reduce(("add",), (0,)), stack, sharding=pending), size)
    body = _region_for(b, pending)
    part = body.enter(stack, Sharding((axes, *rest.dims)))
    part = body.summed(body.add(ops.Reshape(part.shape[1:]), part), size)
    return body.close([(part, pending)], checked=b.choose.chance(0.7))[0]


def _reduced(b: Builder, x: Node, axes: Names) -> Node:
    """By a reshard, or by gathering its parts in a `shard_map`."""
    rest, size = _along(b, x.shape, axes), b.mesh.extent(axes)
    whole = structs.replace(rest, reduced=axes)
    dims = [d for d, n in enumerate(x.shape) if n % (size * b.mesh.extent(rest.dims[d])) == 0]
    if not dims or b.choose.chance(0.6):
        return b.reshard(x, whole)
    body, dim = _region_for(b, whole), b.choose.pick(dims)
    part = body.enter(x, rest.with_dim(dim, rest.dims[dim] + axes))
    gathered = body.add(ops.AllGather(axes, None, dim, True, "reduced"), part)
    return body.close([(gathered, whole)])[0]


def _twice(b: Builder, x: Node) -> Node:
    if x.rank and b.choose.chance(0.3):
        return b.add(ops.Concatenate(b.choose.below(x.rank)), x, x)
    return b.plus(x, b.add(ops.Unary("negate"), x) if b.choose.chance(0.2) else x)


def _sum(b: Builder, x: Node) -> Node:
    dim = b.choose.below(x.rank)
    return b.summed(b.add(ops.Reduce(("add",), (dim,)), x), x.shape[dim])


_KEEPING_SUMS = [
    Recipe(_twice, 4, linear=True),
    Recipe(_sum, 1, least_rank=1, linear=True),
    Recipe(shape.reshape, linear=True),
    Recipe(shape.broadcast, linear=True),
    Recipe(shape.transpose, least_rank=2, linear=True),
    Recipe(shape.strided_slice, least_rank=1, linear=True),
]


def _grown(menu: growth.Menu, b: Builder, x: Node) -> Node:
    b.pool = [x]
    growth.grow(b, menu, b.choose.integer(1, 2))
    return [node for node in b.pool if node.type.dtype == x.type.dtype][-1]


def _used(b: Builder, x: Node) -> Node:
    """JAX must refuse what it cannot do to such a value, so any op is tried now and then."""
    anything = b.choose.pick([growth.PLAIN, LIBRARY])
    is_unreduced = x.sharding and x.sharding.unreduced
    menu = _KEEPING_SUMS if b.choose.chance(0.75 if is_unreduced else 0.3) else anything
    ways: list[Callable[[wrappers.Body, Builder, Node], Node]] = [
        wrappers.remat,
        lambda *rest: wrappers.call(b.choose.pick(("jit", "custom_vjp")), *rest),
    ]
    if b.choose.chance(0.25):
        return b.choose.pick(ways)(lambda body, y: _grown(menu, body, y), b, x)
    return _grown(menu, b, x)


def _summed_in_shard_map(b: Builder, x: Node) -> Node:
    assert x.sharding
    choose, spec = b.choose, x.sharding
    axes, body = tuple(map(str, spec.unreduced)), _region_for(b, spec)
    part = body.enter(x, spec)
    if choose.chance(0.5):
        part = body.plus(part, part)
    dims = [dim for dim, size in enumerate(part.shape) if size % b.mesh.extent(axes) == 0]
    if choose.chance(0.7):
        spec = structs.replace(spec, unreduced=())
        if dims and choose.chance(0.5):
            dim = choose.pick(dims)
            part = body.add(ops.ReduceScatter(axes, None, dim, True), part)
            spec = spec.with_dim(dim, spec.dims[dim] + axes)
        else:
            part = body.add(ops.AllReduce(axes, None, "add"), part)
    return body.close([(part, spec)], checked=choose.chance(0.6))[0]


def _used_in_shard_map(b: Builder, x: Node) -> Node:
    assert x.sharding
    body = _region_for(b, x.sharding)
    weight = body.enter(x, x.sharding)
    if b.choose.chance(0.5):
        weight = _grown(b.choose.pick([growth.PLAIN, LIBRARY]), body, weight)
    weight = weight if weight.rank else body.add(ops.Reshape((1,)), weight)
    spread = Sharding.replicated(weight.rank).with_dim(0, body.axes)
    data = body.fresh(weight.type, sharding=spread)
    result = body.multiplied(body.add(ops.Binary("multiply"), weight, data), weight, data)
    if b.choose.chance(0.4):
        result = body.plus(result, weight)
    body.pool = [result]
    growth.grow(body, collectives.RECIPES, b.choose.below(2))
    checked = body.may_check_vma() and b.choose.chance(0.6)
    return body.close([body.exit_spec(body.pool[-1], checked)], checked)[0]


def _through(axes: Names, b: Builder, x: Node) -> Node:
    """From a value that is plain or reduced, to a plain one."""
    choose = b.choose
    is_reduced = x.sharding and x.sharding.reduced
    if is_reduced or choose.chance(0.4):
        if not is_reduced:
            x = _reduced(b, x, axes)
        results = [(_used_in_shard_map if choose.chance(0.4) else _used)(b, x)]
    else:
        x = _unreduced(b, x, axes)
        results = [(_summed_in_shard_map if choose.chance(0.35) else _used)(b, x)]
    if choose.chance(0.35):
        results.append(x)
    first, *again = (b.reshard(each, b.even_sharding(each.shape)) for each in results)
    for other in again:
        total = b.summed(b.add(ops.Reduce(("add",), tuple(range(x.rank))), other), x.type.size)
        first = b.plus(first, b.add(ops.BroadcastInDim(first.shape, ()), total))
    return first


def partial_sums(topic: str, choose: Choices, target: Target) -> Case:
    mesh = basics.mesh(choose, target, ["explicit"], real_axes=choose.integer(1, 2))
    if mesh.named("auto"):  # A hunt has chosen the mesh.
        return transforms.composed(topic, choose, target)
    b = Builder(Draft(choose, target, mesh, annotating=0, uneven=False))
    axes = tuple(map(str, mesh.ordered(choose.some(mesh.names))))
    x = first_input(b, "f32", least_rank=1, most_rank=2, limit=16)
    if topic == "partial_sums":
        return b.case("transforms", topic, [_through(axes, b, x)])
    if is_reduced := choose.chance(0.3):
        x = b.reshard(x, structs.replace(_along(b, x.shape, axes), reduced=axes))
    reverse = choose.chance(0.85)
    result = wrappers.derivative_of(b, x, lambda body, y: _through(axes, body, y), reverse=reverse)
    if is_reduced and reverse and x.sharding and choose.chance(0.5):
        result = replace(result, sharding=Sharding(x.sharding.dims, unreduced=axes))
    elif is_reduced:
        result = b.reshard(result, b.even_sharding(result.shape))
    return b.case("transforms", topic, [result])
