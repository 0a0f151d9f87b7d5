"""A tolerance from how far a case's outputs move under random rounding."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from shardcheck_oracles import ops, rounding
from shardcheck_oracles.accuracy import STANDARD, Accuracy, maybe_flushed
from shardcheck_oracles.bounds import Value, magnitude, settled
from shardcheck_oracles.case import Case
from shardcheck_oracles.infer import program_types
from shardcheck_oracles.mesh import Axis, Mesh, Sharding
from shardcheck_oracles.rewrite import map_steps
from shardcheck_oracles.rounding import Gap, Source, distance
from shardcheck_oracles.tensor import NUMPY, Array, InvalidCaseError, narrow, traits_of, widen

FEW_SAMPLES, MANY_SAMPLES = 3, 32
"""The first are enough for a pass. A failure must stand against all."""
TIGHT = 0.25
"""An element counts as judged if its tolerance is at most this share of its size."""
_MARGIN = 1.5


class Disagreement(NamedTuple):
    gap: Gap
    wrong: Array
    """Marks the elements of each device that are not those of its first replica."""


class Measurement(NamedTuple):
    outputs: list[Value]
    """In their widest types."""
    disagreement: Disagreement | None


def _tolerance(moves: Array) -> Array:
    """`moves` are each element's largest. A few samples can miss, so none gets less than most."""
    if not moves.size:
        return moves
    return np.asarray(_MARGIN * np.maximum(moves, np.median(moves)))


@lru_cache(maxsize=8)
def measure(case: Case, source: Source, samples: int, accuracy: Accuracy = STANDARD) -> Measurement:
    values, gaps = rounding.undisturbed(case)
    outputs = [values[number] for number in case.program.returns]
    del values
    moves = [np.zeros(output.shape) for output in outputs]
    gap_moves = {key: np.zeros(gap.shards.shape) for key, gap in gaps.items()}
    with np.errstate(all="ignore"):
        for seed in range(1, 1 + (MANY_SAMPLES if gaps else samples)):
            sample = rounding.disturbed(case, seed, source, accuracy)
            for moved, output, number in zip(moves, outputs, case.program.returns, strict=True):
                np.maximum(moved, distance(widen(output), widen(sample.values[number])), out=moved)
            for key, moved in gap_moves.items():
                now = sample.gaps[key].differences if key in sample.gaps else moved * 0
                np.maximum(moved, distance(gaps[key].differences, now), out=moved)
        found = (
            Disagreement(gap, gap.differences > _tolerance(gap_moves[key]))
            for key, gap in gaps.items()
        )
        disagreement = next((each for each in found if each.wrong.any()), None)
    slacks = (
        _tolerance(m) if x.dtype.kind in "fc" else m for x, m in zip(outputs, moves, strict=True)
    )
    return Measurement(list(map(settled, outputs, slacks, strict=True)), disagreement)


def unplaced(case: Case) -> Case:
    """Without what cannot change a value, so that all shardings share one measurement."""
    if any(given.sharding.unreduced for given in case.inputs):
        return case
    inputs = tuple(replace(i, sharding=Sharding.replicated(i.type.rank)) for i in case.inputs)
    mesh = case.mesh
    if not any(isinstance(step.op, ops.ShardMap) for step in case.program.walk()):
        mesh = Mesh.over([Axis("x", max(mesh.size, rounding.LEAST_ADDENDS))])
    if any(step.shardings for step in case.program.walk()):
        case = map_steps(case, lambda step: replace(step, shardings=()))
    return Case("", "", mesh, inputs, case.program, ())


def _require_agreement(measurement: Measurement) -> None:
    if found := measurement.disagreement:
        raise InvalidCaseError(
            f"a result differs along an axis that {found.gap.spec} calls replicated"
        )


def own_values(case: Case, most_trips: int) -> dict[int, Value]:
    types, case = program_types(case), unplaced(case)
    values, gaps = rounding.undisturbed(case, most_trips)
    if gaps:
        _require_agreement(measure(case, "constants", FEW_SAMPLES))
    with np.errstate(all="ignore"):
        return {n: Value(narrow(x, NUMPY[types[n].dtype])) for n, x in values.items() if n in types}


def own_outputs(case: Case, accuracy: Accuracy, samples: int) -> list[Value]:
    """In the case's own types, as a backend that rounds at each step may give them."""
    measurement, types = measure(unplaced(case), "steps", samples, accuracy), program_types(case)
    _require_agreement(measurement)
    outputs = []
    with np.errstate(all="ignore"):
        for value, number in zip(measurement.outputs, case.program.returns, strict=True):
            array = narrow(value.array, NUMPY[types[number].dtype])
            last_place = traits_of(array).ulp * magnitude(array)
            slack = value.spread + np.where(value.spread > 0, last_place, 0)
            outputs.append(maybe_flushed(settled(array, slack)))
    return outputs


def is_judged(value: Value) -> Array:
    """An element near zero is held to the size of the others. A NaN proves little."""
    size = magnitude(value.array)
    if value.array.dtype.kind in "biu" or not size.size:
        return np.asarray(value.spread == 0)
    scale = np.maximum(size, np.hypot.reduce(size, None) / np.sqrt(size.size))
    return np.asarray((value.spread <= TIGHT * scale) & (value.array == value.array))
