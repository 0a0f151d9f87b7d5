import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from samples import sharding_file
from shardcheck.errors import UsageError
from shardcheck.inputs import orbax


def test_types_are_read_from_an_ocdbt_store(tmp_path):
    tensorstore = pytest.importorskip("tensorstore")
    kvstore = tensorstore.KvStore.open({"driver": "ocdbt", "base": f"file://{tmp_path}/"}).result()
    kvstore["layer.w/zarr.json"] = json.dumps({"shape": [6], "data_type": "float32"})
    with pytest.raises(UsageError, match=r"'layer.w'.*does not divide f32\[6\]"):
        orbax.workload(sharding_file(), tmp_path / "_sharding")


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
