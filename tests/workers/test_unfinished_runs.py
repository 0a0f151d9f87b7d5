"""A run passes only if it did what it set out to do."""

import json
import os
import shutil
import signal
from xml.etree import ElementTree

import pytest

from shardcheck.running import verdict
from shardcheck_oracles.scope import DEFAULT_CASES
from support import (
    PLANTING,
    psum_case,
    result_count,
    saved,
    shardcheck,
    started,
    summary,
    under_stock,
    wait_for,
)

SMALL = ("--suite", "collectives", "--cases", 6, "--workers", 1)
SLOW = """
compile_ = jax.stages.Lowered.compile
jax.stages.Lowered.compile = lambda *a, **k: (time.sleep(0.5), compile_(*a, **k))[1]
"""
REFUSING = """
def refusing(*args, **options):
    raise jax.errors.JaxRuntimeError("UNIMPLEMENTED: no")
jax.stages.Lowered.compile = refusing
"""


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parts")
    for index in (1, 2):
        ran = shardcheck("run", *SMALL, "--shard", f"{index}/2", "--out", folder / str(index))
        assert ran.returncode == 0, ran.stdout + ran.stderr
    return folder / "1", folder / "2"


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("killed")
    process = started("run", "--workers", 1, "--out", folder)
    wait_for(lambda: result_count(folder) >= 5)
    process.send_signal(signal.SIGKILL)
    process.communicate()
    return folder


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """One case, which passes, is refused, and comes out wrong."""
    folder = tmp_path_factory.mktemp("runs")
    case = saved(psum_case(), folder / "case.json")
    faults = {"good": "", "refused": REFUSING, "wrong": PLANTING.format(name="all-reduce-doubled")}
    for name, code in faults.items():
        shardcheck("replay", case, "--out", folder / name, env=under_stock(folder, code))
    return folder


def test_the_default_run_is_a_number_of_cases_and_not_a_time(killed):
    assert sum(summary(killed)["plan"]["cases"].values()) == DEFAULT_CASES


def test_a_slow_backend_that_runs_out_of_time_is_unproved(tmp_path):
    options = ("--cases", 50, "--seconds", 2, "--workers", 1, "--out", tmp_path / "out")
    ran = shardcheck("run", *options, env=under_stock(tmp_path, SLOW))
    assert (ran.returncode, "planned cases did not run" in ran.stdout) == (3, True), ran.stdout


def test_the_report_of_a_killed_run_is_unproved_in_junit_too(killed):
    reported = shardcheck("report", killed, "--format", "junit")
    (suite,) = ElementTree.fromstring(reported.stdout)
    assert (reported.returncode, suite.get("errors")) == (3, "1")


def test_a_merge_that_lacks_a_part_is_unproved(parts, tmp_path):
    merged = shardcheck("report", parts[0], "--out", tmp_path)
    assert (merged.returncode, "part 2 of 2 is missing" in merged.stdout) == (3, True)


def edited(run, folder, edit):
    copy = shutil.copytree(run, folder)
    content = summary(copy)
    edit(content)
    (copy / "summary.json").write_text(json.dumps(content))
    return copy


@pytest.mark.parametrize(
    ("index", "edit", "cause"),
    [
        (0, lambda content: None, "give each part once"),
        (1, lambda content: content.update(seed=7), "its seed is 7"),
        (1, lambda content: content["environment"].update(devices=4), "its devices is 4"),
    ],
)
def test_a_merge_refuses_what_is_no_other_part(index, edit, cause, parts, tmp_path):
    other = edited(parts[index], tmp_path / "other", edit)
    merged = shardcheck("report", parts[0], other, "--out", tmp_path / "out")
    assert (merged.returncode, cause in merged.stderr) == (2, True), merged.stderr
    assert not (tmp_path / "out").exists()


def test_the_same_folder_twice_is_refused(parts, tmp_path):
    assert shardcheck("report", *parts, parts[0], "--out", tmp_path).returncode == 2


@pytest.mark.parametrize(
    ("before", "after", "status"),
    [("good", "refused", 1), ("refused", "wrong", 1), ("refused", "good", 0)],
)
def test_diff_sees_whatever_got_worse(before, after, status, runs, needs_hook):
    assert shardcheck("diff", runs / before, runs / after).returncode == status


def test_diff_against_a_killed_run_is_unproved(killed, tmp_path):
    finished = edited(killed, tmp_path / "finished", lambda content: content.update(complete=True))
    compared = shardcheck("diff", finished, killed)
    assert (compared.returncode, "B did not finish" in compared.stdout) == (3, True)


@pytest.mark.parametrize(
    ("baseline", "fault", "status"),
    [
        ("wrong", PLANTING.format(name="all-reduce-doubled"), 0),
        ("good", PLANTING.format(name="all-reduce-doubled"), 1),
        ("good", REFUSING, 3),
    ],
    ids=["as before", "newly wrong", "newly refused"],
)
def test_a_baseline_excuses_only_what_it_had(baseline, fault, status, runs, tmp_path, needs_hook):
    options = ("--baseline", runs / baseline, "--out", tmp_path / "out")
    ran = shardcheck("replay", runs / "case.json", *options, env=under_stock(tmp_path, fault))
    assert ran.returncode == status, ran.stdout + ran.stderr
    assert verdict.read_run(tmp_path / "out").status == status


def test_a_plugin_that_fails_to_start_is_exit_2_unless_cpu_was_asked_for(tmp_path):
    plugin = tmp_path / "jax_plugins" / "acme"
    plugin.mkdir(parents=True)
    (plugin / "__init__.py").write_text("def initialize():\n    raise OSError('no acme driver')\n")
    variables = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    variables["PYTHONPATH"] = str(tmp_path)
    args = ("replay", saved(psum_case(), tmp_path / "case.json"), "--out", tmp_path / "out")
    ran = shardcheck(*args, env=variables)
    assert (ran.returncode, "no acme driver" in ran.stderr) == (2, True), ran.stdout + ran.stderr
    assert shardcheck(*args, "--platform", "cpu", env=variables).returncode == 0
