import random
from typing import get_args

import pytest
from msgspec.structs import replace

from shardcheck.backends.backend import Backend
from shardcheck.platforms.options import BackendOptions
from shardcheck.simulation.limits import can_screen, is_beyond_simulator
from shardcheck.triage.catalogue import entries, matching
from shardcheck_generators import resharding, stream, topics
from shardcheck_generators.choices import Choices
from shardcheck_generators.target import Target
from shardcheck_oracles import coverage, ops
from shardcheck_oracles.case import Execution
from shardcheck_oracles.program import Step
from shardcheck_oracles.rewrite import joined
from support import (
    case_of,
    generated,
    given,
    mapped,
    mesh,
    session_in,
    shardcheck,
    spec,
    summary,
)


def test_a_failure_that_the_backend_lacks_on_a_smaller_mesh_is_no_finding(tmp_path, needs_hook):
    """The screener has a planted fault, as a wrong simulator would."""
    case = mapped(
        ops.CollectivePermute(("x",), None, ((0, 1),)), mesh(x=16), given(range(16), spec("x"))
    )
    faulty = BackendOptions("cpu", devices=16, planted="permute-backwards")
    with Backend(BackendOptions("cpu")) as backend, Backend(faulty) as other:
        screener = other.own_screener(other.first)
        investigation = session_in(tmp_path, backend).investigation(backend.first, screener)
        outcome = screener.screen_alone(case)
        assert outcome.verdict == "mismatch"
        assert list(investigation.findings(case, outcome)) == []


def test_the_simulator_agrees_with_the_backend(backend, needs_hook):
    screener = backend.own_screener(backend.first)
    cases = list(filter(can_screen, generated(150, seed=1)))
    outcomes = [(case, screener.screen_alone(case)) for case in cases]
    simulated = [pair for pair in outcomes if not is_beyond_simulator(pair[1])]
    assert len(simulated) >= 0.95 * len(cases)
    assert {case.execution for case, _ in simulated} == set(get_args(Execution)) - {"eager"}
    passed_both = 0
    for case, outcome in simulated:
        real = backend.first.judged(case)
        # A screen lowers dead code too, so it alone may meet a known error or abort.
        in_screen_alone = real.verdict == "pass" and outcome.verdict in ("error", "crash")
        failure = outcome if in_screen_alone else real
        known = matching.showing_as(failure, matching.in_compiler_of(backend.environment))
        explained = real.verdict == "unsupported" or any(
            matching.suspicions(known, case, backend.environment, widely=True)
        )
        assert outcome.verdict == real.verdict or explained, (case.id, outcome, real)
        passed_both += outcome.verdict == real.verdict == "pass"
    assert passed_both >= 0.85 * len(cases)


def test_the_simulator_factorizes_as_lapack_does(backend, needs_hook):
    screener = backend.own_screener(backend.first)
    leading = given([[[1, 9, 2], [20, 1, 3], [2, 1, 40]]] * 2, spec("x", "", ""), "f32")
    for name in ("lax.linalg.lu", "jnp.linalg.qr", "jnp.linalg.eigh", "jnp.linalg.svd"):
        steps = [Step((1,), ops.Library(name), (0,))]
        case = case_of(mesh(x=2), [leading], steps, spec("", "", ""))
        assert screener.screen_alone(case).verdict == "pass", name


@pytest.mark.long
def test_the_simulator_reads_what_each_op_compiles_to(backend, needs_hook):
    steered = stream.cases(list(topics.TOPICS), Target(), 0, slice(0, 1000, 1))
    cases = sorted(filter(can_screen, steered), key=lambda case: len(case.program.steps))
    # CPU cannot lower the first, and the tests of targets read it. The others need devices.
    unread = set(coverage.all_op_names()) - {"collective_broadcast", "callback", "far_slice"}
    for case in cases:
        names = {use.op for use in coverage.uses(case)}
        if names & unread and backend.first.screen_alone(case).verdict == "pass":
            unread -= names
    assert unread == set()


def test_a_hunt_confirms_what_it_screens_and_keeps_a_corpus(tmp_path, needs_hook):
    corpus, out = tmp_path / "corpus", tmp_path / "out"
    options = ("--seconds", 10, "--seed", 1, "--workers", 1, "--corpus", corpus, "--out", out)
    ran = shardcheck("hunt", "--plant", "all-reduce-doubled", *options)
    found = summary(out)
    assert ran.returncode == 1, ran.stdout + ran.stderr
    assert found["screened"] > 0 < found["counts"]["mismatch"]
    assert any(not each["known"] and each["blame"] == "backend" for each in found["findings"])
    assert corpus.read_text().count("\n") > 0


def test_shardings_of_one_program_are_screened_together_as_they_are_alone(backend, needs_hook):
    steps = [Step((1,), ops.Reduce(("add",), (0,)), (0,))]
    case = case_of(mesh(x=2, y=2), [given([range(4)] * 4, spec("x", "y"))], steps, spec(""))
    cases = [case, *resharding.variants(Choices(random.Random(0).randrange), case, 6)]

    def collectives(outcome):
        return outcome.verdict, {each.op for each in outcome.witnesses[0].collectives}

    alone = [collectives(backend.first.screen_alone(each)) for each in cases]
    assert list(map(collectives, backend.first.screen(cases))) == alone
    assert len({frozenset(ops_) for _, ops_ in alone}) > 1


def test_a_hunts_quick_match_hides_no_new_fault_in_the_same_case(tmp_path, needs_hook):
    known = entries.reproducer(entries.ENTRIES["update-slice-not-clamped"])
    on, axis = known.mesh, known.mesh.names[0]
    source = given(range(1, 1 + on.size), spec([axis]))
    both = joined([known, mapped(ops.AllReduce((axis,), None, "add"), on, source)])
    with Backend(BackendOptions("cpu", planted="all-reduce-doubled")) as backend:
        checker = backend.first
        checker.environment = replace(checker.environment, builtin_cpu=True)
        investigation = session_in(tmp_path, backend).investigation(checker, checker)
        outcome = checker.screen_alone(both)
        assert investigation.repeated_faults(both, outcome) == []
        assert None in [each.known for each in investigation.findings(both, outcome)]


def test_a_hunt_screens_meshes_that_are_too_large_to_run(tmp_path, needs_hook):
    options = ("--seconds", 4, "--seed", 2, "--workers", 1, "--corpus", tmp_path / "corpus")
    ran = shardcheck("hunt", "--devices", 512, "--out", tmp_path / "out", *options)
    assert ran.returncode in (0, 1), ran.stderr
    assert summary(tmp_path / "out")["screened"] > 0
