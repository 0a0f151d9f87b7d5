"""The oracle against independent implementations."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from interpreter import lowered
from shardcheck.storage import formats
from shardcheck_generators import growth
from shardcheck_generators.choices import strategy
from shardcheck_generators.steps import library, matrices, regions
from shardcheck_generators.stream import drawer
from shardcheck_generators.suites import programs, transforms
from shardcheck_generators.suites.library import LIBRARY, calls
from shardcheck_generators.target import Target
from shardcheck_oracles.expected import expected_outputs
from shardcheck_oracles.library import FUNCTIONS
from shardcheck_oracles.rewrite import on_one_device

RECIPES = [recipe for recipe in growth.PLAIN + regions.RECIPES if recipe.name != "shard_map"]


def unsharded_cases(recipe, count):
    def build(choose):
        return programs.graph("test", [recipe], choose, Target(2), most_steps=1)

    draw = drawer(strategy(build))
    return [case for i in range(count) if (case := on_one_device(draw(f"{recipe.name} {i}")))]


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.name)
def test_references_agree_with_unsharded_jax(recipe, backend):
    count = 40 if recipe.name in ("unary", "function") else 10
    outcomes = [backend.first.judged(case) for case in unsharded_cases(recipe, count)]
    # CPU cannot compile a reduction of mixed float types at all.
    assert [o.detail for o in outcomes if o.failed and "precisions" not in o.detail] == []
    assert sum(outcome.verdict == "pass" for outcome in outcomes) >= count // 2


@pytest.mark.parametrize("topic", ["grad", "jvp", "remat"])
def test_exact_differences_agree_with_unsharded_jax(topic, backend):
    draw = drawer(strategy(lambda choose: transforms.derivative(topic, choose, Target(2))))
    cases = filter(None, (on_one_device(draw(str(i))) for i in range(15)))
    verdicts = [backend.first.judged(case).verdict for case in cases]
    assert set(verdicts) <= {"pass", "inconclusive"}
    assert verdicts.count("pass") >= 8


@pytest.mark.long
def test_every_library_function_agrees_with_unsharded_jax(backend):
    recipes = (*LIBRARY, matrices.FACTORIZE, library.CALLBACKS[-1])
    draw = drawer(
        strategy(lambda choose: calls("test", recipes, choose, Target(2, only_traced=True)))
    )
    cases = filter(None, (on_one_device(draw(str(i))) for i in range(4000)))
    unconfirmed = set(FUNCTIONS)
    for case in cases:
        if unconfirmed & set(case.program.op_names()):
            outcome = backend.first.judged(case)
            assert not outcome.failed, (case.program.op_names(), outcome.detail)
            unconfirmed -= set(case.program.op_names()) if outcome.verdict == "pass" else set()
        if not unconfirmed:
            break
    assert unconfirmed == set()


@pytest.mark.parametrize("topic", ["nonlinear_grad", "composed"])
def test_differences_agree_with_unsharded_jax_and_would_show_a_tenth_too_much(topic, backend):
    draw = drawer(strategy(lambda choose: transforms.composed(topic, choose, Target(2))))
    cases = list(filter(None, (on_one_device(draw(str(i))) for i in range(40))))
    assert "mismatch" not in [backend.first.judged(case).verdict for case in cases]
    wanted = [expected_outputs(case)[0] for case in cases]
    tight = [(v.spread < 0.1 * abs(v.array)).any() for v in wanted if v.array.any()]
    assert sum(tight) > 0.8 * len(tight)


@pytest.mark.long
def test_references_agree_with_stablehlos_interpreter(tmp_path):
    lacking = ("fft", "cholesky", "triangular_solve", "approx_top_k", "top_k", "random_bits")
    recipes = [recipe for recipe in RECIPES if recipe.name not in lacking]
    cases = [
        (recipe.name, formats.case_text(case), text)
        for recipe in recipes
        for case in unsharded_cases(recipe, 12)
        if (text := lowered(case))
    ]
    (tmp_path / "cases.json").write_text(json.dumps(cases))
    script = Path(__file__).parents[1] / "interpreter.py"
    ran = subprocess.run(
        [sys.executable, script, tmp_path / "cases.json"],
        capture_output=True,
        text=True,
        check=True,
    )
    verdicts = json.loads(ran.stdout)
    assert [name for name, verdict in verdicts if verdict == "mismatch"] == []
    unconfirmed = {r.name for r in recipes} - {
        name for name, verdict in verdicts if verdict == "pass"
    }
    assert unconfirmed == set()
