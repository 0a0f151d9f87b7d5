"""grad, jvp, vmap and remat, over programs, collectives and model blocks."""

from collections.abc import Callable
from dataclasses import replace

from msgspec import structs

from shardcheck_generators import basics, blocks, growth
from shardcheck_generators.builder import Builder, Node, first_input
from shardcheck_generators.choices import Choices
from shardcheck_generators.steps import collectives, regions
from shardcheck_generators.suites.programs import ALL_RECIPES, finished, new_builder
from shardcheck_generators.target import Target
from shardcheck_oracles import ops
from shardcheck_oracles.case import Case
from shardcheck_oracles.mesh import Sharding
from shardcheck_oracles.tensor import EXOTIC_DTYPES, TensorType

Body = Callable[[Builder, Node], Node]
# The oracle evaluates a body once for each element of the gradient.
_DIFFERENTIATED_ELEMENTS = 40


def _graph(b: Builder, x: Node) -> Node:
    b.pool.append(x)
    growth.grow(b, growth.swarm(b.choose, ALL_RECIPES), b.choose.integer(1, 3))
    return b.pool[-1]


def _collectives(b: Builder, x: Node) -> Node:
    if not b.free_axes:
        return _graph(b, x)
    body = regions.manual_region(b, x, partly=0.2)
    growth.grow(body, collectives.RECIPES, b.choose.integer(1, 2))
    return body.close()[-1]


def _rematerialized(inner: Body) -> Body:
    def build(b: Builder, x: Node) -> Node:
        body = Builder(b.draft, b)
        body.depth = b.depth
        result = inner(body, body.param(x))
        program = body.program([result])
        return b.add_many(ops.Remat(), x, *body.captured, regions=(program,), like=[result])[0]

    return build


def derivative_of(b: Builder, x: Node, inner: Body, *, reverse: bool, squared: bool) -> Node:
    b.draft.specials = False
    body = Builder(b.draft, b)
    body.linear, body.depth = True, 0
    # Differences step to twice the input's size and beyond.
    param = body.summed(body.param(x), 8)
    result = inner(body, replace(param, sharding=x.sharding))
    if squared:
        result = body.multiplied(body.add(ops.Binary("multiply"), result, result), result, result)
    seed = b.ranged(result.type if reverse else x.type, -3, 3)
    op = (ops.Grad if reverse else ops.Jvp)(0, squared)
    like = [b.summed(result, 4 * result.type.size if reverse else 1)]
    program = body.program([result])
    typed = x.sharding and x.sharding.reduced
    (node,) = b.add_many(
        op, seed, x, *body.captured, regions=(program,), like=like, sharding=not typed
    )
    return node


def derivative(topic: str, choose: Choices, target: Target) -> Case:
    b = new_builder(choose, target)
    x = first_input(b, "f32", least_rank=1, most_rank=3, limit=_DIFFERENTIATED_ELEMENTS)
    inner: Body = _collectives if topic.endswith("collectives") else _graph
    if topic == "remat" or choose.chance(0.1):
        inner = _rematerialized(inner)
    reverse = not topic.startswith("jvp")
    result = derivative_of(
        b, x, inner, reverse=reverse, squared=topic == "remat" or choose.chance(0.15)
    )
    return finished(b, "transforms", topic, [result])


def block_gradient(choose: Choices, target: Target) -> Case:
    """On explicit axes the weight may be `reduced`, and its gradient unreduced."""
    b = new_builder(choose, target, real_axes=2)
    if not target.fixed_mesh and choose.chance(0.5):
        axes = tuple(structs.replace(axis, kind="explicit") for axis in b.mesh.axes)
        b.mesh = b.draft.mesh = structs.replace(b.mesh, axes=axes)
    block, plan = choose.pick(blocks.LINEAR_BLOCKS), blocks.Plan(b, "f32", widest=2)
    weight = blocks.first_weight(b, plan, block)
    assert weight.sharding
    spare = [axis for axis in b.mesh.named("explicit") if axis not in weight.sharding.splitting]
    if spare and not b.mesh.named("auto") and choose.chance(0.25):
        weight = b.reshard(weight, structs.replace(weight.sharding, reduced=tuple(spare)))
    result = derivative_of(
        b, weight, lambda body, w: block(body, plan, w), reverse=True, squared=False
    )
    if weight.sharding and weight.sharding.reduced:
        pending = Sharding(weight.sharding.dims, unreduced=weight.sharding.reduced)
        result = replace(result, sharding=pending)
    return finished(b, "transforms", "grad_of_blocks", [result])


def vmap(topic: str, choose: Choices, target: Target) -> Case:
    b = new_builder(choose, target)
    auto = b.mesh.named("auto")
    spmd_axes = auto[:1] if len(b.mesh.axes) > 1 and choose.chance(0.6) else ()
    body = Builder(b.draft, b)
    body.depth, body.hidden = 0, spmd_axes
    dtype = basics.dtype(choose, target)
    rank = basics.rank(choose, most=3)
    sharding = basics.sharding(choose, rank, body.free_axes)
    shape = basics.shape(choose, sharding.counts(b.mesh), limit=64, edges=False)
    dim, batch = choose.below(rank + 1), b.mesh.extent(spmd_axes) * choose.integer(1, 3)
    whole = TensorType(
        "f32" if dtype in EXOTIC_DTYPES else dtype, (*shape[:dim], batch, *shape[dim:])
    )
    split = Sharding((*sharding.dims[:dim], spmd_axes, *sharding.dims[dim:]))
    x = b.fresh(whole, sharding=split if b.explicit or choose.chance(0.6) else None)
    row = replace(body.param(x, whole.shaped(shape)), sharding=sharding)
    result = (_collectives if topic.endswith("collectives") else _graph)(body, row)
    op = ops.Vmap((dim, *[None] * len(body.captured)), choose.below(result.rank + 1), spmd_axes)
    returns = b.add_many(op, x, *body.captured, regions=(body.program([result]),), like=[result])
    return finished(b, "transforms", topic, returns)
