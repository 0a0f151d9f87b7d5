import numpy as np
from msgspec.structs import replace

from shardcheck_oracles import ops, propagation
from shardcheck_oracles.bounds import Value
from shardcheck_oracles.evaluate import apply
from shardcheck_oracles.judge import judge
from shardcheck_oracles.outcome import Observation, gist
from shardcheck_oracles.program import Step
from support import case_of, given, mesh, psum_case, spec


def seen(*buffers, dtype=np.int32):
    return [Observation(((dict(enumerate(np.array(b, dtype) for b in buffers)),),))]


def test_one_bad_replica_is_a_mismatch():
    right = [[16, 20]] * 4
    assert judge(psum_case(), seen(*right)).verdict == "pass"
    outcome = judge(psum_case(), seen(*right[:3], [16, 21]))
    assert outcome.detail == "device 3 (x=3), index [1]: found 21, wanted 20; 1 of 4 devices differ"
    assert outcome.mismatch.wrong == {3: (1,)}


def test_a_missing_device_or_another_type_is_a_mismatch():
    assert judge(psum_case(), seen(*[[16, 20]] * 3)).verdict == "mismatch"
    assert judge(psum_case(), seen(*[[16, 20]] * 4, dtype=np.int64)).verdict == "mismatch"


def test_an_unreduced_value_is_judged_by_its_sum():
    pending = spec("", unreduced=("x",))
    step = Step((1,), ops.Reshard(), (0,), (pending,))
    case = case_of(mesh("explicit", x=2), [given([1, 2], spec("x"))], [step], pending)
    assert judge(case, seen([5, -1], [-4, 3])).verdict == "pass"
    assert judge(case, seen([1, 2], [1, 2])).verdict == "mismatch"


def test_a_transfer_must_keep_the_sign_of_zero_but_compiled_code_need_not():
    def verdict(via):
        step = Step((1,), ops.Reshard(via), (0,), (spec(""),))
        case = case_of(mesh(x=1), [given([-0.0], spec(""), "f32")], [step], spec(""))
        return judge(replace(case, execution="stepwise"), seen([0.0], dtype=np.float32)).verdict

    assert (verdict("device_put"), verdict("jit")) == ("mismatch", "pass")


def test_a_transfer_may_change_the_payload_of_a_nan_but_must_keep_it_a_nan():
    step = Step((1,), ops.Reshard("device_put"), (0,), (spec(""),))
    case = case_of(mesh(x=1), [given([np.nan], spec(""), "f32")], [step], spec(""))
    case, other = replace(case, execution="stepwise"), np.uint32([0x7FC00001]).view("f")
    assert judge(case, seen(other, dtype=np.float32)).verdict == "pass"
    assert judge(case, seen([np.inf], dtype=np.float32)).verdict == "mismatch"


def test_a_later_run_that_differs_is_a_mismatch():
    (right,), (wrong,) = seen(*[[16, 20]] * 4), seen(*[[16, 0]] * 4)
    assert "first run" in judge(psum_case(), [Observation(right.runs + wrong.runs)]).detail


def test_each_rule_of_propagation_can_fail():
    def broken(op, inputs, annotation, found, on=None):
        step = Step((len(inputs),), op, tuple(range(len(inputs))), (annotation,))
        case = case_of(on or mesh(x=2, y=2), inputs, [step], spec(*[""] * len(found.dims)))
        return (propagation.broken_rule(case, {len(inputs): found}) or "").partition(":")[0]

    negate, x = ops.Unary("negate"), given(range(4), spec("x"))
    assert broken(negate, [x], spec("y"), spec("y")) == ""
    assert broken(negate, [x], spec("y"), spec("yx")) == "a closed dimension changed"
    assert broken(negate, [x], spec("y", open_dims=(0,)), spec("yx")) == ""
    assert "lost its axes" in broken(negate, [x], spec("y", open_dims=(0,)), spec("x"))
    assert "did not take" in broken(negate, [x], None, spec(""))
    assert "invalid" in broken(negate, [x], None, spec("xx"))
    late = given(range(4), spec("y", priorities=(1,)))
    assert broken(ops.Binary("add"), [x, late], None, spec("x")) == ""
    assert broken(ops.Binary("add"), [x, late], None, spec("y")) == "a later priority won"
    assert "sub-axes" in broken(ops.Reshape((2, 2)), [x], None, spec("", ""), mesh(x=4))


def test_a_symptom_leaves_out_the_particulars_of_a_case():
    assert gist("Expected f32[2,3]{1,0}, not f32[1]: %a.1 = copy") == gist(
        "Expected s8[4], not s8[]"
    )
    assert gist("Check failed: a > 1 (0 vs. 1)") == "Check failed: a > 1"


def test_top_k_leaves_the_order_of_zeros_open_beside_a_row_with_slack():
    rows = np.array([[0.0, -0.0, -1], [3, 1, 2]], np.float32)
    for slack in (None, np.array([[0.0] * 3, [0.1] * 3])):
        _, indices = apply(ops.TopK(2), [Value(rows, slack)])
        assert indices.spread.tolist() == [[np.inf, np.inf], [0, 0]]
