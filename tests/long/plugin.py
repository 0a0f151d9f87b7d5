"""Qualifies a real PJRT plugin, built from an older XLA. Run it with `tox -e plugin`."""

import importlib.metadata
import json

import pytest

from support import shardcheck, summary

WAIVER = """
name = "xla-cpu-pjrt"

[[waivers]]
id = "unclamped-start"
ops = ["dynamic_slice"]
verdict = "mismatch"
reason = "It was built before XLA clamped the start of a split dynamic_slice."
bug = "https://github.com/openxla/xla/issues/49122"
"""


@pytest.mark.timeout(1800)
def test_the_plugin_is_blamed_for_its_own_fault_and_a_waiver_shows(tmp_path):
    library = importlib.metadata.distribution("xla-cpu-pjrt").locate_file(
        "xla_plugins/xla_cpu_pjrt/xla_cpu_pjrt.so"
    )
    plugin = tmp_path / "plugin.json"
    settings = {"library_path": str(library), "create_options": {"cpu_device_count": 2}}
    plugin.write_text(json.dumps(settings))
    (tmp_path / "profile.toml").write_text(WAIVER)

    def unclamped(folder, *options):
        ran = shardcheck("qualify", "--plugin", plugin, "--out", folder, *options)
        assert ran.returncode in (0, 1), ran.stderr
        assert shardcheck("verify", folder).returncode == 0
        findings = summary(folder)["findings"]
        (found,) = [
            f for f in findings if (f["ops"], f["verdict"]) == (["dynamic_slice"], "mismatch")
        ]
        return ran, found

    ran, finding = unclamped(tmp_path / "bare")
    assert (ran.returncode, finding["known"], finding["blame"]) == (1, None, "backend")
    ran, finding = unclamped(tmp_path / "waived", "--profile", tmp_path / "profile.toml")
    assert finding["waiver"] == "unclamped-start"
    assert "issues/49122" in ran.stdout
