"""A region of a training step, and the ways in which a value can leave it."""

from collections.abc import Callable
from dataclasses import replace

from shardcheck_generators import basics
from shardcheck_generators.builder import Builder, Node
from shardcheck_generators.steps import indexing
from shardcheck_generators.training.loops import COUNTER, Loop, Receiver, offset, supplied
from shardcheck_generators.training.styles import Style, no_larger, small
from shardcheck_oracles import ops
from shardcheck_oracles.data import Scattered
from shardcheck_oracles.mesh import Sharding
from shardcheck_oracles.tensor import TensorType

_ACTIVATION_BOUND = 4
_MOST_STACKED_RANK = 4


class Scope:
    """The top of a step. Whatever is kept here is one of its results."""

    def __init__(self, b: Builder, style: Style) -> None:
        self.b, self.style, self.choose = b, style, b.choose
        self.results: list[Node] = []
        self._activation: Node | None = None

    def activation(self) -> Node:
        """What passes from layer to layer."""
        if self._activation is None:
            self._activation = self._first_activation()
        return self._activation

    def _first_activation(self) -> Node:
        data = small(self.b, self.style.dtype, _ACTIVATION_BOUND)
        return self.style.given(self.b, "batch", "features", data=data)

    def advance(self, x: Node) -> None:
        """A bounded activation function keeps any number of layers exact."""
        if x.degree or x.scale > _ACTIVATION_BOUND:
            x = no_larger(_bounded(self.b, x), _ACTIVATION_BOUND)
        self._activation = x

    def keep(self, x: Node) -> None:
        self.results.append(x)

    def trips(self) -> int:
        return 1

    def accumulator(self, type_: TensorType, like: Node) -> tuple[Node, Receiver]:
        """What a loop within starts to add to, and what takes the sum."""
        if self.choose.chance(0.6):
            return self.b.constant(type_.dtype, 0, type_.shape), self.keep
        whole = Sharding.replicated(type_.rank)
        split = basics.fitting_sharding(self.choose, type_.shape, self.b.mesh, self.style.data)
        sharding = whole if self.choose.chance(0.6) else split
        return supplied(self.b, type_, sharding, small(self.b, type_.dtype)), self.keep

    def finish(self) -> list[Node]:
        params = {node.number for node in self.b.params}
        if self._activation and self._activation.number not in params:
            self.keep(self._activation)
        return self.results


def _bounded(b: Builder, x: Node) -> Node:
    """Mostly a sawtooth, since a clamp hides much of what goes wrong before it."""

    def filled(value: float) -> Node:
        return b.constant(x.type.dtype, value, x.shape)

    def with_(kind: ops.elementwise.BinaryKind, lhs: Node, rhs: Node) -> Node:
        return b.add(ops.Binary(kind), lhs, rhs, sharding=False)

    if not x.type.traits.rounds:
        return with_("remainder", x, filled(_ACTIVATION_BOUND + 1))
    if b.choose.chance(0.25) or not x.exact:
        low, high = (b.constant(x.type.dtype, sign * _ACTIVATION_BOUND) for sign in (-1, 1))
        return b.add(ops.Clamp(), low, x, high, sharding=False)
    period = 2 * _ACTIVATION_BOUND
    turns = with_("multiply", x, filled(1 / period))
    turns = b.add(ops.Unary("round_nearest_even"), turns, sharding=False)
    return with_("subtract", x, with_("multiply", turns, filled(period)))


