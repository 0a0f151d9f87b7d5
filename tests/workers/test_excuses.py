"""A known fault excuses itself and nothing else. The faults here lie under stock JAX."""

import pytest
from msgspec.structs import replace

from published import STRIDED_SLICE
from shardcheck.backends.backend import Backend
from shardcheck.platforms.options import BackendOptions
from shardcheck.storage import formats
from shardcheck.triage.catalogue import entries, matching
from shardcheck.triage.catalogue.standing import Standings
from shardcheck_oracles import ops
from shardcheck_oracles.program import Step
from shardcheck_reports import documents
from support import (
    DATA,
    PLANTING,
    case_of,
    given,
    mesh,
    scalar,
    session_in,
    shardcheck,
    spec,
    stand_in,
    summary,
    under_stock,
)

DOUBLING = """
from jax import lax
def double(name, applies):
    plain = getattr(lax, name)
    def doubled(*args, **options):
        result = plain(*args, **options)
        is_struck = jax.sharding.get_abstract_mesh().size > 1 and result.dtype != bool
        return result + result if is_struck and {only} and applies(*args, **options) else result
    setattr(lax, name, doubled)
double("slice", lambda x, starts, limits, strides=None: max(strides or [1]) > 1)
double("pad", lambda x, value, config: any(each[2] for each in config))
double("reduce_window", lambda *args, base_dilation=None, **_: max(
    base_dilation or (args[6] if args[6:] else None) or [1]) > 1)
"""
SPLIT = spec("x")


def with_one_step(op, *more, dtype="s32", size=8):
    source = given(range(1, size + 1), SPLIT, dtype)
    step = Step((2,), op, (0, *(each.results[0] for each in more)), (SPLIT,))
    return case_of(mesh(x=2), [source], [*more, step], spec(""))


def near_known_faults(dtype):
    return [
        with_one_step(ops.Slice((1,), (8,), (2,)), dtype=dtype),
        with_one_step(ops.Pad(((0, 1, 1),)), scalar(1, 0, dtype), dtype=dtype),
        with_one_step(ops.ReduceWindow("add", (ops.WindowDim(2, base_dilation=2),)), dtype=dtype),
    ]


def doubling(folder, only="True"):
    return Backend(BackendOptions("cpu", variables=stand_in(folder, DOUBLING.format(only=only))))


@pytest.mark.parametrize("only", ["True", "result.dtype == 'uint16'"], ids=["all", "one type"])
def test_a_regression_in_the_ops_of_known_faults_is_new(only, backend, tmp_path):
    with doubling(tmp_path, only) as broken:
        session = session_in(tmp_path / "out", broken)
        for case in near_known_faults("u16"):
            assert backend.first.judged(case).verdict == "pass"
            result, findings = session.check(broken.first, case)
            assert (result.verdict, [each.known for each in findings]) == ("mismatch", [None])
    assert session.finish(complete=True).status == 1


def test_an_entry_whose_reproducer_fails_in_another_way_excuses_nothing(tmp_path):
    with doubling(tmp_path) as broken:
        _, (finding,) = session_in(tmp_path / "out", broken).check(broken.first, STRIDED_SLICE)
    assert finding.known is None


def test_near_misses_that_are_only_screened_still_show_a_regression(backend, tmp_path):
    entry = entries.ENTRIES["strided-slice-wrong-start"]

    def passes(checker):
        standings = Standings()
        standings.may_screen = True
        return standings.passes_near_misses(entry, checker)

    with doubling(tmp_path) as broken:
        assert (passes(backend.first), passes(broken.first)) == (True, False)


