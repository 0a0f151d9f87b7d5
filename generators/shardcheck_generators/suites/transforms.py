"""grad, jvp, vmap and remat, over programs, collectives and model blocks."""

from dataclasses import replace
from functools import partial

from msgspec import structs

from shardcheck_generators import basics, blocks, growth
from shardcheck_generators.builder import Builder, Node, first_input
from shardcheck_generators.choices import Choices
from shardcheck_generators.steps import collectives, library, matrices, regions, samplers, wrappers
from shardcheck_generators.steps.wrappers import Body, derivative_of
from shardcheck_generators.suites.library import LIBRARY, on_explicit_axes_mostly
from shardcheck_generators.suites.programs import ALL_RECIPES, finished, new_builder
from shardcheck_generators.target import Target
from shardcheck_oracles import effort, ops
from shardcheck_oracles.case import Case
from shardcheck_oracles.mesh import Sharding
from shardcheck_oracles.tensor import EXOTIC_DTYPES, TensorType

# The oracle evaluates a body once for each element of the gradient.
_DIFFERENTIATED_ELEMENTS = 40
_NESTED_ELEMENTS = 16
_MOST_REFERENCES, _MOST_DRAWS = 1200, 30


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


def derivative(topic: str, choose: Choices, target: Target) -> Case:
    b = new_builder(choose, target)
    x = first_input(b, "f32", least_rank=1, most_rank=3, limit=_DIFFERENTIATED_ELEMENTS)
    inner: Body = _collectives if topic.endswith("collectives") else _graph
    if topic == "remat" or choose.chance(0.1):
        inner = partial(wrappers.remat, inner)
    reverse = not topic.startswith("jvp")
    result = derivative_of(
        b, x, inner, reverse=reverse, squared=topic == "remat" or choose.chance(0.15)
    )
    return finished(b, "transforms", topic, [result])


def block_gradient(choose: Choices, target: Target) -> Case:
    """On explicit axes the weight may be `reduced`, and its gradient unreduced."""
    b = new_builder(choose, target, real_axes=2)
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


def _innermost(b: Builder, x: Node) -> Node:
    """One or two steps. The result is the last float, which a derivative needs."""
    choose, first = b.choose, len(b.pool)
    menus = [growth.PLAIN + regions.RECIPES, (*LIBRARY, *library.CALLBACKS), _BENDING]
    menu = choose.weighted(menus, [4, 3, 3])
    b.pool.append(x)
    growth.grow(b, menu, 1)
    if b.mesh.named("manual") and choose.chance(0.8):
        growth.grow(b, collectives.RECIPES, 1)
    elif choose.chance(0.3):
        growth.grow(b, growth.PLAIN, 1)
    result = [node for node in b.pool[first:] if node.type.dtype in ("f32", "c64")][-1]
    return _with_a_discrete_term(b, x, result) if b.nonlinear and choose.chance(0.2) else result


def _with_a_discrete_term(b: Builder, x: Node, result: Node) -> Node:
    """Indices, counts and samples have no derivative, but JAX's rules must still get past them."""
    if result.type.dtype != "f32":
        return result
    b.pool, b.nonlinear = [x], False
    growth.grow(b, _DISCRETE, 1)
    made, b.nonlinear = b.pool[-1], True
    if made.type.dtype not in ("s32", "bool", "f32"):
        return result
    total = b.add(ops.Reduce(("add",), tuple(range(made.rank))), b.add(ops.Convert("f32"), made))
    return b.rounded(
        b.add(ops.Binary("multiply"), result, b.add(ops.BroadcastInDim(result.shape, ()), total))
    )


_DISCRETE = [library.COUNTS, library.SEARCH, samplers.SAMPLE]
_BENDING = [recipe for recipe in (*growth.PLAIN, *LIBRARY, matrices.FACTORIZE) if recipe.bends]


def _composed(topic: str, choose: Choices, target: Target) -> Case:
    b = on_explicit_axes_mostly(choose, target, 0.5)
    b.draft.uneven &= topic != "eager_transforms"
    b.draft.specials = False
    kinds, weights = list(wrappers.WRAPPERS), list(wrappers.WRAPPERS.values())
    layers = [choose.weighted(kinds, weights) for _ in range(choose.integer(2, 3))]
    if topic == "nonlinear_grad":
        layers = [wrappers.grad]
    elif topic == "eager_transforms":  # Each op is compiled by itself.
        layers = layers[1:]
    inner: Body = _innermost
    for layer in layers:
        inner = partial(layer, inner)
    x = first_input(b, "f32", least_rank=1, most_rank=3, limit=_NESTED_ELEMENTS)
    return finished(b, "transforms", topic, [inner(b, x)])


def composed(topic: str, choose: Choices, target: Target) -> Case:
    """Gradients multiply the oracle's work, so a costly case is drawn again."""
    for _ in range(_MOST_DRAWS):
        case = _composed(topic, choose, target)
        if effort.references(case) <= _MOST_REFERENCES:
            return case
    return vmap(topic, choose, target)


def eager(choose: Choices, target: Target) -> Case:
    case = composed("eager_transforms", choose, target)
    return structs.replace(case, execution="eager") if target.runs_code else case
