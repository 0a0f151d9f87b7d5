"""Derivatives of nonlinear bodies, against formulas worked out by hand."""

import numpy as np
import pytest

from shardcheck.errors import UsageError
from shardcheck.storage import formats
from shardcheck_oracles import ops
from shardcheck_oracles.expected import expected_outputs
from shardcheck_oracles.infer import case_types
from shardcheck_oracles.program import Program, Step
from shardcheck_oracles.tensor import InvalidCaseError
from support import case_of, given, mesh, spec

X, SEED = np.array([-1.5, -0.25, 0.5, 2.0]), np.array([1.0, -2.0, 3.0, 1.0])


def nested(kinds, op, first=2, x=0, seed=1):
    """The outermost derivative's step. Each has the same seed."""
    result, own_x, own_seed, inner = range(first, first + 4)
    step = Step((inner,), op, (own_x,))
    if kinds[1:]:
        step = nested(kinds[1:], op, inner, own_x, own_seed)
    body = Program((own_x, own_seed), (step,), step.results)
    return Step((result,), kinds[0](0, nonlinear=True), (seed, x, seed), regions=(body,))


def derived(kinds, op, x=X):
    inputs = [given(x, spec(""), "f32"), given(np.resize(SEED, len(x)), spec(""), "f32")]
    return case_of(mesh(x=2), inputs, [nested(kinds, op)], spec(""))


@pytest.mark.parametrize(
    ("kinds", "formula"),
    [
        ([ops.Grad], np.cos),
        ([ops.Jvp], np.cos),
        ([ops.Grad, ops.Jvp], lambda x: -np.sin(x)),
        ([ops.Jvp, ops.Grad, ops.Grad], lambda x: -np.cos(x)),
    ],
)
def test_derivatives_to_the_third_are_right_and_tight(kinds, formula):
    (found,) = expected_outputs(derived(kinds, ops.Unary("sine")))
    wanted = formula(X) * SEED ** len(kinds)
    assert (abs(found.array - wanted) <= found.slack).all()
    assert found.slack.max() < 0.02 * abs(wanted).max()


def test_only_the_element_at_a_kink_is_left_open():
    (found,) = expected_outputs(derived([ops.Grad], ops.Unary("abs"), [-1.0, 0.0, 1.0, 2.0]))
    assert np.isinf(found.slack).tolist() == [False, True, False, False]
    assert found.array[[0, 2, 3]].tolist() == [-1, 3, 1]


def test_a_gradient_in_a_shard_map_counts_every_devices_result():
    summed = Program((5,), (Step((6,), ops.AllReduce(("x",), None, "add"), (5,)),), (6,))
    body = Program((3, 4), (Step((7,), ops.Grad(0), (4, 3), regions=(summed,)),), (7,))
    op = ops.ShardMap(("x",), (spec("x"),) * 2, (spec("x"),))
    inputs = [given([1, 2], spec("x"), "f32"), given([10, 3], spec("x"), "f32")]
    case = case_of(mesh(x=2), inputs, [Step((2,), op, (0, 1), regions=(body,))], spec("x"))
    assert expected_outputs(case)[0].array.tolist() == [13, 13]


def test_a_body_may_not_show_how_an_unreduced_operand_is_divided():
    body = Program((2,), (Step((3,), ops.Unary("abs"), (2,)),), (3,))
    pending = spec("", unreduced=("x",))
    step = Step((1,), ops.ShardMap(("x",), (pending,), (pending,)), (0,), regions=(body,))
    with pytest.raises(InvalidCaseError, match="how a sum is divided"):
        case_types(case_of(mesh("explicit", x=2), [given([1], spec(""))], [step], spec("")))


def test_a_stored_case_with_too_costly_derivatives_is_refused():
    case = derived([ops.Grad] * 4, ops.Unary("sine"), np.arange(100.0))
    with pytest.raises(UsageError, match="derivatives"):
        formats.parse_case(formats.case_text(case), "test")


@pytest.mark.parametrize(
    "op",
    [
        ops.Library("os.system"),
        ops.Library("jnp.flip", (("axis=print(1), y", 0),)),
        ops.Library("jnp.tile", (("reps", (2**20, 2**20)),)),
    ],
)
def test_a_stored_call_is_one_of_the_listed_with_modest_arguments(op):
    case = case_of(mesh(x=2), [given([1, 2], spec(""))], [Step((1,), op, (0,))], spec(""))
    with pytest.raises(UsageError):
        formats.parse_case(formats.case_text(case), "test")
