"""Real models are judged in their own types: tightly enough to fail, and with no false alarm."""

import warnings

import pytest

pytest.importorskip("flax")

import equinox as eqx
import jax
import numpy as np
from flax import nnx

import shardcheck
from models import MODELS
from shardcheck.planting.faults import QUIRKS
from support import PLANTING, stand_in

NAMES = [
    pytest.param(name, marks=[] if name in ("block", "experts") else [pytest.mark.long])
    for name in MODELS
]
pytestmark = pytest.mark.filterwarnings("ignore:exposed to")


@pytest.fixture
def plant(tmp_path, monkeypatch, needs_hook):
    def planted(name):
        variables = stand_in(tmp_path, PLANTING.format(name=name))
        monkeypatch.setenv("PYTHONPATH", variables["PYTHONPATH"])

    return planted


@pytest.mark.parametrize("name", NAMES)
def test_a_model_passes_with_its_outputs_judged_in_their_own_types(name):
    function, *args = MODELS[name]()
    proof = shardcheck.assert_conforms(function, *args)
    own = [np.dtype(leaf.dtype).name for leaf in jax.tree.leaves(jax.eval_shape(function, *args))]
    short = {"bfloat16": "bf16", "float32": "f32", "int32": "s32"}
    shares = [each[short[dtype]] for each, dtype in zip(proof.judged.values(), own, strict=True)]
    assert (min(shares) >= 0.95, proof.dropped) == (True, {})


@pytest.mark.parametrize("name", NAMES)
def test_a_model_fails_when_an_all_reduce_loses_one_addend(name, plant, tmp_path):
    plant("all-reduce-misses-last-rank")
    with pytest.raises(AssertionError, match="mismatch"):
        shardcheck.assert_conforms(*MODELS[name](), out=tmp_path / "out")


@pytest.mark.long
@pytest.mark.parametrize("quirk", QUIRKS)
@pytest.mark.parametrize("name", MODELS)
def test_a_right_but_different_backend_raises_no_alarm(name, quirk, plant):
    plant(quirk)
    assert shardcheck.assert_conforms(*MODELS[name](seed=1), seed=1, cases=3).runs > 0


def test_a_decode_loop_is_exposed_to_an_unclamped_update():
    decode, *args = MODELS["decode_loop"]()
    pins = {"mesh": {"time": 2}, "out_shardings": (None, jax.P(None, "time"))}
    with pytest.warns(UserWarning, match="update-slice-not-clamped"):
        proof = shardcheck.assert_conforms(decode, *args, cases=1, **pins)
    (exposure,) = (each for each in proof.exposures if each.fault == "update-slice-not-clamped")
    assert "models.py:" in exposure.condition
    assert exposure.condition.endswith("if its start passes 7")
    with warnings.catch_warnings(), pytest.raises(AssertionError, match="clamp the start"):
        shardcheck.assert_conforms(decode, *args, cases=1, strict=True, **pins)


@pytest.mark.parametrize(
    "make",
    [
        lambda: eqx.nn.MLP(8, 4, 16, 1, key=jax.random.key(0)),
        lambda: nnx.Linear(8, 4, rngs=nnx.Rngs(0)),
    ],
    ids=["equinox", "nnx"],
)
def test_a_module_can_be_an_argument(make):
    x = np.linspace(-1, 1, 32, dtype="f").reshape(4, 8)
    proof = shardcheck.assert_conforms(lambda model, x: jax.vmap(model)(x), make(), x, cases=2)
    assert proof.judged["result"]["f32"] == 1
