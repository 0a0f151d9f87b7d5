"""JAX's own meshes, shardings and arrays, for the public strategies in a user's process."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from shardcheck_oracles.mesh import Sharding
from shardcheck_oracles.tensor import Array


def all_devices() -> list[Any]:
    return list(jax.devices())


def keeps(dtype: np.dtype[Any]) -> bool:
    """JAX silently narrows 64-bit types unless they are switched on."""
    return bool(jax.dtypes.canonicalize_dtype(dtype) == dtype)


def jax_mesh(sizes: Mapping[str, int], devices: Sequence[Any], *, explicit: bool) -> Any:
    shape, kind = tuple(sizes.values()), AxisType.Explicit if explicit else AxisType.Auto
    grid = np.array(devices[: math.prod(shape)]).reshape(shape)
    return jax.sharding.Mesh(grid, tuple(sizes), axis_types=(kind,) * len(shape))


def named_sharding(mesh: Any, sharding: Sharding) -> Any:
    return NamedSharding(mesh, PartitionSpec(*(axes or None for axes in sharding.dims)))


def placed(array: Array, sharding: Any) -> Any:
    return jax.device_put(array, sharding)
