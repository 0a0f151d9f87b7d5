"""Grows a region by applying recipes to its values."""

from collections.abc import Sequence

from shardcheck_generators.builder import Builder, Node
from shardcheck_generators.choices import Choices
from shardcheck_generators.steps import elementwise, indexing, linalg, reduction, shape
from shardcheck_generators.steps.recipe import Recipe

PLAIN = elementwise.RECIPES + shape.RECIPES + indexing.RECIPES + reduction.RECIPES + linalg.RECIPES
Menu = Sequence[Recipe]

_MAX_ELEMENTS = 3000
_MAX_RANK = 6


def swarm(choose: Choices, recipes: Menu) -> Menu:
    """A random part of the recipes, so that rare combinations of the rest come up often."""
    share = choose.pick((1, 0.3, 0.15, 0.15))
    if share == 1:
        return recipes
    weights = [recipe.weight for recipe in recipes]
    picks = (choose.weighted(recipes, weights) for _ in range(max(2, round(share * len(recipes)))))
    return [recipe._replace(weight=1) for recipe in picks]


def apply(b: Builder, recipe: Recipe, x: Node) -> list[Node]:
    made = recipe.draw(b, x)
    results = [made] if isinstance(made, Node) else list(made)
    b.pool += results
    return results


def grow(b: Builder, menu: Menu, steps: int) -> None:
    """Mostly extends the newest value, and otherwise uses an older one again."""
    choose, limit = b.choose, max(_MAX_ELEMENTS, 16 * b.mesh.size)
    for _ in range(steps):
        usable = [x for x in b.pool if x.type.size <= limit and x.rank <= _MAX_RANK] or b.pool[:1]
        if b.nonlinear:
            usable = [x for x in usable if x.type.traits.rounds] or usable
        x = choose.pick(usable) if choose.chance(0.3) else usable[-1]
        options = [recipe for recipe in menu if recipe.accepts(b, x)]
        options = options or [recipe for recipe in shape.RECIPES if recipe.accepts(b, x)]
        if options:
            apply(b, choose.weighted(options, [recipe.weight for recipe in options]), x)
