"""`shard_map`, loops and branches, whose bodies are grown from the same recipes."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from msgspec import structs

from shardcheck_generators import basics, growth
from shardcheck_generators.builder import Builder, Node
from shardcheck_generators.steps import collectives
from shardcheck_generators.steps.recipe import Recipe
from shardcheck_oracles import layout, ops
from shardcheck_oracles.data import Data, Stored
from shardcheck_oracles.mesh import Sharding
from shardcheck_oracles.program import Program
from shardcheck_oracles.tensor import TensorType

_MAX_DEPTH = 2
_COUNTER = TensorType("s32", ())


class ManualBuilder(Builder):
    """The body of a `shard_map`."""

    def __init__(self, parent: Builder, axes: tuple[str, ...]) -> None:
        super().__init__(parent.draft, parent)
        self.outer, self.axes = parent, axes
        self.mesh = parent.mesh.with_manual(axes)
        self.in_specs: list[Sharding] = []

    def enter(self, outer: Node, spec: Sharding) -> Node:
        self.captured.append(outer)
        self.in_specs.append(spec)
        shard = outer.type.shaped(layout.shard_shape(outer.shape, spec, self.mesh))
        return self.param(replace(outer, varying=outer.varying | _axes_of(spec)), shard)

    def fresh(
        self, type_: TensorType, data: Data | None = None, sharding: Sharding | None = None
    ) -> Node:
        """`type_` is that of one device's part, and `sharding` says how the parts differ."""
        axes = () if isinstance(data, Stored) else self.axes
        sharding = sharding and sharding.only(axes)
        spec = sharding or basics.sharding(self.choose, type_.rank, axes, density=0.85)
        pairs = zip(type_.shape, spec.counts(self.mesh), strict=True)
        whole = type_.shaped(size * count for size, count in pairs)
        placed_so = sharding or self.choose.chance(0.7)
        given = spec if placed_so and not self.outer.mesh.named("manual") else None
        return self.enter(self.outer.fresh(whole, data, given), spec)

    def exit_spec(self, node: Node, checked: bool) -> tuple[Node, Sharding]:
        choose = self.choose
        # Unchecked, a gradient divides by the size of each axis that a spec leaves out, and rounds.
        everywhere = self.linear and not checked
        needed = [a for a in self.axes if everywhere or a in node.varying or choose.chance(0.2)]
        if needed and (node.rank == 0 or (node.rank < 5 and choose.chance(0.15))):
            node = self.add(ops.Reshape((1, *node.shape)), node, sharding=False)
        return node, basics.sharding(choose, node.rank, needed, density=1)

    def may_check_vma(self) -> bool:
        is_outermost = not self.outer.mesh.named("manual")
        # Nested regions are cast to vary along every manual axis, which a batch's must not.
        if self.hidden and any(step.regions for step in self.steps):
            return False
        return is_outermost and self.varies_enough and _can_check_vma(self.program(()))

    def close(
        self, returns: Sequence[tuple[Node, Sharding]] = (), checked: bool | None = None
    ) -> list[Node]:
        typed = any(spec.unreduced or spec.reduced for _, spec in returns)
        if checked is None:
            checked = typed or (self.may_check_vma() and self.choose.chance(0.6))
        returns = returns or [self.exit_spec(node, checked) for node in self.unused()]
        nodes, specs = zip(*returns, strict=True)
        body = self.program(nodes)
        named = tuple(axis for axis in self.hidden if axis in self.mesh.named("auto"))
        silent = named if not self.outer.mesh.named("manual") and self.choose.chance(0.9) else ()
        # JAX has yet to let a body close over a value on explicit axes.
        may_close = not self.outer.explicit and not all(s.splitting for s in self.in_specs)
        closes = may_close and self.choose.chance(0.4)
        op = ops.ShardMap(silent + self.axes, tuple(self.in_specs), specs, checked, closes)
        like = [replace(node, varying=node.varying - set(self.axes)) for node in nodes]
        results = self.outer.add_many(
            op, *self.captured, regions=(body,), like=like, sharding=not typed
        )
        return [
            replace(result, sharding=spec) if typed else result
            for result, spec in zip(results, specs, strict=True)
        ]


def _axes_of(spec: Sharding) -> set[str]:
    return set(map(str, spec.splitting))


def _can_check_vma(body: Program) -> bool:
    """JAX has no such check for `axis_index_groups`, and wants casts within some ops."""
    return not any(
        isinstance(step.op, ops.ShardMap)
        or (isinstance(step.op, ops.AllReduce) and step.op.groups)
        or isinstance(step.op, ops.SelectAndScatter | ops.RandomBits)
        for step in body.walk()
    )


def manual_region(b: Builder, x: Node, *, partly: float = 0.35) -> ManualBuilder:
    choose, free = b.choose, b.free_axes
    axes = tuple(free)
    if len(free) > 1 and choose.chance(partly):
        chosen = choose.shuffled(free)[: choose.integer(1, len(free) - 1)]
        axes = tuple(axis for axis in free if axis in chosen)
    body = ManualBuilder(b, axes)
    own = x.sharding.only(axes) if x.sharding else None
    if own and own.divides(x.shape, b.mesh) and choose.chance(0.6):
        spec = structs.replace(own, reduced=())
    else:
        spec = basics.fitting_sharding(choose, x.shape, b.mesh, axes, density=0.9)
    body.pool.append(body.enter(x, spec))
    return body


