import importlib.metadata
import os
import subprocess
import sys

import pytest
from msgspec.structs import replace

from shardcheck.errors import UsageError
from shardcheck.platforms.options import compiler_option
from shardcheck.storage import formats, store
from shardcheck_generators import tunings
from shardcheck_generators.steering import Candidate, Explorer
from shardcheck_generators.target import Target
from shardcheck_oracles.compiling import COLLECTIVE_PASSES, is_storable
from support import generated, psum_case, saved, shardcheck, stand_in

GPU = Target(compiler_options=tuple(tunings.offered("gpu")), compiles_only=True)
HAS_CUDA = any("cuda" in e.name for e in importlib.metadata.entry_points(group="jax_plugins"))


@pytest.mark.parametrize(
    ("text", "option"),
    [
        ("xla_a=true", ("xla_a", True)),
        (" --xla_a = False", ("xla_a", False)),
        ("XLA_A=-12", ("xla_a", -12)),
        ("xla_a=0.5", ("xla_a", 0.5)),
        ("xla_a=MODE_ON", ("xla_a", "MODE_ON")),
        ("xla_a=", ("xla_a", "")),
    ],
)
def test_an_option_is_read_as_people_write_it(text, option):
    assert repr(compiler_option(text)) == repr(option)


@pytest.mark.parametrize(
    "option",
    [
        ("xla_dump_to", "A"),
        ("xla_dump_hlo_as_url", True),
        ("xla_gpu_cuda_data_dir", "TOOLS"),
        ("xla_gpu_load_autotune_results_from", "A"),
        ("xla_gpu_target_config_filename", "A"),
        ("xla_anything", "../tools"),
    ],
)
def test_a_stored_case_cannot_point_the_compiler_at_a_file(option):
    with pytest.raises(UsageError, match="cannot hold the compiler option"):
        formats.parse_case(formats.case_text(psum_case().with_options((option,))), "test")


def test_drawn_options_can_be_stored_suit_their_cases_and_are_all_reached():
    assert all(is_storable(*option) for option in GPU.compiler_options)
    assert {name for t in tunings.TUNINGS["gpu"] for name in t.opens} <= set(COLLECTIVE_PASSES)
    cases = generated(600, ["training", "collectives", "identities"], target=GPU)
    assert {option for case in cases for option in case.compiler_options} == set(
        GPU.compiler_options
    )
    assert 0.15 < sum(not case.compiler_options for case in cases) / len(cases) < 0.6
    for case in cases:
        assert len({side.compiler_options for side in case.sides}) == 1
        if "while" not in case.program.op_names():
            assert "xla_gpu_enable_while_loop_unrolling" not in dict(case.compiler_options)


def test_a_hunt_favours_idle_passes_and_tires_of_options_that_keep_failing():
    def batches_with(option, explorer):
        return sum(option in dict(explorer.batch()[0].case.compiler_options) for _ in range(60))

    small = replace(GPU, devices=2)
    option, idle, busy, worn = (
        "xla_gpu_all_reduce_blueconnect_num_devices_per_host",
        *(Explorer(small, 0) for _ in range(3)),
    )
    busy.changes["all-reduce-blueconnect"] = 100
    worn.failures_by_option[option] = 100
    assert batches_with(option, idle) > batches_with(option, busy) > batches_with(option, worn)


def test_a_hunt_draws_more_of_the_topic_that_reached_a_pass():
    def share(explorer):
        return sum(each.case.topic == "gathers" for _ in range(15) for each in explorer.batch())

    plain, steered = Explorer(replace(GPU, devices=2), 0), Explorer(replace(GPU, devices=2), 0)
    found = next(c for _ in range(50) for c in plain.batch() if c.case.topic == "gathers")
    steered.reached(Candidate(found.case, found.entry), "all-gather-optimizer")
    assert share(steered) > 2 * share(plain)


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
    (finding,) = store.read_run(tmp_path / "out").findings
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
