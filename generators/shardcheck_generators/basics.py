"""Meshes, shapes, shardings, element types and data."""

import math
from collections.abc import Sequence
from functools import cache

from shardcheck_generators.choices import Choices
from shardcheck_generators.target import Target
from shardcheck_oracles.data import Scattered
from shardcheck_oracles.mesh import Axes, Axis, AxisKind, Mesh, Sharding
from shardcheck_oracles.tensor import DType, Ints, Kind, traits

AXIS_NAMES = ("x", "y", "z", "w")
TILE_EDGES = (7, 8, 9, 31, 32, 33, 127, 128, 129)
NUMBERS: tuple[Kind, ...] = ("float", "signed", "unsigned", "complex")
ANY_KIND: tuple[Kind, ...] = (*NUMBERS, "bool")
_DTYPE_WEIGHTS: dict[DType, int] = {"f32": 8, "s32": 5, "bf16": 4, "f16": 2}
SMALL_MESH = 16


@cache
def divisors(number: int) -> Ints:
    return tuple(divisor for divisor in range(1, number + 1) if number % divisor == 0)


def factorization(choose: Choices, number: int, parts: int) -> Ints:
    """Splits a number into this many factors, avoiding 1 where it can."""
    factors = []
    for _ in range(parts - 1):
        factors.append(choose.pick(divisors(number)[1:-1] or [1]))
        number //= factors[-1]
    return choose.shuffled([number, *factors])


def prime_factors(number: int) -> list[int]:
    smallest = next((d for d in range(2, math.isqrt(number) + 1) if number % d == 0), number)
    return [smallest, *prime_factors(number // smallest)] if number > 1 else []


def mesh_shape(choose: Choices, target: Target, *, real_axes: int = 1) -> Ints:
    """Has `real_axes` axes larger than 1 if the target allows it."""
    if target.mesh_shapes:
        rich = [shape for shape in target.mesh_shapes if sum(n > 1 for n in shape) >= real_axes]
        return choose.pick(rich or target.mesh_shapes)
    least = 2 if target.devices <= SMALL_MESH else target.devices // 2
    least = target.devices if target.all_devices else least
    counts = [n for n in range(least, target.devices + 1) if len(prime_factors(n)) >= real_axes]
    counts = counts or [target.devices]
    # Counts with many factors make more kinds of mesh.
    count = choose.weighted(counts, [len(divisors(n)) ** 2 for n in counts])
    most = max(1, min(len(prime_factors(count)), len(AXIS_NAMES)))
    sizes = [1] * choose.integer(min(real_axes, most), most)
    for index, factor in enumerate(choose.shuffled(prime_factors(count))):
        sizes[index if index < len(sizes) else choose.below(len(sizes))] *= factor
    while len(sizes) < len(AXIS_NAMES) and choose.chance(0.15):
        sizes.insert(choose.below(len(sizes) + 1), 1)
    return tuple(sizes)


def mesh(choose: Choices, target: Target, kinds: Sequence[AxisKind], *, real_axes: int = 1) -> Mesh:
    if target.fixed_mesh:
        return target.fixed_mesh
    shape = mesh_shape(choose, target, real_axes=real_axes)
    devices = device_order(choose, target, math.prod(shape))
    axes = (
        Axis(name, size, choose.pick(kinds)) for name, size in zip(AXIS_NAMES, shape, strict=False)
    )
    return Mesh(tuple(axes), devices)


def device_order(choose: Choices, target: Target, count: int) -> Ints:
    if target.devices <= SMALL_MESH and choose.chance(0.3):
        return reordered(choose, target, tuple(range(target.devices)))[:count]
    return tuple(range(count))


def reordered(choose: Choices, target: Target, devices: Ints) -> Ints:
    """Any order, or else always the same one, which is neither a rotation nor a reversal."""
    if target.few_device_orders:
        return devices[1::2] + devices[::2][::-1]
    return choose.shuffled(devices)


def axis_kinds(choose: Choices) -> tuple[AxisKind, ...]:
    options: list[tuple[AxisKind, ...]] = [("auto",), ("explicit",), ("auto", "explicit")]
    return choose.weighted(options, [6, 3, 1])


def dtype(choose: Choices, target: Target, kinds: Sequence[Kind] = ANY_KIND) -> DType:
    options = [name for name in target.dtypes if traits(name).kind in kinds] or ["f32"]
    return choose.weighted(options, [_DTYPE_WEIGHTS.get(name, 1) for name in options])


def sharding(choose: Choices, rank: int, axes: Sequence[str], *, density: float = 0.75) -> Sharding:
    """Any sharding over these axes, whatever the sizes."""
    dims: list[Axes] = [()] * rank
    for axis in choose.shuffled(axes) if rank else ():
        if choose.chance(density):
            dims[choose.below(rank)] += (axis,)
    return Sharding(tuple(dims))


def fitting_sharding(
    choose: Choices,
    shape: Ints,
    on: Mesh,
    axes: Sequence[str],
    *,
    uneven: Sequence[str] = (),
    density: float = 0.8,
) -> Sharding:
    """A sharding in which only the axes in `uneven` may fail to divide the shape."""
    dims: list[Axes] = [()] * len(shape)
    for axis in choose.shuffled(axes):
        room = [
            dim
            for dim, size in enumerate(shape)
            if axis in uneven or size % on.extent((*dims[dim], axis)) == 0
        ]
        if room and choose.chance(density):
            dims[choose.pick(room)] += (axis,)
    return Sharding(tuple(dims))


def shape(choose: Choices, counts: Ints, *, limit: int = 2048, edges: bool = True) -> Ints:
    """A shape that these shard counts divide. With `edges`, empty and tile-sized shards too."""
    sizes = [
        choose.weighted((1, 2, 3, 4, 5, 6), (6, 4, 2, 1, 1, 1) if count > 1 else (2, 3, 3, 2, 1, 1))
        for count in counts
    ]
    while math.prod(sizes) * math.prod(counts) > limit and max(sizes, default=1) > 1:
        sizes[sizes.index(max(sizes))] -= 1
    if edges and sizes and choose.chance(0.12):
        sizes[choose.below(len(sizes))] = choose.pick(TILE_EDGES)
    if edges and sizes and choose.chance(0.03):
        sizes[choose.below(len(sizes))] = 0
    return tuple(size * count for size, count in zip(sizes, counts, strict=True))


def rank(choose: Choices, *, least: int = 0, most: int = 5) -> int:
    ranks = range(least, most + 1)
    return choose.weighted(ranks, [(1, 7, 9, 4, 1, 0.5)[rank] for rank in ranks])


def seed(choose: Choices) -> int:
    return choose.below(1 << 16)


def data(seed: int, of: DType, bound: float, *, specials: bool = False) -> Scattered:
    """Integers of mixed sign, up to `bound` or as large as the type holds exactly."""
    kind = traits(of)
    high = max(1, int(min(bound, kind.capacity, 2**61)))
    return Scattered(seed, 0 if kind.lowest == 0 else -high, high, specials)
