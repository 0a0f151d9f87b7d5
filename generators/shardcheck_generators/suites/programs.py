"""Random graphs of ordinary ops under awkward shardings."""

from msgspec.structs import replace

from shardcheck_generators import basics, blocks, growth
from shardcheck_generators.builder import Builder, Draft, Node, first_input
from shardcheck_generators.choices import Choices
from shardcheck_generators.steps import elementwise, regions
from shardcheck_generators.steps.recipe import INTEGERS
from shardcheck_generators.target import Target
from shardcheck_oracles.case import Case
from shardcheck_oracles.tensor import EXOTIC_DTYPES

ALL_RECIPES = growth.PLAIN + regions.RECIPES
_STEP_WEIGHTS = (6, 7, 6, 4, 3, 2, 1, 0.7, 0.5, 0.3, 0.3, 0.3)


def new_builder(choose: Choices, target: Target, *, real_axes: int = 1) -> Builder:
    """Each case switches some features off, so that the rest meet often."""
    mesh = basics.mesh(choose, target, basics.axis_kinds(choose), real_axes=real_axes)
    annotating = choose.pick((0.5, 0, 0.2, 0.9))
    return Builder(
        Draft(choose, target, mesh, annotating, not choose.chance(0.2), choose.chance(0.15))
    )


def finished(b: Builder, suite: str, topic: str, returns: list[Node]) -> Case:
    case, choose = b.case(suite, topic, returns), b.choose
    if choose.chance(0.1):
        inputs = tuple(replace(given, donated=choose.chance(0.6)) for given in case.inputs)
        case = replace(case, inputs=inputs)
    others = b.draft.target.partitioners
    if others and not case.has_partial_sums and choose.chance(0.2):
        return replace(case, partitioner=choose.pick(others))
    return case


def graph(
    topic: str, focus: growth.Menu, choose: Choices, target: Target, most_steps: int = 12
) -> Case:
    """A graph with at least one step from `focus`, if any value suits one."""
    b = new_builder(choose, target)
    lead = choose.weighted(focus, [recipe.weight for recipe in focus])
    dtype = basics.dtype(choose, target, lead.kinds)
    if dtype in EXOTIC_DTYPES and not lead.moves:
        dtype = basics.dtype(choose, target, lead.kinds)
    x = first_input(b, dtype, least_rank=lead.least_rank, edges=choose.chance(0.3))
    if choose.chance(0.3):  # A shape that owes nothing to the mesh.
        b.pool[0] = b.fresh(x.type.shaped(basics.shape(choose, (1,) * x.rank, edges=False)))
        if choose.chance(0.5):
            b.pool[0] = b.reshard(b.pool[0], b.any_sharding(b.pool[0].shape))
    menu = growth.swarm(choose, ALL_RECIPES)
    steps = choose.weighted(range(most_steps), _STEP_WEIGHTS[:most_steps])
    before = choose.integer(0, steps) if choose.chance(0.4) else 0
    growth.grow(b, menu, before)
    growth.grow(b, [lead], 1)
    growth.grow(b, menu, steps - before)
    returns = b.unused() + list(choose.subset(b.pool[1:-1], 0.1))
    return finished(b, "programs", topic, returns)


def special_values(choose: Choices, target: Target) -> Case:
    """Every elementwise op side by side, on NaNs, infinities, zeros or an integer's extremes."""
    b = new_builder(choose, target)
    b.draft.specials = True
    dtype = basics.dtype(choose, target, ("float",) if choose.chance(0.7) else INTEGERS)
    x = first_input(b, "f32" if dtype in EXOTIC_DTYPES else dtype, least_rank=1, limit=96)
    results = [
        result
        for recipe in elementwise.RECIPES
        if recipe.accepts(b, x)
        for result in growth.apply(b, recipe, x)
    ]
    return finished(b, "programs", "special_values", results)


def block(choose: Choices, target: Target) -> Case:
    b = new_builder(choose, target, real_axes=choose.integer(1, 2))
    b.draft.specials = False
    build, plan = choose.pick(blocks.BLOCKS), blocks.Plan(b, "f32")
    return finished(b, "programs", "blocks", [build(b, plan, blocks.first_weight(b, plan, build))])
