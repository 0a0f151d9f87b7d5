"""Programs as users write them: library calls, callbacks, eager execution, very long arrays."""

from typing import get_args

from msgspec.structs import replace

from shardcheck_generators import basics, growth
from shardcheck_generators.builder import Builder, Draft, first_input
from shardcheck_generators.choices import Choices
from shardcheck_generators.steps import library, matrices, regions, samplers
from shardcheck_generators.suites.programs import ALL_RECIPES, finished, new_builder
from shardcheck_generators.target import Target
from shardcheck_oracles import ops
from shardcheck_oracles.case import Case
from shardcheck_oracles.ops.far import ROW, Way
from shardcheck_oracles.tensor import DType, TensorType, traits

LIBRARY = library.RECIPES + samplers.RECIPES


def on_explicit_axes_mostly(choose: Choices, target: Target, share: float) -> Builder:
    """There JAX's own rules decide the shardings, and each function has some."""
    if not choose.chance(share):
        return new_builder(choose, target)
    mesh = basics.mesh(choose, target, ["explicit"])
    return Builder(Draft(choose, target, mesh, annotating=choose.pick((0, 0.3))))


def calls(topic: str, focus: growth.Menu, choose: Choices, target: Target) -> Case:
    b = on_explicit_axes_mostly(choose, target, 0.5)
    b.draft.specials = False
    lead = choose.weighted(focus, [recipe.weight for recipe in focus])
    is_integral = "signed" in lead.kinds and "s32" in target.dtypes and choose.chance(0.25)
    x = first_input(
        b, "s32" if is_integral else "f32", least_rank=lead.least_rank, most_rank=3, limit=96
    )
    region = regions.manual_region(b, x) if choose.chance(0.2) else b
    growth.grow(region, [lead], 1)
    growth.grow(region, LIBRARY, choose.weighted((0, 1, 2), (5, 3, 1)))
    returns = region.close() if isinstance(region, regions.ManualBuilder) else b.unused()
    return finished(b, "programs", topic, returns)


def eager(choose: Choices, target: Target) -> Case:
    """Each op is compiled by itself, so these programs are short."""
    b = on_explicit_axes_mostly(choose, target, 0.4)
    b.draft.uneven = b.draft.specials = False
    x = first_input(b, "f32", least_rank=1, most_rank=3, limit=96, edges=True)
    if choose.chance(0.25):
        body = regions.manual_region(b, x)
        growth.grow(body, regions.menu(body), 1)
        returns = body.close()
    else:
        growth.grow(b, choose.pick([(*LIBRARY, matrices.FACTORIZE), ALL_RECIPES]), 1)
        returns = b.unused()
    case = b.case("programs", "eager", returns)
    return replace(case, execution="eager") if target.runs_code else case


def far_offsets(choose: Choices, target: Target) -> Case:
    """Elements next to a power of two or the end of a shard, of billions."""
    if not target.runs_code:
        return calls("far_offsets", LIBRARY, choose, target)
    b = Builder(Draft(choose, target, basics.mesh(choose, target, ["auto"])))
    dtypes: list[DType] = [t for t in ("s64", "u32", "u64", "s32") if t in target.dtypes]
    dtype: DType = choose.pick(dtypes) if dtypes else "s32"
    way = choose.weighted(get_args(Way), (5, 3, 1, 1, 1, 1))
    room = int(min(traits(dtype).highest, 2**40))
    unit = ROW if way == "rows" else 1
    length = min(room, choose.pick((2**31, 2**32, 3 * 2**31, 2**36)) + choose.integer(64, 200))
    length -= length % (unit * (b.mesh.size if choose.chance(0.6) else 1))
    count = unit * choose.integer(1, 4)
    shard = -(-length // b.mesh.size)
    near = choose.pick((2**31, 2**32, length, shard * choose.integer(1, b.mesh.size)))
    start = min(near - choose.below(count + 4), length - count) // unit * unit
    stride = 1
    if way == "slice" and choose.chance(0.3):
        start, stride = choose.below(8), (length - 8) // count
    zero = b.ranged(TensorType(dtype, ()), 0, 0)
    result = b.add(ops.FarSlice(way, dtype, length, start, count, stride), zero)
    return b.case("programs", "far_offsets", [result])
