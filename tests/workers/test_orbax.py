import json

from samples import sharding_file
from shardcheck.storage import store
from support import shardcheck


def checkpoint(folder, shape):
    (folder / "layer.w").mkdir(parents=True)
    (folder / "layer.w" / ".zarray").write_text(json.dumps({"shape": shape, "dtype": "bfloat16"}))
    (folder / "_sharding").write_text(sharding_file())
    return folder


def test_a_checkpoint_is_checked_with_its_true_types_and_left_as_it_was(tmp_path):
    folder = checkpoint(tmp_path / "step", [8, 4])
    before = sorted((path, path.stat().st_mtime_ns) for path in folder.rglob("*"))
    ran = shardcheck("check", folder, "--workers", 1, "--out", tmp_path / "out")
    assert (ran.returncode, "1 arrays have their true shapes" in ran.stdout) == (0, True), (
        ran.stderr
    )
    cases = [result.case for result in store.read_results(tmp_path / "out")]
    assert {str(case.inputs[0].type) for case in cases} == {"bf16[8,4]"}
    assert {case.mesh.devices for case in cases} == {(3, 0, 2, 1)}
    assert {case.topic.split()[0] for case in cases} >= {"gather", "restore", "slice_undoes_gather"}
    assert shardcheck("check", folder, cwd=folder).returncode == 2
    assert sorted((path, path.stat().st_mtime_ns) for path in folder.rglob("*")) == before


def test_a_planted_fault_is_caught_in_a_pasted_file(tmp_path, needs_hook):
    (tmp_path / "pasted.txt").write_text(f"Our layout:\n| {sharding_file()} |\n")
    options = ("--plant", "all-gather-sorts-groups", "--workers", 1, "--out", tmp_path / "out")
    ran = shardcheck("check", tmp_path / "pasted.txt", *options)
    assert (ran.returncode, "1 generated ones" in ran.stdout) == (1, True), ran.stderr
