"""What a function must do whatever it is for: its replicas agree, and its gradient is its slope."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from msgspec.structs import replace

from shardcheck.api import differences, repairs
from shardcheck.api.examination import Examination
from shardcheck_oracles import slopes
from shardcheck_oracles.case import Case
from shardcheck_oracles.measuring import FEW_SAMPLES, Measurement, measure, unplaced

if TYPE_CHECKING:
    from shardcheck.child.tracing import Arguments, Traced

_DIRECTIONS = 3
"""A kink, such as ReLU's, can lie in the way of one."""
_MOST_APART = 8
"""Arguments. Each costs three evaluations."""


def measured(case: Case, samples: int = FEW_SAMPLES) -> Measurement:
    """In float64, where only the constants that tracing rounded are in doubt."""
    return measure(unplaced(case), "constants", samples)


def failure(head: str, lines: Iterable[str | None]) -> AssertionError:
    return AssertionError("\n  ".join([head, *filter(None, lines)]))


def require_equal_replicas(case: Case, where: str) -> None:
    __tracebackhide__ = True
    if disagreement := measured(case).disagreement:
        cure = repairs.cure(case, lambda edited: not measured(edited).disagreement)
        cure = cure and cure.replace("makes it right", "makes them agree")
        raise failure(f"replicas disagree {where}", [*differences.replicas(disagreement), cure])


def require_true_gradient(
    forward: Case,
    gradient: Case,
    traced: Traced,
    arguments: Arguments,
    examination: Examination,
    where: str,
) -> None:
    """`forward` has the data."""
    __tracebackhide__ = True
    found = measured(replace(gradient, inputs=forward.inputs)).outputs
    forward, places = unplaced(forward), arguments.floats
    tried = (slopes.slopes(forward, places, found, seed) for seed in range(_DIRECTIONS))
    if (slope := next(filter(None, tried), None)) is None:
        examination.drop("the gradient against differences: the function is not smooth there")
        return
    # In the whole, a small gradient can hide behind a large one.
    parts = [
        (arguments.names[place], slopes.slopes(forward, [place], [value], 0))
        for place, value in zip(places, found, strict=True)
        if slope.is_wrong or len(places) <= _MOST_APART
    ]
    wrong = [(name, part) for name, part in parts if part and part.is_wrong]
    if not (wrong or slope.is_wrong):
        return
    if traced.stops_gradients:
        examination.drop("the gradient against differences: stop_gradient sets the two apart")
        return
    name, (by_gradient, by_differences, _) = wrong[0] if wrong else ("the arguments", slope)
    ratio = f", a ratio of {by_gradient / by_differences:.4g}" if by_differences else ""
    raise failure(
        f"the gradient by {name} is not the slope of the function, {where}",
        [
            f"along one direction the gradient gives {by_gradient:.7g}, and differences of the "
            f"function's own values give {by_differences:.7g}{ratio}",
            "look for a custom_vjp or custom_jvp, or a collective under check_vma=False",
        ],
    )
