"""Dynamic slices, gathers and scatters: their general forms, and the ones that `jnp` makes."""

from dataclasses import replace
from typing import NamedTuple

from shardcheck_generators import basics
from shardcheck_generators.builder import Builder, Node
from shardcheck_generators.steps.recipe import Recipe, busy_dims, movement, new_size
from shardcheck_oracles import ops
from shardcheck_oracles.bounds import Combiner
from shardcheck_oracles.data import Scattered
from shardcheck_oracles.ops.base import others, sizes
from shardcheck_oracles.ops.indexing import OutOfRange
from shardcheck_oracles.tensor import DType, Ints, TensorType

_MODES: tuple[OutOfRange, ...] = ("clip", "fill", "promise_in_bounds")
_INDEX_TYPES: dict[DType, int] = {"s32": 12, "u32": 2, "s64": 1, "s16": 1, "u8": 1, "s8": 1}


def _index_dtype(b: Builder, x: Node) -> DType:
    room = 2 * max(x.shape, default=0) + 4
    options = [
        dtype
        for dtype in _INDEX_TYPES
        if dtype in b.draft.target.dtypes and TensorType(dtype, ()).traits.highest > room
    ] or ["s32"]
    return b.choose.weighted(options, [_INDEX_TYPES[dtype] for dtype in options])


