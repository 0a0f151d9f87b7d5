"""The suites, as topics: each is one kind of case, and one pytest item."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from shardcheck_generators import tunings
from shardcheck_generators.basics import SMALL_MESH
from shardcheck_generators.choices import Choices
from shardcheck_generators.steps import collectives as collective_steps
from shardcheck_generators.steps import (
    elementwise,
    indexing,
    linalg,
    matrices,
    reduction,
    regions,
    samplers,
    shape,
)
from shardcheck_generators.steps import library as library_steps
from shardcheck_generators.suites import (
    collectives,
    identities,
    library,
    partial_sums,
    placement,
    programs,
    propagation,
    training,
    transforms,
)
from shardcheck_generators.target import Target
from shardcheck_oracles.case import Case
from shardcheck_oracles.infer import program_types
from shardcheck_oracles.judge import is_bitwise
from shardcheck_oracles.laws import HEADLINE, LAWS
from shardcheck_oracles.scope import Suite

Build = Callable[[Choices, Target], Case]

_MOST_BYTES, _MOST_DRAWS = 1 << 28, 20

SUITE_WEIGHTS: dict[Suite, float] = {
    "placement": 6,
    "identities": 8,
    "collectives": 14,
    "programs": 54,
    "transforms": 24,
    "propagation": 3,
    "training": 14,
}


class Topic(NamedTuple):
    suite: Suite
    name: str
    build: Build
    weight: float = 1
    """Its share within the suite."""

    def case(self, choose: Choices, target: Target) -> Case:
        case = self._of_modest_size(choose, target)
        if is_bitwise(case) or case.execution == "eager" or not target.compiler_options:
            return case
        return case.with_options(tunings.for_case(choose, target.compiler_options, case))

    def _of_modest_size(self, choose: Choices, target: Target) -> Case:
        """Some shapes grow with the cube of a mesh axis, so a huge case is drawn again.

        In the end it takes a small mesh, even where the target wants every device.
        """
        for _ in range(_MOST_DRAWS):
            case = self.build(choose, target)
            if case.mesh.size <= SMALL_MESH or _largest_bytes(case) <= _MOST_BYTES:
                return case
        return self.build(
            choose,
            replace(target, devices=SMALL_MESH, all_devices=False, mesh_shapes=(), fixed_mesh=None),
        )


def _largest_bytes(case: Case) -> int:
    types = (program_types(side, limited=False) for side in case.sides)
    return max(type_.nbytes for each in types for type_ in each.values())


_PROGRAMS = {
    "elementwise": (elementwise.RECIPES, 1),
    "shapes": (shape.RECIPES, 5),
    "indexing": (indexing.RECIPES, 4),
    "reductions": (reduction.RECIPES, 2.5),
    "linalg": (linalg.RECIPES, 1.5),
    "regions": (regions.RECIPES, 1.5),
}
_CALLS = {
    "numpy_and_nn": (library_steps.RECIPES, 3.5),
    "random": (samplers.RECIPES, 0.5),
    "factorizations": ((matrices.FACTORIZE,), 0.5),
    "callbacks": (library_steps.CALLBACKS, 0.2),
}
_DERIVATIVES = {
    "grad": 3,
    "grad_of_collectives": 2,
    "jvp": 0.7,
    "jvp_of_collectives": 0.5,
    "remat": 0.7,
}
_TRAINING = {
    "accumulation": 5,
    "layers": 2.5,
    "pipeline": 1.2,
    "collective_matmul": 1,
    "gathers": 1.5,
    "optimizer": 0.7,
    "offloading": 0.6,
}

TOPICS: tuple[Topic, ...] = (
    Topic("placement", "put", placement.put),
    Topic("placement", "assemble", placement.assemble),
    Topic("placement", "reshard", placement.reshard, 2),
    Topic("placement", "remesh", placement.remesh, 1.5),
    Topic("placement", "donate", placement.donate),
    Topic("placement", "unreduced", placement.unreduced, 1.5),
    *(
        Topic(
            "identities",
            f"{law.name}-{route}",
            partial(identities.identity, law, route),
            5 if law.name == HEADLINE else 1,
        )
        for law in LAWS.values()
        for route in law.routes
    ),
    *(
        Topic("collectives", recipe.name, partial(collectives.collective, recipe), recipe.weight)
        for recipe in collective_steps.RECIPES
    ),
    *(
        Topic("collectives", recipe.name, partial(collectives.collective, recipe), 0.25)
        for recipe in collective_steps.RARE_RECIPES
    ),
    Topic("collectives", "typed_results", collectives.typed_results, 0.7),
    Topic("collectives", "chain", partial(collectives.collective, None), 5),
    *(
        Topic("programs", name, partial(programs.graph, name, recipes), weight)
        for name, (recipes, weight) in _PROGRAMS.items()
    ),
    Topic("programs", "special_values", programs.special_values, 0.3),
    Topic("programs", "blocks", programs.block, 0.5),
    *(
        Topic("programs", name, partial(library.calls, name, recipes), weight)
        for name, (recipes, weight) in _CALLS.items()
    ),
    Topic("programs", "eager", library.eager, 0.5),
    Topic("programs", "far_offsets", library.far_offsets, 0.3),
    *(
        Topic("transforms", name, partial(transforms.derivative, name), weight)
        for name, weight in _DERIVATIVES.items()
    ),
    Topic("transforms", "nonlinear_grad", partial(transforms.composed, "nonlinear_grad"), 3),
    Topic("transforms", "eager_transforms", transforms.eager, 0.5),
    Topic("transforms", "composed", partial(transforms.composed, "composed"), 7),
    *(
        Topic("transforms", name, partial(partial_sums.partial_sums, name), 2)
        for name in ("partial_sums", "grad_of_partial_sums")
    ),
    Topic("transforms", "grad_of_blocks", transforms.block_gradient, 1.5),
    Topic("transforms", "vmap", partial(transforms.vmap, "vmap"), 2),
    Topic(
        "transforms", "vmap_of_collectives", partial(transforms.vmap, "vmap_of_collectives"), 1.5
    ),
    Topic("propagation", "annotations", propagation.annotations, 5),
    Topic("propagation", "open_dimensions", propagation.open_dimensions),
    Topic("propagation", "priorities", propagation.priorities),
    Topic("propagation", "sub_axes", propagation.sub_axes),
    Topic("propagation", "partial_reduce", partial(propagation.whole_dimension, "partial_reduce")),
    Topic("propagation", "sort", partial(propagation.whole_dimension, "sort")),
    *(
        Topic("training", name, partial(training.step, name), weight)
        for name, weight in _TRAINING.items()
    ),
    Topic("training", "backward", training.backward, 1.5),
)


NOT_FOR_TRACING = ("eager", "eager_transforms", "far_offsets")
"""The topics in whose cases tracing alone shows nothing."""
ON_DEVICES = ("callbacks", *NOT_FOR_TRACING)
"""The topics whose cases no simulator can run."""


def in_suites(suites: Iterable[str]) -> list[Topic]:
    chosen = set(suites)
    return [topic for topic in TOPICS if topic.suite in chosen]


def shares(topics: list[Topic]) -> list[float]:
    totals = dict.fromkeys(SUITE_WEIGHTS, 0.0)
    for topic in topics:
        totals[topic.suite] += topic.weight
    return [SUITE_WEIGHTS[topic.suite] * topic.weight / totals[topic.suite] for topic in topics]
