"""Gradients of one microbatch, what is done to them, and their sums across devices."""

from collections.abc import Callable
from dataclasses import replace

from shardcheck_generators import growth
from shardcheck_generators.builder import Builder, Node
from shardcheck_generators.steps import indexing
from shardcheck_generators.steps.linalg import contracted
from shardcheck_generators.training.loops import supplied
from shardcheck_generators.training.scope import LoopScope, Scope, scattered, tokens
from shardcheck_generators.training.styles import Manual, small
from shardcheck_oracles import ops
from shardcheck_oracles.mesh import Sharding
from shardcheck_oracles.tensor import DType

Gradient = Callable[[Scope], Node]
Change = Callable[[Scope, Node], Node]

_WORDS = 5
_MOST_DIFFERENTIATED = 48
_WAYS = 64
_OTHER_WIDTH: dict[DType, DType] = {
    "bf16": "f32",
    "f16": "f32",
    "f32": "bf16",
    "s32": "s16",
    "s16": "s32",
}


def _inputs(scope: Scope) -> Node:
    return (
        scope.activation()
        if scope.choose.chance(0.3)
        else scope.style.given(scope.b, "batch", "features")
    )


def dense(scope: Scope) -> Node:
    errors = scope.style.given(scope.b, "batch", "hidden")
    return contracted(scope.b, _inputs(scope), errors, ((0,), (0,)), sharding=False)


def bias(scope: Scope) -> Node:
    """Now and then a loss, which is a scalar."""
    errors = scope.style.given(scope.b, "batch", "features")
    op = ops.Reduce(("add",), (0, 1) if scope.choose.chance(0.2) else (0,))
    return scope.b.summed(scope.b.add(op, errors, sharding=False), errors.type.size)


def embedding(scope: Scope) -> Node:
    errors = scope.style.given(scope.b, "batch", "features")
    table = scope.b.constant(errors.type.dtype, 0, (_WORDS, errors.shape[1]))
    return scope.b.summed(scattered(scope, table, errors), errors.shape[0])


def rows(scope: Scope) -> Node:
    """What an embedding's gradient is made of, before it is added to the table."""
    return scope.style.given(scope.b, "batch", "features")


def looked_up(b: Builder, table: Node, indices: Node) -> Node:
    access = indexing.rows(table, 0, indices.shape[:1])
    op = ops.Gather(*access.numbers, b.choose.pick(("fill", "clip")), access.window)
    return b.add(op, table, indices, sharding=False)


def differentiated(scope: Scope) -> Node:
    """JAX's own gradient of a lookup or a product. The oracle has none inside `shard_map`."""
    b, style = scope.b, scope.style
    weight = style.type("features", "hidden")
    if isinstance(style, Manual) or style.dtype != "f32" or weight.size > _MOST_DIFFERENTIATED:
        return scope.choose.pick((dense, embedding))(scope)
    body = Builder(b.draft, b)
    body.linear = True
    point = b.fresh(weight, small(b, "f32"), style.sharding("stored_features", "hidden"))
    param = body.param(point)
    if scope.choose.chance(0.5):
        indices = tokens(scope, style.type("batch").shape[0], weight.shape[0])
        result = looked_up(body, param, body.capture(indices))
    else:
        x = style.given(body, "batch", "features", data=small(b, "f32"))
        result = contracted(body, x, param, ((1,), (0,)), sharding=False)
    errors = style.given(b, "batch", "hidden")
    like = [b.summed(errors, 3 * errors.shape[0])]
    region = body.program([result])
    return b.add_many(
        ops.Grad(0), errors, point, *body.captured, regions=(region,), like=like, sharding=False
    )[0]


GRADIENTS: dict[Gradient, float] = {dense: 4, embedding: 3, bias: 2, rows: 1.5, differentiated: 2}


def _spread(b: Builder, scalar: Node, over: Node) -> Node:
    return b.add(ops.BroadcastInDim(over.shape, ()), scalar, sharding=False)


def scaled(scope: Scope, x: Node) -> Node:
    """By a constant, by a loss scale that is known at run time, or by a weight for each trip."""
    b, dtype = scope.b, x.type.dtype
    if scope.choose.chance(0.4):
        scalar, data = x.type.shaped(()), small(b, dtype)
        each_trip = scope.choose.chance(0.4)
        factor = (
            supplied(b, scalar, Sharding(()), data)
            if each_trip
            else b.fresh(scalar, data, Sharding(()))
        )
        return b.multiplied(b.add(ops.Binary("multiply"), x, _spread(b, factor, x)), x, factor)
    # A fraction needs more digits, just as a larger number does.
    if x.type.traits.rounds and scope.choose.chance(0.6):
        divisor = scope.choose.pick((2, 4))
        if scope.choose.chance(0.5):
            return b.summed(
                b.add(ops.Binary("divide"), x, b.constant(dtype, divisor, x.shape)), divisor
            )
        return b.summed(
            b.add(ops.Binary("multiply"), x, b.constant(dtype, 1 / divisor, x.shape)), divisor
        )
    return b.summed(
        b.add(ops.Binary("multiply"), x, b.constant(dtype, scope.choose.pick((3, -2)), x.shape)), 3
    )


