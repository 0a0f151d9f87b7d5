"""Fits a case onto fewer devices than it was written for."""

from msgspec.structs import replace

from shardcheck_generators.basics import prime_factors
from shardcheck_oracles import ops
from shardcheck_oracles.case import Case
from shardcheck_oracles.mesh import Mesh


def folded_mesh(mesh: Mesh, devices: int) -> Mesh:
    """Shortens the longest axis until the mesh fits. Every sharding that divided still does."""
    if max(mesh.devices) < devices:
        return mesh
    axes = list(mesh.axes)
    while Mesh.over(axes).size > devices:
        index = max(range(len(axes)), key=lambda place: axes[place].size)
        size = axes[index].size
        axes[index] = replace(axes[index], size=size // prime_factors(size)[0])
    return Mesh.over(axes)


def folded(case: Case, devices: int) -> Case:
    """A `shard_map` fixes the size of each shard, so it is left for the backend to refuse."""
    if any(isinstance(step.op, ops.ShardMap) for step in case.program.walk()):
        return case
    return replace(case, mesh=folded_mesh(case.mesh, devices))
