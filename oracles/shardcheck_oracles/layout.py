"""Which part of a value each device holds. Devices are given by their position in the mesh."""

import math
from functools import lru_cache

import numpy as np
from msgspec.structs import replace

from shardcheck_oracles.mesh import Axes, AxisRef, Mesh, Sharding
from shardcheck_oracles.tensor import Array, Ints

Window = tuple[slice, ...]


def _stride(mesh: Mesh, axis: AxisRef) -> int:
    span = mesh.span(axis)
    return math.prod(mesh.shape[mesh.names.index(span.name) :]) // (span.pre_size * span.size)


def _coordinates(mesh: Mesh, axis: AxisRef) -> Array:
    return np.arange(mesh.size) // _stride(mesh, axis) % mesh.span(axis).size


@lru_cache(maxsize=1024)
def indices(mesh: Mesh, axes: Axes) -> Ints:
    """Each position's index along `axes`, with the first axis major."""
    index = np.zeros(mesh.size, int)
    for axis in axes:
        index = index * mesh.span(axis).size + _coordinates(mesh, axis)
    return tuple(index.tolist())


@lru_cache(maxsize=1024)
def groups(mesh: Mesh, axes: Axes) -> tuple[Ints, ...]:
    """The sets of positions that differ only along `axes`, each in order of index."""
    origin = np.arange(mesh.size)
    for axis in axes:
        origin = origin - _coordinates(mesh, axis) * _stride(mesh, axis)
    order = np.lexsort((indices(mesh, axes), origin))
    return tuple(map(tuple, order.reshape(-1, mesh.extent(axes)).tolist()))


def first_replicas(sharding: Sharding, mesh: Mesh) -> Ints:
    """For each position, the first that holds the same shard."""
    first: dict[int, int] = {}
    shards = indices(mesh, sharding.splitting)
    return tuple(first.setdefault(shard, position) for position, shard in enumerate(shards))


def shard_shape(shape: Ints, sharding: Sharding, mesh: Mesh) -> Ints:
    return tuple(-(-size // n) for size, n in zip(shape, sharding.counts(mesh), strict=True))


def windows(shape: Ints, sharding: Sharding, mesh: Mesh) -> list[Window]:
    """The slice of a value that each position holds."""
    mesh = sharding.mesh or mesh
    per_dim = [
        [slice(index * size, (index + 1) * size) for index in indices(mesh, axes)]
        for size, axes in zip(shard_shape(shape, sharding, mesh), sharding.dims, strict=True)
    ]
    return list(zip(*per_dim, strict=True)) if per_dim else [()] * mesh.size


def describe_position(mesh: Mesh, position: int) -> str:
    return ", ".join(f"{name}={indices(mesh, (name,))[position]}" for name in mesh.names)


def evened(sharding: Sharding | None, shape: Ints, mesh: Mesh) -> Sharding:
    """As much of a sharding as an input or output of this shape can have."""
    if sharding is None or len(sharding.dims) != len(shape):
        return Sharding.replicated(len(shape))
    triples = zip(sharding.dims, shape, sharding.counts(mesh), strict=True)
    dims = tuple(axes if size % count == 0 else () for axes, size, count in triples)
    return replace(sharding, dims=dims, open_dims=(), priorities=())
