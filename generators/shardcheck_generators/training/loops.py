"""Loops whose carries, stacks and results are added one by one, as their bodies are built."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from shardcheck_generators.builder import Builder, Node
from shardcheck_generators.steps.regions import ManualBuilder
from shardcheck_oracles import ops
from shardcheck_oracles.data import Data
from shardcheck_oracles.mesh import Sharding
from shardcheck_oracles.ops.elementwise import BinaryKind, Direction
from shardcheck_oracles.program import Program
from shardcheck_oracles.tensor import TensorType

COUNTER = TensorType("s32", ())
Receiver = Callable[[Node], object]
"""Takes a result of a loop, in the region around it."""


def stacked(sharding: Sharding) -> Sharding:
    return Sharding(((), *sharding.dims))


def supplied(b: Builder, type_: TensorType, sharding: Sharding, data: Data | None = None) -> Node:
    """New data. In a loop it mostly differs from trip to trip."""
    if isinstance(b, Loop) and b.choose.chance(0.85):
        return b.row(type_, sharding, data)
    if b.parent and not isinstance(b, ManualBuilder):
        return b.capture(supplied(b.parent, type_, sharding, data))
    return b.fresh(type_, data, sharding)


def offset(b: Builder, kind: BinaryKind, x: Node, by: int) -> Node:
    return b.add(ops.Binary(kind), x, b.constant("s32", by))


@dataclass
class _Carry:
    initial: Node
    param: Node
    after: Node
    receiver: Receiver | None


class _Index(NamedTuple):
    node: Node
    length: int
    """Of a stack that it indexes."""


class Loop(Builder):
    """The body of a scan, or of a while loop whose counter starts and steps anywhere."""

    def __init__(self, parent: Builder, trips: int | None = None, *, scan: bool = False) -> None:
        super().__init__(parent.draft, parent)
        choose, self.outer = self.choose, parent
        self.trips = trips or choose.weighted((2, 3, 4, 5, 1), (3, 5, 4, 2, 0.5))
        self.is_scan = scan or self.linear or choose.chance(0.45)
        self._stride = choose.weighted((1, -1, 2, 3, -2), (8, 2, 2, 1, 0.5))
        self._counts = [
            first + trip * abs(self._stride)
            for first in [choose.weighted((0, 1, 2, 3, -1), (6, 3, 1, 1, 0.5))]
            for trip in range(self.trips)
        ]
        if self._stride < 0:
            self._counts.reverse()
        self._carries: list[_Carry] = []
        self._stacks: list[tuple[Node, Node]] = []
        self._passed: list[Node] = []
        self._written: list[tuple[Node, Receiver]] = []
        self._counter: Node | None = None
        self._index: _Index | None = None
        if not self.is_scan:
            self.counter()

    def capture(self, outer: Node) -> Node:
        self._passed.append(super().capture(outer))
        return self._passed[-1]

    def carry(self, initial: Node, receiver: Receiver | None, like: Node | None = None) -> Node:
        """`like` says how large the value can get, on any trip."""
        param = self.param(like or initial, initial.type)
        self._carries.append(_Carry(initial, param, param, receiver))
        return param

    def update(self, carried: Node, after: Node) -> None:
        next(each for each in self._carries if each.param.number == carried.number).after = after

    def counter(self) -> Node:
        if self._counter is None:
            first = self._counts[0]
            at_run_time = self.choose.chance(0.1)
            start = self._known(first) if at_run_time else self.outer.constant("s32", first)
            self._counter = self.carry(start, None, replace(start, scale=16))
            self.update(self._counter, offset(self, "add", self._counter, self._stride))
        return self._counter

    def _known(self, value: int) -> Node:
        return self.outer.ranged(COUNTER, value, value, Sharding(()))

    def index(self) -> _Index:
        """The counter, as it is or shifted, reversed, divided or wrapped."""
        if self._index and self.choose.chance(0.8):
            return self._index
        choose, node = self.choose, self.counter()
        lowest, highest = min(self._counts), max(self._counts)
        form = choose.weighted(
            ("plain", "shifted", "reversed", "dense", "wrapped"), (8, 2, 2, 1, 1)
        )
        if form == "shifted" or (lowest < 0 and form in ("plain", "wrapped")):
            by = choose.pick((-lowest, 1 - lowest, 1))
            node, highest = offset(self, "add", node, by), highest + by
        elif form == "reversed":
            node = self.add(ops.Binary("subtract"), self.constant("s32", highest), node)
            highest -= lowest
        elif form == "dense":
            node = offset(self, "divide", offset(self, "subtract", node, lowest), abs(self._stride))
            highest = self.trips - 1
        elif form == "wrapped":
            node, highest = offset(self, "remainder", node, 2), 1
        # With a row too few, the last index is clamped.
        spare = choose.weighted((0, 1, -1), (8, 2, 0.5))
        self._index = _Index(node, max(1, highest + 1 + spare))
        return self._index

    def _starts(self, index: Node, rank: int) -> list[Node]:
        return [index, *[self.constant("s32", 0)] * rank] if rank else [index]

    def read(self, stack: Node, index: Node) -> Node:
        row = stack.shape[1:]
        op = ops.DynamicSlice((1, *row), wrap=self.choose.chance(0.5))
        sliced = self.add(op, stack, *self._starts(index, len(row)), sharding=False)
        return self.add(ops.Reshape(row), sliced, sharding=False)

    def overwritten(self, stack: Node, index: Node, row: Node) -> Node:
        update = self.add(ops.Reshape((1, *row.shape)), row, sharding=False)
        op = ops.DynamicUpdateSlice(wrap=self.choose.chance(0.5))
        return self.add(op, stack, update, *self._starts(index, row.rank), sharding=False)

    def scanned(self, stack: Node) -> Node:
        """The row of this trip. Only a scan has such."""
        self._stacks.append((stack, self.param(stack, stack.type.shaped(stack.shape[1:]))))
        return self._stacks[-1][1]

    def row(self, type_: TensorType, sharding: Sharding, data: Data | None = None) -> Node:
        """This trip's row of a new stack."""
        index = None if self.is_scan and self.choose.chance(0.85) else self.index()
        whole = type_.shaped((index.length if index else self.trips, *type_.shape))
        stack = supplied(self.outer, whole, stacked(sharding), data)
        return self.read(self.capture(stack), index.node) if index else self.scanned(stack)

    def stack(self, row: Node, receiver: Receiver) -> None:
        """Makes a result of this value's rows, one from each trip. Only a scan can."""
        self._written.append((row, receiver))

    def _condition(self) -> Program:
        last, rising = self._counts[-1], self._stride > 0
        ends: list[tuple[Direction, int]] = [
            ("lt", last + 1) if rising else ("gt", last - 1),
            ("lt" if rising else "gt", last + self._stride),
            ("le" if rising else "ge", last),
            ("ne", last + self._stride),
        ]
        direction, end = self.choose.weighted(ends, (4, 3, 2, 1))
        at_run_time = self.choose.chance(0.15)
        if at_run_time:
            self.capture(self._known(end))
        region = Builder(self.draft, self.outer)
        params = [region.param(node) for node in self._params()]
        limit = params[-1] if at_run_time else region.constant("s32", end)
        return region.program([region.add(ops.Compare(direction), params[0], limit)])

    def _params(self) -> list[Node]:
        rows = [row for _, row in self._stacks]
        return [*(carry.param for carry in self._carries), *rows, *self._passed]

    def close(self) -> None:
        """Adds the loop to the region around it, and hands out its results."""
        op: ops.While | ops.Scan
        regions: tuple[Program, ...] = ()
        if self.is_scan:
            if not self._stacks:
                self.scanned(
                    self.outer.add(ops.Iota(COUNTER.shaped((self.trips,)), 0), sharding=False)
                )
            unroll = self.choose.weighted((1, 2, 3), (8, 1, 0.5))
            op = ops.Scan(self.choose.chance(0.3), unroll, len(self._carries), len(self._stacks))
        else:
            op, regions = ops.While(len(self._carries)), (self._condition(),)
        self.params = self._params()
        rows = [row for row, _ in self._written]
        body = self.program([*(carry.after for carry in self._carries), *rows])
        operands = [
            *(c.initial for c in self._carries),
            *(s for s, _ in self._stacks),
            *self.captured,
        ]
        like = [*(replace(c.param, exact=c.after.exact) for c in self._carries), *rows]
        results = self.outer.add_many(
            op, *operands, regions=(*regions, body), like=like, sharding=False
        )
        receivers = [*(c.receiver for c in self._carries), *(each for _, each in self._written)]
        for receiver, result in zip(receivers, results, strict=True):
            if receiver:
                receiver(result)
