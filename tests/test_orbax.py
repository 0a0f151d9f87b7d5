import base64
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardcheck.errors import UsageError
from shardcheck.inputs import orbax
from shardcheck.storage import store
from support import shardcheck


def sharding_file(**changes):
    entry = {
        "sharding_type": "NamedSharding",
        "shape": [2, 2],
        "axis_names": ["data", "model"],
        "partition_spec": [["model", "data"]],
        "device_mesh": {"mesh": [[{"id": 40}, {"id": 10}], [{"id": 30}, {"id": 20}]]},
    }
    return json.dumps({base64.urlsafe_b64encode(b"layer.w").decode(): json.dumps(entry | changes)})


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


def test_types_are_read_from_an_ocdbt_store(tmp_path):
    tensorstore = pytest.importorskip("tensorstore")
    kvstore = tensorstore.KvStore.open({"driver": "ocdbt", "base": f"file://{tmp_path}/"}).result()
    kvstore["layer.w/zarr.json"] = json.dumps({"shape": [6], "data_type": "float32"})
    with pytest.raises(UsageError, match=r"'layer.w'.*does not divide f32\[6\]"):
        orbax.workload(sharding_file(), tmp_path / "_sharding")


def test_a_planted_fault_is_caught_in_a_pasted_file(tmp_path, needs_hook):
    (tmp_path / "pasted.txt").write_text(f"Our layout:\n| {sharding_file()} |\n")
    options = ("--plant", "all-gather-sorts-groups", "--workers", 1, "--out", tmp_path / "out")
    ran = shardcheck("check", tmp_path / "pasted.txt", *options)
    assert (ran.returncode, "1 generated ones" in ran.stdout) == (1, True), ran.stderr


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (sharding_file(partition_spec=["expert"]), "'expert' is not in the mesh"),
        (sharding_file(partition_spec=["data", "data"]), "twice"),
        (sharding_file(shape=[2, 3]), "lists 4 devices"),
        (sharding_file(shape=[1000, 1000]), "1 to 4096"),
        (sharding_file()[:-20], "line 1"),
        ("{}", "no arrays"),
    ],
)
def test_bad_files_name_their_cause(text, cause):
    with pytest.raises(UsageError, match=cause):
        orbax.workload(text, Path("pasted"))


VALUES = st.recursive(
    st.none() | st.integers(-1, 3) | st.sampled_from(["data", "id", "mesh", "PositionalSharding"]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["id", "mesh"]), inner)
    ),
)
KEYS = ["sharding_type", "shape", "axis_names", "axis_types", "partition_spec", "device_mesh"]


@given(st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=2))
def test_a_mangled_file_is_read_or_refused(changes):
    try:
        assert orbax.workload(sharding_file(**changes), Path("pasted")).devices > 1
    except UsageError as error:
        assert "layer.w" in str(error)
