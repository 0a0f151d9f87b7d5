"""The known faults of JAX and XLA. Each has a reproducer, and a row in docs/faults.md."""

from collections.abc import Callable
from typing import NamedTuple

from shardcheck.triage import triggers
from shardcheck.triage.sites import Site
from shardcheck_oracles import ops
from shardcheck_oracles.case import Case, Partitioner


class KnownFault(NamedTuple):
    id: str
    title: str
    versions: str
    """A specifier that leaves out the versions on which its reproducer was seen to be fixed."""
    symptom: str
    """A pattern for the start of `verdict: detail`."""
    site: Callable[[Site], object]
    """What one step of the shrunk case must be like."""
    partitioner: Partitioner | None = None
    unsharded_too: bool = False
    """Otherwise a case that is wrong unsharded has some other fault."""
    distinctive: bool = False
    """Whether the message alone identifies it, so that only its first case need be shrunk."""
    corrupts: bool = False
    """Whether it damages the worker's memory, so that a later case could crash in its place."""
    steps: int = 1
    """How many steps its error needs, so that a repeat is not shrunk any further than that."""
    certain: bool = False
    """Whether each such step fails, so that a hunt learns nothing from trying another."""
    avoid: Callable[[Case], Case] | None = None
    """The case without the fault's trigger, where taking a step out would not do that."""
    report: str = ""


def _is(
    kind: type | object, condition: Callable[[Site], object] = bool
) -> Callable[[Site], object]:
    return lambda site: isinstance(site.op, kind) and condition(site)  # type: ignore[arg-type]


_WRONG_VALUE = r"mismatch: (output \d+, )?(device|the sum)"
_INCOMPATIBLE_SHARD = r"crash: Check failed: ShapeUtil::Compatible\(shard_shape, sharded_"
_WRONG_SHAPE = (
    r"mismatch: wrong type"
    r"|error: INTERNAL: Shape mismatch during ToLiteral"
    r"|error: \w+: during context \[hlo verifier\]: (?!.*(Inconsistent conditional|precisions))"
)
_RESHAPED_OPERAND = (
    r"error: INVALID_ARGUMENT: (?!during)|crash: Check failed: operand->shape\(\)\.is_unbounded"
)

