import pytest
from msgspec.structs import replace

from shardcheck.errors import UsageError
from shardcheck.platforms.options import compiler_option
from shardcheck.storage import formats
from shardcheck_generators import tunings
from shardcheck_generators.steering import Candidate, Explorer
from shardcheck_generators.target import Target
from shardcheck_oracles.compiling import COLLECTIVE_PASSES, is_storable
from support import generated, psum_case

GPU = Target(compiler_options=tuple(tunings.offered("gpu")), compiles_only=True)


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


@pytest.mark.long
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
