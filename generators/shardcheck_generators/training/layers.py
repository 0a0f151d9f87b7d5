"""Layers, which each take the activation and give the next, and other uses of stored weights."""

from collections.abc import Callable

from shardcheck_generators import basics, growth
from shardcheck_generators.builder import Builder, Node
from shardcheck_generators.steps import collectives, regions
from shardcheck_generators.steps.linalg import contracted
from shardcheck_generators.training.gradients import changed
from shardcheck_generators.training.loops import Loop, offset, stacked, supplied
from shardcheck_generators.training.scope import LoopScope, Scope
from shardcheck_generators.training.styles import Dim, Manual, Style, ring, small
from shardcheck_oracles import ops
from shardcheck_oracles.tensor import DType

Layer = Callable[[Builder, Style, Node], Node]

_LONGEST_RING = 8
_QUANTIZED: tuple[DType, ...] = ("s8", "bf16", "f8e4m3fn", "s4")


def _quantized(b: Builder, style: Style, *dims: Dim) -> Node:
    """A narrow type and a scale, with the gather anywhere among the conversions."""
    choose, dtype = b.choose, style.dtype
    narrow = choose.pick([each for each in _QUANTIZED if each in b.draft.target.dtypes] or [dtype])

    def rescaled(x: Node) -> Node:
        return b.summed(b.add(ops.Binary("multiply"), x, b.constant(dtype, 2, x.shape)), 2)

    steps: list[Callable[[Node], Node]] = [lambda x: b.add(ops.Convert(dtype), x, sharding=False)]
    steps += [rescaled] * choose.integer(0, 1)
    stored_narrow = choose.chance(0.6)
    if not stored_narrow:
        steps = [
            *[rescaled] * choose.integer(0, 1),
            lambda x: b.add(ops.Convert(narrow), x, sharding=False),
            *steps,
        ]
    steps.insert(choose.below(len(steps) + 1), lambda x: style.gathered(b, x, *dims))
    x = style.given(b, *dims, dtype=narrow if stored_narrow else dtype, data=small(b, dtype))
    for step in steps:
        x = step(x)
    return x


def _offloaded(b: Builder, style: Style, *dims: Dim) -> Node:
    """A scan fetches each layer's weight from a stack in host memory."""
    if isinstance(b, Loop) and b.is_scan:
        type_ = style.type(*dims)
        stack = supplied(
            b.outer, type_.shaped((b.trips, *type_.shape)), stacked(style.sharding(*dims))
        )
        there = b.scanned(b.outer.add(ops.Offload("host"), stack, sharding=False))
    else:
        there = b.add(ops.Offload("host"), style.given(b, *dims), sharding=False)
    return style.gathered(b, b.add(ops.Offload("device"), there, sharding=False), *dims)


def _plain(b: Builder, style: Style, *dims: Dim) -> Node:
    return style.gathered(b, style.given(b, *dims), *dims)


def weight(b: Builder, style: Style, *dims: Dim) -> Node:
    fetch = b.choose.weighted((_plain, _quantized, _offloaded), (6, 2.5, 0.4))
    return fetch(b, style, *dims)


def square(b: Builder, style: Style, x: Node) -> Node:
    dims: tuple[Dim, ...] = b.choose.shuffled(("stored_features", "features"))
    return contracted(b, x, weight(b, style, *dims), ((1,), (0,)), sharding=False)


def mlp(b: Builder, style: Style, x: Node) -> Node:
    """Tensor parallelism: the second product leaves partial sums along the model's axes."""
    hidden = contracted(
        b, x, weight(b, style, "stored_features", "hidden"), ((1,), (0,)), sharding=False
    )
    y = contracted(
        b, hidden, weight(b, style, "hidden", "stored_features"), ((1,), (0,)), sharding=False
    )
    if isinstance(style, Manual):
        y = style.summed(b, y, style.model, way=0)
    elif b.choose.chance(0.5):
        y = b.reshard(y, style.sharding("batch", "features"))
    return b.plus(x, y, sharding=False) if b.choose.chance(0.5) else y


def stage(b: Builder, style: Style, x: Node) -> Node:
    """A pipeline passes its microbatches on, and the first stage takes a new one."""
    if b.choose.chance(0.4):
        x = square(b, style, x)
    x = style.shifted(b, x)
    if b.choose.chance(0.4):
        return x
    if isinstance(style, Manual):
        place = b.add(ops.AxisIndex(style.data, None))
    else:
        place = b.add(ops.Iota(x.type.typed("s32"), 0), sharding=False)
    first = b.add(ops.Compare("eq"), place, b.constant("s32", 0, place.shape), sharding=False)
    new = style.given(b, "batch", "features", data=small(b, style.dtype))
    return b.add(ops.Select(), first, new, x, sharding=False)


