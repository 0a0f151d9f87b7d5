"""Collectives inside `shard_map`, alone and in chains."""

from msgspec.structs import replace

from shardcheck_generators import basics, growth
from shardcheck_generators.builder import Builder, Draft, first_input
from shardcheck_generators.choices import Choices
from shardcheck_generators.steps import collectives, regions
from shardcheck_generators.steps.recipe import Recipe
from shardcheck_generators.target import Target
from shardcheck_oracles import ops
from shardcheck_oracles.case import Case
from shardcheck_oracles.tensor import EXOTIC_DTYPES


def collective(recipe: Recipe | None, choose: Choices, target: Target) -> Case:
    """Starts with this collective, or without one, makes a chain."""
    mesh = basics.mesh(choose, target, basics.axis_kinds(choose))
    b = Builder(Draft(choose, target, mesh, annotating=0, specials=choose.chance(0.2)))
    dtype = basics.dtype(choose, target, recipe.kinds if recipe else basics.ANY_KIND)
    x = first_input(b, dtype, limit=512, edges=True)
    body = regions.manual_region(b, x, partly=0.2)
    if recipe:
        start = body.pool[0]
        if not recipe.accepts(body, start):
            start = body.fresh(
                x.type.typed("f32" if dtype in EXOTIC_DTYPES else dtype).shaped((2, 3))
            )
        growth.apply(body, recipe, start)
    more = choose.weighted((0, 1), (2, 1)) if recipe else choose.integer(2, 5)
    growth.grow(body, collectives.RECIPES, more)
    return b.case("collectives", recipe.name if recipe else "chain", body.close())


def typed_results(choose: Choices, target: Target) -> Case:
    """Results that leave a `shard_map` as `reduced` or `unreduced`."""
    mesh = basics.mesh(choose, target, ["explicit"])
    b = Builder(Draft(choose, target, mesh, annotating=0))
    dtype = basics.dtype(choose, target, ("float", "signed"))
    x = first_input(b, "f32" if dtype in EXOTIC_DTYPES else dtype, least_rank=1)
    body = regions.ManualBuilder(b, mesh.names)
    shard = body.fresh(x.type.shaped(basics.shape(choose, (1,) * x.rank, limit=16, edges=False)))
    spec = body.in_specs[0]
    axes = tuple(map(str, choose.some(spec.splitting)))
    kept = spec.renamed(dict.fromkeys(axes, ()))
    if axes and choose.chance(0.5):
        shard = body.add(ops.AllGather(axes, None, choose.below(x.rank), True, "reduced"), shard)
        kept = replace(kept, reduced=mesh.ordered(axes))
    else:
        shard = body.summed(shard, mesh.extent(axes))
        kept = replace(kept, unreduced=mesh.ordered(axes))
    return b.case("collectives", "typed_results", body.close([(shard, kept)]))
