from samples import rank_text
from support import shardcheck, summary


def test_a_folder_of_ranks_is_replayed_and_a_planted_fault_is_caught(tmp_path, needs_hook):
    (tmp_path / "ranks").mkdir()
    for rank in range(3):
        (tmp_path / "ranks" / f"{rank}.txt").write_text(rank_text(rank))
    ran = shardcheck("check", tmp_path / "ranks", "--workers", 1, "--out", tmp_path / "stock")
    assert (ran.returncode, summary(tmp_path / "stock")["counts"]) == (0, {"pass": 16}), ran.stderr
    assert "Padded" in ran.stdout
    assert "Emulated" in ran.stdout
    options = ("--plant", "reduce-scatter-reversed", "--workers", 1, "--out", tmp_path / "planted")
    assert shardcheck("check", tmp_path / "ranks", *options).returncode == 1
    assert (
        shardcheck(
            "check", tmp_path / "ranks", "--devices", 2, "--out", tmp_path / "folded"
        ).returncode
        == 0
    )
