"""Calls of `linalg`, on matrices that are made from the value and are far from singular."""

import numpy as np

from shardcheck_generators.builder import Builder, Node
from shardcheck_generators.steps import library
from shardcheck_generators.steps.recipe import Recipe, new_size
from shardcheck_oracles import ops
from shardcheck_oracles.data import Stored
from shardcheck_oracles.library import matrices

_LARGEST_MATRIX, _LARGEST_ELEMENT = 4, 2
_NAMES = [name for name, function in matrices.FUNCTIONS.items() if function.kind == "factorizes"]
_UNBATCHED = ("jnp.linalg.lstsq", "jax.scipy.linalg.lu_solve", "jax.scipy.linalg.lu")


def _dominant(b: Builder, x: Node, *, shuffled: bool) -> Node:
    """Each row has one element that outweighs the others, and those are far apart."""
    size = min(*x.shape[-2:], _LARGEST_MATRIX)
    shape = (*x.shape[:-2], size, size)
    if shape != x.shape:
        x = b.add(ops.Slice((0,) * x.rank, shape, (1,) * x.rank), x)
    limit = _LARGEST_ELEMENT + 1 / 32  # No input is this, so no derivative meets the kink.
    x = b.add(ops.Clamp(), b.constant("f32", -limit), x, b.constant("f32", limit))
    leads = np.diag(8.0 * size * np.arange(1, size + 1))
    if shuffled:
        leads = leads[list(b.choose.shuffled(range(size)))]
    whole = np.broadcast_to(leads, shape).astype(np.float32)
    return b.plus(x, b.add(ops.Constant(x.type, Stored.of(whole)), sharding=False))


def factorize(b: Builder, x: Node) -> list[Node]:
    name = b.choose.pick([each for each in _NAMES if x.rank == 2 or each not in _UNBATCHED])
    may_pivot = name.endswith(("lu", "inv", ".solve", "lu_solve", "det"))
    shuffled = may_pivot and b.choose.chance(0.6)
    if "solve" not in name and not name.endswith("lstsq"):
        return library.called(b, name, _dominant(b, x, shuffled=shuffled))
    if x.shape[-2] <= _LARGEST_MATRIX and b.choose.chance(0.5):
        square = library.second_operand(b, x.type.resized(-1, x.shape[-2]))
        return library.called(b, name, _dominant(b, square, shuffled=shuffled), x)
    matrix = _dominant(b, x, shuffled=shuffled)
    sides = library.second_operand(b, matrix.type.resized(-1, new_size(b, 1, 4)))
    return library.called(b, name, matrix, sides)


def _suits(b: Builder, x: Node) -> bool:
    return library.suits(b, x) and not b.draft.target.compiles_only


FACTORIZE = Recipe(factorize, 2.5, ("float",), 2, when=_suits, bends=True)
