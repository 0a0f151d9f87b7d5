"""A regression in ops that known faults are in as well."""

import itertools

from msgspec.structs import replace

from shardcheck.platforms.options import Regression
from shardcheck_oracles import ops
from shardcheck_oracles.case import Case
from shardcheck_oracles.infer import Types, case_types
from shardcheck_oracles.program import Step
from shardcheck_oracles.rewrite import expand_steps


def strikes(regression: Regression, step: Step, types: Types) -> bool:
    type_ = types[step.results[-1]]
    return (
        type(step.op).__name__ in regression.ops
        and type_.dtype != "bool"
        and regression.dtype in (None, type_.dtype)
        and regression.rank in (None, type_.rank)
    )


def regressed(case: Case, regression: Regression) -> Case:
    """What the backend computes in place of the case.

    Replicating the op cures it, as it cures most known faults. So a workaround cannot give it away.
    """
    types = case_types(case)
    fresh = itertools.count(max(types, default=0) + 1)

    def doubled(step: Step) -> list[Step]:
        sharding = step.sharding(-1)
        is_replicated = sharding is not None and not (sharding.splitting or sharding.unreduced)
        if case.mesh.size == 1 or is_replicated or not strikes(regression, step, types):
            return [step]
        right = next(fresh)
        twice = Step(step.results[-1:], ops.Binary("add"), (right, right), step.shardings[-1:])
        return [replace(step, results=(*step.results[:-1], right)), twice]

    return expand_steps(case, doubled)
