"""What a recipe is, and which values it can start from."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from shardcheck_generators.basics import ANY_KIND
from shardcheck_generators.builder import Builder, Node
from shardcheck_oracles.tensor import EXOTIC_DTYPES, Kind

REAL: tuple[Kind, ...] = ("float", "signed", "unsigned")
INTEGERS: tuple[Kind, ...] = ("signed", "unsigned")
ORDERED: tuple[Kind, ...] = (*REAL, "bool")

Draw = Callable[[Builder, Node], Node | Sequence[Node]]


class Recipe(NamedTuple):
    draw: Draw
    weight: float = 1
    kinds: tuple[Kind, ...] = ANY_KIND
    least_rank: int = 0
    linear: bool = False
    """Whether it may be used under any derivative."""
    continuous: bool = False
    """Whether it may follow a step that rounds."""
    empty: bool = False
    """Whether it accepts a tensor without elements."""
    moves: bool = False
    """Whether it only moves data, as it must for the 4-bit and float8 types."""
    when: Callable[[Builder, Node], bool] | None = None
    bends: bool = False
    """Whether it may be used under a nonlinear derivative."""

    @property
    def name(self) -> str:
        return self.draw.__name__

    def accepts(self, builder: Builder, node: Node) -> bool:
        return (
            node.type.traits.kind in self.kinds
            and node.rank >= self.least_rank
            and (self.linear or not builder.linear)
            and (not builder.nonlinear or (node.type.traits.rounds and (self.linear or self.bends)))
            and (node.exact or self.continuous)
            and (self.empty or 0 not in node.shape)
            and (self.moves or node.type.dtype not in EXOTIC_DTYPES)
            and (self.when is None or self.when(builder, node))
        )


def movement(draw: Draw, weight: float = 1, *, least_rank: int = 1, empty: bool = True) -> Recipe:
    return Recipe(draw, weight, ANY_KIND, least_rank, True, True, empty, moves=True)


def new_size(builder: Builder, low: int, high: int) -> int:
    """A size in this range, often one that some mesh axes divide."""
    choose, mesh = builder.choose, builder.mesh
    if choose.chance(0.4):
        count = mesh.extent(choose.some(mesh.names))
        if multiples := range(-(-max(low, 1) // count) * count, high + 1, count):
            return choose.pick(multiples)
    return choose.integer(low, high)


def busy_dims(builder: Builder, node: Node) -> tuple[int, ...]:
    """The dimensions that an op should act on: at least one, if there is any."""
    choose = builder.choose
    if not node.rank:
        return ()
    return tuple(sorted({choose.below(node.rank), *choose.subset(range(node.rank), 0.3)}))
