import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P
from packaging.version import Version

import shardcheck
from shardcheck.running import verdict
from shardcheck.storage import store
from support import PLANTING, stand_in


def transformer_block(params, x):
    def norm(h):
        return (h - h.mean(-1, keepdims=True)) * lax.rsqrt(h.var(-1, keepdims=True) + 1e-5)

    q, k, v = (norm(x) @ params[name] for name in "qkv")
    x = x + jax.nn.softmax(q @ k.swapaxes(1, 2) / 8**0.5) @ v
    return x + jax.nn.gelu(norm(x) @ params["up"]) @ params["down"]


def test_a_transformer_block_and_its_gradient_conform(tmp_path):
    random = np.random.default_rng(0)
    shapes = {"q": (8, 8), "k": (8, 8), "v": (8, 8), "up": (8, 16), "down": (16, 8)}
    params = {name: random.normal(0, 0.2, shape).astype("f") for name, shape in shapes.items()}
    x = random.normal(size=(2, 4, 8)).astype("f")
    shardcheck.assert_conforms(transformer_block, params, x, gradients=True, cases=6, out=tmp_path)
    report = verdict.read_run(tmp_path)
    assert [counts["pass"] for counts in report.topics.values()] == [6, 6]


def test_a_known_fault_raises_with_the_op_and_the_users_line():
    def every_third(x):
        return lax.slice(x + 1, (2,), (3,), (3,))

    line = every_third.__code__.co_firstlineno + 1
    with pytest.raises(
        AssertionError, match=rf"slice goes wrong first, at .*test_functions.py:{line}"
    ):
        shardcheck.assert_conforms(every_third, jnp.arange(3.0))


def test_two_rotations_fail_from_the_bare_function():
    def rotations(x):
        def rotated(cut):
            return lax.concatenate(
                [lax.pad(x, 0.0, [(-cut, 0, 0)]), lax.pad(x, 0.0, [(0, cut - 4, 0)])], 0
            )

        return rotated(3) + rotated(1)

    with pytest.raises(AssertionError, match="hlo verifier"):
        shardcheck.assert_conforms(rotations, jnp.arange(4.0))


@pytest.mark.skipif(Version(jax.__version__) >= Version("0.11.2"), reason="fixed upstream")
def test_an_unclamped_start_is_found_from_an_example_that_is_in_range():
    with pytest.raises(AssertionError, match="dynamic_slice goes wrong first"):
        shardcheck.assert_conforms(
            lambda x, i: lax.dynamic_slice(x, (i,), (8,)), jnp.arange(1, 13), 2
        )


def test_pins_closures_and_keys(tmp_path):
    weights = np.arange(32.0, dtype="f").reshape(4, 8)

    def noisy(x, key):
        return {"y": x @ weights, "bits": jax.random.bits(key, (4,))}

    pins = {
        "mesh": {"data": 2},
        "in_shardings": [P("data"), P()],
        "out_shardings": [None, P(None, "data")],
    }
    shardcheck.assert_conforms(
        noisy, jnp.ones((2, 4)), jax.random.key(0), cases=2, out=tmp_path, **pins
    )
    cases = [result.case for result in store.read_results(tmp_path)]
    assert {(str(c.mesh), str(c.inputs[0].sharding), str(c.outputs[1])) for c in cases} == {
        ("data=2", '[{"data"}, {}]', '[{}, {"data"}]')
    }
    with pytest.raises(ValueError, match="does not divide"):
        shardcheck.assert_conforms(jnp.sin, jnp.ones(3), mesh={"x": 2}, in_shardings=[P("x")])


def test_an_op_without_a_reference_is_never_silently_passed():
    with pytest.warns(UserWarning, match="No reference for tan"):
        shardcheck.assert_conforms(lambda x: jnp.tan(x) + x, jnp.ones(8), cases=2)


def test_one_device_proves_nothing():
    with pytest.raises(shardcheck.UnprovedError):
        shardcheck.assert_conforms(jnp.sin, jnp.ones(4), devices=1, cases=2)


def test_a_plain_script_survives_an_abort_and_a_planted_fault_is_caught(tmp_path, needs_hook):
    stand_in(tmp_path, PLANTING.format(name="all-reduce-doubled"))
    script = """
import os, jax, jax.numpy as jnp, shardcheck
assert jax.device_count() == 1
os.environ["PYTHONPATH"] = "."
for function in (lambda x: x.sum(), lambda x: jax.lax.pad(x, 0.0, [(-1, 0, 1)])):
    try:
        shardcheck.assert_conforms(function, jnp.arange(2.0), mesh={"x": 2})
    except AssertionError as error:
        print(str(error).splitlines()[1].split()[0])
"""
    ran = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert ran.stdout.split() == ["mismatch", "crash"], ran.stderr
