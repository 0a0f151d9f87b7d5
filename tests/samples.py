"""Inputs for `check` and `qualify`, made for the tests."""

import base64
import json

import numpy as np

from shardcheck.backends.profile import read_profile

CALLS = """\
{r} init 1
{r} comm_size 3
{r} bcast 5e1 1 1
{r} reduce 4 1e6 2
{r} allReduce 3 0
{r} scan 2 0 5
{r} exscan 2 0
{r} barrier
{r} gather 2 2 1
{r} scatter 3 3 0 5 5
{r} allGather 2 2
{r} allToAll 2 2 1 1
{r} gatherV {own} 3 0 1 2
{r} scatterV 3 0 1 {own} 0
{r} allGatherV {own} 3 0 1 0 3 3
{r} allToAllV 9 {row} 9 {column}
{r} reduceScatter 3 0 1 0
{r} Isend {next} 7 1
{r} recv {last} 7 1
{r} finalize
"""
MATRIX = np.array([[1, 0, 2], [3, 1, 0], [4, 2, 2]])


def rank_text(r):
    row, column = (" ".join(map(str, each)) for each in (MATRIX[r], MATRIX[:, r]))
    return CALLS.format(
        r=r, own=(3, 0, 1)[r], row=row, column=column, next=(r + 1) % 3, last=(r - 1) % 3
    )


def sharding_file(**changes):
    entry = {
        "sharding_type": "NamedSharding",
        "shape": [2, 2],
        "axis_names": ["data", "model"],
        "partition_spec": [["model", "data"]],
        "device_mesh": {"mesh": [[{"id": 40}, {"id": 10}], [{"id": 30}, {"id": 20}]]},
    }
    return json.dumps({base64.urlsafe_b64encode(b"layer.w").decode(): json.dumps(entry | changes)})


PROFILE = """
name = "young"

[backend]
platform = "cpu"
devices = 2
environment = { VENDOR_TOKEN = "hunter2-secret" }

[claims]
level = "placement"
"""
WAIVER = """
[[waivers]]
id = "{id}"
ops = ["{op}"]
verdict = "mismatch"
reason = "The ring adds twice."
bug = "https://bugs.example/1"
"""


def profile_of(tmp_path, text):
    (tmp_path / "profile.toml").write_text(text)
    return read_profile(tmp_path / "profile.toml")