@pytest.mark.parametrize(
    "command",
    [
        ("run", "--suite", "programs", "--cases", 120),
        pytest.param(("qualify",), marks=pytest.mark.long),
    ],
)
def test_that_regression_fails_a_run_and_a_qualification(command, tmp_path):
    claims = 'ops = ["slice", "pad"]\ncollectives = []\nlevel = "programs"\nmeshes = [[2]]'
    (tmp_path / "profile.toml").write_text(f'name = "a"\n[claims]\n{claims}')
    options = ("--profile", tmp_path / "profile.toml", "--devices", 2, "--workers", 1)
    variables = under_stock(tmp_path, DOUBLING.format(only="True"))
    ran = shardcheck(*command, *options, "--out", tmp_path / "out", env=variables)
    new = [each for each in summary(tmp_path / "out")["findings"] if not each["known"]]
    assert ran.returncode == 1, ran.stdout + ran.stderr
    assert any(each["verdict"] == "mismatch" for each in new)


CURING = """
from shardcheck.child import execute
from shardcheck.triage.catalogue import cures, entries
from shardcheck_oracles.infer import case_types
load, entry = execute.load, entries.ENTRIES["negative-pad-misplaced"]
def load_cured(case, types, given=()):
    (cured,) = cures.cured(case, entry, case.program.returns)
    return load(cured, case_types(cured), given)
execute.load = load_cured
"""


def test_an_entry_that_has_been_fixed_is_reported(tmp_path, monkeypatch):
    names = ["negative-pad-misplaced", "variadic-reduce-mixed-floats"]
    monkeypatch.setattr(matching, "expected_of", lambda _: map(entries.ENTRIES.get, names))
    with Backend(BackendOptions("cpu", variables=stand_in(tmp_path, CURING))) as fixed:
        session = session_in(tmp_path / "out", fixed)
        session.look_for_fixes([fixed.first])
    report = session.finish(complete=True)
    assert report.summary.fixed == names[:1]
    assert names[0] in documents.terminal(report)


def test_sums_among_the_wrong_peers_are_not_taken_for_a_known_fault_of_dots(tmp_path, needs_hook):
    case = entries.reproducer(entries.ENTRIES["dot-split-many-ways"])
    variables = stand_in(tmp_path, PLANTING.format(name="all-reduce-wrong-groups"))
    with Backend(BackendOptions("cpu", devices=16, variables=variables)) as broken:
        _, findings = session_in(tmp_path / "out", broken).check(broken.first, case)
    assert [each.known for each in findings] == [None]


def test_a_case_that_may_not_be_excused_is_not(backend, tmp_path):
    case = entries.reproducer(entries.ENTRIES["negative-pad-misplaced"])
    for is_excusable in (True, False):
        session = session_in(tmp_path / str(is_excusable), backend)
        outcome = backend.first.judged(case)
        found = session.investigation(backend.first).findings(case, outcome, excusable=is_excusable)
        assert [bool(each.known) for each in found] == [is_excusable]


def test_a_pooling_that_shows_a_known_cause_in_another_op_is_known(backend, tmp_path):
    case = formats.parse_case((DATA / "pooling.json").read_text(), "pooling.json")
    _, (finding,) = session_in(tmp_path, backend).check(backend.first, case)
    assert entries.ENTRIES[finding.known].cause == "equal-size-taken-for-no-padding"


def test_a_known_fault_in_an_unused_step_of_an_eager_case_is_known(backend, tmp_path):
    name = "strided-slice-wrong-shape"
    case = entries.reproducer(entries.ENTRIES[name])
    unused = replace(
        case,
        execution="eager",
        program=replace(case.program, returns=case.program.params[:1]),
        outputs=(case.inputs[0].sharding,),
    )
    _, findings = session_in(tmp_path, backend).check(backend.first, unused)
    assert [each.known for each in findings] == [name]


@pytest.mark.long
def test_selftest_catches_regressions_beside_an_entry(tmp_path):
    options = ("--suite", "programs", "--cases", 150, "--workers", 1)
    ran = shardcheck("selftest", "--fault", "beside-strided-slice-wrong-start*", *options)
    assert (ran.returncode, "Caught 3 of 3" in ran.stdout) == (0, True), ran.stdout + ran.stderr
