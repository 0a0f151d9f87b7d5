"""Variants of a failing case that tell whose fault it is."""

from msgspec.structs import replace

from shardcheck_oracles import ops
from shardcheck_oracles.case import Case, Input
from shardcheck_oracles.data import Stored
from shardcheck_oracles.evaluate import input_value
from shardcheck_oracles.mesh import Axis, Mesh, Sharding
from shardcheck_oracles.outcome import Outcome
from shardcheck_oracles.program import Step
from shardcheck_oracles.rewrite import map_steps
from shardcheck_oracles.run import Trial


def unsharded(case: Case) -> Case | None:
    """The same program on one device. A `shard_map` has no such form."""
    if any(isinstance(step.op, ops.ShardMap) for step in case.program.walk()):
        return None

    def bare(step: Step) -> Step:
        op = replace(step.op, spmd_axes=()) if isinstance(step.op, ops.Vmap) else step.op
        return replace(step, op=op, shardings=())

    inputs = tuple(
        Input(i.type, Stored.of(input_value(i, case.mesh).array), Sharding.replicated(i.type.rank))
        for i in case.inputs
    )
    return replace(
        map_steps(case, bare),
        mesh=Mesh((Axis("x", 1),), case.mesh.devices[:1]),
        inputs=inputs,
        outputs=tuple(Sharding.replicated(len(output.dims)) for output in case.outputs),
        execution="jit",
        law=None,
    )


def trial(outcome: Outcome | None) -> Trial:
    if outcome and outcome.failed:
        return "wrong"
    return "right" if outcome and outcome.verdict == "pass" else "not run"
