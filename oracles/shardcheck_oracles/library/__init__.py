"""What the functions of `jax.numpy`, `jax.nn`, `jax.random` and their like give, in NumPy."""

from shardcheck_oracles.library import arrays, elements, matrices, networks, samplers
from shardcheck_oracles.library.function import Function

FUNCTIONS: dict[str, Function] = (
    arrays.FUNCTIONS
    | elements.FUNCTIONS
    | networks.FUNCTIONS
    | matrices.FUNCTIONS
    | samplers.FUNCTIONS
)
