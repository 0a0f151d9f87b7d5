"""One program under other shardings of its inputs and outputs."""

from msgspec.structs import replace

from shardcheck_generators import basics
from shardcheck_generators.choices import Choices
from shardcheck_oracles import ops
from shardcheck_oracles.case import Case
from shardcheck_oracles.infer import case_types
from shardcheck_oracles.mesh import Sharding


def _is_left_to_the_partitioner(case: Case) -> bool:
    """On explicit axes, shardings are types. A `shard_map` over all axes fixes them too."""
    return not case.mesh.named("explicit") and not all(
        isinstance(step.op, ops.ShardMap) and len(step.op.axes) == len(case.mesh.axes)
        for step in case.program.steps
    )


def _resharded(choose: Choices, case: Case) -> Case:
    types, mesh = case_types(case), case.mesh

    def another(value: int, old: Sharding) -> Sharding:
        if choose.chance(0.25):
            return old
        return basics.fitting_sharding(choose, types[value].shape, mesh, mesh.names)

    pairs = zip(case.program.params, case.inputs, strict=True)
    inputs = tuple(replace(each, sharding=another(value, each.sharding)) for value, each in pairs)
    outputs = tuple(map(another, case.program.returns, case.outputs, strict=True))
    return replace(case, inputs=inputs, outputs=outputs)


def variants(choose: Choices, case: Case, count: int) -> tuple[Case, ...]:
    """Up to this many, all different."""
    drawn = (_resharded(choose, case) for _ in range(count * _is_left_to_the_partitioner(case)))
    return tuple(each for each in dict.fromkeys(drawn) if each != case)
