"""Builds well-typed programs step by step, and finds data for which they are exact."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from msgspec import structs

from shardcheck_generators import basics
from shardcheck_generators.choices import Choices
from shardcheck_generators.target import Target
from shardcheck_oracles import ops
from shardcheck_oracles.case import Case, Input
from shardcheck_oracles.data import Data, Scattered, Stored
from shardcheck_oracles.infer import step_types
from shardcheck_oracles.mesh import Mesh, Sharding
from shardcheck_oracles.program import Program, Step
from shardcheck_oracles.tensor import NUMPY, DType, Ints, TensorType

_SMALLEST_BOUND = 2
_FRACTION_BITS = 4


@dataclass(frozen=True)
class Node:
    """A value, and what is known of it: its magnitude is at most `scale * bound ** degree`."""

    number: int
    type: TensorType
    scale: float = 1
    degree: int = 1
    exact: bool = True
    varying: frozenset[str] = frozenset()
    """The manual axes along which JAX does not know it to be the same."""
    sharding: Sharding | None = None

    @property
    def shape(self) -> Ints:
        return self.type.shape

    @property
    def rank(self) -> int:
        return self.type.rank


@dataclass
class Draft:
    """What all the regions of one case share."""

    choose: Choices
    target: Target
    mesh: Mesh
    annotating: float = 0.4
    """The chance that a step gets a sharding of its own."""
    uneven: bool = True
    specials: bool = False
    fractions: bool = False
    """Whether floats are small and seldom tie, as a nonlinear derivative needs."""
    bound: float = math.inf
    """The largest input magnitude that keeps every step so far exact."""
    inputs: dict[int, Input] = field(default_factory=dict)
    unbounded: dict[int, int] = field(default_factory=dict)
    """The seed of each input whose data waits for the final bound."""
    values: int = 0

    def number(self) -> int:
        self.values += 1
        return self.values - 1

    def keep_exact(self, node: Node) -> None:
        if node.exact and node.degree and node.type.dtype != "bool":
            room = min(node.type.traits.capacity, 2**60) / max(node.scale, 1)
            self.bound = min(self.bound, room ** (1 / node.degree))


class Builder:
    """One region. What it needs from outside, it asks its parent for and takes as a parameter."""

    def __init__(self, draft: Draft, parent: Builder | None = None) -> None:
        self.draft, self.parent, self.choose = draft, parent, draft.choose
        self.mesh: Mesh = parent.mesh if parent else draft.mesh
        self.linear: bool = parent.linear if parent else False
        """Whether steps must be linear, as they must under a derivative that is to be exact."""
        self.nonlinear: bool = parent.nonlinear if parent else False
        """Whether they are under any other derivative."""
        self.forward_mode: bool = parent.forward_mode if parent else False
        self.depth: int = parent.depth + 1 if parent else 0
        self.hidden: tuple[str, ...] = parent.hidden if parent else ()
        """Axes that split a `vmap`'s batch, and that its body must not shard anything along."""
        self.params: list[Node] = []
        self.captured: list[Node] = []
        self.steps: list[Step] = []
        self.varies_enough = True
        """Whether each collective's operand varies along its axes, as `check_vma` demands."""
        self.pool: list[Node] = []
        """The values that later steps may use."""

    @property
    def free_axes(self) -> list[str]:
        return [
            axis.name
            for axis in self.mesh.axes
            if axis.kind != "manual" and axis.name not in self.hidden
        ]

    @property
    def differentiated(self) -> bool:
        return self.linear or self.nonlinear

    @property
    def explicit(self) -> bool:
        return bool(self.mesh.named("explicit"))

    def param(self, like: Node, type_: TensorType | None = None) -> Node:
        node = replace(like, number=self.draft.number(), type=type_ or like.type, sharding=None)
        self.params.append(node)
        return node

    def capture(self, outer: Node) -> Node:
        self.captured.append(outer)
        return self.param(outer)

    def fresh(
        self, type_: TensorType, data: Data | None = None, sharding: Sharding | None = None
    ) -> Node:
        """A new input. Without `data` it gets the largest values that keep the case exact."""
        if self.hidden and not sharding:
            sharding = self.even_sharding(type_.shape)
        if self.parent:
            return self.capture(self.parent.fresh(type_, data, sharding))
        draft = self.draft
        if sharding is None or not sharding.divides(type_.shape, self.mesh):
            sharding = self.even_sharding(type_.shape)
        node = Node(draft.number(), type_, sharding=sharding)
        if data is None:
            draft.unbounded[node.number] = basics.seed(self.choose)
            draft.keep_exact(node)
        else:
            largest = max(-data.low, data.high) if isinstance(data, Scattered) else 64
            node = replace(node, scale=largest, degree=0)
        draft.inputs[node.number] = Input(type_, data or Stored(b""), sharding)
        self.params.append(node)
        return node

    def ranged(
        self, type_: TensorType, low: int, high: int, sharding: Sharding | None = None
    ) -> Node:
        kind = type_.traits
        low, high = int(max(low, kind.lowest)), int(min(high, kind.highest))
        return self.fresh(
            type_, Scattered(basics.seed(self.choose), min(low, high), high), sharding
        )

    def constant(self, dtype: DType, value: float, shape: Ints = ()) -> Node:
        op = ops.Constant(TensorType(dtype, shape), Stored.of(np.array(value).astype(NUMPY[dtype])))
        return replace(self.add(op, sharding=False), scale=abs(value), degree=0)

    def operand(self, type_: TensorType) -> Node:
        """An earlier value of this type, or a new input."""
        twins = [node for node in self.pool if node.type == type_ and node.exact]
        if twins and self.choose.chance(0.6):
            return self.choose.pick(twins)
        node = self.fresh(type_)
        if self.choose.chance(self.draft.annotating / 2):
            return self.reshard(node, self.any_sharding(type_.shape))
        return node

    def even_sharding(self, shape: Ints) -> Sharding:
        return basics.fitting_sharding(self.choose, shape, self.mesh, self.free_axes)

    def any_sharding(self, shape: Ints) -> Sharding:
        """JAX lets automatic axes split an intermediate unevenly."""
        allowed = self.draft.uneven and self.choose.chance(0.6)
        uneven = self.mesh.named("auto") if allowed else ()
        return basics.fitting_sharding(self.choose, shape, self.mesh, self.free_axes, uneven=uneven)

    def reshard(self, node: Node, sharding: Sharding) -> Node:
        return self.add(ops.Reshard(), node, sharding=sharding) if self.free_axes else node

    def add_many(
        self,
        op: ops.AnyOp,
        *operands: Node,
        sharding: Sharding | bool = True,
        regions: tuple[Program, ...] = (),
        like: Sequence[Node] = (),
    ) -> list[Node]:
        """Adds a step. `sharding` may be given, forbidden, or left to chance.

        Its results are taken to be no larger than its operands, or to be `like` other nodes.
        """
        step = Step((), op, tuple(node.number for node in operands), regions=regions)
        types = step_types(step, [node.type for node in operands], self.mesh)
        shardings = [self._annotation(type_, sharding) for type_ in types]
        data = operands[: op.carried] if isinstance(op, ops.base.Movement) else operands
        varying = frozenset[str]().union(*(node.varying for node in operands))
        if isinstance(op, ops.Collective) and operands and not varying >= set(op.axes):
            self._varies_too_little()
        joined = Node(
            0,
            types[0],
            max((node.scale for node in data), default=1),
            max((node.degree for node in data), default=0),
            all(node.exact for node in operands),
            varying,
        )
        nodes = [
            replace(model, number=self.draft.number(), type=type_, sharding=annotation)
            for model, type_, annotation in zip(
                like or [joined] * len(types), types, shardings, strict=True
            )
        ]
        annotations = tuple(shardings) if any(shardings) else ()
        results = tuple(node.number for node in nodes)
        self.steps.append(structs.replace(step, results=results, shardings=annotations))
        return nodes

    def _varies_too_little(self) -> None:
        self.varies_enough = False
        if self.parent:
            self.parent._varies_too_little()

    def _annotation(self, type_: TensorType, sharding: Sharding | bool) -> Sharding | None:
        if not self.free_axes or sharding is False:
            return None
        if sharding is not True:
            return sharding
        wanted = type_.rank and self.choose.chance(self.draft.annotating)
        return self.any_sharding(type_.shape) if wanted else None

    def add(self, op: ops.AnyOp, *operands: Node, sharding: Sharding | bool = True) -> Node:
        return self.add_many(op, *operands, sharding=sharding)[0]

    def summed(self, node: Node, terms: float) -> Node:
        """Notes that each element of a result is a sum of this many terms."""
        node = replace(node, scale=node.scale * max(terms, 1))
        self.draft.keep_exact(node)
        return node

    def multiplied(self, node: Node, lhs: Node, rhs: Node, terms: int = 1) -> Node:
        product = replace(node, scale=lhs.scale * rhs.scale, degree=lhs.degree + rhs.degree)
        return self.summed(product, terms * (2 if node.type.traits.kind == "complex" else 1))

    def rounded(self, node: Node) -> Node:
        return replace(node, exact=False)

    def plus(self, lhs: Node, rhs: Node, *, sharding: Sharding | bool = True) -> Node:
        return self.summed(self.add(ops.Binary("add"), lhs, rhs, sharding=sharding), 2)

    def program(self, returns: Iterable[Node]) -> Program:
        numbers = tuple(node.number for node in returns)
        return Program(tuple(node.number for node in self.params), tuple(self.steps), numbers)

    def unused(self) -> list[Node]:
        used = {operand for step in self.steps for operand in step.operands}
        params = {node.number for node in self.params}
        return [node for node in self.pool if node.number not in used | params] or self.pool[-1:]

    def case(
        self,
        suite: str,
        topic: str,
        returns: Sequence[Node],
        output: Callable[[Node], Sharding] | None = None,
    ) -> Case:
        draft = self.draft
        bound = max(draft.bound, _SMALLEST_BOUND)
        inputs = []
        for number, given in draft.inputs.items():
            if number in draft.unbounded:
                seed = draft.unbounded[number]
                data = basics.data(seed, given.type.dtype, bound, specials=draft.specials)
                if draft.fractions and given.type.traits.bits >= 32 and given.type.traits.rounds:
                    reach = _SMALLEST_BOUND << _FRACTION_BITS
                    data = Scattered(seed, -reach, reach, fraction_bits=_FRACTION_BITS)
                inputs.append(structs.replace(given, data=data))
            else:
                inputs.append(given)
        outputs = tuple(map(output or self._output_sharding, returns))
        return Case(suite, topic, draft.mesh, tuple(inputs), self.program(returns), outputs)

    def _output_sharding(self, node: Node) -> Sharding:
        own = node.sharding
        if own and (own.unreduced or own.reduced):
            return own
        if own and own.divides(node.shape, self.mesh) and self.choose.chance(0.3):
            return own
        return self.even_sharding(node.shape)


def first_input(
    builder: Builder,
    dtype: DType,
    *,
    least_rank: int = 0,
    most_rank: int = 5,
    limit: int = 400,
    edges: bool = False,
) -> Node:
    """An input whose shape is drawn to suit its sharding."""
    choose, mesh = builder.choose, builder.mesh
    rank = basics.rank(choose, least=least_rank, most=most_rank)
    sharding = basics.sharding(choose, rank, builder.free_axes)
    shape = basics.shape(choose, sharding.counts(mesh), limit=limit, edges=edges)
    node = builder.fresh(TensorType(dtype, shape), sharding=sharding)
    builder.pool.append(node)
    return node
