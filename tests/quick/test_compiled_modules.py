"""The forms that XLA's GPU compiler emits, against values written out in full."""

import json

import numpy as np
import pytest

from shardcheck.simulation.machine import SimulatorError, simulate
from shardcheck_oracles.tensor import NUMPY

ADD = "add {\n  a = f32[] parameter(0)\n  b = f32[] parameter(1)\n  ROOT c = f32[] add(a, b)\n}\n"
GLOBAL = "channel_id=1, replica_groups={{0,1}}, use_global_device_ids=true"


def results(lines, *arguments, before=ADD, dtype="f32"):
    """Each argument and each result has a list for each of two devices."""
    body = "".join(f"  {line}\n" for line in lines)
    held = [[np.array(part, NUMPY[dtype]) for part in each] for each in arguments]
    ran = simulate(f"{before}ENTRY main {{\n{body}}}", 2, held)
    found = [[part.astype(float).tolist() for part in ran.buffers(v)] for v in ran.program.returns]
    return found if found[1:] else found[0]


X = "x = f32[2]{0} parameter(0)"
HELD = [[1, 2], [30, 40]]


@pytest.mark.parametrize(
    "shape", ["(f32[2]{0}, f32[2]{0})", "((f32[2]{0}, f32[2]{0}), (f32[2]{0}, f32[2]{0}))"]
)
def test_a_combined_asynchronous_all_reduce_in_its_old_and_new_shapes(shape):
    lines = [
        X,
        "y = f32[2]{0} negate(x)",
        f"s = {shape} all-reduce-start(x, y), {GLOBAL}, to_apply=add",
        "d = (f32[2]{0}, f32[2]{0}) all-reduce-done(s)",
        "ROOT r = f32[2]{0} copy(%d#1)",
    ]
    assert results(lines, HELD) == [[-31, -42]] * 2


def test_a_wrapped_collective_and_a_copy_from_the_host():
    scatter = f"f32[1]{{0}} reduce-scatter(p), {GLOBAL}, dimensions={{0}}, to_apply=add"
    wrapped = f"w {{\n  p = f32[2]{{0}} parameter(0)\n  ROOT s = {scatter}\n}}\n"
    lines = [
        X,
        "c = (f32[2]{0}, f32[2]{0:S(5)}, u32[]) copy-start(x)",
        "h = f32[2]{0} copy-done(c)",
        "s = ((f32[2]{0}), f32[1]{0}) async-start(h), calls=w",
        "ROOT d = f32[1]{0} async-done(s)",
    ]
    assert results(lines, HELD, before=ADD + wrapped) == [[31], [42]]


def test_receives_get_what_their_channel_sent_in_order_and_else_zeros():
    channel = "channel_id=1, frontend_attributes={_xla_send_recv_source_target_pairs={{0,1}}}"
    lines = [X, "t = token[] after-all()"]
    lines += [f"r{n} = (f32[2]{{0}}, u32[], token[]) recv(t), {channel}" for n in "01"]
    lines += [f"d{n} = (f32[2]{{0}}, token[]) recv-done(r{n}), channel_id=1" for n in "01"]
    lines += ["y = f32[2]{0} add(x, d0#0)"]
    lines += [f"s{v} = (f32[2]{{0}}, u32[], token[]) send({v}, t), {channel}" for v in "xy"]
    root = "ROOT r = (f32[2]{0}, f32[2]{0}) tuple(y, d1#0)"
    assert results([*lines, root], HELD) == [[[1, 2], [31, 42]], [[0, 0], [1, 2]]]
    with pytest.raises(SimulatorError, match="lacks: a receive whose send"):
        results([*lines[:-1], root], HELD)


def test_a_broadcast_comes_from_the_first_of_its_group():
    root = "ROOT b = f32[2]{0} collective-broadcast(x), channel_id=1, replica_groups={{1,0}}"
    assert results([X, root], HELD) == [[30, 40]] * 2


def test_a_known_trip_count_overrules_the_condition():
    regions = (
        "never {\n  p = f32[2]{0} parameter(0)\n  ROOT no = pred[] constant(false)\n}\n"
        "twice {\n  q = f32[2]{0} parameter(0)\n  ROOT d = f32[2]{0} add(q, q)\n}\n"
    )
    loop = "ROOT w = f32[2]{0} while(x), condition=never, body=twice"
    assert results([X, loop], HELD, before=regions) == HELD
    counted = loop + ', backend_config={"known_trip_count":{"n":"2"}}'
    assert results([X, counted], HELD, before=regions) == [[4, 8], [120, 160]]


