"""The right answer of a case, within a tolerance that is bounded or measured, as the case says."""

from shardcheck_oracles import measuring
from shardcheck_oracles.accuracy import STANDARD, Accuracy
from shardcheck_oracles.bounds import Value
from shardcheck_oracles.case import Case
from shardcheck_oracles.evaluate import MAX_ITERATIONS, bounded_values


def case_values(case: Case, most_trips: int = MAX_ITERATIONS) -> dict[int, Value]:
    """Every value at the top level. Those of a measured case come without their tolerance."""
    if case.measured:
        return measuring.own_values(case, most_trips)
    return bounded_values(case, most_trips=most_trips)


def expected_outputs(
    case: Case, accuracy: Accuracy = STANDARD, samples: int = measuring.MANY_SAMPLES
) -> list[Value]:
    if case.measured:
        return measuring.own_outputs(case, accuracy, samples)
    values = bounded_values(case, accuracy)
    return [values[number] for number in case.program.returns]
