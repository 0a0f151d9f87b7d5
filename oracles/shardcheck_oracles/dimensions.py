"""Which dimensions of a step's values are one and the same, and what fixes their sizes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shardcheck_oracles import ops
from shardcheck_oracles.infer import Types
from shardcheck_oracles.mesh import Mesh
from shardcheck_oracles.ops.base import others
from shardcheck_oracles.program import Step

SMALL = 4
"""A dimension is not scaled below this size, so a window up to it always fits."""

Dim = tuple[int, int]
"""A value, and one of its dimensions."""


class Tie(NamedTuple):
    """These shrink by one factor, which must also divide `multiples`."""

    dims: Sequence[Dim]
    multiples: Sequence[int] = ()


class Product(NamedTuple):
    """The two sides of a reshape, whose factors must have equal products."""

    before: Sequence[Dim]
    after: Sequence[Dim]


def _alike(values: Sequence[int], types: Types) -> Iterator[Tie]:
    rank = max((types[value].rank for value in values), default=0)
    return (Tie([(v, dim) for v in values if types[v].rank == rank]) for dim in range(rank))


def _paired(a: int, a_dims: Sequence[int], b: int, b_dims: Sequence[int]) -> Iterator[Tie]:
    return (Tie([(a, i), (b, j)]) for i, j in zip(a_dims, b_dims, strict=True))


def _fixed(*dims: Dim) -> Iterator[Tie]:
    return (Tie([dim], [1]) for dim in dims)


def _window(whole: Dim, part: Dim, types: Types, multiples: Sequence[int] = ()) -> Iterator[Tie]:
    sizes = [types[value].shape[dim] for value, dim in (whole, part)]
    if sizes[1] > SMALL or sizes[0] == sizes[1]:
        yield Tie([whole, part], multiples)


def _reshape(x: int, out: int, types: Types) -> Iterator[Tie | Product]:
    before, after = ([(v, d) for d, n in enumerate(types[v].shape) if n > 1] for v in (x, out))
    while before and after and types[x].size:
        group, sizes = Product([], []), [1, 1]
        while not group.before or sizes[0] != sizes[1]:
            side = int(sizes[1] < sizes[0])
            value, dim = (before, after)[side].pop(0)
            sizes[side] *= types[value].shape[dim]
            group = Product(
                *([*each, (value, dim)] if i == side else each for i, each in enumerate(group))
            )
        yield (
            Tie([*group.before, *group.after])
            if len(group.before) == len(group.after) == 1
            else group
        )


def _access(
    op: ops.Gather | ops.Scatter, x: int, indices: int, slices: int, types: Types
) -> Iterator[Tie]:
    batch = others(types[slices].rank, op.window_dims)
    yield from _paired(indices, range(len(batch)), slices, batch)
    yield from _paired(x, op.operand_batching_dims, indices, op.index_batching_dims)
    yield from _fixed((indices, len(batch)))
    kept = others(types[x].rank, op.collapsed_dims + op.operand_batching_dims)
    for dim, window_dim in zip(kept, op.window_dims, strict=True):
        yield from _window((x, dim), (slices, window_dim), types)


def _regions(step: Step, types: Types) -> Iterator[Tie]:
    for region in step.regions:
        passed = step.operands[len(step.operands) - len(region.params) :]
        returned = (
            region.returns if region is step.regions[-1] or isinstance(step.op, ops.Switch) else ()
        )
        carried = (
            zip(step.operands, step.results, strict=False) if isinstance(step.op, ops.While) else ()
        )
        for pair in (
            *zip(passed, region.params, strict=True),
            *zip(returned, step.results, strict=False),
            *carried,
        ):
            yield from _alike(pair, types)


def relations(step: Step, types: Types, mesh: Mesh) -> Iterator[Tie | Product]:
    op, values, out = step.op, step.operands + step.results, step.results[0]
    x, rank = values[0], types[values[0]].rank
    match op:
        case ops.Constant() if len(getattr(op.data, "content", b"")) > 16:
            yield from _fixed(*((out, dim) for dim in range(rank)))
        case ops.Constant() | ops.Iota() | ops.AxisIndex():
            pass
        case ops.Elementwise() | ops.Reshard() | ops.Reverse() | ops.Sort() | ops.Concatenate():
            yield from _alike(values, types)
        case ops.Collective() if not isinstance(op, ops.RaggedAllToAll):
            yield from _alike(values, types)
            if isinstance(op, ops.AllToAll):
                members = len(op.groups[0]) if op.groups else mesh.extent(op.axes)
                yield Tie([(x, op.split_dim)], [types[x].shape[op.split_dim] // members])
        case ops.BitcastConvert() if rank == types[out].rank:
            yield from _alike(values, types)
        case ops.BroadcastInDim():
            kept = [d for d in range(rank) if types[x].shape[d] == op.shape[op.dims[d]]]
            yield from _paired(x, kept, out, [op.dims[d] for d in kept])
        case ops.Transpose():
            yield from _paired(x, op.permutation, out, range(rank))
        case ops.Reshape():
            yield from _reshape(x, out, types)
        case ops.Slice():
            for dim, (start, stride) in enumerate(zip(op.starts, op.strides, strict=True)):
                yield from _window((x, dim), (out, dim), types, [start])
                yield from _fixed((x, dim), (out, dim)) if stride > 1 else ()
        case ops.Pad():
            for dim, (low, high, interior) in enumerate(op.config):
                yield Tie([(x, dim), (out, dim)], [1] if interior else [low, high])
        case ops.DynamicSlice() | ops.DynamicUpdateSlice():
            part = out if isinstance(op, ops.DynamicSlice) else values[1]
            yield from _alike([x, out], types) if part != out else ()
            for dim in range(rank):
                yield from _window((x, dim), (part, dim), types)
        case ops.Gather():
            yield from _access(op, x, values[1], out, types)
        case ops.Scatter():
            yield from _alike([x, out], types)
            yield from _access(op, x, values[1], values[2], types)
        case ops.Reduce() | ops.Fold():
            yield from _alike(step.operands, types)
            for result in step.results:
                yield from _paired(x, others(rank, op.dims), result, range(types[result].rank))
        case ops.ReduceWindow() | ops.SelectAndScatter():
            for tie, window in zip(_alike(values, types), op.window, strict=True):
                yield tie if window == ops.WindowDim() else tie._replace(multiples=[1])
        case ops.TopK():
            *rows, last = _alike(values, types)
            yield from (*rows, *_fixed(*last.dims[op.k <= SMALL :]))
        case ops.DotGeneral():
            y, (left, right) = values[1], op.free_dims(rank, types[values[1]].rank)
            yield from _paired(
                x, op.lhs_batching + op.lhs_contracting, y, op.rhs_batching + op.rhs_contracting
            )
            leading = op.lhs_batching + left
            yield from _paired(x, leading, out, range(len(leading)))
            yield from _paired(y, right, out, range(len(leading), types[out].rank))
        case ops.Convolution():
            lhs, rhs, made = (
                [(v, d) for d in order]
                for v, order in zip(
                    values, (op.lhs_layout, op.rhs_layout, op.result_layout), strict=True
                )
            )
            grouped = [1] * (op.feature_groups * op.batch_groups > 1)
            yield Tie([lhs[0], made[0]], [1] * (op.batch_groups > 1))
            yield from (
                Tie([lhs[1], rhs[1]], [1] * (op.feature_groups > 1)),
                Tie([rhs[0], made[1]], grouped),
            )
            yield from _fixed(*lhs[2:], *rhs[2:], *made[2:])
        case ops.RegionOp():
            yield from _regions(step, types)
        case _:
            yield from _fixed(*((v, dim) for v in values for dim in range(types[v].rank)))
