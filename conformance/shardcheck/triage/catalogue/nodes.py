"""The instructions that the partitioner gets, with the shardings that propagation gave them."""

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

from shardcheck.hlo import attributes
from shardcheck.hlo.shardings import hlo_shardings
from shardcheck.hlo.text import Instruction, UnreadableError, computations
from shardcheck_oracles import ops
from shardcheck_oracles.tensor import Ints, InvalidCaseError


class Node(NamedTuple):
    instruction: Instruction
    shape: Ints
    shards: Ints
    """How many ways each dimension is split."""
    operands: tuple["Node", ...]

    @property
    def opcode(self) -> str:
        return self.instruction.opcode

    @property
    def is_split(self) -> bool:
        return math.prod(self.shards) > 1

    @property
    def is_uneven(self) -> bool:
        return any(size % count for size, count in zip(self.shape, self.shards, strict=True))

    @property
    def is_sparse(self) -> bool:
        return any(size < count for size, count in zip(self.shape, self.shards, strict=True))


class Slide(NamedTuple):
    """A window that slides along a split dimension. Slices and pads are partitioned as such."""

    window: ops.WindowDim
    size: int
    shards: int

    @property
    def positions(self) -> int:
        return self.window.positions(self.size)


def _shards(i: Instruction, rank: int) -> Ints:
    with contextlib.suppress(InvalidCaseError):
        sharding = hlo_shardings(i.get("sharding"), [type_.rank for type_ in i.types])[0]
        if sharding and sharding.mesh and len(sharding.dims) == rank:
            return sharding.counts(sharding.mesh)
    return (1,) * rank


def nodes(text: str) -> Iterator[Node]:
    """A tuple has the shape of its first array."""
    for instructions in computations(text)[0].values():
        named: dict[str, Node] = {}
        for i in instructions:
            with contextlib.suppress(UnreadableError):
                shape = i.types[0].shape if i.types else ()
                operands = tuple(named[name] for name in i.operand_names() if name in named)
                shards = _shards(i, len(shape)) if shape else ()
                named[i.name] = Node(i, shape, shards, operands)
        yield from named.values()


def slides(node: Node) -> list[Slide]:
    """The windows that do something, in the dimensions that the operand or the result splits."""
    if node.opcode not in ("slice", "pad", "reduce-window", "select-and-scatter", "convolution"):
        return []
    operand, op = node.operands[0], attributes.plain_op(node.instruction)
    places = [(dim, dim) for dim in range(len(node.shape))]
    windows = list(attributes.window(node.instruction)[0])
    if isinstance(op, ops.Slice):
        spans = zip(op.starts, op.limits, op.strides, operand.shape, strict=True)
        windows = [ops.WindowDim(1, step, -start, end - size) for start, end, step, size in spans]
    elif isinstance(op, ops.Pad):
        windows = [ops.WindowDim(1, 1, low, high, between + 1) for low, high, between in op.config]
    elif node.opcode == "convolution":
        convolution = attributes.convolution(node.instruction)[0]
        places = list(zip(convolution.lhs_layout[2:], convolution.result_layout[2:], strict=True))
    return [
        Slide(window, operand.shape[source], shards)
        for window, (source, target) in zip(windows, places, strict=True)
        for shards in {operand.shards[source], node.shards[target]} - {1}
        if window != ops.WindowDim()
    ]
