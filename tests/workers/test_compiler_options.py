import importlib.metadata
import os
import subprocess
import sys

import pytest

from shardcheck.running import verdict
from support import psum_case, saved, shardcheck, stand_in

HAS_CUDA = any("cuda" in e.name for e in importlib.metadata.entry_points(group="jax_plugins"))


WRONG_WITH_AN_OPTION = """
jit = jax.jit
def faulty(function, **settings):
    if settings.get("compiler_options", {}).get("xla_cpu_enable_fast_min_max") is False:
        return jit(lambda *args: tuple(x + 1 for x in function(*args)), **settings)
    return jit(function, **settings)
if not os.environ.get("JAX_PLATFORMS"):
    jax.jit = faulty
"""


def test_given_options_are_used_shrunk_written_into_the_script_and_replayed(tmp_path):
    options = (
        "xla_cpu_enable_fast_min_max=false",
        "xla_cpu_multi_thread_eigen=false",
        f"xla_dump_to={tmp_path}/dump",
    )
    flags = [word for option in options for word in ("--compiler-option", option)]
    case, variables = (
        saved(psum_case(), tmp_path / "case.json"),
        os.environ | stand_in(tmp_path, WRONG_WITH_AN_OPTION),
    )
    assert shardcheck("replay", case, "--out", tmp_path / "plain", env=variables).returncode == 0
    assert (
        shardcheck("replay", case, *flags, "--out", tmp_path / "out", env=variables).returncode == 1
    )
    assert any((tmp_path / "dump").iterdir())
    (finding,) = verdict.read_run(tmp_path / "out").findings
    assert finding.case.compiler_options == (("xla_cpu_enable_fast_min_max", False),)
    script = tmp_path / "out" / "findings" / "1" / "repro.py"
    assert "'xla_cpu_enable_fast_min_max': False" in script.read_text()
    assert subprocess.run([sys.executable, script], capture_output=True).returncode == 0
    for stored in (tmp_path / "out", script.with_name("case.json")):
        again = tmp_path / f"again-{stored.name}"
        assert shardcheck("replay", stored, "--out", again, env=variables).returncode == 1


def test_a_case_with_an_option_that_this_compiler_lacks_is_unsupported(backend):
    outcome = backend.first.judged(psum_case().with_options((("xla_of_another_day", True),)))
    assert (outcome.verdict, "xla_of_another_day" in outcome.detail) == ("unsupported", True)


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["run", "--compiler-option", "xla_nosuch=1"], "No such compile option: 'xla_nosuch'"),
        (
            ["run", "--compiler-option", "xla_cpu_enable_fast_math=often"],
            "refuses xla_cpu_enable_fast_math",
        ),
        (["run", "--compiler-option", "xla_cpu_enable_fast_math"], "is not KEY=VALUE"),
        (["run", "--target", "h100", "--platform", "cuda"], "needs no devices"),
        (["run", "--target", "h100", "--devices", 1024], "512 devices at most"),
        (["run", "--target", "h900"], "b200"),
        (["qualify", "--target", "h100"], "cannot be qualified"),
        pytest.param(
            ["run", "--target", "h100"],
            'pip install "jax[cuda13]==',
            marks=pytest.mark.skipif(HAS_CUDA, reason="the plugin is installed"),
        ),
    ],
)
def test_a_bad_option_or_target_is_exit_2(args, cause, tmp_path):
    ran = shardcheck(*args, "--out", tmp_path / "out")
    assert (ran.returncode, cause in ran.stderr) == (2, True), ran.stderr
    assert not (tmp_path / "out").exists()
