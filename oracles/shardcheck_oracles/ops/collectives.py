"""Ops that communicate. A reference maps one group's operands to one group's results."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from shardcheck_oracles import bounds
from shardcheck_oracles.bounds import Combiner, Slack, Value, all_exact, magnitude, total
from shardcheck_oracles.ops.base import Op, require_alike
from shardcheck_oracles.ops.reduction import reduced
from shardcheck_oracles.tensor import (
    Array,
    Ints,
    TensorType,
    cut,
    narrow,
    require,
    traits_of,
    widen,
)

Members = Sequence[Array]


class Collective(Op, frozen=True):
    """`infer` and `reference` take the group's size first. Operands hold one array a member."""

    axes: tuple[str, ...]
    groups: tuple[Ints, ...] | None
    """JAX's `axis_index_groups`: a partition of the indices along `axes`."""

    def group_slack(self, operands: Sequence[Sequence[Value]]) -> Sequence[Slack]:
        (members,) = operands
        if all_exact(members):
            return [None] * len(members)
        moved: Members = self.reference(len(members), [member.spread for member in members])
        return moved


def _dim(dim: int, rank: int) -> int:
    require(-rank <= dim < rank, f"a rank-{rank} tensor has no dimension {dim}")
    return dim % rank


def _split_type(operand: TensorType, dim: int, size: int, tiled: bool) -> TensorType:
    dim = _dim(dim, operand.rank)
    length = operand.shape[dim]
    require(
        length % size == 0 if tiled else length == size, f"{operand} does not split {size} ways"
    )
    if tiled:
        return operand.resized(dim, length // size)
    return operand.shaped(operand.shape[:dim] + operand.shape[dim + 1 :])


def _joined_type(part: TensorType, dim: int, size: int, tiled: bool) -> TensorType:
    dim = _dim(dim, part.rank + (not tiled))
    if tiled:
        return part.resized(dim, part.shape[dim] * size)
    return part.shaped((*part.shape[:dim], size, *part.shape[dim:]))


def _split(operand: Array, dim: int, size: int, tiled: bool) -> list[Array]:
    step, before = operand.shape[dim] // size, (slice(None),) * (dim % operand.ndim)
    places = [slice(i * step, (i + 1) * step) if tiled else i for i in range(size)]
    return [cut(operand, (*before, place)) for place in places]


def _join(parts: Members, dim: int, tiled: bool) -> Array:
    return np.concatenate(parts, dim) if tiled else np.stack(parts, dim)


def _combine(kind: Combiner, *members: Array) -> Array:
    return reduced(kind, np.stack(members), (0,))


class AllReduce(Collective, frozen=True):
    """psum, pmax, pmin, and with `mean`, pmean."""

    kind: Combiner
    mean: bool = False

    def infer(self, size: int, operand: TensorType) -> TensorType:
        require(not self.mean or (operand.traits.rounds and self.kind == "add"), "no such mean")
        return operand

    def reference(self, size: int, operand: Members) -> Members:
        result = _combine(self.kind, *operand)
        return [narrow(widen(result) / size, result.dtype) if self.mean else result] * size

    def group_slack(self, operands: Sequence[Sequence[Value]]) -> Sequence[Slack]:
        (members,) = operands
        size = len(members)
        slack = bounds.combined(_combine, self.kind, members, size)
        if self.mean:
            result = self.reference(size, [member.array for member in members])[0]
            kind = traits_of(result)
            exact = size.bit_count() == 1 and kind.bits > 8 and slack is None
            slack = None if exact else total(slack, 4 * kind.ulp * magnitude(result))
        return [slack] * size


class AllGather(Collective, frozen=True):
    dim: int
    tiled: bool
    to: Literal["varying", "invarying", "reduced"] = "varying"
    """How JAX types the result; the value is the same."""

    def infer(self, size: int, operand: TensorType) -> TensorType:
        return _joined_type(operand, self.dim, size, self.tiled)

    def reference(self, size: int, operand: Members) -> Members:
        return [_join(operand, self.dim, self.tiled)] * size


class ReduceScatter(Collective, frozen=True):
    dim: int
    tiled: bool
    kind: Combiner = "add"

    def infer(self, size: int, operand: TensorType) -> TensorType:
        return _split_type(operand, self.dim, size, self.tiled)

    def reference(self, size: int, operand: Members) -> Members:
        return _split(_combine(self.kind, *operand), self.dim, size, self.tiled)

    def group_slack(self, operands: Sequence[Sequence[Value]]) -> Sequence[Slack]:
        (members,) = operands
        size = len(members)
        slack = bounds.combined(_combine, self.kind, members, size)
        return [None] * size if slack is None else _split(slack, self.dim, size, self.tiled)


class AllToAll(Collective, frozen=True):
    split_dim: int
    concat_dim: int
    tiled: bool

    def infer(self, size: int, operand: TensorType) -> TensorType:
        part = _split_type(operand, self.split_dim, size, self.tiled)
        return _joined_type(part, self.concat_dim, size, self.tiled)

    def reference(self, size: int, operand: Members) -> Members:
        sent = [_split(member, self.split_dim, size, self.tiled) for member in operand]
        return [_join(parts, self.concat_dim, self.tiled) for parts in zip(*sent, strict=True)]


class CollectivePermute(Collective, frozen=True):
    """Sends along (source, target) `pairs`. A member that receives nothing gets zeros."""

    pairs: tuple[tuple[int, int], ...]

    def infer(self, size: int, operand: TensorType) -> TensorType:
        for ends in zip(*self.pairs, strict=True):
            require(len(set(ends)) == len(ends) and set(ends) <= set(range(size)), "bad pairs")
        return operand

    def reference(self, size: int, operand: Members) -> Members:
        results = [np.zeros_like(operand[0])] * size
        for source, target in self.pairs:
            results[target] = operand[source]
        return results


class CollectiveBroadcast(Collective, frozen=True):
    source: int

    def infer(self, size: int, operand: TensorType) -> TensorType:
        require(0 <= self.source < size, f"a group of {size} has no member {self.source}")
        return operand

    def reference(self, size: int, operand: Members) -> Members:
        return [operand[self.source]] * size


class AxisIndex(Collective, frozen=True):
    @property
    def name(self) -> str:
        return "partition_id"

    def infer(self, size: int) -> TensorType:
        return TensorType("s32", ())

    def reference(self, size: int) -> Members:
        return [np.array(index, np.int32) for index in range(size)]

    def group_slack(self, operands: Sequence[Sequence[Value]]) -> Sequence[Slack]:
        return ()


class RaggedAllToAll(Collective, frozen=True):
    """Each member sends runs of rows, of any length, into the others' `output`."""

    def infer(self, size: int, operand: TensorType, output: TensorType, *plan: Any) -> TensorType:
        require(operand.rank and output.rank and len(plan) == 4, "six operands with rows")
        require_alike(operand.resized(0, 0), output.resized(0, 0))
        require_alike(*plan)
        require(plan[0].rank == 1 and plan[0].shape[0] % size == 0, "uneven runs a member")
        return output

    def reference(self, size: int, operand: Members, output: Members, *plan: Members) -> Members:
        input_offsets, send_sizes, output_offsets, receive_sizes = plan
        results = [member.copy() for member in output]
        written = [np.zeros(len(member), bool) for member in output]
        each = len(send_sizes[0]) // size
        for source in range(size):
            runs = zip(
                input_offsets[source], send_sizes[source], output_offsets[source], strict=True
            )
            for run, (start, count, offset) in enumerate(runs):
                target, rows = run // each, slice(offset, offset + count)
                require(receive_sizes[target][source * each + run % each] == count, "sizes differ")
                sent = operand[source][start : start + count]
                free = ~written[target][rows]
                require(len(sent) == count == free.sum(), "a run overlaps or does not fit")
                results[target][rows], written[target][rows] = sent, True
        return results

    def group_slack(self, operands: Sequence[Sequence[Value]]) -> Sequence[Slack]:
        spreads = [[member.spread for member in operand] for operand in operands[:2]]
        plan = [[member.array for member in operand] for operand in operands[2:]]
        return self.reference(len(spreads[0]), *spreads, *plan)