KNOWN_FAULTS: tuple[KnownFault, ...] = (
    KnownFault(
        "all-reduce-loses-nan",
        "CPU's all-reduce drops a NaN from a maximum or minimum",
        "",
        r"mismatch: .*, wanted nan",
        triggers.takes_extremum,
    ),
    KnownFault(
        "strided-slice-wrong-start",
        "A strided slice of a split dimension starts at the wrong element",
        ">0.9.2",
        _WRONG_VALUE,
        triggers.strided_slice,
    ),
    KnownFault(
        "strided-slice-wrong-shape",
        "A strided slice of a split dimension gets shards of the wrong size",
        ">0.9.2",
        _WRONG_SHAPE,
        triggers.strided_slice,
    ),
    KnownFault(
        "interior-pad-misplaced",
        "Interior padding of a split dimension repeats elements where padding belongs",
        ">0.9.2",
        _WRONG_VALUE,
        triggers.interior_pad,
    ),
    KnownFault(
        "interior-pad-wrong-shape",
        "Interior padding of a split dimension gets shards of the wrong size",
        ">0.9.2",
        rf"{_INCOMPATIBLE_SHARD}|{_WRONG_SHAPE}|error: INVALID_\w+: (All reduced|Cannot infer)",
        triggers.interior_pad,
    ),
    KnownFault(
        "rotation-reshapes-shared-value",
        "Concatenating a piece of a split value changes the shape that its other users see",
        "",
        rf"{_WRONG_SHAPE}|{_RESHAPED_OPERAND}",
        triggers.concatenated_shared_cut,
        steps=8,
        report="jax-ml/jax#39301",
    ),
    KnownFault(
        "slice-reshapes-shared-value",
        "Slicing a split value changes the shape that its other users see",
        "",
        rf"{_WRONG_SHAPE}|{_WRONG_VALUE}|{_RESHAPED_OPERAND}",
        triggers.shared_cut,
        steps=3,
    ),
    KnownFault(
        "negative-pad-wrong-shape",
        "Negative padding of a split dimension gets shards of the wrong size",
        ">0.9.2",
        _WRONG_SHAPE,
        triggers.negative_pad,
    ),
    KnownFault(
        "dilated-halo-negative-padding",
        "The partitioner aborts on a dilated, split dimension whose low padding is negative",
        "",
        r"crash: Check failed: get_first_valid_element_offset_on_dilated_shard",
        lambda site: triggers.interior_pad(site) or triggers.dilated_base(site),
        distinctive=True,
    ),
    KnownFault(
        "halo-within-one-shard",
        "The partitioner aborts where a window reaches only one of several shards",
        "",
        r"crash: Check failed: shard_count > 1",
        triggers.has_halo,
        distinctive=True,
    ),
    KnownFault(
        "dilated-window-wrong-shape",
        "A window over a dilated, split dimension gets shards of the wrong size",
        ">0.9.2",
        rf"{_INCOMPATIBLE_SHARD}|{_WRONG_SHAPE}",
        triggers.dilated_base,
    ),
    KnownFault(
        "sparse-window-wrong-shape",
        "A padded window whose split result has fewer elements than devices gets empty shards",
        "",
        rf"{_INCOMPATIBLE_SHARD}|{_WRONG_SHAPE}",
        triggers.sparse_window,
    ),
    KnownFault(
        "update-slice-not-clamped",
        "dynamic_update_slice does not clamp a start on a split dimension",
        "",
        rf"{_WRONG_VALUE}|error: .*Update dim size \d+ greater",
        lambda site: (
            site.partitioned
            and triggers.start_out_of_range(site)
            and (isinstance(site.op, ops.DynamicUpdateSlice) or site.transposed)
        ),
    ),
    KnownFault(
        "dynamic-slice-not-clamped",
        "dynamic_slice does not clamp a start on a split dimension",
        "<0.12.0",
        _WRONG_VALUE,
        _is(ops.DynamicSlice, triggers.start_out_of_range),
        report="openxla/xla#49122",
    ),
    KnownFault(
        "dilated-window-misplaced",
        "A window over a dilated, split dimension reads elements where padding belongs",
        "",
        _WRONG_VALUE,
        triggers.dilated_base,
    ),
    KnownFault(
        "negative-pad-misplaced",
        "Negative low padding of a split dimension is not applied",
        "",
        _WRONG_VALUE,
        triggers.negative_pad,
    ),
    KnownFault(
        "sparse-window-ignores-padding",
        "Low padding is lost where a split result has fewer elements than there are devices",
        ">0.9.2",
        _WRONG_VALUE,
        triggers.sparse_window,
    ),
    KnownFault(
        "reshard-across-coprime-axes",
        "Moving an axis to a dimension that an axis of coprime size also splits aborts",
        ">0.11.0",
        r"crash: Check failed: sliced\.has_value\(\)",
        triggers.on_coprime_axes,
        distinctive=True,
        avoid=triggers.off_coprime_axes,
    ),
    KnownFault(
        "device-order-across-coprime-axes",
        "Grouping devices by an axis aborts where an axis of coprime size comes before it",
        ">0.11.0",
        r"crash: Check failed: sub_dims\.has_value\(\)",
        triggers.on_coprime_axes,
        distinctive=True,
        avoid=triggers.off_coprime_axes,
    ),
    KnownFault(
        "reshard-makes-invalid-sub-axis",
        "A reshard aborts on some meshes of 12 or more devices whose size has an odd factor",
        ">0.11.0",
        r"crash: Check failed: (ValidateSubAxis|sub_axis_info_->size > 1|VerifyNamed.*must divide)",
        lambda site: site.leaving and site.mesh.size.bit_count() > 1,
        distinctive=True,
        avoid=triggers.off_coprime_axes,
    ),
    KnownFault(
        "branches-sharded-differently",
        "A conditional whose branches end in different shardings fails XLA's verifier",
        "",
        r"error: .*Inconsistent conditional sharding",
        _is(ops.Switch),
        distinctive=True,
    ),
    KnownFault(
        "variadic-reduce-mixed-floats",
        "A reduction of operands with different float types fails XLA's verifier",
        "",
        r"error: .*Seen floating point types of different precisions in %reduce",
        triggers.mixes_float_types,
        distinctive=True,
        certain=True,
    ),
    KnownFault(
        "index-vector-split",
        "A gather or scatter fails XLA's verifier where its index vectors are split",
        "",
        r"error: .*output_dimension >= 0 && output_dimension < broadcast",
        _is(ops.Windowed),
        distinctive=True,
    ),
    KnownFault(
        "gather-result-wrong-shape",
        "A gather whose operand and indices are both split gets shards of the wrong size",
        "",
        _WRONG_SHAPE,
        triggers.gathers,
    ),
    KnownFault(
        "all-reduce-over-one-device",
        "A collective fails where a shard_map is manual only over axes of size 1",
        "",
        r"error: .*Cross-partition \w+ must be in \(partial\) manual",
        triggers.communicates_with_itself,
        distinctive=True,
    ),
    KnownFault(
        "empty-collective",
        "all_gather and psum_scatter along a dimension of size 0 fail StableHLO's verifier",
        "",
        r"error: .*dimension size .* cannot be zero",
        _is(ops.Collective, lambda site: site.empty),
        distinctive=True,
    ),
    KnownFault(
        "empty-array-divides-by-zero",
        "The compiler divides by zero on an array without elements",
        ">0.12.0",
        r"crash: killed by SIGFPE",
        lambda site: site.empty,
    ),
    KnownFault(
        "vmap-axis-not-manual",
        "vmap's spmd_axis_name makes an invalid shard_map, where that leaves the axis automatic",
        "",
        r"error: .*(jaxpr with verifier errors|op inferred type|manual_computation' op)",
        _is(ops.ShardMap, triggers.leaves_batch_axis_automatic),
        distinctive=True,
    ),
    KnownFault(
        "vmap-of-untiled-psum-scatter",
        "vmap of an untiled psum_scatter loses track of a batch dimension after the scattered one",
        "",
        r"mismatch|error: (ValueError|MLIRError|IndexError|AssertionError)",
        _is(ops.ReduceScatter, lambda site: site.batched and not site.op.tiled),
    ),
    KnownFault(
        "sparse-scatter-window-aborts",
        "The partitioner aborts on a scatter whose window is split among too many devices",
        "",
        r"crash: (killed by SIGFPE|Check failed: .*Tile assignment dimensions must be positive)",
        _is(ops.Scatter, triggers.near_uneven_split),
    ),
    KnownFault(
        "dot-of-named-sharding",
        "The partitioner aborts on a dot whose operand is split along two axes in one dimension",
        ">0.11.0",
        r"crash: Check failed: !UseNamedShardingLeaf\(\) ReplicateOnLastTileDim",
        _is(ops.DotGeneral),
        distinctive=True,
    ),
    KnownFault(
        "explicit-gather-rule",
        "JAX's sharding rule for gather fails an assertion on explicit axes",
        "",
        r"error: AssertionError in _gather_spec_computation",
        _is(ops.Windowed),
        distinctive=True,
    ),
    KnownFault(
        "explicit-key-data",
        "wrap_key_data fails an assertion where an explicit axis splits the key's words",
        "",
        r"error: AssertionError in check_replicated_trailing_dims",
        _is(ops.RandomBits),
        distinctive=True,
    ),
    KnownFault(
        "shardy-reshard-unit-axis",
        "Shardy aborts while it turns a reshard along an axis of size 1 into collectives",
        ">0.12.0",
        r"crash: .*reshard_to_collectives.*isDone",
        _is(ops.Reshard, lambda site: 1 in site.mesh.shape),
    ),
    KnownFault(
        "vmap-of-nested-shard-map",
        "vmap's spmd_axis_name is bound twice by nested shard_maps",
        "",
        r"error: .*which is already bound by a parent sdy\.manual_computation",
        _is(ops.ShardMap, lambda site: site.batched),
        distinctive=True,
    ),
    KnownFault(
        "swapped-convolution-window",
        "XLA's simplifier aborts when it swaps the operands of a convolution with a dilated input",
        "",
        r"crash: .*computation->Accept.*Window dimensions do not match RHS",
        _is(ops.Convolution),
        distinctive=True,
    ),
    KnownFault(
        "all-to-all-negative-axis",
        "all_to_all with a negative axis reads out of bounds while it is lowered",
        "<0.11.0",
        r"crash: killed by SIG(SEGV|ABRT)|error: (?!INTERNAL).*all_to_all",
        _is(ops.AllToAll, triggers.negative_dimension),
        distinctive=True,
        certain=True,
        report="jax-ml/jax#19720",
    ),
    KnownFault(
        "psum-scatter-negative-axis",
        "psum_scatter with a negative dimension fails StableHLO's verifier",
        "<0.11.0",
        r"error: .*attribute 'scatter_dimension' failed to satisfy",
        _is(ops.ReduceScatter, triggers.negative_dimension),
        distinctive=True,
        certain=True,
    ),
    KnownFault(
        "ppermute-sorts-axes",
        "ppermute numbers devices in the mesh's order, and not in that of the axes given",
        "<0.11.2",
        _WRONG_VALUE,
        _is(ops.CollectivePermute, triggers.against_mesh_order),
    ),
    KnownFault(
        "partly-manual-narrow-all-reduce",
        "A bfloat16 reduction aborts in a shard_map that is manual over only some axes",
        "<0.12.2",
        r"crash: Invalid binary instruction opcode copy",
        _is(ops.AllReduce | ops.ReduceScatter, lambda site: site.partly_manual),
        distinctive=True,
    ),
    KnownFault(
        "unreduced-scatter-sliced-early",
        "The gradient of a gather from a reduced table is sliced before it is summed",
        ">0.7.1,<0.11.2",
        _WRONG_VALUE,
        _is(ops.Gather, lambda site: site.transposed and site.case.has_partial_sums),
        report="openxla/xla#42481",
    ),
    KnownFault(
        "unreduced-keeps-whole-value",
        "Resharding to unreduced leaves the whole value on every device, so its sum is too large",
        "<0.10",
        _WRONG_VALUE,
        triggers.unreduces,
    ),
    KnownFault(
        "unreduced-over-unequal-axes",
        "Resharding to unreduced over two axes of different sizes puts shards at wrong offsets",
        "<0.12.2",
        _WRONG_VALUE,
        triggers.unreduces_unequal_axes,
    ),
    KnownFault(
        "invariant-gather-gradient",
        "The gradient of all_gather(to='invarying') is wrong where check_vma is off",
        "<0.12.0",
        _WRONG_VALUE,
        lambda site: site.transposed and getattr(site.op, "to", "") == "invarying",
    ),
    KnownFault(
        "index-vector-split-wrong",
        "A gather or scatter goes to the wrong places where its index vectors are split",
        "<0.12.0",
        _WRONG_VALUE,
        triggers.splits_index_vectors,
    ),
    KnownFault(
        "scatter-window-split",
        "A scatter whose window is smaller than a split dimension writes in every shard",
        "<0.12.0",
        _WRONG_VALUE,
        _is(ops.Scatter, lambda site: site.partitioned and site.batched),
    ),
    KnownFault(
        "narrow-indices",
        "The partitioner aborts on a gather or scatter with 8- or 16-bit indices",
        "<0.12.2",
        r"crash: Unsupported indices type",
        triggers.narrow_indices,
        distinctive=True,
    ),
    KnownFault(
        "batched-scatter-index-type",
        "The partitioner aborts on a scatter with batching dimensions whose indices are not s32",
        "<0.12.2",
        r"crash: Check failed: ShapeUtil::IsScalarWithElementType",
        _is(ops.Windowed, triggers.may_index_by_other_than_s32),
        distinctive=True,
    ),
    KnownFault(
        "select-and-scatter-padding",
        "select_and_scatter on a split dimension lets padding win a window",
        "<0.12.2",
        _WRONG_VALUE,
        _is(ops.SelectAndScatter, lambda site: site.partitioned),
    ),
    KnownFault(
        "batch-groups-split",
        "The partitioner aborts on a convolution whose batch groups it cannot divide",
        "<0.12.2",
        r"crash: Check failed: new_input_batch_size % new_output_batch_size",
        _is(ops.Convolution),
        distinctive=True,
    ),
    KnownFault(
        "grouped-convolution-summed-twice",
        "A grouped convolution is split through its groups, and summed once for each device",
        "<0.12.2",
        rf"{_WRONG_VALUE}|{_WRONG_SHAPE}|error: INVALID_ARGUMENT: "
        r".*(feature_group_count|batch group count|infer shape)",
        _is(ops.Convolution, lambda site: site.op.feature_groups * site.op.batch_groups > 1),
    ),
    KnownFault(
        "convolution-split-twice",
        "A convolution whose operands are split in space along different axes is summed twice",
        "<0.12.2",
        _WRONG_VALUE,
        _is(ops.Convolution, triggers.may_split_both_in_space),
    ),
    KnownFault(
        "scatter-groups-differ",
        "The partitioner aborts on a scatter whose indices are split along two axes",
        "<0.12.0",
        r"crash: Check failed: grouped_sharding\.device_groups\.num_groups",
        _is(ops.Windowed),
        distinctive=True,
    ),
    KnownFault(
        "complex-to-unreduced",
        "Resharding a complex array from replicated to unreduced crashes the compiler",
        ">0.9.2,<0.12.2",
        r"crash: killed by SIGSEGV",
        lambda site: site.case.has_partial_sums and site.results[0].traits.kind == "complex",
    ),
    KnownFault(
        "gather-of-one-window-not-clamped",
        "A gather of a single window becomes a dynamic_slice whose start is not clamped",
        "<0.12.0",
        _WRONG_VALUE,
        _is(ops.Gather, triggers.has_one_window),
        report="openxla/xla#49122",
    ),
    KnownFault(
        "fft-layout",
        "CPU's FFT refuses the layout that a collective before or after it chose",
        "<0.12.2",
        r"error: .*fft_thunk\.cc.*IsMonotonicWithDim0Major",
        _is(ops.Fft),
        distinctive=True,
    ),
    KnownFault(
        "vmap-of-partly-explicit-collective",
        "A batched or transposed collective fails an assertion where an explicit axis is free",
        "<0.11.2",
        r"error: AssertionError in _make_lengths_same",
        _is(ops.Collective),
        distinctive=True,
    ),
    KnownFault(
        "empty-array-not-resharded",
        "An array without elements keeps its old shard shape when it is resharded",
        "<0.11.2",
        r"mismatch: wrong type|error: (ValueError in _value|AssertionError in _maybe_get_and)",
        lambda site: site.empty,
    ),
    KnownFault(
        "explicit-triangular-solve",
        "JAX's sharding rule for triangular_solve raises an AttributeError in place of its refusal",
        ">0.9.2",
        r"error: AttributeError in short_dtype_name",
        _is(ops.TriangularSolve | ops.Cholesky),
        distinctive=True,
    ),
    KnownFault(
        "batched-scatter-combined-twice",
        "A scatter with split batching dimensions counts its operand on several devices",
        "<0.12.0",
        _WRONG_VALUE,
        _is(ops.Scatter, lambda site: site.partitioned and site.op.operand_batching_dims),
    ),
    KnownFault(
        "packed-gather-overflows",
        "CPU writes past the end of a buffer in a program with 4-bit integers",
        "<0.8.2",
        r"crash: killed by SIG",
        lambda site: any(type_.traits.bits == 4 for type_ in site.results),
        unsharded_too=True,
        corrupts=True,
    ),
    KnownFault(
        "refused-reduction-frees-twice",
        "CPU sometimes damages its heap while it refuses a bitwise all-reduce",
        "<0.8.2",
        r"crash: killed by SIG",
        triggers.reduces_bitwise,
        corrupts=True,
    ),
    KnownFault(
        "unsigned-scatter-clip",
        "A scatter clips u32 indices to -1 where 64-bit types are off",
        "<0.8.2",
        _WRONG_VALUE,
        _is(ops.Scatter, lambda site: (site.op.mode, site.operands[1].dtype) == ("clip", "u32")),
        unsharded_too=True,
    ),
    KnownFault(
        "nested-axis-index",
        "axis_index of an outer shard_map's axis cannot be lowered in an inner one",
        "<0.10",
        r"error: .*which is already bound by a parent|crash: killed by SIGSEGV",
        _is(ops.AxisIndex, lambda s: sum(isinstance(op, ops.ShardMap) for op in s.within) > 1),
    ),
    KnownFault(
        "explicit-reshape-rule",
        "JAX's sharding rule for reshape fails on explicit axes next to dimensions of size 1",
        "<0.11.0",
        r"error: \w+Error in _split_on_one_axis",
        lambda site: site.mesh.named("explicit"),
        distinctive=True,
    ),
    KnownFault(
        "explicit-reshape-unit-axis",
        "JAX's sharding rule for reshape fails an assertion where an explicit axis has size 1",
        "",
        r"error: AssertionError in split_partitions",
        lambda site: 1 in site.mesh.shape and site.mesh.named("explicit"),
        distinctive=True,
    ),
    KnownFault(
        "uneven-reshape-misplaced",
        "A reshape whose result is split unevenly along its minor dimension misplaces elements",
        "<0.8.2",
        _WRONG_VALUE,
        _is(ops.Reshape, triggers.near_uneven_split),
    ),
    KnownFault(
        "dilated-kernel-split",
        "A convolution is wrong where both its input and its dilated kernel are split in space",
        "<0.12.2",
        _WRONG_VALUE,
        _is(ops.Convolution, lambda site: any(d.window_dilation > 1 for d in site.op.window)),
    ),
    KnownFault(
        "bitcasts-merged-to-wrong-shape",
        "Two bitcasts between types of different widths are merged into one of the wrong shape",
        "<0.12.2",
        r"error: .*(Expected instruction to have shape|ratio of bit-widths).*bitcast-convert",
        _is(ops.BitcastConvert),
        distinctive=True,
    ),
    KnownFault(
        "windows-share-padding",
        "Two windows over one split value are both padded with the first one's initial value",
        "<0.12.0",
        _WRONG_VALUE,
        triggers.one_of_unlike_windows,
    ),
    KnownFault(
        "uneven-groups-of-replicated-value",
        "A sum of a replicated value over uneven groups is multiplied by the first group's size",
        "<0.12.2",
        _WRONG_VALUE,
        _is(ops.AllReduce, lambda site: len(set(map(len, site.op.groups or ()))) > 1),
    ),
    KnownFault(
        "sparse-scatter-combines-padding",
        "A scatter takes a minimum or maximum with the padding of its unevenly split updates",
        "<0.12.2",
        _WRONG_VALUE,
        _is(ops.Scatter, lambda s: triggers.takes_extremum(s) and triggers.near_uneven_split(s)),
    ),
    KnownFault(
        "strided-grouped-convolution-aborts",
        "A strided convolution whose kernel is split by feature groups damages the heap",
        "<0.12.2",
        r"crash: killed by SIG",
        _is(ops.Convolution, lambda site: site.partitioned and site.op.feature_groups > 1),
    ),
    KnownFault(
        "cropped-convolution-reads-garbage",
        "CPU's convolution reads outside its input where low padding is negative",
        "<0.12.0",
        _WRONG_VALUE,
        _is(ops.Convolution, lambda site: any(dim.low < 0 for dim in site.op.window)),
        unsharded_too=True,
    ),
    KnownFault(
        "fft-shards-too-small",
        "The partitioner aborts on a complex FFT whose shards do not divide among the devices",
        "<0.11.0",
        r"crash: Check failed: size_per_partition % num_partitions",
        _is(ops.Fft),
        distinctive=True,
    ),
    KnownFault(
        "variadic-reduce-narrow-all-reduce",
        "A bfloat16 reduction of several operands aborts where an explicit axis splits it",
        ">0.7.1,<0.12.2",
        r"crash: Invalid binary instruction opcode copy",
        _is(ops.Reduce, lambda site: len(site.op.kinds) > 1),
        distinctive=True,
    ),
    KnownFault(
        "dot-split-many-ways",
        "A dot is wrong for some splits of its result among 8 or more devices, along several axes",
        "<0.12.2",
        _WRONG_VALUE,
        _is(ops.DotGeneral, triggers.splits_many_ways),
    ),
    KnownFault(
        "gather-window-split",
        "A gather reads the wrong rows where its result is split within a partial window",
        "<0.12.0",
        _WRONG_VALUE,
        _is(ops.Gather, triggers.takes_partial_window),
    ),
    KnownFault(
        "partly-manual-gather-groups",
        "The partitioner aborts on a batched gather in a shard_map that leaves two axes to it",
        "",
        r"crash: Check failed: partition_group_list\.num_replica_groups",
        _is(ops.Windowed, lambda site: site.partly_manual),
        distinctive=True,
    ),
    KnownFault(
        "complex-padding-has-no-buffer",
        "CPU aborts where a complex collective's operand is nothing but padding",
        ">0.9.2,<0.12.2",
        r"crash: Check failed: buffer != nullptr",
        _is(ops.Pad, lambda site: site.results[0].traits.kind == "complex"),
    ),
    KnownFault(
        "unit-axis-between-sub-axes",
        "Shardy drops an axis of size 1 from between two sub-axes, and does not merge them",
        "",
        r"(crash|error): .*can be merged",
        lambda site: site.case.execution.startswith("shardy") and 1 in site.mesh.shape,
        distinctive=True,
    ),
    KnownFault(
        "scatter-of-one-window-not-clamped",
        "A scatter of a single window reads its operand's shard at a start that is not clamped",
        "<0.12.0",
        _WRONG_VALUE,
        _is(ops.Scatter, triggers.has_one_window),
    ),
    KnownFault(
        "sparse-gather-loses-rows",
        "A gather gives zeros where its operand and result have fewer elements than devices",
        "<0.12.2",
        _WRONG_VALUE,
        _is(ops.Gather, lambda site: len(site.free_axes) > 1 and triggers.near_uneven_split(site)),
    ),
    KnownFault(
        "partition-id-in-small-loop",
        "CPU cannot link a small loop whose body needs the device's index",
        "<0.8.2",
        r"crash: LLVM ERROR: .*__xla_cpu_runtime_PartitionId",
        _is(ops.While | ops.Scan),
        distinctive=True,
    ),
    KnownFault(
        "interior-pad-runs-on",
        "Interior padding of a split dimension repeats the last element in the high padding",
        "<0.10",
        _WRONG_VALUE,
        _is(ops.Pad, triggers.pads_between_and_after),
    ),
    KnownFault(
        "dynamic-slices-merged-unclamped",
        "Two dynamic slices in a row are merged by adding their starts, before either is clamped",
        "<0.12.0",
        _WRONG_VALUE,
        _is(ops.DynamicSlice, triggers.one_of_nested_slices),
        unsharded_too=True,
    ),
    KnownFault(
        "untiled-all-to-all-negative-axis",
        "An untiled all_to_all with a negative axis leaves its dimensions in the wrong order",
        "<0.11.0",
        rf"{_WRONG_VALUE}|mismatch: wrong type",
        _is(ops.AllToAll, lambda site: triggers.negative_dimension(site) and not site.op.tiled),
    ),
    KnownFault(
        "gspmd-constraint-in-manual-region",
        "GSPMD fails on a sharding constraint in a shard_map that is manual over only some axes",
        "",
        r"error: .*Incompatible manual sharding",
        lambda site: site.partly_manual,
        partitioner="gspmd",
        distinctive=True,
    ),
    KnownFault(
        "gspmd-partly-manual",
        "GSPMD aborts on a collective in a shard_map that is manual over only some axes",
        "",
        r"crash: Check failed: .*IsManualSubgroup",
        lambda site: site.partly_manual,
        partitioner="gspmd",
        distinctive=True,
    ),
    KnownFault(
        "shardy-sub-axis-order",
        "Shardy's lowering of its collectives misplaces data along sub-axes",
        "<0.11.2",
        _WRONG_VALUE,
        _is(ops.Reshard, triggers.uses_sub_axes),
    ),
)
