"""Calls of `jax.random`, with typed keys."""

from dataclasses import replace

from shardcheck_generators.builder import Builder, Node
from shardcheck_generators.steps import library
from shardcheck_generators.steps.recipe import Recipe, new_size
from shardcheck_oracles import ops
from shardcheck_oracles.library.samplers import DISTRIBUTIONS
from shardcheck_oracles.mesh import Sharding
from shardcheck_oracles.tensor import TensorType


def _keys(b: Builder, *shape: int) -> Node:
    """JAX does not split the words of a key."""
    sharding = Sharding((*b.even_sharding(shape).dims, ()))
    return b.ranged(TensorType("u32", (*shape, 2)), 0, 2**32 - 1, sharding)


def sample(b: Builder, x: Node) -> list[Node]:
    """Noise or dropout, which is how a model meets a sampler."""
    # Nested loops take seconds to compile, and only their samples' support could be judged.
    usable = [
        name
        for name, function in DISTRIBUTIONS.items()
        if b.draft.target.only_traced or not function.needs_devices
    ]
    name = b.choose.pick([*usable, "jax.random.randint"])
    if name == "jax.random.randint":
        highest = b.choose.integer(1, 9)
        (drawn,) = library.called(b, name, _keys(b), shape=x.shape, minval=-3, maxval=highest)
    elif b.choose.chance(0.3):
        (drawn,) = library.called(b, name, _keys(b, x.shape[0]), shape=x.shape[1:])
    else:
        (drawn,) = library.called(b, name, _keys(b), shape=x.shape)
    drawn = replace(drawn, scale=9, degree=0, exact=not drawn.type.traits.rounds)
    if drawn.type.dtype == "bool":
        return [b.add(ops.Select(), drawn, x, b.constant(x.type.dtype, 0, x.shape))]
    return [b.plus(x, drawn) if drawn.type == x.type else drawn]


def shuffle(b: Builder, x: Node) -> list[Node]:
    (result,) = library.called(
        b, "jax.random.permutation", x, _keys(b), axis=b.choose.below(x.rank)
    )
    return [replace(x, number=result.number, varying=result.varying, sharding=result.sharding)]


def keys(b: Builder, x: Node) -> list[Node]:
    count, width = new_size(b, 1, 8), new_size(b, 1, 4)
    match b.choose.below(4):
        case 0:
            return library.called(b, "jax.random.split", _keys(b), shape=x.shape[:2])
        case 1:
            numbers = b.ranged(TensorType("u32", (count,)), 0, 99)
            return library.called(b, "jax.random.fold_in", _keys(b), numbers)
        case 2:
            return library.called(b, "moves of keys", _keys(b, count, width))
    (drawn,) = library.called(b, "vmap(jax.random.uniform)", _keys(b, count), shape=(width,))
    return [replace(drawn, scale=1, degree=0, exact=False)]


def moved_keys(b: Builder, x: Node) -> list[Node]:
    """A typed key hides a dimension, which each op's rules must leave alone."""
    count = new_size(b, 1, 8)
    names = ("where of keys", "broadcast of keys", "cond of keys", "scan of keys")
    name = b.choose.pick((*names, "keys[i]", "keys.at[0].set"))
    operands = [_keys(b, count)]
    if name == "keys[i]":
        operands.append(b.ranged(TensorType("s32", (new_size(b, 1, 4),)), 0, count - 1))
    elif name == "where of keys":
        operands += [_keys(b, count), b.fresh(TensorType("bool", (count,)))]
    return library.called(b, name, *operands)


def _suits(b: Builder, x: Node) -> bool:
    return library.suits(b, x) and "u32" in b.draft.target.dtypes


def _may_shuffle(b: Builder, x: Node) -> bool:
    """In a `shard_map`, JAX wants the key to vary just as the value does."""
    return _suits(b, x) and not b.mesh.named("manual")


SAMPLE = Recipe(sample, 1.2, least_rank=1, continuous=True, when=_suits)
RECIPES = (
    SAMPLE,
    Recipe(shuffle, 0.4, least_rank=1, linear=True, continuous=True, when=_may_shuffle),
    Recipe(keys, 0.6, least_rank=1, when=_suits),
    Recipe(moved_keys, 0.6, least_rank=1, when=_suits),
)
