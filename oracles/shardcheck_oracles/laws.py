"""Identities between collectives, each stated once as two ways to move the same inputs.

A law knows nothing of how it is run: see `routes`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from msgspec.structs import replace

from shardcheck_oracles import ops
from shardcheck_oracles.case import Case, Input
from shardcheck_oracles.data import Scattered
from shardcheck_oracles.mesh import Axes, Mesh, Sharding
from shardcheck_oracles.ops.shape import Via
from shardcheck_oracles.program import Program, Step
from shardcheck_oracles.tensor import Ints, TensorType

Route = Literal["reshard", "shard_map", "shardy"]
ROUTES: tuple[Route, ...] = ("reshard", "shard_map", "shardy")


class Setting(NamedTuple):
    """The variables that a law is quantified over."""

    mesh: Mesh
    type: TensorType
    """Dimensions `d` and `e` can be split along `a`, `b` and `c` on top of `base`."""
    base: Sharding
    a: Axes
    b: Axes
    c: Axes
    d: int
    e: int
    other_devices: Ints
    detour: Sharding
    show: bool
    """Whether intermediates are outputs too. That can change what is compiled."""
    seed: int
    low: int
    high: int


@dataclass
class Side:
    """One side of a law, under construction."""

    setting: Setting
    mesh: Mesh
    inputs: dict[int, Input] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    shown: list[Tensor] = field(default_factory=list)

    def _number(self) -> int:
        return len(self.inputs) + len(self.steps)

    def given(self, sharding: Sharding, type_: TensorType | None = None) -> Tensor:
        """An input. Both sides get the same data for their first, their second, and so on."""
        s, number = self.setting, self._number()
        data = Scattered(s.seed + 2 * len(self.inputs), s.low, s.high)
        self.inputs[number] = Input(type_ or s.type, data, sharding)
        return Tensor(self, number, sharding)

    def split(self, axes: Axes) -> Tensor:
        s = self.setting
        return self.given(s.base.with_dim(s.d, s.base.dims[s.d] + axes))

    def unreduced(self, axes: Axes) -> Tensor:
        return self.given(replace(self.setting.base, unreduced=self.mesh.ordered(axes)))

    def step(self, op: ops.AnyOp, sharding: Sharding, *operands: Tensor) -> Tensor:
        number = self._number()
        self.steps.append(Step((number,), op, tuple(x.number for x in operands), (sharding,)))
        return Tensor(self, number, sharding)

    def case(self, topic: str, result: Tensor) -> Case:
        returned = [*self.shown, result]
        program = Program(tuple(self.inputs), tuple(self.steps), tuple(x.number for x in returned))
        outputs = tuple(x.sharding for x in returned)
        return Case("identities", topic, self.mesh, tuple(self.inputs.values()), program, outputs)


class Tensor(NamedTuple):
    """A value and its sharding. Its methods are Shardy's collectives."""

    side: Side
    number: int
    sharding: Sharding

    def _move(self, via: Via, target: Sharding) -> Tensor:
        return self.side.step(ops.Reshard(via), target, self)

    def _less(self, dim: int, axes: Axes) -> Sharding:
        kept = self.sharding.dims[dim][: -len(axes)]
        assert kept + axes == self.sharding.dims[dim]
        return self.sharding.with_dim(dim, kept)

    def _more(self, dim: int, axes: Axes) -> Sharding:
        return self.sharding.with_dim(dim, self.sharding.dims[dim] + axes)

    def _unreducing(self, sharding: Sharding, axes: Axes) -> Sharding:
        return replace(sharding, unreduced=self.side.mesh.ordered(sharding.unreduced + axes))

    @staticmethod
    def _reducing(sharding: Sharding, axes: Axes) -> Sharding:
        return replace(sharding, unreduced=tuple(a for a in sharding.unreduced if a not in axes))

    def all_gather(self, dim: int, axes: Axes) -> Tensor:
        return self._move("all_gather", self._less(dim, axes))

    def all_slice(self, dim: int, axes: Axes) -> Tensor:
        return self._move("all_slice", self._more(dim, axes))

    def all_to_all(self, source: int, target: int, axes: Axes) -> Tensor:
        moved = self._less(source, axes).with_dim(target, self.sharding.dims[target] + axes)
        return self._move("all_to_all", moved)

    def permute(self, dim: int, order: Axes) -> Tensor:
        """Puts the last axes of a dimension in another order."""
        kept = self.sharding.dims[dim][: -len(order)]
        return self._move("collective_permute", self.sharding.with_dim(dim, kept + order))

    def all_reduce(self, axes: Axes) -> Tensor:
        return self._move("all_reduce", self._reducing(self.sharding, axes))

    def reduce_scatter(self, dim: int, axes: Axes) -> Tensor:
        return self._move("reduce_scatter", self._reducing(self._more(dim, axes), axes))

    def sharded_to_unreduced(self, dim: int, axes: Axes) -> Tensor:
        return self._move("sharded_to_unreduced", self._unreducing(self._less(dim, axes), axes))

    def replicated_to_unreduced(self, axes: Axes) -> Tensor:
        return self._move("replicated_to_unreduced", self._unreducing(self.sharding, axes))

    def reshard(self, target: Sharding) -> Tensor:
        return self._move("reshard", target)

    def plus(self, other: Tensor) -> Tensor:
        return self.side.step(ops.Binary("add"), self.sharding, self, other)

    def dot(self, other: Tensor) -> Tensor:
        """Contracts this last dimension with that first; their axes become unreduced."""
        (*rows, contracted), (_, *columns) = self.sharding.dims, other.sharding.dims
        op = ops.DotGeneral(self.side.setting.type.dtype, "highest", (len(rows),), (0,))
        return self.side.step(
            op, self._unreducing(Sharding((*rows, *columns)), contracted), self, other
        )

    def shown(self) -> Tensor:
        """Makes an intermediate an output, so that its buffers are judged too."""
        self.side.shown += [self] * self.side.setting.show
        return self


