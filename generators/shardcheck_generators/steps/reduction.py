"""Reductions, windows and sorting."""

import math
from dataclasses import replace

from shardcheck_generators import basics
from shardcheck_generators.basics import NUMBERS
from shardcheck_generators.builder import Builder, Node
from shardcheck_generators.steps.recipe import ORDERED, REAL, Recipe, busy_dims, new_size
from shardcheck_oracles import ops
from shardcheck_oracles.bounds import Combiner
from shardcheck_oracles.ops.base import sizes
from shardcheck_oracles.tensor import EXOTIC_DTYPES, Kind

_COMBINERS: dict[Kind, tuple[Combiner, ...]] = {
    "float": ("add", "add", "maximum", "minimum", "multiply"),
    "signed": ("add", "add", "maximum", "minimum", "multiply", "and", "or", "xor"),
    "unsigned": ("add", "add", "maximum", "minimum", "multiply", "and", "or", "xor"),
    "complex": ("add",),
    "bool": ("and", "or", "xor"),
}
_LONGEST_PRODUCT = 12


def _combiner(b: Builder, x: Node, terms: int, *, bitwise: bool = True) -> Combiner:
    options = [
        kind
        for kind in _COMBINERS[x.type.traits.kind]
        if (bitwise or kind not in ("and", "or", "xor"))
        and (kind != "multiply" or (terms <= _LONGEST_PRODUCT and x.exact))
    ]
    return "add" if b.linear else b.choose.pick(options)


def _grown(b: Builder, result: Node, kind: Combiner, terms: int) -> Node:
    if kind == "multiply":
        scale = min(result.scale, 2.0**64) ** terms
        return b.summed(replace(result, scale=scale, degree=result.degree * terms), 1)
    return b.summed(result, terms if kind == "add" else 1)


def _companion(b: Builder, x: Node) -> Node:
    """A second operand of the same shape, and of any type."""
    dtype = "f32" if b.nonlinear else basics.dtype(b.choose, b.draft.target, ORDERED)
    return b.operand(x.type if dtype in EXOTIC_DTYPES else x.type.typed(dtype))


def reduce(b: Builder, x: Node) -> list[Node]:
    dims = busy_dims(b, x)
    terms = math.prod(sizes(x.type, dims))
    operands = [x, _companion(b, x)] if not b.differentiated and b.choose.chance(0.2) else [x]
    kinds = tuple(_combiner(b, operand, terms) for operand in operands)
    varying = x.varying | operands[-1].varying
    like = [replace(operand, varying=varying) for operand in operands]
    results = b.add_many(ops.Reduce(kinds, dims), *operands, like=like)
    return [_grown(b, result, kind, terms) for result, kind in zip(results, kinds, strict=True)]


def arg_reduce(b: Builder, x: Node) -> Node:
    dim = b.choose.below(x.rank)
    return replace(b.add(ops.ArgReduce(dim, b.choose.chance(0.5)), x), scale=x.shape[dim], degree=0)


def cumulative(b: Builder, x: Node) -> Node:
    dim = b.choose.below(x.rank)
    kind = _combiner(b, x, x.shape[dim], bitwise=False)
    return _grown(b, b.add(ops.Cumulative(kind, dim, b.choose.chance(0.3)), x), kind, x.shape[dim])


def window_dim(b: Builder, size: int, *, dilated: bool, negative: bool = False) -> ops.WindowDim:
    """A window with at least one position."""
    choose = b.choose
    base, spread = (choose.weighted((1, 2, 3), (8, 2, 0.7)) if dilated else 1 for _ in "bw")
    extent = choose.integer(1, min(size + 1, 4))
    reach, room = (extent - 1) * spread + 1, (size - 1) * base + 1
    low, high = (choose.below(reach + dilated) if choose.chance(0.6) else 0 for _ in "lh")
    if negative and room > 1 and choose.chance(0.15):
        low = -choose.integer(1, min(2, room - 1))
    high = max(high, reach - room - low)
    return ops.WindowDim(extent, choose.weighted((1, 2, 3), (5, 3, 1)), low, high, base, spread)


def _window(b: Builder, x: Node, *, dilated: bool) -> tuple[ops.WindowDim, ...]:
    busy = busy_dims(b, x)[:2]
    return tuple(
        window_dim(b, size, dilated=dilated) if dim in busy else ops.WindowDim()
        for dim, size in enumerate(x.shape)
    )


def reduce_window(b: Builder, x: Node) -> Node:
    window = _window(b, x, dilated=True)
    terms = math.prod(dim.size for dim in window)
    kind = _combiner(b, x, terms, bitwise=False)
    if b.nonlinear and kind != "add":  # JAX differentiates only these, and only without dilation.
        kind = "minimum" if kind == "minimum" else "maximum"
        window = _window(b, x, dilated=False)
    return _grown(b, b.add(ops.ReduceWindow(kind, window), x), kind, terms)


def select_and_scatter(b: Builder, x: Node) -> Node:
    window = _window(b, x, dilated=False)
    source = b.operand(ops.ReduceWindow("add", window).infer(x.type))
    result = b.add(ops.SelectAndScatter(window, b.choose.chance(0.7)), x, source)
    return b.summed(result, math.prod(dim.size for dim in window))


def sort(b: Builder, x: Node) -> list[Node]:
    choose = b.choose
    operands = [x] + [_companion(b, x) for _ in range(choose.weighted((0, 1, 2), (5, 4, 1)))]
    if len(operands) > 1 and choose.chance(0.4):
        operands = [b.ranged(x.type.typed("s32"), 0, 2), *operands[:-1]]  # Keys full of ties.
    keys = choose.integer(1, len(operands))
    stable = keys < len(operands) or choose.chance(0.7)
    varying = frozenset[str]().union(*(operand.varying for operand in operands))
    like = [replace(operand, varying=varying) for operand in operands]
    return b.add_many(ops.Sort(choose.below(x.rank), keys, stable), *operands, like=like)


def top_k(b: Builder, x: Node) -> list[Node]:
    like = [x, replace(x, scale=x.shape[-1], degree=0)]
    return b.add_many(ops.TopK(new_size(b, 1, x.shape[-1])), x, like=like)


def approx_top_k(b: Builder, x: Node) -> list[Node]:
    dim = b.choose.below(x.rank)
    op = ops.ApproxTopK(new_size(b, 1, x.shape[dim]), dim, b.choose.chance(0.5))
    return b.add_many(op, x, like=[b.rounded(x), x])


RECIPES = (
    Recipe(reduce, 3, least_rank=1, linear=True, continuous=True, empty=True),
    Recipe(arg_reduce, 0.8, REAL, 1),
    Recipe(cumulative, 1, NUMBERS, 1, linear=True, continuous=True),
    Recipe(reduce_window, 2, REAL, 1, linear=True, continuous=True),
    Recipe(select_and_scatter, 0.8, ("float",), 1),
    Recipe(sort, 2, ORDERED, 1, bends=True),
    Recipe(top_k, 0.8, REAL, 1, bends=True),
    Recipe(approx_top_k, 0.3, ("float",), 1, when=lambda b, x: x.type.traits.bits <= 32),
)
