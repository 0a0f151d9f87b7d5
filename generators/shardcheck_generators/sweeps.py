"""Collectives over many message sizes, since a library changes its algorithm with the size."""

from collections.abc import Iterator

from msgspec.structs import replace

from shardcheck_generators import basics
from shardcheck_oracles import ops
from shardcheck_oracles.case import Case, Input
from shardcheck_oracles.mesh import Axis, Mesh, Sharding
from shardcheck_oracles.program import Program, Step
from shardcheck_oracles.tensor import DType, Ints, TensorType

_LARGEST_BYTES = {2: 64 << 20, 4: 4 << 20, 8: 1 << 20}
"""On each device. The oracle holds all devices' data several times over."""
_TILE_SHAPES = ((7, 127), (8, 128), (9, 129), (31, 33), (32, 32), (33, 31), (1, 1025))
_REPEATS = 25
_X = ("x",)


def _collectives(devices: int) -> list[ops.AnyCollective]:
    ring = tuple((index, (index + 1) % devices) for index in range(devices))
    return [
        ops.AllReduce(_X, None, "add"),
        ops.AllGather(_X, None, 0, tiled=True),
        ops.ReduceScatter(_X, None, 0, tiled=True),
        ops.AllToAll(_X, None, 0, 0, tiled=True),
        ops.CollectivePermute(_X, None, ring),
    ]


def _case(op: ops.AnyCollective, devices: int, dtype: DType, message: Ints) -> Case:
    """`message` is the shape that one device sends to one other."""
    parts = devices if isinstance(op, ops.ReduceScatter | ops.AllToAll) else 1
    type_ = TensorType(dtype, (message[0] * parts * devices, *message[1:]))
    split = Sharding.replicated(len(message)).with_dim(0, _X)
    given = Input(type_, basics.data(message[0], dtype, type_.traits.capacity / devices), split)
    body = Program((2,), (Step((3,), op, (2,)),), (3,))
    mapped = Step((1,), ops.ShardMap(_X, (split,), (split,), False), (0,), regions=(body,))
    mesh = Mesh.over([Axis("x", devices)])
    return Case(
        "collectives", f"sweep_{op.name}", mesh, (given,), Program((0,), (mapped,), (1,)), (split,)
    )


def cases(devices: int) -> Iterator[Case]:
    for op in _collectives(devices):
        whole = 1 if isinstance(op, ops.AllReduce | ops.CollectivePermute) else devices
        largest = _LARGEST_BYTES[devices] // 4 // whole
        for power in range(0, largest.bit_length() - 1, 3):
            yield _case(op, devices, "f32", (2**power + power % 2,))
        yield _case(op, devices, "f32", (largest,))
        for index, shape in enumerate(_TILE_SHAPES):
            dtypes: tuple[DType, ...] = ("bf16", "s32", "f32", "s8")
            yield _case(op, devices, dtypes[index % len(dtypes)], shape)
        for size in (3, 4099):
            yield replace(_case(op, devices, "s32", (size,)), repeats=_REPEATS)
