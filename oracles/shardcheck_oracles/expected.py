"""The right answer of a case, within a tolerance that is bounded or measured, as the case says."""

from functools import lru_cache

from shardcheck_oracles import measuring
from shardcheck_oracles.accuracy import STANDARD, Accuracy
from shardcheck_oracles.bounds import Value
from shardcheck_oracles.case import Case, Input
from shardcheck_oracles.evaluate import MAX_ITERATIONS, bounded_values
from shardcheck_oracles.mesh import Sharding


def case_values(case: Case, most_trips: int = MAX_ITERATIONS) -> dict[int, Value]:
    """Every value at the top level. Those of a measured case come without their tolerance."""
    if case.measured:
        return measuring.own_values(case, most_trips)
    return bounded_values(case, most_trips=most_trips)


def _unplaced(case: Case) -> Case:
    """Only an unreduced input's sharding bears on its value."""
    inputs = tuple(
        given if given.sharding.unreduced else Input(given.type, given.data, Sharding(()))
        for given in case.inputs
    )
    return Case("", "", case.mesh, inputs, case.program, ())


@lru_cache(maxsize=2)
def _bounded_outputs(case: Case, accuracy: Accuracy) -> tuple[Value, ...]:
    values = bounded_values(case, accuracy)
    return tuple(values[number] for number in case.program.returns)


def expected_outputs(
    case: Case, accuracy: Accuracy = STANDARD, samples: int = measuring.MANY_SAMPLES
) -> list[Value]:
    if case.measured:
        return measuring.own_outputs(case, accuracy, samples)
    return list(_bounded_outputs(_unplaced(case), accuracy))