def call(shape, operands, target, config=None, more=""):
    settings = f", backend_config={json.dumps(config, separators=(',', ':'))}" if config else ""
    line = (
        f'c = ({shape}, s8[64]{{0}}) custom-call({operands}){more}, custom_call_target="{target}"'
    )
    return [line + settings, f"ROOT r = {shape} get-tuple-element(c), index=0"]


def test_unwritten_memory_is_not_zero():
    root = 'ROOT b = f32[2]{0} custom-call(), custom_call_target="AllocateBuffer"'
    assert 0 not in results([X, root], HELD)[0]


def test_cublas_scales_adds_and_rectifies():
    numbers = {"lhs_contracting_dimensions": ["1"], "rhs_contracting_dimensions": ["0"]}
    config = {"alpha_real": 2, "beta": 1, "dot_dimension_numbers": numbers, "epilogue": "BIAS_RELU"}
    params = ["m = f32[2,2]{1,0} parameter(0)", "v = f32[2]{0} parameter(1)"]
    lines = call(
        "f32[2,2]{1,0}", "m, m, m, v", "__cublas$lt$matmul", {"gemm_backend_config": config}
    )
    assert results(params + lines, [[[1, 2], [3, 4]]], [[-20, 100]])[0] == [[0, 122], [13, 148]]
    with pytest.raises(SimulatorError, match="lacks: cuBLAS's epilogue GELU"):
        results(
            [line.replace("BIAS_RELU", "GELU") for line in params + lines],
            [[[1, 2], [3, 4]]],
            [[0, 0]],
        )


def test_cudnns_gradients_are_the_adjoints_of_its_forward_convolution():
    shapes = {"x": (2, 4, 7), "w": (6, 2, 3), "y": (2, 6, 3)}
    values = {k: np.random.default_rng(0).integers(-4, 5, shape) for k, shape in shapes.items()}
    window = ", window={size=3 stride=2 pad=1_1 rhs_dilate=2}"
    window += ", dim_labels=bf0_oi0->bf0, feature_group_count=2"
    products = set()
    for kind, result, operands in (
        ("Forward", "y", "xw"),
        ("BackwardInput", "x", "yw"),
        ("BackwardFilter", "w", "xy"),
    ):
        typed = {k: f"f32{list(shape)}{{2,1,0}}".replace(" ", "") for k, shape in shapes.items()}
        params = [f"{k} = {typed[k]} parameter({n})" for n, k in enumerate(operands)]
        lines = call(typed[result], ", ".join(operands), f"__cudnn$conv{kind}", more=window)
        found = results(params + lines, *([values[k]] for k in operands))[0]
        products.add((np.array(found) * values[result]).sum())
    assert len(products) == 1 and products != {0}


def test_cub_sorts_pairs_stably_and_takes_both_zeros_for_one():
    lines = [
        "k = f32[5]{0} parameter(0)",
        "v = f32[5]{0} iota(), iota_dimension=0",
        "c = (f32[5]{0}, f32[5]{0}, u8[9]{0}) custom-call(k, v), "
        'custom_call_target="xla.gpu.ext.cub_sort_pairs", backend_config={descending = true}',
        "ROOT r = f32[5]{0} get-tuple-element(c), index=1",
    ]
    assert results(lines, [[-0.0, -3, 7, 0.0, -1]])[0] == [2, 0, 3, 4, 1]


def test_4_bit_integers_are_packed_low_half_first():
    lines = [
        "x = s4[2,2]{1,0:E(4)} parameter(0)",
        "b = u8[2]{0} bitcast(x)",
        "back = s4[4]{0:E(4)} bitcast(b)",
        "ROOT r = (u8[2]{0}, s4[4]{0:E(4)}) tuple(b, back)",
    ]
    packed, back = results(lines, [[[1, 2], [-1, -8]]], dtype="s4")
    assert (packed[0], back[0]) == ([0x21, 0x8F], [1, 2, -1, -8])
