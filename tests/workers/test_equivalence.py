import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AbstractMesh, AxisType
from jax.sharding import PartitionSpec as P

import shardcheck
from mistakes import COLUMNS_ROWS, MISTAKES, W, X, unchecked
from support import PLANTING, stand_in

NAMES = [
    pytest.param(name, marks=[pytest.mark.long] if place % 3 else [])
    for place, name in enumerate(MISTAKES)
]
MATMUL = MISTAKES["missing_psum"].make(wrong=False)


def automatic(size):
    return AbstractMesh((size,), ("x",), axis_types=(AxisType.Auto,))


@pytest.mark.parametrize("name", NAMES)
def test_a_mistake_is_caught_and_its_right_version_passes(name):
    make, reference, args, says, options = MISTAKES[name]
    with pytest.raises(AssertionError, match=says):
        shardcheck.assert_equivalent(make(wrong=True), reference, *args, **options)
    proof = shardcheck.assert_equivalent(make(wrong=False), reference, *args, **options)
    assert (proof.judged["result"].get("f64", 1), proof.runs > 0) == (1, True)


def test_meshes_go_past_the_machine_and_the_refused_ones_are_counted():
    proof = shardcheck.assert_equivalent(MATMUL, jnp.matmul, X, W, axes="x", devices=2)
    assert (proof.meshes, proof.runs) == (["x=2", "x=3", "x=4", "x=6", "x=12"], 1)
    ((reason, count),) = proof.dropped.items()
    assert ("not evenly divisible" in reason, count) == (True, 4)


def test_a_function_keeps_a_mesh_of_its_own():
    body = unchecked(COLUMNS_ROWS, P())
    own = body(lambda x, w: lax.pmean(x @ w, "x"), mesh=automatic(4))
    with pytest.raises(AssertionError, match="divided by 4, the size of axis `x`"):
        shardcheck.assert_equivalent(own, jnp.matmul, X, W)


def test_what_proves_nothing_says_why():
    with pytest.raises(AssertionError, match=r"raises on every mesh.*unbound axis name: y"):
        shardcheck.assert_equivalent(lambda x: lax.psum(x, "y"), lambda x: x, X, axes="x")
    with pytest.raises(shardcheck.UnprovedError, match="not evenly divisible"):
        shardcheck.assert_equivalent(MATMUL, jnp.matmul, X[:, :1], W[:1], axes="x")
    with pytest.raises(shardcheck.UnprovedError, match="no reference for tan"):
        shardcheck.assert_equivalent(jnp.tan, jnp.tan, X, axes="x")
    with pytest.raises(shardcheck.UnprovedError, match="several devices along x"):
        shardcheck.assert_equivalent(jnp.sin, jnp.sin, X, axes="x")


def test_an_output_that_is_never_judged_is_unproved():
    def undefined(x):
        return x, x * jnp.nan

    sharded = unchecked(P("x"), P("x"))(undefined)
    with pytest.raises(shardcheck.UnprovedError, match=r"never judged: result\[1\]"):
        shardcheck.assert_equivalent(sharded, undefined, X, axes="x")


def test_the_backend_runs_the_smallest_meshes(tmp_path, monkeypatch, needs_hook):
    variables = stand_in(tmp_path, PLANTING.format(name="all-reduce-misses-last-rank"))
    monkeypatch.setenv("PYTHONPATH", variables["PYTHONPATH"])
    with pytest.raises(AssertionError, match="all_reduce goes wrong first"):
        shardcheck.assert_equivalent(MATMUL, jnp.matmul, X, W, axes="x", out=tmp_path / "out")


def softplus(slope):
    function = jax.custom_vjp(lambda x: jnp.logaddexp(x, 0))
    function.defvjp(lambda x: (function(x), x), lambda x, g: (g * slope(x),))
    return function


@pytest.mark.parametrize("has_reference", [True, False])
def test_a_wrong_custom_gradient_is_caught_though_the_reference_has_it_too(has_reference):
    def check(function):
        if not has_reference:
            return shardcheck.assert_conforms(function, X, gradients=True, cases=1)
        sharded = unchecked(P("x"), P("x"))(function)
        return shardcheck.assert_equivalent(sharded, function, X, axes="x", gradients=True)

    with pytest.raises(AssertionError, match=r"gradient by args\[0\] is not the slope"):
        check(softplus(lambda x: 1.01 * jax.nn.sigmoid(x)))
    assert not any("differences" in why for why in check(softplus(jax.nn.sigmoid)).dropped)


def test_only_a_stop_gradient_of_the_users_excuses_a_gradient():
    proof = shardcheck.assert_conforms(
        lambda x: x * lax.stop_gradient(x), X, gradients=True, cases=1
    )
    assert any("stop_gradient" in why for why in proof.dropped)
    wrong = softplus(jnp.tanh)
    with pytest.raises(AssertionError, match="not the slope"):
        shardcheck.assert_conforms(
            lambda x: jax.nn.log_softmax(wrong(x)), X, gradients=True, cases=1
        )


def test_replicas_that_disagree_fail_assert_conforms_too():
    local = unchecked(P("x"), P())(np.sum, mesh=automatic(2))
    with pytest.raises(AssertionError, match=r"replicas disagree(.|\n)*psum over `x`"):
        shardcheck.assert_conforms(local, X)


def with_noise(key, x):
    return x + jax.random.normal(key, X.shape)


def own_rows(key, x):
    noise = jax.random.normal(key, X.shape)
    return x + lax.dynamic_slice_in_dim(noise, lax.axis_index("x") * len(x), len(x))


def rounded(x):
    return lax.reduce_precision(x, 8, 7)


ODD_ONES = {
    "random numbers": (unchecked((P(), P("x")), P("x"))(own_rows), with_noise, jax.random.key, X),
    "reduced precision": (unchecked(P("x"), P("x"))(rounded), rounded, X),
    "a broadcast": (
        unchecked(P("x"), P())(lambda x: lax.pbroadcast(x[0], "x", 0)),
        lambda x: x[0],
        X,
    ),
    "no arguments": (
        lambda x: x * unchecked((), P())(lambda: lax.pmin(lax.axis_index("x"), "x") + 2)(),
        lambda x: 2 * x,
        X,
    ),
    "partly manual": (
        unchecked(P("x"), P())(lambda x: lax.psum(x.sum(0), "x"), axis_names={"x"}),
        lambda x: x.sum(0),
        X,
    ),
}


@pytest.mark.parametrize("name", ODD_ONES)
def test_less_common_code_is_judged(name):
    sharded, reference, *args = ODD_ONES[name]
    args = [arg(0) if callable(arg) else arg for arg in args]
    axes = ("x", "y") if name == "partly manual" else "x"
    proof = shardcheck.assert_equivalent(sharded, reference, *args, axes=axes)
    assert proof.judged["result"]["f64"] == 1


def test_a_pmax_behind_a_product_is_an_exposure():
    largest = unchecked(COLUMNS_ROWS, P())(lambda x, w: lax.pmax(x @ w, "x"), mesh=automatic(2))
    with pytest.warns(
        UserWarning, match=r"all_reduce at .*test_equivalence.py:\d+, if it meets a NaN"
    ):
        shardcheck.assert_conforms(largest, X, W, cases=1)
