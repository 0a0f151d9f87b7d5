"""Values for the variables of each law."""

import math

from msgspec.structs import replace

from shardcheck_generators import basics
from shardcheck_generators.choices import Choices
from shardcheck_generators.target import Target
from shardcheck_oracles.case import Case
from shardcheck_oracles.laws import LawDefinition, Route, Setting
from shardcheck_oracles.mesh import Axes, Axis, AxisKind, AxisRef, Mesh, SubAxis
from shardcheck_oracles.rewrite import map_shardings
from shardcheck_oracles.routes import law_case
from shardcheck_oracles.tensor import EXOTIC_DTYPES, TensorType


def _parts(choose: Choices, mesh: Mesh, count: int) -> tuple[list[Axes], list[str]]:
    """Disjoint tuples of axes, each of several devices if the mesh allows, and the other axes."""
    axes = sorted(choose.shuffled(mesh.names), key=lambda name: mesh.axis(name).size == 1)
    parts: list[Axes] = [(name,) for name in axes[:count]]
    rest = []
    for name in axes[count:]:
        if choose.chance(0.4):
            index = choose.below(count)
            parts[index] = choose.shuffled((*parts[index], name))
        else:
            rest.append(name)
    return parts + [()] * (3 - count), rest


def _setting(choose: Choices, target: Target, law: LawDefinition, route: Route) -> Setting:
    kinds: list[AxisKind] = ["auto"]
    if route == "reshard" or (route == "shard_map" and choose.chance(0.3)):
        kinds = ["explicit"]
    mesh = basics.mesh(choose, target, kinds, real_axes=law.parts)
    missing = basics.AXIS_NAMES[len(mesh.axes) : law.parts]
    mesh = Mesh(mesh.axes + tuple(Axis(name, 1, kinds[0]) for name in missing), mesh.devices)
    (a, b, c), rest = _parts(choose, mesh, law.parts)
    rank = basics.rank(choose, least=2, most=4)
    d, e = choose.shuffled(range(rank))[:2]
    base = basics.sharding(choose, rank, rest, density=0.6)
    moved = mesh.extent(a + b + c)
    counts = [n * (moved if dim in (d, e) else 1) for dim, n in enumerate(base.counts(mesh))]
    shape = basics.shape(choose, tuple(counts), limit=512, edges=law.factors < 2)
    shape = tuple(size or count for size, count in zip(shape, counts, strict=True))
    dtype = basics.dtype(choose, target, basics.NUMBERS if law.factors else basics.ANY_KIND)
    type_ = TensorType(dtype, shape)
    terms = (1, 2 * moved, 4 * moved, 8 * moved**2)[law.factors]
    if law.factors and (dtype in EXOTIC_DTYPES or type_.traits.capacity < terms * 2**law.factors):
        type_ = type_.typed("f32")
    bound = (min(type_.traits.capacity, 2**60) / terms) ** (1 / max(law.factors, 1))
    data = basics.data(basics.seed(choose), type_.dtype, math.floor(bound))
    # A detour that gathers `a` must communicate more than the direct way does.
    detour = basics.fitting_sharding(choose, shape, mesh, rest)
    order = basics.reordered(choose, target, mesh.devices)
    order = mesh.devices[::-1] if order == mesh.devices else order
    show = route != "reshard" or not choose.chance(0.5)
    values = (data.seed, data.low, data.high)
    return Setting(mesh, type_, base, a, b, c, d, e, order, detour, show, *values)


def with_sub_axes(case: Case, first: int) -> Case:
    """Joins two neighbouring mesh axes into one, of which the old ones become sub-axes."""
    major, minor = case.mesh.axes[first : first + 2]
    joined = replace(major, size=major.size * minor.size)
    axes = (*case.mesh.axes[:first], joined, *case.mesh.axes[first + 2 :])
    mapping: dict[AxisRef, Axes] = {
        major.name: (SubAxis(major.name, 1, major.size),),
        minor.name: (SubAxis(major.name, major.size, minor.size),),
    }

    law = case.law and replace(case.law, other=with_sub_axes(case.law.other, first))
    renamed = map_shardings(case, lambda sharding: sharding.renamed(mapping))
    return replace(renamed, mesh=Mesh(axes, case.mesh.devices), law=law)


def maybe_with_sub_axes(choose: Choices, target: Target, case: Case) -> Case:
    shape = case.mesh.shape
    pairs = [index for index in range(len(shape) - 1) if min(shape[index : index + 2]) > 1]
    if pairs and not target.mesh_shapes and choose.chance(0.5):
        return with_sub_axes(case, choose.pick(pairs))
    return case


def identity(law: LawDefinition, route: Route, choose: Choices, target: Target) -> Case:
    case = law_case(law, _setting(choose, target, law, route), route)
    return maybe_with_sub_axes(choose, target, case) if route == "shardy" else case
