"""Compiler options that must not change a program's values, and how they are drawn."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from shardcheck_generators.choices import Choices
from shardcheck_oracles.case import Case
from shardcheck_oracles.compiling import Compiler, Option, Options, OptionValue


class Tuning(NamedTuple):
    options: Options
    """They are set together. Where an option was renamed, both of its names are here."""
    needs: str = ""
    """An op without which it does nothing."""
    opens: tuple[str, ...] = ()
    """The collective passes that it switches on, or lets small programs reach."""

    @property
    def replaces_all_reduce(self) -> bool:
        return not {"all-reduce-decomposer", "all-reduce-blueconnect"}.isdisjoint(self.opens)


def _gpu(needs: str = "", *opens: str, **options: OptionValue) -> Tuning:
    return Tuning(
        tuple((f"xla_gpu_{name}", value) for name, value in options.items()), needs, opens
    )


_ON, _OFF = "COLLECTIVE_PIPELINING_MODE_ON", "COLLECTIVE_PIPELINING_MODE_OFF"
_FORWARD, _BACKWARD = "collective-pipeliner-forward", "collective-pipeliner-backward"
_UNROLLER, _EINSUM = "loop-double-buffer-transformer", "windowed-einsum-handler"
_DECOMPOSER = "collective-permute-decomposer"

TUNINGS: dict[Compiler, tuple[Tuning, ...]] = {
    "gpu": (
        _gpu("while", _FORWARD, enable_pipelined_all_reduce=True, pipeline_all_reduce=_ON),
        _gpu("while", _BACKWARD, enable_pipelined_all_gather=True, pipeline_all_gather=_ON),
        _gpu("while", enable_pipelined_reduce_scatter=False, pipeline_reduce_scatter=_OFF),
        _gpu("offload", _FORWARD, _BACKWARD, enable_pipelined_host_offloading=True),
        _gpu(
            "while",
            "while-loop-all-reduce-code-motion",
            enable_while_loop_reduce_scatter_code_motion=True,
        ),
        Tuning((("xla_while_loop_all_reduce_dus_code_motion_max_size_bytes", 1 << 30),), "while"),
        _gpu("while", _UNROLLER, enable_while_loop_double_buffering=True),
        _gpu("while", _UNROLLER, enable_while_loop_unrolling="WHILE_LOOP_UNROLLING_FULL_UNROLL"),
        _gpu("while", _UNROLLER, enable_while_loop_unrolling="WHILE_LOOP_UNROLLING_AUTO_UNROLL"),
        _gpu(
            "while",
            _DECOMPOSER,
            "collective-permute-cycle-decomposer",
            enable_pipelined_p2p=True,
            collective_permute_decomposer_threshold=0,
        ),
        _gpu(
            "while",
            _DECOMPOSER,
            experimental_pipeline_parallelism_opt_level="PIPELINE_PARALLELISM_OPT_LEVEL_ENABLE",
            collective_permute_decomposer_threshold=0,
        ),
        _gpu("dot_general", _EINSUM, threshold_for_windowed_einsum_mib=0),
        _gpu(
            "dot_general", threshold_for_windowed_einsum_mib=0, multi_streamed_windowed_einsum=False
        ),
        _gpu(
            "dot_general",
            _EINSUM,
            threshold_for_windowed_einsum_mib=0,
            experimental_enable_alltoall_windowed_einsum=True,
        ),
        _gpu("dot_general", experimental_dot_reduce_scatter_rewrite=True),
        _gpu("dot_general", gemm_rewrite_size_threshold=0),
        _gpu("dot_general", gemm_rewrite_size_threshold=0, enable_triton_gemm=False),
        _gpu("scatter", enable_scatter_determinism_expander=True),
        _gpu(
            "ragged_all_to_all",
            "ragged-all-to-all-decomposer",
            unsupported_enable_ragged_all_to_all_decomposer=True,
        ),
        _gpu("", "all-reduce-decomposer", unsupported_enable_all_reduce_decomposer=True),
        _gpu("", "all-reduce-blueconnect", all_reduce_blueconnect_num_devices_per_host=2),
        _gpu("", "all-reduce-splitter", all_reduce_splitter_ignore_profitability_check=True),
        _gpu(
            "", "schedule-aware-collective-cse", experimental_collective_cse_distance_threshold=100
        ),
        _gpu(experimental_collective_peer_op_rewrites=True),
        _gpu(enable_all_gather_combine_by_dim=True, enable_reduce_scatter_combine_by_dim=True),
        _gpu(
            all_reduce_combine_threshold_bytes=64,
            all_gather_combine_threshold_bytes=256,
            reduce_scatter_combine_threshold_bytes=64,
        ),
        _gpu(enable_reassociation_for_converted_ar=False),
        _gpu(enable_latency_hiding_scheduler=True),
        _gpu(enable_dynamic_slice_fusion=True),
        _gpu(copy_insertion_use_region_analysis=True),
    ),
    "cpu": (
        Tuning((("xla_cpu_enable_concurrency_optimized_scheduler", False),)),
        Tuning((("xla_cpu_copy_insertion_use_region_analysis", True),)),
    ),
}
_ALL = tuple(tuning for listed in TUNINGS.values() for tuning in listed)
_DENSITIES = (0, 0.08, 0.2, 0.4)


def offered(compiler: Compiler) -> list[Option]:
    return list({option: None for tuning in TUNINGS.get(compiler, ()) for option in tuning.options})


def _drawn(choose: Choices, accepted: Options, odds: Callable[[Tuning], float]) -> Options:
    """Each tuning is on or off at random, and now and then they are all off."""
    density = choose.pick(_DENSITIES) if accepted else 0
    chosen: dict[str, OptionValue] = {}
    for tuning in _ALL if density else ():
        options = {name: value for name, value in tuning.options if (name, value) in accepted}
        if options and choose.chance(min(density * odds(tuning), 0.6)):
            chosen |= options
    return tuple(sorted(chosen.items()))


def for_case(choose: Choices, accepted: Options, case: Case) -> Options:
    names = set(case.program.op_names())

    def odds(tuning: Tuning) -> float:
        if case.law and tuning.replaces_all_reduce:  # The law would lose its witness.
            return 0
        if not tuning.needs:
            return 1
        # One that is for an op has fewer cases to be tried on, so it gets more of them.
        return 2 if tuning.needs in names else 0

    return _drawn(choose, accepted, odds)


def for_pack(
    choose: Choices, accepted: Options, urgency: Mapping[str, float], repeats: Mapping[str, int]
) -> Options:
    """Favours the passes that have done little, and not options whose faults keep coming back."""

    def odds(tuning: Tuning) -> float:
        wanted = max((urgency[name] for name in tuning.opens), default=0)
        return (1 + wanted) / (1 + max(repeats.get(name, 0) for name, _ in tuning.options))

    return _drawn(choose, accepted, odds)
