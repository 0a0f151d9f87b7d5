"""Errors in JAX's own rules are findings, and only listed refusals are not."""

import pytest

from shardcheck.backends.backend import Backend
from shardcheck.hunt.tracing import Tracer
from shardcheck.platforms.options import BackendOptions
from shardcheck.running import refusals
from shardcheck_oracles import ops
from shardcheck_oracles.outcome import Failure
from shardcheck_oracles.program import Program, Step
from support import (
    case_of,
    given,
    mesh,
    saved,
    session_in,
    shardcheck,
    spec,
    stand_in,
    summary,
    under_stock,
)

BREAKING = """
def broken(*args, **options):
    raise {}
jax.numpy.flip = jax.lax.neg = broken
"""
DISAGREEING = "jax._src.core.ShardingTypeError('All operands should have the same sharding')"
CALL, PLAIN = ops.Library("jnp.flip", (("axis", 0),)), ops.Unary("negate")


@pytest.mark.parametrize(
    ("error", "op", "kind", "status"),
    [
        ("ValueError('a rule has tripped')", PLAIN, "auto", 1),
        ("NotImplementedError('some day')", PLAIN, "auto", 3),
        (DISAGREEING, CALL, "explicit", 1),
    ],
)
def test_an_error_while_tracing_is_never_a_pass(error, op, kind, status, tmp_path):
    case = case_of(mesh(kind, x=2), [given([1, 2], spec("x"))], [Step((1,), op, (0,))], spec("x"))
    path, out = saved(case, tmp_path / "case.json"), tmp_path / "out"
    environment = under_stock(tmp_path, BREAKING.format(error))
    ran = shardcheck("replay", path, "--out", out, env=environment)
    assert ran.returncode == status, ran.stdout + ran.stderr
    assert [each["known"] for each in summary(out)["findings"]] == [None] * (status == 1)
    assert ("stage   JAX's tracing" in ran.stdout) == (status == 1)


@pytest.mark.parametrize(("second", "verdict"), [(spec("x"), "error"), (spec(""), "pass")])
def test_only_operands_that_are_sharded_differently_may_be_said_to_disagree(
    second, verdict, tmp_path
):
    code = f"""
    add = jax.numpy.add
    def disagreeing(x, y):
        if jax.sharding.get_abstract_mesh().explicit_axes:
            raise {DISAGREEING}
        return add(x, y)
    jax.numpy.add = disagreeing
    """
    inputs = [given([1, 2], spec("x")), given([3, 4], second)]
    steps = [Step((2,), ops.Library("jnp.add"), (0, 1))]
    case = case_of(mesh("explicit", x=2), inputs, steps, spec("x"))
    with Backend(BackendOptions("cpu", variables=stand_in(tmp_path, code))) as broken:
        assert broken.first.judged(case).verdict == verdict


def test_a_function_that_ignores_its_out_sharding_is_at_fault(backend, tmp_path):
    step = Step((1,), ops.Library("jnp.ravel"), (0,), (spec("x"),))
    case = case_of(mesh("explicit", x=2), [given([[1, 2]], spec("", ""))], [step], spec("x"))
    code = "jax.numpy.ravel = lambda x, **ignored: x.reshape(-1)"
    with Backend(BackendOptions("cpu", variables=stand_in(tmp_path, code))) as broken:
        assert "has the wrong sharding" in broken.first.judged(case).detail
    assert backend.first.judged(case).verdict == "pass"


def test_a_map_along_an_explicit_axis_is_an_expected_refusal(backend, tmp_path):
    step = Step((1,), ops.Library("lax.map", (("batch_size", 0),)), (0,))
    case = case_of(mesh("explicit", x=2), [given([1, 2], spec("x"))], [step], spec("x"))
    session = session_in(tmp_path, backend)
    session.check(backend.first, case)
    rows = refusals.tally(session.finish(complete=True))
    assert [row.listed_as for row in rows] == ["map-along-an-explicit-axis"]


def test_a_sampler_without_a_reference_must_keep_to_its_support(backend, tmp_path):
    draw = Step((1,), ops.Library("jax.random.poisson", (("shape", (8,)),)), (0,))
    case = case_of(mesh(x=2), [given([1, 2], spec(""), "u32")], [draw], spec("x"))
    code = "jax.random.poisson = lambda key, rate, shape: jax.random.normal(key, shape)"
    with Backend(BackendOptions("cpu", variables=stand_in(tmp_path, code))) as broken:
        assert [each.first.judged(case).verdict for each in (backend, broken)] == [
            "pass",
            "mismatch",
        ]


def test_a_hunt_follows_up_a_refusal_that_is_not_listed(backend):
    tracer = Tracer(backend.target, 0, backend.environment)
    case = case_of(mesh(x=2), [given([1, 2], spec("x"))], [Step((1,), PLAIN, (0,))], spec("x"))
    messages = ("NotImplementedError: some day", "the backend has no f64")
    worth = [tracer.is_worth_running(case, Failure("unsupported", each)) for each in messages]
    assert worth == [True, False]


def test_a_hunt_finds_a_broken_rule_by_tracing_alone(tmp_path):
    code = """
    from jax._src.interpreters import ad
    from shardcheck.child import screen
    def broken(*args, **options):
        raise KeyError("lost")
    ad.primitive_jvps[jax.lax.mul_p] = broken
    ad.primitive_linearizations.pop(jax.lax.mul_p, None)
    screen.screen = lambda cases, environment: screen.Failure("inconclusive", "not today")
    """
    options = ("--seconds", 10, "--seed", 1, "--workers", 1, "--corpus", tmp_path / "corpus")
    ran = shardcheck("hunt", *options, "--out", tmp_path / "out", env=under_stock(tmp_path, code))
    assert ran.returncode == 1, ran.stdout + ran.stderr
    assert "KeyError in broken" in ran.stdout
    assert summary(tmp_path / "out")["traced"] > 0


def test_reach_names_what_a_run_left_out(tmp_path):
    case = case_of(mesh(x=2), [given([1, 2], spec("x"))], [Step((1,), CALL, (0,))], spec("x"))
    shardcheck("replay", saved(case, tmp_path / "case.json"), "--out", tmp_path / "out")
    primitives, handlers = shardcheck("reach", tmp_path / "out").stdout.split("handlers of")
    assert ("rev" in primitives.split(), "cumsum" in primitives.split()) == (False, True)
    assert ("reverse" in handlers.split(), "sort" in handlers.split()) == (False, True)


WHOLE_COTANGENT = """
from jax._src.interpreters import ad
def whole(cotangent, operand, dimensions):
    return [jax.sharding.reshard(jax.lax.rev(cotangent, dimensions), jax.P())]
ad.primitive_transposes[jax.lax.rev_p] = whole
ad.fancy_transposes.pop(jax.lax.rev_p, None)
"""


def test_a_wrongly_sharded_cotangent_is_known_only_of_the_ops_that_are_listed(tmp_path):
    body = Program((3,), (Step((4,), ops.Reverse((1,)), (3,)),), (4,))
    inputs = [given([[1, 2], [3, 4]], spec("x", ""), "f32")] * 2
    steps = [Step((2,), ops.Grad(0), (0, 1), regions=(body,))]
    case = case_of(mesh("explicit", x=2), inputs, steps, spec("x", ""))
    with Backend(BackendOptions("cpu", variables=stand_in(tmp_path, WHOLE_COTANGENT))) as broken:
        _, (finding,) = session_in(tmp_path / "out", broken).check(broken.first, case)
    assert finding.known is None
    assert "under the transpose of rev" in finding.outcome.detail
