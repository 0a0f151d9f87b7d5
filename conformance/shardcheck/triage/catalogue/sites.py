"""A step together with what surrounds it, for the catalogue's conditions to look at."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from shardcheck_oracles import ops
from shardcheck_oracles.case import Case
from shardcheck_oracles.infer import Types, case_types
from shardcheck_oracles.mesh import Axis, Mesh
from shardcheck_oracles.program import Program, Step
from shardcheck_oracles.tensor import TensorType

_LEAVING = (-1,)


class Site(NamedTuple):
    case: Case
    step: Step
    operands: tuple[TensorType, ...]
    results: tuple[TensorType, ...]
    mesh: Mesh
    within: tuple[ops.Op, ...]
    """The ops whose regions hold the step, outermost first."""

    @property
    def op(self) -> Any:
        return self.step.op

    @property
    def leaving(self) -> bool:
        """Whether it is the move of the results to the outputs' shardings."""
        return self.step.results == _LEAVING

    @property
    def partly_manual(self) -> bool:
        """Whether a `shard_map` around it leaves some axes to the partitioner."""
        outer = next((op for op in self.within if isinstance(op, ops.ShardMap)), None)
        return bool(outer and len(outer.axes) < len(self.mesh.axes))

    @property
    def partitioned(self) -> bool:
        return len(self.mesh.named("manual")) < len(self.mesh.axes)

    @property
    def free_axes(self) -> list[Axis]:
        """Those of several devices that are left to the partitioner."""
        return [axis for axis in self.mesh.axes if axis.size > 1 and axis.kind != "manual"]

    @property
    def transposed(self) -> bool:
        return any(isinstance(op, ops.Grad) for op in self.within)

    @property
    def batched(self) -> bool:
        is_jacobian = any(getattr(op, "style", "") == "jacobian" for op in self.within)
        return is_jacobian or any(isinstance(op, ops.Vmap) for op in self.within)

    @property
    def empty(self) -> bool:
        return any(type_.size == 0 for type_ in self.operands + self.results)


def _sites(
    case: Case, types: Types, program: Program, mesh: Mesh, within: tuple[ops.Op, ...]
) -> Iterator[Site]:
    for step in program.steps:
        operands, results = (
            tuple(map(types.__getitem__, v)) for v in (step.operands, step.results)
        )
        yield Site(case, step, operands, results, mesh, within)
        inner = mesh.with_manual(step.op.axes) if isinstance(step.op, ops.ShardMap) else mesh
        inner = step.op.mesh_within(inner) if isinstance(step.op, ops.Call) else inner
        for region in step.regions:
            yield from _sites(case, types, region, inner, (*within, step.op))


def sites(case: Case) -> list[Site]:
    """Each side's steps, and the move of its results to the outputs' shardings."""
    return [site for side in case.sides for site in _sites_of_side(side)]


def _sites_of_side(case: Case) -> list[Site]:
    types = case_types(case)
    results = tuple(types[value] for value in case.program.returns)
    leaving = Site(case, Step(_LEAVING, ops.Reshard()), results, results, case.mesh, ())
    return [*_sites(case, types, case.program, case.mesh, ()), leaving]
