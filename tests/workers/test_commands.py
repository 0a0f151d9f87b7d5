import json
import subprocess
import sys

import pytest

from shardcheck.storage import store
from shardcheck_oracles.scope import SUITES
from support import psum_case, result_count, saved, shardcheck, summary


def test_a_run_follows_the_contract_and_can_be_replayed_diffed_and_merged(tmp_path):
    parts = [tmp_path / "1", tmp_path / "2"]
    for index, part in enumerate(parts, 1):
        ran = shardcheck(
            "run", "--cases", 24, "--shard", f"{index}/2", "--workers", 1, "--out", part
        )
        assert ran.returncode == 0, ran.stdout + ran.stderr
    whole = tmp_path / "whole"
    assert shardcheck("report", *parts, "--out", whole).returncode == 0
    found = summary(whole)
    assert (found["format"], found["screened"], sum(found["counts"].values())) == (1, 0, 24)
    assert found["environment"].items() >= {"platform": "cpu", "devices": 8}.items()
    assert {result.suite for result in store.read_results(whole)} == set(SUITES)

    assert shardcheck("replay", whole, "--workers", 1, "--out", tmp_path / "again").returncode == 0
    compared = shardcheck("diff", whole, tmp_path / "again")
    assert (compared.returncode, "24 cases in both" in compared.stdout) == (0, True)
    assert shardcheck("diff", *parts).returncode == 2

    before = (whole / "results.jsonl").read_bytes()
    refused = shardcheck("run", "--out", whole)
    assert (refused.returncode, "already holds a run" in refused.stderr) == (2, True)
    assert (whole / "results.jsonl").read_bytes() == before


def test_diff_tells_what_broke_from_what_was_fixed(tmp_path, needs_hook):
    case, good, bad = (
        saved(psum_case(), tmp_path / "case.json"),
        tmp_path / "good",
        tmp_path / "bad",
    )
    shardcheck("replay", case, "--out", good)
    replayed = shardcheck("replay", good, "--plant", "all-reduce-doubled", "--out", bad)
    assert (replayed.returncode, summary(bad)["findings"][0]["ops"]) == (1, ["all_reduce"])
    broke, fixed = shardcheck("diff", good, bad), shardcheck("diff", bad, good)
    assert (broke.returncode, "1 broke, 0 fixed" in broke.stdout) == (1, True)
    assert (fixed.returncode, "0 broke, 1 fixed" in fixed.stdout) == (0, True)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--platform", "nosuch"], "nosuch"),
        (["--plugin", __file__], "did not start"),
        (["--shard", "3/2"], "I/N"),
        (["--suite", "nosuch"], "placement"),
        (["--timeout", "nan"], "above 0"),
        (["--timeout", "inf"], "at most"),
        (["--seconds", "nan"], "above 0"),
        (["--baseline", "nosuch"], "is not a run"),
        (["--coordinator", "127.0.0.1:1"], "Slurm"),
    ],
)
def test_what_is_not_there_is_exit_2_and_stores_nothing(options, cause, tmp_path):
    ran = shardcheck("run", "--cases", 1, "--out", tmp_path / "out", *options)
    assert (ran.returncode, cause in ran.stderr) == (2, True), ran.stderr
    assert not (tmp_path / "out").exists()


def test_gspmd_really_runs_or_is_refused(backend, tmp_path):
    case = saved(psum_case(), tmp_path / "case.json")
    ran = shardcheck("replay", case, "--partitioner", "gspmd", "--out", tmp_path / "out")
    if "gspmd" in backend.environment.partitioners:
        (result,) = store.read_results(tmp_path / "out")
        assert result.outcome.witnesses[0].partitioner == "gspmd"
    else:
        assert (ran.returncode, "has no gspmd" in ran.stderr) == (2, True)


def test_one_device_proves_nothing(tmp_path):
    ran = shardcheck("run", "--devices", 1, "--cases", 6, "--workers", 1, "--out", tmp_path)
    assert (ran.returncode, "no communication was tested" in ran.stdout) == (3, True)


@pytest.mark.long
def test_selftest_catches_faults_of_some_devices_sizes_and_types(tmp_path, needs_hook):
    names = ("all-reduce-one-bad-replica", "all-reduce-groups-of-3", "all-reduce-f16-only")
    faults = [option for name in names for option in ("--fault", name)]
    ran = shardcheck(
        "selftest", "--suite", "collectives", "--cases", 400, "--out", tmp_path, *faults
    )
    rows = json.loads((tmp_path / "selftest.json").read_text())
    assert (ran.returncode, [row["verdict"] for row in rows]) == (0, ["mismatch"] * 3)


def test_help_loads_nothing_heavy():
    code = "import sys, shardcheck.cli, shardcheck.pytest_plugin; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"jax", "numpy", "hypothesis"} & set(loaded)


def test_two_processes_judge_each_others_buffers(tmp_path, needs_hook):
    options = ("--processes", 2, "--suite", "collectives", "--suite", "identities", "--cases", 20)
    ran = shardcheck("run", *options, "--out", tmp_path / "stock")
    found = summary(tmp_path / "stock")
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert (found["environment"]["processes"], result_count(tmp_path / "stock")) == (2, 20)
    # The others meet JAX's known faults, or need what CPU lacks.
    assert found["counts"]["pass"] >= 13
    assert not found["counts"].get("inconclusive")
    case = saved(psum_case(8), tmp_path / "case.json")
    planted = ("--processes", 2, "--plant", "runtime-drops-a-bit@1")
    shardcheck("replay", case, *planted, "--out", tmp_path / "bad")
    (result,) = store.read_results(tmp_path / "bad")
    assert set(result.outcome.mismatch.wrong) == {4, 5, 6, 7}
