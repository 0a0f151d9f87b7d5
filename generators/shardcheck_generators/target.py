"""What the backend under test can be asked to do."""

from msgspec import Struct

from shardcheck_oracles.case import Partitioner
from shardcheck_oracles.compiling import Options
from shardcheck_oracles.mesh import Mesh
from shardcheck_oracles.tensor import DTYPES, DType, Ints


class Target(Struct, frozen=True):
    devices: int = 8
    dtypes: tuple[DType, ...] = DTYPES
    partitioners: tuple[Partitioner, ...] = ()
    """Those to try now and then, besides the run's own."""
    all_devices: bool = False
    """Whether each mesh must have every device, as on several processes."""
    mesh_shapes: tuple[Ints, ...] = ()
    """The only shapes that meshes may have; empty for any."""
    fixed_mesh: Mesh | None = None
    """Cases on one mesh can be compiled together."""
    compiler_options: Options = ()
    """Those of `tunings` that the compiler has."""
    compiles_only: bool = False
    """Whether only a compiler is tested, so that a plain transfer would test nothing."""
    few_device_orders: bool = False
    """Whether each new order of devices costs a communicator."""
    screened: bool = False
    """Whether the cases are for a hunt's packs."""
    only_traced: bool = False
    """Whether they are compiled only if tracing them fails."""

    @property
    def runs_code(self) -> bool:
        """The simulator has no callbacks, and no room for billions of elements."""
        return not (self.compiles_only or self.screened)
