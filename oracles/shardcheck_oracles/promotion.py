"""Moves a case to wider floats."""

import numpy as np
from msgspec.structs import replace

from shardcheck_oracles import ops
from shardcheck_oracles.case import Case
from shardcheck_oracles.data import Data, Stored
from shardcheck_oracles.infer import program_types
from shardcheck_oracles.program import Program, Step
from shardcheck_oracles.rewrite import retyped
from shardcheck_oracles.tensor import NUMPY, DType, TensorType


def promoted(case: Case, to: DType) -> Case:
    """Computes every float in a wide type, where a fault cannot hide in the rounding."""
    types = program_types(case)
    wide: dict[str, DType] = {"float": to, "complex": "c128" if to == "f64" else "c64"}
    fresh = iter(range(max(types) + 1, 3 * max(types) + 3))

    def new(dtype: DType) -> DType:
        return wide.get(TensorType(dtype, ()).traits.kind, dtype)

    def converted(data: Data, old: TensorType, wider: TensorType) -> Data:
        if old == wider:
            return data
        is_one_value = isinstance(data, Stored) and len(data.content) == NUMPY[old.dtype].itemsize
        array = data.array(old.shaped(()) if is_one_value else old)
        wide_array = array.astype(NUMPY[wider.dtype])
        is_kept = not isinstance(data, Stored) and np.array_equal(data.array(wider), wide_array)
        return data if is_kept else Stored.of(wide_array)

    def around_bitcasts(program: Program) -> Program:
        steps: list[Step] = []
        for step in program.steps:
            if isinstance(step.op, ops.BitcastConvert):
                before, after = next(fresh), next(fresh)
                steps += [
                    Step((before,), ops.Convert(types[step.operands[0]].dtype), step.operands),
                    Step((after,), step.op, (before,), source=step.source),
                    replace(step, op=ops.Convert(new(step.op.dtype)), operands=(after,)),
                ]
            else:
                steps.append(replace(step, regions=tuple(map(around_bitcasts, step.regions))))
        return replace(program, steps=tuple(steps))

    widened = retyped(case, lambda type_: type_.typed(new(type_.dtype)), converted)
    return replace(widened, program=around_bitcasts(widened.program))
