"""The known faults that XLA's GPU compiler has, and its CPU compiler does not."""

from functools import partial

from shardcheck.triage import triggers
from shardcheck.triage.fault import WRONG_VALUE, KnownFault, is_op
from shardcheck_oracles import ops

_gpu = partial(KnownFault, compilers=("gpu",))
_DECOMPOSING = "xla_gpu_collective_permute_decomposer_threshold"
_WINDOWING = "xla_gpu_threshold_for_windowed_einsum_mib"

GPU_FAULTS: tuple[KnownFault, ...] = (
    _gpu(
        "gpu-hoisted-sum-of-scatter",
        "An embedding's gradient that is accumulated in a loop loses most devices' earlier trips",
        "<0.12.0",
        WRONG_VALUE,
        triggers.scatters_in_loop,
        passes=("while-loop-all-reduce-code-motion",),
    ),
    _gpu(
        "gpu-pipeliner-loses-a-trip",
        "A pipelined loop whose counter may equal its bound runs one trip too few",
        "",
        WRONG_VALUE,
        is_op(ops.While, triggers.has_inclusive_bound),
        passes=("collective-pipeliner-backward", "collective-pipeliner-forward"),
    ),
    _gpu(
        "gpu-gather-to-permute-drops-own-part",
        "A slice of an all-gather becomes a permute, which gives zeros to devices that keep theirs",
        "<0.11.2",
        WRONG_VALUE,
        triggers.anywhere,
        passes=("all-gather-to-collective-permute-simplifier",),
    ),
    _gpu(
        "gpu-permute-of-several-cycles",
        "A permute with several cycles is decomposed as if it had one",
        "<0.12.2",
        WRONG_VALUE,
        triggers.anywhere,
        passes=("collective-permute-cycle-decomposer",),
        option="xla_gpu_enable_pipelined_p2p",
    ),
    _gpu(
        "gpu-windowed-einsum-wrong-offsets",
        "A windowed einsum on several axes takes a device's neighbour along the wrong one",
        ">0.11.0",
        WRONG_VALUE,
        is_op(ops.DotGeneral, lambda site: len(site.free_axes) > 1),
        option=_WINDOWING,
    ),
    _gpu(
        "gpu-bitwise-all-reduce",
        "An and, or or xor of integers across devices aborts in code generation",
        "",
        r"crash: Check failed: reduction_kind\.has_value\(\)",
        triggers.reduces_bitwise,
        distinctive=True,
        check="all_reduce_thunk.cc",
    ),
    _gpu(
        "gpu-packed-pad",
        "The simplifier aborts on a pad that crops 4-bit integers",
        "",
        r"crash: Check failed: computation->Accept.*equal\(slice->shape\(\), pad->shape\(\)\)",
        lambda site: any(type_.traits.bits == 4 for type_ in site.results),
        distinctive=True,
        check="algebraic_simplifier.cc",
    ),
    _gpu(
        "gpu-einsum-all-to-all-too-small",
        "An all-to-all next to a dot is cut into pieces that its devices do not divide",
        "",
        r"error: .*AllToAll split dimension size .*Failed after windowed-einsum-handler",
        is_op(ops.DotGeneral),
        distinctive=True,
        check="the verifier, after windowed-einsum-handler",
        option="xla_gpu_experimental_enable_alltoall_windowed_einsum",
    ),
    _gpu(
        "gpu-send-ordered-in-a-circle",
        "A permute that becomes a send and a receive is ordered both before and after a collective",
        "",
        r"crash: Check failed: computation->Accept.*A cycle is detected .* %\S+-(send|recv)",
        is_op(ops.While | ops.Scan),
        distinctive=True,
        check="the simplifier's visit, after collective-permute-decomposer",
        option=_DECOMPOSING,
    ),
    _gpu(
        "gpu-ring-cannot-be-scheduled",
        "The two halves of a decomposed ring permute are each ordered before the other",
        "",
        r"error: FAILED_PRECONDITION: A cycle is detected [\w ]*%\S+-(send|recv)"
        r"|crash: Check failed: schedule\.size\(\) == computation_->instruction_count",
        is_op(ops.While | ops.Scan),
        distinctive=True,
        check="hlo_memory_scheduler.cc",
        option=_DECOMPOSING,
    ),
    _gpu(
        "gpu-send-in-nested-loops",
        "The scheduler aborts on a decomposed permute in a loop that has been copied",
        "",
        r"crash: Check failed: kind == kPipelined && computation == ParentComputation",
        is_op(ops.While | ops.Scan),
        distinctive=True,
        check="p2p_schedule_preparation.cc",
        option=_DECOMPOSING,
    ),
    _gpu(
        "gpu-uneven-all-reduce-groups",
        "An all-reduce over groups of unequal sizes fails in code generation",
        "<0.11.0",
        r"error: .*replica id #\d+ not seen in replica groups",
        is_op(ops.AllReduce, triggers.has_uneven_groups),
        distinctive=True,
        check="the verifier of MLIR's all-reduce",
    ),
)
