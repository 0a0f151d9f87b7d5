"""Training steps: loops within loops, of layers and gradients, under either style of sharding."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from shardcheck_generators import basics
from shardcheck_generators.builder import Builder, Draft, Node
from shardcheck_generators.choices import Choices
from shardcheck_generators.steps.linalg import contracted
from shardcheck_generators.steps.regions import ManualBuilder
from shardcheck_generators.steps.wrappers import derivative_of
from shardcheck_generators.suites.programs import finished
from shardcheck_generators.target import Target
from shardcheck_generators.training import gradients, layers
from shardcheck_generators.training.loops import Loop, stacked
from shardcheck_generators.training.scope import LoopScope, Scope, tokens
from shardcheck_generators.training.styles import Automatic, Manual, Style, small
from shardcheck_oracles import ops
from shardcheck_oracles.case import Case
from shardcheck_oracles.mesh import AxisKind, Sharding
from shardcheck_oracles.tensor import DType

Piece = Callable[[Scope], None]

_PIECES: dict[Piece, float] = {
    gradients.gradient: 5,
    layers.layer: 4,
    layers.gathers: 1.5,
    gradients.optimizer: 1,
}
_DTYPES: dict[DType, float] = {"f32": 8, "bf16": 2, "s32": 1.5, "f16": 0.5}
_MOST_DIFFERENTIATED_SIZE = 4
_MOST_DRAWS = 20

LEADS: dict[str, Piece] = {
    "accumulation": gradients.gradient,
    "layers": layers.layer,
    "pipeline": partial(layers.layer, chosen=layers.stage),
    "collective_matmul": partial(layers.layer, chosen=layers.collective_matmul),
    "gathers": layers.gathers,
    "optimizer": gradients.optimizer,
    "offloading": layers.offloading,
}
"""The piece that each topic's cases are sure to have."""
_DEPTHS = {"collective_matmul": (5, 3, 0), "offloading": (6, 1, 0)}
"""The odds of no loop around the lead, of one and of two. These bring loops of their own."""


def _builder(choose: Choices, target: Target) -> Builder:
    kinds: list[AxisKind] = ["explicit" if choose.chance(0.1) else "auto"]
    mesh = basics.mesh(choose, target, kinds, real_axes=choose.integer(1, 2))
    return Builder(
        Draft(choose, target, mesh, annotating=choose.pick((0, 0, 0, 0.15)), uneven=False)
    )


def _fill(scope: Scope, lead: Piece, depth: int) -> list[Node]:
    """The lead goes in the innermost loop, and other pieces anywhere."""
    choose = scope.choose

    def others() -> None:
        while choose.chance(0.12 if depth else 0.22):
            choose.weighted(list(_PIECES), list(_PIECES.values()))(scope)

    others()
    if depth:
        _fill(LoopScope(scope), lead, depth - 1)
    else:
        lead(scope)
    others()
    return scope.finish()


def _step(topic: str, b: Builder, dtype: DType) -> list[Node]:
    depth = b.choose.weighted((0, 1, 2), _DEPTHS.get(topic, (2, 7, 1.5)))
    if not b.choose.chance(0.85 if b.explicit else 0.5):
        top = Scope(b, Automatic(b, dtype))
        return _fill(top, LEADS[topic], depth) or [top.activation()]
    style, body = Manual(b, dtype), ManualBuilder(b, b.mesh.names)
    body.varies_enough = False
    top = Scope(body, style)
    results = _fill(top, LEADS[topic], depth) or [top.activation()]
    # Each device's result is judged by itself, so nothing need be known to be replicated.
    everywhere = [replace(node, varying=frozenset(b.mesh.names)) for node in results]
    return body.close([body.exit_spec(node, checked=False) for node in everywhere])


def step(topic: str, choose: Choices, target: Target) -> Case:
    """A step whose sums a narrow type cannot hold is drawn again, in float32."""
    usable = {dtype: odds for dtype, odds in _DTYPES.items() if dtype in target.dtypes} or _DTYPES
    dtype = choose.weighted(list(usable), list(usable.values()))
    for _ in range(_MOST_DRAWS):
        b = _builder(choose, target)
        results = _step(topic, b, dtype)
        if b.draft.bound >= 2:
            break
        dtype = "f32"
    b.draft.bound = min(b.draft.bound, 64)
    return finished(b, "training", topic, results)


def _forward(style: Style, is_stacked: bool, b: Builder, weights: Node) -> Node:
    """A scan that is affine in the weights: one for all microbatches, or one for each layer."""
    choose, results = b.choose, list[Node]()
    loop = Loop(b, weights.shape[0] if is_stacked else choose.integer(2, 3))
    w = loop.scanned(weights) if is_stacked else loop.capture(weights)
    by_lookup = choose.chance(0.4)
    if by_lookup:
        x = tokens(Scope(loop, style), style.type("batch").shape[0], w.shape[0])
    else:
        x = style.given(loop, "batch", "features", data=small(b, "f32"))

    def layer(body: Builder, _: Style, weight: Node) -> Node:
        weight = style.gathered(body, weight, "stored_features", "hidden")
        given = x if body is loop else body.capture(x)
        if by_lookup:
            return gradients.looked_up(body, weight, given)
        return contracted(body, given, weight, ((1,), (0,)), sharding=False)

    y = (layers.rematerialized(layer) if choose.chance(0.5) else layer)(loop, style, w)
    if choose.chance(0.4):
        y = gradients.scaled(Scope(loop, style), y)
    if choose.chance(0.4):
        loop.stack(y, results.append)
    else:
        total = loop.carry(b.constant("f32", 0, y.shape), results.append, b.summed(y, loop.trips))
        loop.update(total, loop.add(ops.Binary("add"), total, y, sharding=False))
    loop.close()
    return results[0]


def backward(choose: Choices, target: Target) -> Case:
    """JAX's own backward pass of a scan."""
    b = _builder(choose, target)
    style, is_stacked = Automatic(b, "f32", longest=_MOST_DIFFERENTIATED_SIZE), choose.chance(0.5)
    type_, sharding = style.type("features", "hidden"), style.sharding("stored_features", "hidden")
    if is_stacked:
        type_, sharding = type_.shaped((choose.integer(2, 3), *type_.shape)), stacked(sharding)
    weights = b.fresh(type_, sharding=sharding)
    forward = partial(_forward, style, is_stacked)
    gradient = derivative_of(b, weights, forward, reverse=True, squared=choose.chance(0.25))
    output = sharding if choose.chance(0.7) else Sharding.replicated(type_.rank)
    return b.case("training", "backward", [gradient], lambda _: output)
