"""Putting arrays on meshes, and moving them between shardings, meshes and device orders."""

import math

from msgspec.structs import replace

from shardcheck_generators import basics
from shardcheck_generators.choices import Choices
from shardcheck_generators.target import Target
from shardcheck_oracles import ops
from shardcheck_oracles.case import Case, Input, Placement
from shardcheck_oracles.mesh import Mesh, Sharding
from shardcheck_oracles.ops.shape import Via
from shardcheck_oracles.program import Program, Step
from shardcheck_oracles.tensor import EXOTIC_DTYPES, TensorType


def _chain(
    choose: Choices,
    target: Target,
    topic: str,
    shardings: list[Sharding],
    mesh: Mesh,
    moves: list[ops.Reshard],
    placement: Placement = "device_put",
) -> Case:
    """Moves one input through these shardings, and judges every array that is still alive."""
    if target.compiles_only and all(move.via == "device_put" for move in moves):
        last = shardings[-1]
        elsewhere = basics.sharding(choose, len(last.dims), (last.mesh or mesh).names)
        moves = [*moves, ops.Reshard("jit")]
        shardings = [*shardings, replace(elsewhere, mesh=last.mesh)]
    counts = tuple(
        math.lcm(*each) for each in zip(*(s.counts(mesh) for s in shardings), strict=True)
    )
    sums = any(sharding.unreduced for sharding in shardings)
    dtype = basics.dtype(choose, target, basics.NUMBERS if sums else basics.ANY_KIND)
    type_ = TensorType(
        "f32" if sums and dtype in EXOTIC_DTYPES else dtype, basics.shape(choose, counts)
    )
    terms = mesh.extent(shardings[0].unreduced)
    # The magnitude of a complex number counts both of its parts.
    bound = (
        type_.traits.capacity / terms / (2 if terms > 1 and type_.traits.kind == "complex" else 1)
    )
    specials = not sums and choose.chance(0.5)
    data = basics.data(basics.seed(choose), type_.dtype, bound, specials=specials)
    steps = tuple(
        Step((index + 1,), move, (index,), (sharding,))
        for index, (move, sharding) in enumerate(zip(moves, shardings[1:], strict=True))
    )
    alive = [i for i in range(len(shardings)) if i == len(moves) or not moves[i].donate]
    return Case(
        "placement",
        topic,
        mesh,
        (Input(type_, data, shardings[0], placement),),
        Program((0,), steps, tuple(alive)),
        tuple(shardings[index] for index in alive),
        "stepwise",
    )


def _start(choose: Choices, target: Target, count: int) -> tuple[Mesh, list[Sharding]]:
    mesh, rank = basics.mesh(choose, target, basics.axis_kinds(choose)), basics.rank(choose)
    return mesh, [basics.sharding(choose, rank, mesh.names) for _ in range(count)]


def _via(choose: Choices) -> Via:
    return "jit" if choose.chance(0.5) else "device_put"


def put(choose: Choices, target: Target) -> Case:
    mesh, shardings = _start(choose, target, 1)
    return _chain(choose, target, "put", shardings, mesh, [])


def assemble(choose: Choices, target: Target) -> Case:
    mesh, shardings = _start(choose, target, 1)
    placement: Placement = "shards" if choose.chance(0.6) else "callback"
    return _chain(choose, target, "assemble", shardings, mesh, [], placement)


def reshard(choose: Choices, target: Target) -> Case:
    mesh, shardings = _start(choose, target, choose.integer(2, 3))
    moves = [ops.Reshard(_via(choose)) for _ in shardings[1:]]
    return _chain(choose, target, "reshard", shardings, mesh, moves)


def _elsewhere(choose: Choices, target: Target, mesh: Mesh, rank: int, via: Via) -> Sharding:
    """A sharding on another mesh. One `jit` can change the axes, but not the devices."""
    if choose.chance(0.4) and via == "device_put":
        other = Mesh(mesh.axes, basics.reordered(choose, target, mesh.devices[::-1]))
    else:
        other = basics.mesh(choose, target, [mesh.axes[0].kind])
        if via == "jit":
            sizes = basics.factorization(choose, mesh.size, len(other.axes))
            pairs = zip(other.axes, sizes, strict=True)
            other = Mesh(tuple(replace(a, size=size) for a, size in pairs), mesh.devices)
    if target.mesh_shapes and other.shape not in target.mesh_shapes:
        other = mesh
    return replace(basics.sharding(choose, rank, other.names), mesh=other)


def remesh(choose: Choices, target: Target) -> Case:
    mesh, (start,) = _start(choose, target, 1)
    via = "device_put" if mesh.named("explicit") else _via(choose)
    shardings = [start, _elsewhere(choose, target, mesh, len(start.dims), via)]
    return _chain(choose, target, "remesh", shardings, mesh, [ops.Reshard(via)])


def donate(choose: Choices, target: Target) -> Case:
    mesh, shardings = _start(choose, target, 2)
    shardings.append(shardings[-1] if choose.chance(0.5) else shardings[0])
    # A `jit` makes a copy, so donating its result must leave the input as it was.
    moves = [ops.Reshard("jit", choose.chance(0.3)), ops.Reshard(_via(choose), donate=True)]
    return _chain(choose, target, "donate", shardings, mesh, moves)


def unreduced(choose: Choices, target: Target) -> Case:
    """From and to shardings with `unreduced` and `reduced` axes."""
    mesh, rank = basics.mesh(choose, target, ["explicit"]), basics.rank(choose)
    pending = choose.some(mesh.names)
    rest = [name for name in mesh.names if name not in pending]
    start = replace(basics.sharding(choose, rank, rest), unreduced=mesh.ordered(pending))
    end = basics.sharding(choose, rank, mesh.names, density=0.6)
    spare = [name for name in mesh.names if name not in end.splitting]
    if choose.chance(0.3):
        end = replace(end, reduced=choose.subset(spare, 0.7))
    elif choose.chance(0.3):
        end = replace(end, unreduced=choose.subset([a for a in spare if a in pending]))
    return _chain(choose, target, "unreduced", [start, end], mesh, [ops.Reshard()], "shards")
