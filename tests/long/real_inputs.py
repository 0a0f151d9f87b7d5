"""Other people's files, which are tested where they lie: in `SHARDCHECK_REAL_INPUTS`."""

import pytest

from support import PLANTING, REAL_INPUTS, shardcheck, summary, under_stock

READABLE = sorted(path for path in REAL_INPUTS.glob("*/*") if path.parent.name != "failing")


@pytest.mark.parametrize("path", READABLE, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_real_inputs(path, tmp_path):
    ran = shardcheck("check", path, "--workers", 1, "--out", tmp_path)
    one_device = "nothing proved" in ran.stdout
    assert ran.returncode == (3 if one_device else 0), ran.stdout + ran.stderr
    assert summary(tmp_path)["counts"]["pass"] > 0


def test_sums_among_the_wrong_peers_in_a_train_step_are_no_known_fault(tmp_path):
    path = REAL_INPUTS / "hlo" / "alpa_gpt_train_step_pasted.txt"
    variables = under_stock(tmp_path, PLANTING.format(name="all-reduce-wrong-groups"))
    ran = shardcheck("check", path, "--workers", 1, "--out", tmp_path / "out", env=variables)
    found = summary(tmp_path / "out")["findings"]
    assert (ran.returncode, {each["known"] for each in found}) == (1, {None}), ran.stdout
