import pytest

from shardcheck.hlo.text import leaves_before, replica_groups
from shardcheck.simulation import can_screen
from support import generated, shardcheck, summary


@pytest.mark.parametrize(
    "text",
    ["{{0,2},{1,3}}", "[2,2]<=[2,2]T(1,0)", "mesh['x'=2,'y'=2] {'x'}", "mesh['x'=4] {'x':(1)2}"],
)
def test_every_spelling_of_replica_groups(text):
    assert replica_groups(text, 4) == ((0, 2), (1, 3))


def test_nested_tuples_are_flattened():
    shape = "(f32[2]{0}, (s32[], (), f32[1,2]{1,0}), /*index=2*/pred[])"
    assert [leaves_before(shape, index) for index in range(3)] == [0, 1, 3]


def test_the_simulator_agrees_with_the_backend(backend, needs_hook):
    screener = backend.own_screener(backend.first)
    cases = filter(can_screen, generated(150, ["collectives", "programs", "transforms"], seed=1))
    pairs = [(screener.alone(case).verdict, backend.first.judged(case).verdict) for case in cases]
    simulated = [pair for pair in pairs if pair[0] != "unsupported"]
    assert len(simulated) >= 0.93 * len(pairs)
    # Only values can be compared: a pack also lowers dead code, and CPU refuses some programs.
    assert ("mismatch", "pass") not in simulated
    assert sum(pair == ("pass", "pass") for pair in simulated) >= 0.85 * len(pairs)


def test_a_hunt_confirms_what_it_screens_and_keeps_a_corpus(tmp_path, needs_hook):
    corpus, out = tmp_path / "corpus", tmp_path / "out"
    options = ("--seconds", 6, "--seed", 1, "--workers", 1, "--corpus", corpus, "--out", out)
    ran = shardcheck("hunt", "--plant", "all-to-all-reversed", *options)
    found = summary(out)
    assert ran.returncode == 1, ran.stdout + ran.stderr
    assert found["screened"] > 0 < found["counts"]["mismatch"]
    assert any(not each["known"] and each["blame"] == "backend" for each in found["findings"])
    assert corpus.read_text().count("\n") > 0


def test_a_hunt_screens_meshes_that_are_too_large_to_run(tmp_path, needs_hook):
    options = ("--seconds", 4, "--seed", 2, "--workers", 1, "--corpus", tmp_path / "corpus")
    ran = shardcheck("hunt", "--devices", 512, "--out", tmp_path / "out", *options)
    assert ran.returncode in (0, 1), ran.stderr
    assert summary(tmp_path / "out")["screened"] > 0
