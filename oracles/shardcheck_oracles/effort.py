"""How much work the oracle has with a case, told without doing it."""

from shardcheck_oracles import ops
from shardcheck_oracles.case import Case
from shardcheck_oracles.infer import Types, program_types
from shardcheck_oracles.mesh import Mesh
from shardcheck_oracles.program import Program, Step


def _runs_of_regions(step: Step, types: Types, lanes: int) -> int:
    match op := step.op:
        case ops.Grad():
            each = 2 if op.nonlinear or op.quadratic else 1
            return each * types[step.results[0]].size * lanes + 4
        case ops.Jvp():
            return 4
        case ops.Vmap():
            return types[step.results[0]].shape[op.out_dim]
        case ops.Scan():
            return types[step.operands[op.carries]].shape[0]
    return 1


def _references(program: Program, types: Types, mesh: Mesh, lanes: int) -> int:
    count = 0
    for step in program.steps:
        inner = lanes * mesh.extent(step.op.axes) if isinstance(step.op, ops.ShardMap) else lanes
        once = sum(_references(region, types, mesh, inner) for region in step.regions)
        count += inner + once * _runs_of_regions(step, types, lanes)
    return count


def references(case: Case) -> int:
    """About how often an op's reference is called. A gradient runs its body for each element."""
    return _references(case.program, program_types(case), case.mesh, 1)
