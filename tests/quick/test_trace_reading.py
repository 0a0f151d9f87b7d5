import re
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from samples import MATRIX, rank_text
from shardcheck.errors import UsageError
from shardcheck.inputs.mpi import replay, semantics, steps, trace
from shardcheck.inputs.recognise import read_input

MERGED = "".join(map(rank_text, range(3)))


def exchanges(text):
    return steps.exchanges(trace.read({Path("trace"): text}))


def matrix(step, ranks=3):
    return step.counts.among(np.arange(ranks)).tolist()


def test_counts_types_and_roots():
    found = {each.action: each for each in exchanges(MERGED)}
    assert len(found) == 16
    assert matrix(found["alltoallv"]) == list(map(list, MATRIX))
    assert matrix(found["gatherv"]) == [[0, 0, 3], [0, 0, 0], [0, 0, 1]]
    assert matrix(found["exscan"]) == [[0, 2, 2], [0, 0, 2], [0, 0, 0]]
    assert matrix(found["bcast"]) == [[0, 0, 0], [50, 50, 50], [0, 0, 0]]
    assert (found["bcast"].dtype, found["bcast"].root) == ("s32", 1)
    assert (found["allreduce"].dtype, matrix(found["send"])[2]) == ("f64", [7, 0, 0])


@pytest.mark.parametrize(
    ("code", "dtype", "guess"),
    [
        (38, "f32", ""),
        (40, "f64", ""),
        (43, "c128", ""),
        (47, "s32", ""),
        (41, "f64", "datatype 41 is replayed as f64"),
        (32, "u8", "datatype 32 is replayed as bytes"),
        (-1, "u8", "a derived datatype is replayed as bytes"),
    ],
)
def test_a_datatype_keeps_its_kind_or_is_labelled(code, dtype, guess):
    text = f"0 iallreduce 4 0 {code}\n0 ISsend 1 0 4 {code}\n"
    text += f"1 iallreduce 4 0 {code}\n1 irecv 0 0 4 {code}\n"
    found = [(each.action, each.dtype, each.guess) for each in exchanges(text)]
    assert found == [("allreduce", dtype, guess), ("send", dtype, guess)]


def test_steps_of_many_ranks_take_the_room_of_their_trace():
    ranks = 4096
    lines = "{0} allreduce 8 0 5\n{0} scan 2 0 1\n{0} isend {1} 0 4 1\n{0} recv {2} 0 4 1\n"
    text = "".join(lines.format(r, (r + 1) % ranks, (r - 1) % ranks) for r in range(ranks))
    tracemalloc.start()
    _, scan, ring = exchanges(text)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < ranks**2 * 2
    assert (matrix(scan, 2), matrix(ring, 2)) == ([[2, 2], [0, 2]], [[0, 4], [0, 0]])


@pytest.mark.parametrize(
    "variant",
    [
        " ".join(MERGED.split()),
        "My trace, from the cluster:\n\n" + MERGED.replace("\n", "  \r\n\r\n") + "Regards",
        MERGED.replace(" ", "\t").replace("\n0", "\n# a comment\n0"),
        MERGED.lower()
        .replace(" 7 1\n", " 0 7 1\n")
        .replace(" 3 0 1 0 3 3\n", " 3 0 1 0 0 0 3 3\n"),
        re.sub(r"(?i)\b(all|bcast|barrier|reduce|gather|scatter|scan|exscan)", r"i\1", MERGED),
    ],
    ids=["one line", "pasted", "tabs and comments", "today's dialect", "nonblocking"],
)
def test_other_ways_to_write_a_trace_mean_the_same(variant):
    assert exchanges(variant) == exchanges(MERGED)


def test_one_ranks_file_is_enough_and_guesses_are_labelled():
    found = {each.action: each for each in exchanges(rank_text(2))}
    assert "guess" in found["alltoallv"].guess
    assert (matrix(found["alltoallv"])[2], found["allgatherv"].guess) == ([4, 2, 2], "")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (MERGED[:-30], "cut short"),
        (MERGED.replace("1 barrier", "1 barier"), "line 28"),
        (MERGED.replace("1 allReduce 3", "1 allReduce 4"), "ranks 0 and 1 disagree"),
        (MERGED.replace("2 barrier\n", ""), "ranks 0 and 2 disagree"),
        (MERGED.replace("2 recv 1 7 1\n", ""), "ranks 1 and 2 disagree"),
        (MERGED.replace("bcast 5e1 1", "bcast 5e1 9"), "no rank 9"),
        (MERGED.replace("0 allGather 2 2", "0 allGather 2"), "cannot have 1 arguments"),
        ("0 send 1 2 3\n1 recv 0 2 3", "could be peer, tag and count"),
        (MERGED.replace("bcast 5e1", "bcast 1e30"), "line 3: a count is over the limit"),
        ("99999 barrier", "over the limit"),
    ],
)
def test_bad_traces_name_their_cause(text, cause):
    with pytest.raises(UsageError, match=cause):
        exchanges(text)


@given(st.data())
def test_a_mangled_trace_is_read_or_refused(data):
    words = MERGED.replace("\n", " \n ").split(" ")
    for _ in range(data.draw(st.integers(1, 4))):
        noise = data.draw(
            st.sampled_from(["", "-1", "0", "2", "1e30", "nan", "x", "\n", "recv", "٣"])
        )
        words[data.draw(st.integers(0, len(words) - 1))] = noise
    try:
        assert all(np.min(matrix(each, 2)) >= 0 for each in exchanges(" ".join(words)))
    except UsageError as error:
        assert str(error)


def test_semantics_written_out():
    sent = np.array([[[1, 2]], [[10, 20]], [[100, 200]]], np.int32)
    scanned = semantics.delivered("scan", np.triu(np.full((3, 3), 2)), sent)
    assert scanned[:, 0].tolist() == [[1, 2], [11, 22], [111, 222]]
    gathered = semantics.delivered("gatherv", np.array([[0, 2, 0], [0, 0, 0], [0, 1, 0]]), sent)
    assert (gathered[1].tolist(), gathered[0].any()) == ([[1, 2], [0, 0], [100, 0]], False)


def test_native_collectives_mean_what_mpis_do():
    # CPU cannot run these, but building a case compares its meaning with MPI's.
    for step in exchanges(MERGED):
        if step.action.endswith("v") or step.action == "bcast":
            case = replay.step_case(
                step, np.array(matrix(step)), ragged=step.action != "bcast", has_broadcast=True
            )
            assert {"ragged_all_to_all", "collective_broadcast"} & set(case.program.op_names())


@pytest.mark.parametrize("content", [b"", b"\n\n", b"\xff\xfe\x00"])
def test_an_empty_or_unreadable_file_of_a_rank_is_not_dropped(content, tmp_path):
    for rank in range(3):
        (tmp_path / f"{rank}.txt").write_text(rank_text(rank))
    (tmp_path / "1.txt").write_bytes(content)
    with pytest.raises(UsageError, match=r"1\.txt"):
        read_input(tmp_path)
