"""Finds one mesh on which all of a module's annotations can be written."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, partial

from msgspec.structs import replace

from shardcheck_generators.basics import prime_factors
from shardcheck_oracles import layout, ops
from shardcheck_oracles.case import Case
from shardcheck_oracles.mesh import Axes, Axis, Mesh, Sharding
from shardcheck_oracles.program import Program, Step
from shardcheck_oracles.rewrite import map_shardings, map_steps
from shardcheck_oracles.tensor import Ints, require

_ORDERS_TRIED = 6


def _prime_mesh(sizes: Iterable[int], devices: Ints) -> Mesh:
    primes = [prime for size in sizes for prime in prime_factors(size)] or [1]
    return Mesh(tuple(Axis(chr(ord("a") + i), size) for i, size in enumerate(primes)), devices)


def _has_own_names(mesh: Mesh) -> bool:
    """A tiled sharding has only numbers for its axes."""
    return mesh.size > 1 and not any(name.isdigit() for name in mesh.names)


def _without_unit_axes(mesh: Mesh) -> Mesh:
    return Mesh(tuple(axis for axis in mesh.axes if axis.size > 1), mesh.devices)


def _axes_for(mesh: Mesh, own: Mesh, axes: Axes) -> Axes | None:
    """The axes of `mesh` that number the devices as `axes` do on their own mesh."""
    if own.extent(axes) == 1:
        return ()
    if own.size != mesh.size:
        return None
    by_device = dict(zip(own.devices, layout.indices(own, axes), strict=True))
    wanted = tuple(by_device[device] for device in mesh.devices)
    steps = {name: wanted[math.prod(mesh.shape[i + 1 :])] for i, name in enumerate(mesh.names)}
    found = tuple(sorted((name for name in steps if steps[name]), key=lambda name: -steps[name]))
    return found if layout.indices(mesh, found) == wanted else None


def expressed(mesh: Mesh, sharding: Sharding) -> Sharding | None:
    if sharding.mesh is None:
        return sharding
    found = [_axes_for(mesh, sharding.mesh, axes) for axes in (sharding.unreduced, *sharding.dims)]
    unreduced, *dims = (axes or () for axes in found)
    return None if None in found else Sharding(tuple(dims), unreduced)


def common_mesh(shardings: Iterable[Sharding], declared: Iterable[Mesh] = ()) -> Mesh:
    """The mesh that fits the most: the module's own, or else one of prime axes."""
    uses = Counter(each for each in shardings if each.mesh)
    meshes = Counter(each.mesh for each in uses.elements() if each.mesh)
    count = max((mesh.size for mesh in meshes), default=1)
    own = [mesh for mesh, _ in meshes.most_common() if mesh.size == count][:_ORDERS_TRIED]
    in_order = tuple(range(count))
    named = (mesh for mesh in (*own, *declared) if mesh.size == count and _has_own_names(mesh))
    candidates = list(map(_without_unit_axes, named))
    candidates += [_prime_mesh(mesh.shape[::way], in_order) for mesh in own for way in (1, -1)]
    candidates += [_prime_mesh(mesh.shape, mesh.devices) for mesh in own]

    def score(mesh: Mesh) -> int:
        return sum(n for sharding, n in uses.items() if expressed(mesh, sharding))

    return max(dict.fromkeys(candidates), key=score, default=_prime_mesh([1], (0,)))


def _localized(op: ops.AnyCollective, mesh: Mesh, manual: tuple[str, ...]) -> ops.AnyCollective:
    """Turns device ids into indices along the manual axes."""
    index = dict(zip(mesh.devices, layout.indices(mesh, manual), strict=True))
    if isinstance(op, ops.CollectivePermute):
        pairs = dict.fromkeys((index[source], index[target]) for source, target in op.pairs)
        return replace(op, axes=manual, pairs=tuple(pairs))
    if isinstance(op, ops.AxisIndex):
        require(manual == mesh.names, "partition-id in a region that is only partly manual")
        return replace(op, axes=manual)
    listed = op.groups if op.groups and sum(map(len, op.groups)) == mesh.size else (mesh.devices,)
    groups = tuple(dict.fromkeys(tuple(dict.fromkeys(index[d] for d in group)) for group in listed))
    whole = groups == (tuple(range(mesh.extent(manual))),)
    return replace(op, axes=manual, groups=None if whole else groups)


def on_mesh(
    program: Program, mesh: Mesh, manual: Mapping[int, Sharding | None]
) -> tuple[Program, list[str]]:
    """Rewrites the annotations. Also gives the steps that lost one, since it did not fit."""
    express, lost = cache(partial(expressed, mesh)), []

    def required(sharding: Sharding, axes: Sequence[str]) -> Sharding:
        found = express(sharding)
        require(found, f"a manual region's sharding does not fit the mesh {mesh}")
        assert found
        return found.only(axes)

    def rewritten(region: Program, within: tuple[str, ...]) -> Program:
        return replace(region, steps=tuple(changed(step, within) for step in region.steps))

    def changed(step: Step, within: tuple[str, ...]) -> Step:
        op, inner = step.op, within
        free = [name for name in mesh.names if name not in within]
        if isinstance(op, ops.ShardMap):
            stated = manual[step.results[0]]
            chosen = required(stated, free).dims[0] if stated else free
            axes = tuple(name for name in free if name in chosen) or tuple(free)
            in_specs, out_specs = (
                tuple(required(s, axes) for s in x) for x in (op.in_specs, op.out_specs)
            )
            op = ops.ShardMap(axes, in_specs, out_specs, check_vma=False)
            inner = tuple(name for name in mesh.names if name in within + axes)
        elif isinstance(op, ops.AnyCollective):
            op = _localized(op, mesh, within)
        found = [express(each) if each else None for each in step.shardings]
        if found.count(None) > step.shardings.count(None):
            lost.append(step.source)
        shardings = tuple(each and each.only(free) for each in found) if free and any(found) else ()
        regions = tuple(rewritten(region, inner) for region in step.regions)
        return replace(step, op=op, shardings=shardings, regions=regions)

    return rewritten(program, ()), lost


def with_joined_axes(case: Case) -> Case:
    """Joins neighbouring axes that are only ever used together, as the module's author had them."""
    lists = {axes for sharding in case.shardings() for axes in sharding.dims}
    for op in (step.op for step in case.program.walk()):
        if isinstance(op, ops.ShardMap):
            lists |= {op.axes, *(axes for spec in op.in_specs + op.out_specs for axes in spec.dims)}
    neighbours = {axes: set(itertools.pairwise(axes)) for axes in lists}
    sizes: dict[str, int] = {}
    gone: set[str] = set()
    for before, axis in itertools.pairwise((None, *case.mesh.axes)):
        assert axis
        pair = (before.name if before else "", axis.name)
        if before and all(
            pair in near or not set(pair) & set(axes) for axes, near in neighbours.items()
        ):
            sizes[next(reversed(sizes))] *= axis.size
            gone.add(axis.name)
        else:
            sizes[axis.name] = axis.size

    def without_gone(step: Step) -> Step:
        if isinstance(op := step.op, ops.ShardMap | ops.Collective):
            return replace(step, op=replace(op, axes=tuple(a for a in op.axes if a not in gone)))
        return step

    joined = map_shardings(map_steps(case, without_gone), lambda sharding: sharding.only(sizes))
    return replace(
        joined, mesh=Mesh(tuple(Axis(*pair) for pair in sizes.items()), case.mesh.devices)
    )
