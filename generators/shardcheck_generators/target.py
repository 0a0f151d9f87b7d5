"""What the backend under test can be asked to do."""

from typing import get_args

from msgspec import Struct

from shardcheck_oracles.case import Partitioner
from shardcheck_oracles.mesh import Mesh
from shardcheck_oracles.ops.shape import Via
from shardcheck_oracles.tensor import DTYPES, DType, Ints


class Target(Struct, frozen=True):
    devices: int = 8
    dtypes: tuple[DType, ...] = DTYPES
    partitioners: tuple[Partitioner, ...] = ()
    """Those to try now and then, besides the run's own."""
    shardy_ops: tuple[str, ...] = get_args(Via)
    mesh_shapes: tuple[Ints, ...] = ()
    """The only shapes that meshes may have; empty for any."""
    fixed_mesh: Mesh | None = None
    """Cases on one mesh can be compiled together."""