def menu(b: Builder) -> growth.Menu:
    """Recipes for a nested region: inside `shard_map`, about half are collectives."""
    plain = growth.swarm(b.choose, growth.PLAIN + RECIPES)
    if not b.mesh.named("manual"):
        return plain
    boost = sum(r.weight for r in plain) / sum(r.weight for r in collectives.RECIPES)
    return [*plain, *(r._replace(weight=r.weight * boost) for r in collectives.RECIPES)]


def shard_map(b: Builder, x: Node) -> list[Node]:
    body = manual_region(b, x)
    growth.grow(body, menu(body), b.choose.integer(1, 3))
    return body.close()


def fitted(b: Builder, node: Node, like: Node) -> Node:
    """Cuts or pads any value into the type of a carry."""
    if node.type.dtype != like.type.dtype or not node.type.size:
        return like
    if node.rank != like.rank:
        if node.type.size == like.type.size:
            return b.add(ops.Reshape(like.shape), node)
        flat = b.add(ops.Reshape((node.type.size,)), node, sharding=False)
        flat = fitted(b, flat, replace(like, type=like.type.shaped((like.type.size,))))
        return b.add(ops.Reshape(like.shape), flat)
    if node.shape == like.shape:
        return node
    config = tuple((0, new - old, 0) for old, new in zip(node.shape, like.shape, strict=True))
    return b.add(ops.Pad(config), node, b.constant(node.type.dtype, 1))


def _next_carry(body: Builder, carry: Node) -> Node:
    body.pool.append(carry)
    growth.grow(body, menu(body), body.choose.integer(1, 2))
    alike = [node for node in body.pool if node.type.dtype == carry.type.dtype and node.exact]
    return fitted(body, alike[-1] if alike else carry, carry)


def _after_trips(b: Builder, before: Node, after: Node, trips: int) -> Node:
    """Extends one trip's growth over all of them."""
    ratio = min(max(after.scale / max(before.scale, 1), 1), 2.0**32)
    added = max(after.degree - before.degree, 0)
    grown = replace(
        after,
        scale=max(before.scale, 1) * ratio**trips,
        degree=before.degree + added * (2**trips - 1),
        varying=frozenset(b.mesh.named("manual")),
    )
    return b.summed(grown, 1)


def _with_params_of(model: Builder, build: Callable[[Builder], Sequence[Node]]) -> Program:
    """Another region of the same op, which takes the same parameters."""
    region = Builder(model.draft, model.parent)
    for node in model.params:
        region.param(node)
    return region.program(build(region))


def while_loop(b: Builder, x: Node) -> Node:
    trips = b.choose.weighted((2, 3, 1, 0), (4, 2, 1, 0.5))
    if b.choose.chance(0.5) and not b.mesh.named("manual"):
        counter = b.ranged(_COUNTER, trips, trips)
    else:
        counter = b.constant("s32", trips)
    body = Builder(b.draft, b)
    left, carry = body.param(counter), body.param(x)
    after = _next_carry(body, carry)
    left = body.add(ops.Binary("subtract"), left, body.constant("s32", 1))
    condition = _with_params_of(
        body,
        lambda region: [region.add(ops.Compare("gt"), region.params[0], region.constant("s32", 0))],
    )
    regions = (condition, body.program([left, after]))
    like = [counter, _after_trips(b, x, after, trips)]
    return b.add_many(ops.While(2), counter, x, *body.captured, regions=regions, like=like)[1]


def scan(b: Builder, x: Node) -> list[Node]:
    choose = b.choose
    trips = choose.pick((2, 3, 4, 1))
    rows = b.fresh(x.type.shaped((trips, *x.shape)))
    if b.explicit:  # JAX will not scan along an explicit axis.
        rows = b.reshard(rows, Sharding(((), *b.even_sharding(x.shape).dims)))
    body = Builder(b.draft, b)
    carry, row = body.param(x), body.param(rows, x.type)
    after = _next_carry(body, body.plus(carry, row))
    written = choose.pick(body.pool)
    op = ops.Scan(choose.chance(0.3), choose.pick((1, 1, 2)))
    like = [_after_trips(b, x, node, trips) for node in (after, written)]
    regions = (body.program([after, written]),)
    return b.add_many(op, x, rows, *body.captured, regions=regions, like=like)


def cond(b: Builder, x: Node) -> Node:
    choose = b.choose
    count = choose.integer(2, 3)
    taken = choose.below(count + 1)
    index = b.constant("s32", taken) if b.mesh.named("manual") else b.ranged(_COUNTER, taken, taken)
    branches, results, captured = [], [], list[Node]()
    for _ in range(count):
        body = Builder(b.draft, b)
        carry = body.param(x)
        for outer in captured:
            body.capture(outer)
        results.append(_next_carry(body, carry))
        branches.append(body)
        captured = body.captured
    for body in branches:
        for outer in captured[len(body.captured) :]:
            body.capture(outer)
    regions = tuple(body.program([result]) for body, result in zip(branches, results, strict=True))
    like = [_after_trips(b, x, results[min(taken, count - 1)], 1)]
    return b.add_many(ops.Switch(), index, x, *captured, regions=regions, like=like)[0]


def _shallow(b: Builder, x: Node) -> bool:
    return b.depth < _MAX_DEPTH and x.rank < 5


RECIPES: tuple[Recipe, ...] = (
    Recipe(
        shard_map,
        5,
        linear=True,
        continuous=True,
        when=lambda b, x: _shallow(b, x) and bool(b.free_axes),
    ),
    Recipe(while_loop, 0.8, when=_shallow),
    Recipe(scan, 0.8, basics.NUMBERS, linear=True, when=_shallow),
    Recipe(cond, 0.6, linear=True, when=_shallow),
)