class LoopScope(Scope):
    """The body of a loop. Whatever is kept here is accumulated, or stacked."""

    def __init__(self, outer: Scope, *, scan: bool = False, trips: int | None = None) -> None:
        self.loop = Loop(outer.b, trips, scan=scan)
        super().__init__(self.loop, outer.style)
        self.outer = outer
        self._carried: Node | None = None

    def _first_activation(self) -> Node:
        initial = self.outer.activation()
        self._carried = self.loop.carry(
            initial, self.outer.advance, no_larger(initial, _ACTIVATION_BOUND)
        )
        return self._carried

    def trips(self) -> int:
        return self.loop.trips * self.outer.trips()

    def _carry(self, type_: TensorType, like: Node) -> Node:
        initial, receiver = self.outer.accumulator(type_, like)
        return self.loop.carry(initial, receiver, like)

    def accumulator(self, type_: TensorType, like: Node) -> tuple[Node, Receiver]:
        if self.choose.chance(0.5):
            return super().accumulator(type_, like)
        carried = self._carry(type_, like)
        return carried, lambda total: self.loop.update(carried, total)

    def _sum_of(self, x: Node, type_: TensorType, terms: int = 1) -> Node:
        """A carry that has room for this value's sum over all trips."""
        return self._carry(type_, self.b.summed(x, 3 + terms * self.trips()))

    def keep(self, x: Node) -> None:
        sinks: dict[Callable[[Node], None], float] = {self.add_up: 6, self._fold: 1}
        if x.rank < _MOST_STACKED_RANK:
            sinks |= {self.stack: 4, self._add_to_row: 1}
        if x.rank:
            sinks[self.scatter] = 1.5
        self.choose.weighted(list(sinks), list(sinks.values()))(x)

    def add_up(self, x: Node) -> None:
        b, total = self.b, self._sum_of(x, x.type)
        pair = self.choose.shuffled((total, x))
        after = b.add(ops.Binary("add"), *pair, sharding=False)
        if self.choose.chance(0.12):  # As where a step with a bad loss is skipped.
            after = b.add(ops.Select(), self.condition(), after, total, sharding=False)
        self.loop.update(total, after)
        if self.choose.chance(0.08):
            self.stack(self.choose.pick((total, after)))

    def _fold(self, x: Node) -> None:
        """Other ways to update: descent, a running extreme, momentum, and the last value alone."""
        b, way = self.b, self.choose.pick(("subtract", "maximum", "momentum", "last"))
        total = self._sum_of(x, x.type, 2 ** self.trips() if way == "momentum" else 1)
        after = x
        if way == "momentum":
            factor = b.constant(x.type.dtype, self.choose.pick((2, -1)), x.shape)
            after = b.add(ops.Binary("add"), b.add(ops.Binary("multiply"), total, factor), x)
        elif way != "last":
            after = b.add(ops.Binary("subtract" if way == "subtract" else "maximum"), total, x)
        self.loop.update(total, after)

    def stack(self, x: Node) -> None:
        if self.loop.is_scan and self.choose.chance(0.85):
            self.loop.stack(x, self.outer.keep)
            return
        index = self.loop.index()
        rows = self._carry(x.type.shaped((index.length, *x.shape)), self.b.summed(x, 3))
        self.loop.update(rows, self.loop.overwritten(rows, index.node, x))

    def _add_to_row(self, x: Node) -> None:
        index = self.loop.index()
        rows = self._sum_of(x, x.type.shaped((index.length, *x.shape)))
        row = self.b.add(ops.Binary("add"), self.loop.read(rows, index.node), x, sharding=False)
        self.loop.update(rows, self.loop.overwritten(rows, index.node, row))

    def scatter(self, x: Node) -> None:
        """Adds the value's rows to some rows of a table."""
        table = self._sum_of(x, x.type.resized(0, self.choose.integer(2, 6)), x.shape[0])
        self.loop.update(table, scattered(self, table, x))

    def condition(self) -> Node:
        """True on some trips."""
        b = self.b
        if self.choose.chance(0.5):
            number = supplied(b, COUNTER, Sharding(()), small(b, "s32"))
        else:
            number = offset(b, "remainder", self.loop.counter(), 2)
        return b.add(ops.Compare("gt"), number, b.constant("s32", 0))

    def finish(self) -> list[Node]:
        if self._carried and self._activation:
            self.loop.update(self._carried, self._activation)
        self.loop.close()
        return []


def tokens(scope: Scope, count: int, words: int) -> Node:
    """Indices of rows, split as a batch is where they can be."""
    b, axes = scope.b, scope.style.data
    splits = not b.free_axes or count % b.mesh.extent(axes) == 0
    sharding = Sharding((axes if splits and scope.choose.chance(0.8) else (), ()))
    data = Scattered(basics.seed(scope.choose), 0, words - 1)
    return supplied(b, TensorType("s32", (count, 1)), sharding, data)


def scattered(scope: Scope, table: Node, rows: Node) -> Node:
    indices = tokens(scope, rows.shape[0], table.shape[0])
    numbers = indexing.rows(table, 0, rows.shape[:1]).numbers
    op = ops.Scatter(*numbers, scope.choose.pick(("fill", "promise_in_bounds", "clip")), "add")
    result = scope.b.add(op, table, indices, rows, sharding=False)
    return replace(
        result, scale=max(table.scale, rows.scale), degree=max(table.degree, rows.degree)
    )
