from importlib.metadata import version

import numpy as np
import pytest
from msgspec.structs import replace
from packaging.version import Version

from shardcheck_oracles import ops
from shardcheck_oracles.judge import COLLAPSED, judge
from shardcheck_oracles.laws import HEADLINE
from shardcheck_oracles.outcome import Witness
from shardcheck_oracles.program import Step
from support import case_of, generated, given, mesh, spec


def headline_cases(route, count=3):
    cases = generated(250, ["identities"])
    return [c for c in cases if c.law.name == HEADLINE and c.law.route == route][:count]


def test_sides_that_compile_alike_prove_nothing(backend):
    (case,) = headline_cases("shard_map", 1)
    observations = [backend.first.observe(side) for side in case.sides]
    assert judge(case, observations).verdict == "pass"
    alike = [replace(each, witness=observations[0].witness) for each in observations]
    assert judge(case, alike).detail.startswith(COLLAPSED)
    silent = [replace(each, witness=Witness(executables=i)) for i, each in enumerate(observations)]
    assert judge(case, silent).verdict == "inconclusive"


def test_the_headline_law_is_witnessed_by_each_route(backend):
    routes = ["reshard", "shard_map"]
    routes += ["shardy"] * ("sharded_to_unreduced" in backend.environment.shardy_ops)
    for case in (case for route in routes for case in headline_cases(route)):
        _, outcome = backend.first.check(case)
        assert outcome.verdict == "pass", outcome.detail
        assert [witness.ops for witness in outcome.witnesses] == [["all_gather"], ["all_reduce"]]


# By version, since the probe would take a broken pipeline of ours for one that jaxlib lacks.
@pytest.mark.skipif(Version(version("jax")) < Version("0.10.2"), reason="needs Shardy's lowering")
def test_a_reshard_for_which_shardy_writes_an_idle_permute_passes(backend):
    source, target = given(np.arange(144).reshape(12, 12), spec("y", "x")), spec("", "yx")
    case = case_of(mesh(x=2, y=3), [source], [Step((1,), ops.Reshard(), (0,), (target,))], target)
    outcome = backend.first.judged(replace(case, execution="shardy_ops"))
    assert outcome.verdict == "pass", outcome.detail