def collective_matmul(b: Builder, style: Style, x: Node) -> Node:
    """By hand, a weight's parts go round a ring. Otherwise, shardings that invite XLA to do so."""
    if not isinstance(style, Manual):
        matrix = style.type("features", "features")
        x = b.reshard(x, b.even_sharding(x.shape)) if b.choose.chance(0.6) else x
        w = supplied(b, matrix, b.even_sharding(matrix.shape))
        return contracted(b, x, w, ((1,), (0,)), sharding=b.even_sharding(x.shape))
    axes, count = style.data, b.mesh.extent(style.data)
    part = x.type.shaped((x.shape[1] // count, x.shape[1]))
    w = supplied(b, part, style.sharding("batch", "features"))
    totals: list[Node] = []
    loop = Loop(b, min(count, _LONGEST_RING))
    like = b.multiplied(x, x, w, x.shape[1])
    held, total = (
        loop.carry(w, None),
        loop.carry(b.constant(style.dtype, 0, x.shape), totals.append, like),
    )
    owner = loop.add(ops.Binary("add"), loop.add(ops.AxisIndex(axes, None)), loop.index().node)
    columns = style.own_part(
        loop, loop.capture(x), 1, axes, offset(loop, "remainder", owner, count)
    )
    product = contracted(loop, columns, held, ((1,), (0,)))
    loop.update(held, loop.add(ring(loop, axes), held))
    total_after = loop.add(ops.Binary("add"), total, product)
    loop.update(
        total, loop.add(ring(loop, axes), total_after) if b.choose.chance(0.3) else total_after
    )
    loop.close()
    return totals[0]


def anything(b: Builder, style: Style, x: Node) -> Node:
    """Steps of the other suites', such as any collective or a `shard_map` within a loop."""
    b.pool = [x]
    manual = isinstance(style, Manual)
    growth.grow(b, collectives.RECIPES if manual else regions.RECIPES[:1], b.choose.integer(1, 2))
    made = b.pool[-1]
    return regions.fitted(b, made, x) if made.exact else x


def rematerialized(inner: Layer) -> Layer:
    def build(b: Builder, style: Style, x: Node) -> Node:
        body = Builder(b.draft, b)
        result = inner(body, style, body.param(x))
        op = ops.Remat(b.choose.weighted(("nothing", "dots", "offloaded_dots"), (4, 1, 1)))
        region = body.program([result])
        return b.add_many(op, x, *body.captured, regions=(region,), like=[result], sharding=False)[
            0
        ]

    return build


LAYERS: dict[Layer, float] = {square: 4, mlp: 3, stage: 1.5, collective_matmul: 0.7, anything: 1.5}


def layer(scope: Scope, chosen: Layer | None = None) -> None:
    choose = scope.choose
    build = chosen or choose.weighted(list(LAYERS), list(LAYERS.values()))
    if choose.chance(0.12):
        build = rematerialized(build)
    scope.advance(build(scope.b, scope.style, scope.activation()))
    if isinstance(scope, LoopScope) and choose.chance(0.25):
        scope.stack(scope.activation())


def gathers(scope: Scope) -> None:
    """Weights that are gathered side by side, and then combined, or cut up again."""
    b, style, choose = scope.b, scope.style, scope.choose
    dims: tuple[Dim, ...] = choose.shuffled(("stored_features", "hidden"))
    x = weight(b, style, *dims)
    if choose.chance(0.25):  # A norm's scale, spread out before it is gathered.
        kept = choose.below(2)
        vector = style.given(b, dims[kept])
        x = style.gathered(
            b, b.add(ops.BroadcastInDim(style.type(*dims).shape, (kept,)), vector), *dims
        )
    if choose.chance(0.5):
        other = weight(b, style, *dims)
        if choose.chance(0.6):
            x = b.plus(x, other, sharding=False)
        else:
            scope.keep(other)
    if choose.chance(0.4):
        x = _cut_up(scope, x, dims.index("stored_features"))
    scope.keep(changed(scope, x, 0.2))


def _cut_up(scope: Scope, x: Node, dim: int) -> Node:
    """Each device takes a part again: its own, or a neighbour's."""
    b, style = scope.b, scope.style
    if not isinstance(style, Manual):
        return b.reshard(x, basics.fitting_sharding(scope.choose, x.shape, b.mesh, b.free_axes))
    index = b.add(ops.AxisIndex(style.data, None))
    if scope.choose.chance(0.4):
        index = offset(b, "remainder", offset(b, "add", index, 1), b.mesh.extent(style.data))
    return style.own_part(b, x, dim, style.data, index)


def offloading(scope: Scope) -> None:
    """One scan saves its activations in host memory, and another fetches them back."""
    stacks: list[Node] = []
    forward = LoopScope(scope, scan=True)
    layer(forward)
    saved = forward.b.add(ops.Offload("host"), forward.activation(), sharding=False)
    forward.loop.stack(saved, stacks.append)
    forward.finish()
    backward = LoopScope(scope, scan=True, trips=forward.loop.trips)
    b, style = backward.b, scope.style
    x = b.add(ops.Offload("device"), backward.loop.scanned(stacks[0]), sharding=False)
    partial = contracted(b, x, style.given(b, "batch", "hidden"), ((0,), (0,)), sharding=False)
    backward.keep(style.summed(b, partial, style.data, scope.choose.below(8)))
    backward.finish()
