"""The instructions that the partitioner gets, with the shardings that propagation gave them."""

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

from shardcheck.hlo.shardings import hlo_shardings
from shardcheck.hlo.text import Instruction, UnreadableError, computations, elements
from shardcheck_oracles.mesh import Sharding
from shardcheck_oracles.tensor import Ints, InvalidCaseError


class Node(NamedTuple):
    instruction: Instruction
    shape: Ints
    shards: Ints
    """How many ways each dimension is split."""
    operands: tuple[Node, ...]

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


def _leaves(i: Instruction) -> list[tuple[Ints, Ints]]:
    """The shape and the shards of each array in the instruction's result."""
    shardings: list[Sharding | None] = [None] * len(i.types)
    with contextlib.suppress(InvalidCaseError):
        shardings = hlo_shardings(i.get("sharding"), [type_.rank for type_ in i.types])
    leaves = []
    for type_, sharding in zip(i.types, shardings, strict=True):
        shards = (1,) * type_.rank
        if sharding and sharding.mesh and len(sharding.dims) == type_.rank:
            shards = sharding.counts(sharding.mesh)
        leaves.append((type_.shape, shards))
    return leaves


def _unread(user: Instruction) -> Node:
    """Stands for an operand of a type that the oracle lacks."""
    return Node(user._replace(opcode="unread"), (), (), ())


def nodes(text: str) -> Iterator[Node]:
    """A tuple has the shape of its first array."""
    for instructions in computations(text)[0].values():
        named: dict[str, Node] = {}
        for i in instructions:
            with contextlib.suppress(UnreadableError):
                names = [] if i.opcode in ("constant", "parameter") else i.operand_names()
                leaves = _leaves(i) or [((), ())]
                named[i.name] = Node(i, *leaves[0], tuple(named.get(n, _unread(i)) for n in names))
                # Recent dumps write `tuple#1` for an element.
                element = i._replace(opcode="get-tuple-element")
                for index, (_, part) in enumerate(elements(i.shape) if i.is_tuple else ()):
                    named[f"{i.name}#{index}"] = Node(element, *(leaves[part] or [((), ())])[0], ())
                yield named[i.name]
                if i.opcode == "tuple":  # The module's results get their shardings here.
                    pairs = zip(leaves, named[i.name].operands, strict=False)
                    yield from (Node(element, *leaf, (operand,)) for leaf, operand in pairs)
