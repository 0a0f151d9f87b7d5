"""The oracle against values written out in full."""

import numpy as np
import pytest

from shardcheck_oracles import ops
from shardcheck_oracles.bounds import Value
from shardcheck_oracles.evaluate import apply
from shardcheck_oracles.expected import expected_outputs
from shardcheck_oracles.tensor import NUMPY
from support import given, mapped, mesh, spec

X = ("x",)


@pytest.mark.parametrize(
    ("op", "wanted"),
    [
        (ops.AllReduce(X, None, "add"), [[16, 20]] * 4),
        (ops.AllReduce(X, ((3,), (0, 2, 1)), "maximum"), [[5, 6], [5, 6], [5, 6], [7, 8]]),
        (ops.AllGather(X, ((1, 0), (2, 3)), 0, True), [[3, 4, 1, 2]] * 2 + [[5, 6, 7, 8]] * 2),
        (ops.ReduceScatter(X, ((0, 1), (3, 2)), -1, True), [[4], [6], [14], [12]]),
        (ops.AllToAll(X, ((0, 1), (2, 3)), 0, 0, False), [[1, 3], [2, 4], [5, 7], [6, 8]]),
        (ops.CollectivePermute(X, None, ((0, 2), (2, 1))), [[0, 0], [5, 6], [1, 2], [0, 0]]),
        (ops.CollectiveBroadcast(X, None, 2), [[5, 6]] * 4),
    ],
)
def test_collectives_device_by_device(op, wanted):
    (result,) = expected_outputs(mapped(op, mesh(x=4), given(range(1, 9), spec("x"))))
    assert result.array.reshape(4, -1).tolist() == wanted


def test_ragged_all_to_all_lands_runs_at_the_senders_offsets():
    operands = [[[10, 11, 12], [20, 21, 22]], [[0] * 4] * 2]
    plan = [[[0, 1], [0, 2]], [[1, 2], [2, 0]], [[3, 0], [0, 2]], [[1, 2], [2, 0]]]
    arrays = [list(np.array(each)) for each in operands + plan]
    results = ops.RaggedAllToAll(X, None).reference(2, *arrays)
    assert [each.tolist() for each in results] == [[20, 21, 0, 10], [11, 12, 0, 0]]


def slack_of(op, *operands, dtype="f32"):
    with np.errstate(all="ignore"):
        return apply(op, [Value(np.array(x, NUMPY[dtype])) for x in operands])[0].spread.tolist()


def test_slack_is_zero_only_where_every_order_is_exact():
    total = ops.Reduce(("add",), (1,))
    exact, cancelling = slack_of(total, [[100, 100, -50], [256, 1, -256]], dtype="bf16")
    assert exact == 0
    assert cancelling >= 1


def test_what_the_spec_leaves_open_is_never_judged():
    assert slack_of(ops.Binary("add"), [127, 1], [1, 1], dtype="s8") == [np.inf, 0]
    assert slack_of(ops.Binary("divide"), [4, 4], [0, 2], dtype="s32") == [np.inf, 0]
    assert slack_of(ops.Convert("s8"), [np.nan, 300, 2.5]) == [np.inf, np.inf, 0]
    overwrite = ops.Scatter((), (0,), (0,), (), (), "fill", None)
    assert slack_of(overwrite, [0, 0], [[0], [0], [1]], [5, 6, 7], dtype="s32") == [np.inf, 0]
