import os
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
from shardcheck.storage import store
from support import PLANTING, stand_in


def transformer_block(params, x):
    def norm(h):
        return (h - h.mean(-1, keepdims=True)) * lax.rsqrt(h.var(-1, keepdims=True) + 1e-5)

    q, k, v = (norm(x) @ params[name] for name in "qkv")
    x = x + jax.nn.softmax(q @ k.swapaxes(1, 2) / 8**0.5) @ v
    return x + jax.nn.gelu(norm(x) @ params["up"]) @ params["down"]


@pytest.mark.long
def test_a_transformer_block_and_its_gradient_conform():
    random = np.random.default_rng(0)
    shapes = {"q": (8, 8), "k": (8, 8), "v": (8, 8), "up": (8, 16), "down": (16, 8)}
    params = {name: random.normal(0, 0.2, shape).astype("f") for name, shape in shapes.items()}
    x = random.normal(size=(2, 4, 8)).astype("f")
    proof = shardcheck.assert_conforms(transformer_block, params, x, gradients=True, cases=3)
    assert (len(proof.judged), proof.dropped) == (7, {})
    assert all(shares["f32"] > 0.9 for shares in proof.judged.values())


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
def test_an_unclamped_start_is_an_exposure_where_the_example_is_in_range():
    with pytest.warns(UserWarning, match="dynamic_slice at .*, if its start passes 4"):
        shardcheck.assert_conforms(
            lambda x, i: lax.dynamic_slice(x, (i,), (8,)), jnp.arange(1, 13), 2
        )


def test_arguments_are_taken_as_jit_takes_them(tmp_path):
    def scaled(params, how, x, times):
        return {"y": (getattr(jnp, how)(x) @ params["w"] + params["b"],) * times}

    params = {"w": jax.ShapeDtypeStruct((4, 4), "f"), "b": np.ones(4, "f")}
    pins = {"mesh": {"m": 2}, "in_shardings": (P("m"), P(), None), "out_shardings": {"y": P("m")}}
    args = (params, "tanh", np.eye(4, dtype="f"), 2)
    shardcheck.assert_conforms(scaled, *args, static_argnums=3, cases=2, out=tmp_path, **pins)
    for case in (result.case for result in store.read_results(tmp_path)):
        placed = (*(given.sharding for given in case.inputs[:2]), *case.outputs)
        assert [each.dims[0] for each in placed] == [("m",)] * 4
    with pytest.raises(ValueError, match="in_shardings fits neither"):
        shardcheck.assert_conforms(jnp.add, 1.0, 2.0, mesh={"m": 2}, in_shardings=[P()])
    with pytest.raises(TypeError, match="'platfrom'"):
        shardcheck.assert_conforms(jnp.sin, 1.0, platfrom="cpu")


def test_the_users_own_values_are_run_whatever_their_size_or_the_time_limit(tmp_path):
    x = np.full((2048, 2048), 1e30, "f")
    x[3, 5] = np.nan
    options = {"mesh": {"x": 2}, "seconds": 1e-3, "cases": 3, "out": tmp_path}
    proof = shardcheck.assert_conforms(lambda x: (-x + x / 2).sum(1), x, **options)
    (result,) = store.read_results(tmp_path)
    assert result.case.inputs[0].content(None).tobytes() == x.tobytes()
    assert proof.dropped == {"the limit of 0.001 s was reached": 2}


def test_an_inverse_is_judged_on_regular_matrices(capsys):
    proof = shardcheck.assert_conforms(
        jnp.linalg.inv, jax.ShapeDtypeStruct((4, 4), "f"), cases=3, workers=2, progress=True
    )
    assert (proof.judged["result"]["f32"], proof.dropped, proof.notes) == (1, {}, [])
    assert ": pass" in capsys.readouterr().err


def test_an_output_without_a_useful_tolerance_is_unproved():
    def chaotic(x):
        return x, lax.fori_loop(0, 200, lambda _, x: 3.9 * x * (1 - x), jax.nn.sigmoid(x))

    with pytest.raises(shardcheck.UnprovedError, match=r"never judged: result\[1\]"):
        shardcheck.assert_conforms(chaotic, np.linspace(1, 2, 8, dtype="f"), cases=1)


ON_DEVICES = """
import jax, jax.numpy as jnp, numpy as np, shardcheck
from random import Random
from hypothesis import find, given, settings
from jax.sharding import AxisType, PartitionSpec as P
from shardcheck import strategies

mesh = jax.make_mesh((2, 2), ("data", "model"), axis_types=(AxisType.Explicit,) * 2)
with jax.set_mesh(mesh):
    x = jax.device_put(np.arange(32, dtype="f").reshape(4, 8), P("data", "model"))
    layer = lambda x: jnp.einsum("bd,cd->bc", x, x, out_sharding=P("data"))
    assert shardcheck.assert_conforms(layer, x, cases=2).meshes == ["data=2 model=2"]
    plain = lambda x: x @ x.T
    proof = shardcheck.assert_equivalent(layer, plain, x, axes=mesh.axis_names)
    assert "data=4 model=2" in proof.meshes

splits = []

@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(strategies.placed_arrays((12, 8), np.float16))
def draw(x):
    assert (x.dtype, x.sharding.mesh.axis_names) == (np.float16, ("x", "y"))
    splits.append(not x.is_fully_replicated)

draw()
assert sum(splits) > 0.75 * len(splits), sum(splits)
meshes = strategies.jax_meshes(("data", "model"))
shardings = meshes.flatmap(lambda mesh: strategies.named_shardings(mesh, (12, 8)))
least = find(shardings, lambda each: not each.is_fully_replicated, random=Random(0))
assert [device.id for device in least.mesh.devices.flat] == [0, 1], least
"""


def test_explicit_axes_in_context_and_the_strategies_for_jaxs_own_objects(tmp_path):
    variables = os.environ | {"JAX_NUM_CPU_DEVICES": "8"}
    command = [sys.executable, "-c", ON_DEVICES]
    ran = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr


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