Statement = Callable[[Setting, Side, Side], tuple[Tensor, Tensor]]


class LawDefinition(NamedTuple):
    name: str
    summary: str
    state: Statement
    parts: int
    """How many of `a`, `b` and `c` it needs."""
    factors: int
    """The degree of the sums in it: 0 where it only moves data."""
    routes: tuple[Route, ...]
    witness: str | None


LAWS: dict[str, LawDefinition] = {}
HEADLINE = "gather_is_reduce_of_unreduced"


def _law(
    *,
    parts: int = 1,
    factors: int = 0,
    routes: tuple[Route, ...] = ROUTES,
    witness: str | None = None,
) -> Callable[[Statement], Statement]:
    def register(state: Statement) -> Statement:
        name, summary = state.__name__, (state.__doc__ or "").strip()
        LAWS[name] = LawDefinition(name, summary, state, parts, factors, routes, witness)
        return state

    return register


@_law(factors=1, witness="all_reduce")
def gather_is_reduce_of_unreduced(s: Setting, left: Side, right: Side) -> tuple[Tensor, Tensor]:
    """all-gather(x, axes) = all-reduce(sharded-to-unreduced(x, axes), axes)"""
    return (
        left.split(s.a).all_gather(s.d, s.a),
        right.split(s.a).sharded_to_unreduced(s.d, s.a).shown().all_reduce(s.a),
    )


@_law(factors=1, witness="all_reduce")
def reduce_undoes_unreduce(s: Setting, left: Side, right: Side) -> tuple[Tensor, Tensor]:
    """x = all-reduce(replicated-to-unreduced(x))"""
    return left.split(()), right.split(()).replicated_to_unreduced(s.a).shown().all_reduce(s.a)


@_law(factors=1)
def scatter_is_slice_of_reduce(s: Setting, left: Side, right: Side) -> tuple[Tensor, Tensor]:
    """reduce-scatter(u) = all-slice(all-reduce(u))"""
    return (
        left.unreduced(s.a).reduce_scatter(s.d, s.a),
        right.unreduced(s.a).all_reduce(s.a).all_slice(s.d, s.a),
    )


@_law(factors=1)
def reduce_is_gather_of_scatter(s: Setting, left: Side, right: Side) -> tuple[Tensor, Tensor]:
    """all-reduce(u) = all-gather(reduce-scatter(u))"""
    return (
        left.unreduced(s.a).all_reduce(s.a),
        right.unreduced(s.a).reduce_scatter(s.d, s.a).all_gather(s.d, s.a),
    )


@_law()
def slice_undoes_gather(s: Setting, left: Side, right: Side) -> tuple[Tensor, Tensor]:
    """x = all-slice(all-gather(x))"""
    return left.split(s.a), right.split(s.a).all_gather(s.d, s.a).all_slice(s.d, s.a)


@_law()
def gather_undoes_slice(s: Setting, left: Side, right: Side) -> tuple[Tensor, Tensor]:
    """x = all-gather(all-slice(x))"""
    return left.split(()), right.split(()).all_slice(s.d, s.a).all_gather(s.d, s.a)


@_law()
def all_to_all_is_slice_of_gather(s: Setting, left: Side, right: Side) -> tuple[Tensor, Tensor]:
    """all-to-all(x, d -> e) = all-slice(all-gather(x, d), e)"""
    return (
        left.split(s.a).all_to_all(s.d, s.e, s.a),
        right.split(s.a).all_gather(s.d, s.a).all_slice(s.e, s.a),
    )


@_law()
def all_to_all_inverts(s: Setting, left: Side, right: Side) -> tuple[Tensor, Tensor]:
    """x = all-to-all(all-to-all(x, d -> e), e -> d)"""
    return left.split(s.a), right.split(s.a).all_to_all(s.d, s.e, s.a).all_to_all(s.e, s.d, s.a)


@_law(parts=3)
def permutes_compose(s: Setting, left: Side, right: Side) -> tuple[Tensor, Tensor]:
    """permute(x, q after p) = permute(permute(x, p), q)"""
    start, middle, end = s.a + s.b + s.c, s.b + s.a + s.c, s.b + s.c + s.a
    return (
        left.split(start).permute(s.d, end),
        right.split(start).permute(s.d, middle).permute(s.d, end),
    )