def converted(scope: Scope, x: Node) -> Node:
    dtype = _OTHER_WIDTH.get(x.type.dtype)
    if dtype is None or dtype not in scope.b.draft.target.dtypes:
        return x
    return scope.b.summed(scope.b.add(ops.Convert(dtype), x, sharding=False), 1)


def rearranged(scope: Scope, x: Node) -> Node:
    b = scope.b
    if x.rank > 1 and scope.choose.chance(0.6):
        return b.add(ops.Transpose(tuple(reversed(range(x.rank)))), x, sharding=False)
    return b.add(ops.Reshape(scope.choose.pick(((x.type.size,), (1, *x.shape)))), x, sharding=False)


def decayed(scope: Scope, x: Node) -> Node:
    """Adds something that is no partial sum, as weight decay does."""
    weight = scope.b.fresh(x.type, small(scope.b, x.type.dtype), Sharding.replicated(x.rank))
    return scope.b.plus(x, weight, sharding=False)


def masked(scope: Scope, x: Node) -> Node:
    b = scope.b
    if isinstance(scope, LoopScope) and scope.choose.chance(0.6):
        mask = scope.condition()
    else:
        type_ = x.type.typed("s32")
        numbers = b.fresh(type_, small(b, "s32"), Sharding.replicated(x.rank))
        mask = b.add(ops.Compare("ge"), numbers, b.constant("s32", 0, x.shape), sharding=False)
    other = b.constant(x.type.dtype, scope.choose.weighted((0, 1), (4, 1)), x.shape)
    return b.add(ops.Select(), mask, x, other, sharding=False)


def anything(scope: Scope, x: Node) -> Node:
    """A linear step of the other suites', if it keeps the value small and not empty."""
    b = scope.b
    b.pool, was_linear, b.linear = [x], b.linear, True
    growth.grow(b, growth.PLAIN, 1)
    made, b.linear = b.pool[-1], was_linear
    usable = made.exact and made.type.dtype == x.type.dtype and made.rank < 4
    return replace(made, sharding=None) if usable and 0 < made.type.size <= 4 * x.type.size else x


CHANGES: dict[Change, float] = {
    scaled: 5,
    converted: 2,
    rearranged: 2,
    decayed: 1,
    masked: 1,
    anything: 1,
}


def changed(scope: Scope, x: Node, chance: float) -> Node:
    while scope.choose.chance(chance):
        x = scope.choose.weighted(list(CHANGES), list(CHANGES.values()))(scope, x)
        chance /= 2
    return x


def gradient(scope: Scope) -> None:
    """Several of one kind can be summed across devices together, or added first."""
    choose, b, style = scope.choose, scope.b, scope.style
    make, way = choose.weighted(list(GRADIENTS), list(GRADIENTS.values())), choose.below(_WAYS)
    axes = (
        style.data
        if choose.chance(0.85)
        else tuple(map(str, b.mesh.ordered(choose.some(b.mesh.names))))
    )
    parts = []
    for _ in range(choose.weighted((1, 2, 3), (6, 2, 0.5))):
        x = changed(scope, make(scope), 0.2)
        parts.append(style.summed(b, x, axes, way) if choose.chance(0.93) else x)
    total = parts[0]
    for part in parts[1:]:
        if part.type == total.type and choose.chance(0.7):
            total = b.plus(total, part, sharding=False)
        else:
            scope.keep(part)
    total = changed(scope, total, 0.45)
    if choose.chance(0.08):  # A second use, such as a norm for logging.
        scope.keep(changed(scope, total, 0.5))
    scope.keep(total)


def optimizer(scope: Scope) -> None:
    """ZeRO: each device updates its part of a weight, and the parts are gathered."""
    b, style = scope.b, scope.style
    update = style.summed(b, dense(scope), style.data, way=1)
    if scope.choose.chance(0.4):
        update = scaled(scope, update)
    if isinstance(style, Manual):
        weight = supplied(b, update.type, Sharding.replicated(update.rank).with_dim(0, style.data))
        new = b.plus(weight, update)
        scope.keep(b.add(ops.AllGather(style.data, None, 0, tiled=scope.choose.chance(0.8)), new))
    else:
        new = b.plus(b.fresh(update.type), update, sharding=False)
        scope.keep(b.reshard(new, Sharding.replicated(new.rank)))