def _starts(b: Builder, x: Node, window: Ints, wrap: bool) -> list[Node]:
    choose, starts = b.choose, []
    scalar = TensorType(_index_dtype(b, x), ())
    lowest = -2 if wrap and scalar.traits.lowest else 0
    for size, part in zip(x.shape, window, strict=True):
        start = choose.integer(0, size - part)
        if choose.chance(0.35):
            start = choose.integer(lowest * (size // 2 + 1), size + 2)
        if choose.chance(0.3 if part < size else 0.8):
            starts.append(b.constant(scalar.dtype, start))
        else:
            starts.append(b.ranged(scalar, start, start))
    return starts


def _window(b: Builder, x: Node) -> Ints:
    busy = busy_dims(b, x)
    return tuple(new_size(b, 1, size) if dim in busy else size for dim, size in enumerate(x.shape))


def dynamic_slice(b: Builder, x: Node) -> Node:
    window, wrap = _window(b, x), b.choose.chance(0.5)
    return b.add(ops.DynamicSlice(window, wrap), x, *_starts(b, x, window, wrap))


def dynamic_update_slice(b: Builder, x: Node) -> Node:
    window, wrap = _window(b, x), b.choose.chance(0.5)
    update = b.operand(x.type.shaped(window))
    return b.add(ops.DynamicUpdateSlice(wrap), x, update, *_starts(b, x, window, wrap))


def dynamic_roll(b: Builder, x: Node) -> Node:
    """What `jnp.roll` does with a shift that is known only at run time."""
    dim = b.choose.below(x.rank)
    twice = b.add(ops.Concatenate(dim), x, x, sharding=False)
    shift = b.ranged(TensorType("s32", ()), 0, x.shape[dim])
    starts = [shift if d == dim else b.constant("s32", 0) for d in range(x.rank)]
    return b.add(ops.DynamicSlice(x.shape, wrap=True), twice, *starts)


class _Access(NamedTuple):
    """Dimension numbers, in the order that `ops.Windowed` takes them, and the shapes they need."""

    numbers: tuple[Ints, Ints, Ints, Ints, Ints]
    window: Ints
    batch: Ints


def _batch_shape(b: Builder, least: int) -> Ints:
    return tuple(new_size(b, 1, 4) for _ in range(b.choose.integer(least, 2)))


def _general(b: Builder, x: Node) -> _Access:
    choose = b.choose
    order = choose.shuffled(range(x.rank))
    count = choose.integer(1, min(x.rank, 2))
    indexed, batching = order[:count], tuple(sorted(choose.subset(order[count:], 0.35)))
    window = list(x.shape)
    for dim in order:
        if dim in batching or (dim in indexed and choose.chance(0.6)):
            window[dim] = 1
        elif dim in indexed or choose.chance(0.25):
            window[dim] = new_size(b, 1, x.shape[dim])
    narrow = [dim for dim in others(x.rank, batching) if window[dim] == 1]
    collapsed = choose.subset(narrow, 0.7)
    own = _batch_shape(b, 0)
    places = choose.shuffled(range(len(batching) + len(own)))
    batch = [size for _, size in sorted(zip(places, sizes(x.type, batching) + own, strict=True))]
    kept = x.rank - len(collapsed) - len(batching)
    window_dims = tuple(sorted(choose.shuffled(range(len(batch) + kept))[:kept]))
    numbers = (window_dims, collapsed, indexed, batching, places[: len(batching)])
    return _Access(numbers, tuple(window), tuple(batch))


def rows(x: Node, dim: int, batch: Ints) -> _Access:
    """As `jnp.take` and `x.at[indices]` do it."""
    window_dims = others(x.rank - 1 + len(batch), range(dim, dim + len(batch)))
    return _Access((window_dims, (dim,), (dim,), (), ()), x.type.resized(dim, 1).shape, batch)


def _along_axis(b: Builder, x: Node) -> _Access:
    """As `jnp.take_along_axis` does it."""
    dim = b.choose.below(x.rank)
    rest, batch = others(x.rank, [dim]), x.type.resized(dim, new_size(b, 1, 6)).shape
    return _Access(((), (dim,), (dim,), rest, rest), (1,) * x.rank, batch)


def _sliced(b: Builder, x: Node) -> _Access:
    """As `x.at[start:stop]` does it: one index vector, and one large window."""
    window = _window(b, x)
    indexed = tuple(d for d in range(x.rank) if window[d] < x.shape[d]) or (0,)
    return _Access((tuple(range(x.rank)), (), indexed, (), ()), window, ())


def _access(b: Builder, x: Node) -> tuple[_Access, OutOfRange, Node]:
    choose = b.choose
    style = choose.weighted(range(4), (3, 4, 1.5, 1.5))
    if style == 0:
        access = rows(x, choose.below(x.rank), _batch_shape(b, 1))
    else:
        access = (_general, _along_axis, _sliced)[style - 1](b, x)
    mode, indexed = choose.pick(_MODES), access.numbers[2]
    room = [x.shape[dim] - access.window[dim] for dim in indexed]
    inside = mode == "promise_in_bounds" or choose.chance(0.4)
    low, high = (0, min(room)) if inside else (-1, max(room) + 2)
    type_ = TensorType(_index_dtype(b, x), (*access.batch, len(indexed)))
    if choose.chance(0.4 if type_.size <= 2 else 0.1):
        # XLA rewrites an access whose indices it can see.
        low = max(low, int(type_.traits.lowest))
        known = ops.Constant(type_, Scattered(basics.seed(choose), low, high))
        return access, mode, b.add(known, sharding=False)
    return access, mode, replace(b.ranged(type_, low, high), scale=1)


def gather(b: Builder, x: Node) -> Node:
    access, mode, indices = _access(b, x)
    return b.add(ops.Gather(*access.numbers, mode, access.window), x, indices)


def _combiners(b: Builder, x: Node) -> tuple[Combiner | None, ...]:
    kind = x.type.traits.kind
    if b.linear or not x.exact or kind == "complex":
        return ("add", None)
    if kind == "bool":
        return (None, "maximum", "minimum")
    # JAX differentiates a product only where it is promised that no two indices are equal.
    products: tuple[Combiner, ...] = () if b.nonlinear else ("multiply",)
    return ("add", "add", None, None, "maximum", "minimum", *products)


def scatter(b: Builder, x: Node) -> Node:
    access, mode, indices = _access(b, x)
    combiner = b.choose.pick(_combiners(b, x))
    op = ops.Scatter(*access.numbers, mode, combiner)
    type_ = x.type.shaped(op.slices_shape(x.type, indices.type, access.window))
    updates = b.ranged(type_, -2, 2) if combiner == "multiply" else b.operand(type_)
    hits = indices.type.size // indices.shape[-1]
    terms = {"add": hits + 1, "multiply": 2 ** min(hits, 6)}.get(combiner or "", 1)
    return b.summed(b.add(op, x, indices, updates), terms)


RECIPES = (
    movement(dynamic_slice, 3, empty=False),
    movement(dynamic_update_slice, 3, empty=False),
    movement(dynamic_roll, 0.4, empty=False),
    movement(gather, 3, empty=False),
    Recipe(scatter, 3, least_rank=1, linear=True, continuous=True),
)