@_law(parts=2)
def permutes_invert(s: Setting, left: Side, right: Side) -> tuple[Tensor, Tensor]:
    """x = permute(permute(x, p), the inverse of p)"""
    order = s.a + s.b
    return left.split(order), right.split(order).permute(s.d, s.b + s.a).permute(s.d, order)


@_law(parts=2)
def gather_goes_axis_by_axis(s: Setting, left: Side, right: Side) -> tuple[Tensor, Tensor]:
    """all-gather(x, a + b) = all-gather(all-gather(x, b), a)"""
    return (
        left.split(s.a + s.b).all_gather(s.d, s.a + s.b),
        right.split(s.a + s.b).all_gather(s.d, s.b).all_gather(s.d, s.a),
    )


@_law(parts=2, factors=1)
def reduce_goes_axis_by_axis(s: Setting, left: Side, right: Side) -> tuple[Tensor, Tensor]:
    """all-reduce(u, a + b) = all-reduce(all-reduce(u, a), b)"""
    return (
        left.unreduced(s.a + s.b).all_reduce(s.a + s.b),
        right.unreduced(s.a + s.b).all_reduce(s.a).all_reduce(s.b),
    )


@_law(parts=2, factors=1)
def scatter_goes_axis_by_axis(s: Setting, left: Side, right: Side) -> tuple[Tensor, Tensor]:
    """reduce-scatter(u, a + b) = reduce-scatter(reduce-scatter(u, a), b)"""
    return (
        left.unreduced(s.a + s.b).reduce_scatter(s.d, s.a + s.b),
        right.unreduced(s.a + s.b).reduce_scatter(s.d, s.a).reduce_scatter(s.d, s.b),
    )


@_law(routes=("shard_map",), witness="collective_permute")
def ring_is_gather(s: Setting, left: Side, right: Side) -> tuple[Tensor, Tensor]:
    """all-gather(x) = each shard passed round a ring of permutes"""
    gathered, x = left.split(s.a).all_gather(s.d, s.a), right.split(s.a)
    return gathered, right.step(ops.Reshard("collective_permute"), gathered.sharding, x)


@_law(routes=("reshard", "shardy"))
def reshard_is_path_independent(s: Setting, left: Side, right: Side) -> tuple[Tensor, Tensor]:
    """reshard(x, t) = reshard(reshard(x, any sharding), t)"""
    target = s.base.with_dim(s.e, s.a + s.base.dims[s.e])
    return left.split(s.a).reshard(target), right.split(s.a).reshard(s.detour).reshard(target)


@_law(factors=1)
def relabelling_changes_nothing(s: Setting, left: Side, right: Side) -> tuple[Tensor, Tensor]:
    """collectives on a mesh = the same collectives on its devices in another order"""
    right.mesh = Mesh(s.mesh.axes, s.other_devices)
    one, other = (
        side.unreduced(s.a).reduce_scatter(s.d, s.a).all_to_all(s.d, s.e, s.a)
        for side in (left, right)
    )
    return one, other


@_law(factors=1)
def reduce_is_linear(s: Setting, left: Side, right: Side) -> tuple[Tensor, Tensor]:
    """all-reduce(u + v) = all-reduce(u) + all-reduce(v)"""
    return (
        left.unreduced(s.a).plus(left.unreduced(s.a)).all_reduce(s.a),
        right.unreduced(s.a).all_reduce(s.a).plus(right.unreduced(s.a).all_reduce(s.a)),
    )


@_law(factors=2, witness="all_reduce")
def matmul_is_reduce_of_products(s: Setting, left: Side, right: Side) -> tuple[Tensor, Tensor]:
    """x @ y, with the contraction gathered = all-reduce(each device's x @ y)"""
    depth, rows = s.mesh.extent(s.a) * 2, s.type.shape[s.d]
    (x, y), (u, v) = (
        (
            side.given(Sharding((s.base.dims[s.d], s.a)), s.type.shaped((rows, depth))),
            side.given(Sharding((s.a, ())), s.type.shaped((depth, 3))),
        )
        for side in (left, right)
    )
    return x.all_gather(1, s.a).dot(y.all_gather(0, s.a)), u.dot(v).all_reduce(s.a)


@_law(factors=3)
def gather_and_scatter_are_adjoint(s: Setting, left: Side, right: Side) -> tuple[Tensor, Tensor]:
    """<u, all-gather(x)> = <reduce-scatter(u), x>, for u = the unreduced w @ y"""
    count = s.mesh.extent(s.a)
    (w, y, x), (w2, y2, x2) = (
        (
            side.given(Sharding((s.a,)), s.type.shaped((count,))),
            side.given(Sharding((s.a, ())), s.type.shaped((count, 2 * count))),
            side.given(Sharding((s.a,)), s.type.shaped((2 * count,))),
        )
        for side in (left, right)
    )
    return (
        w.dot(y.dot(x.all_gather(0, s.a))).all_reduce(s.a),
        w2.dot(y2).reduce_scatter(0, s.a).dot(x2).all_reduce(s.a),
    )
