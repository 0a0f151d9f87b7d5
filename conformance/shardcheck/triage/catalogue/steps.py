"""Named tests of one step, for the catalogue and for the list of refusals."""

import itertools
import math

from shardcheck.lowering.source import needs_x64
from shardcheck.triage.catalogue.sites import Site
from shardcheck.triage.catalogue.watching import holds_infinity, holds_nan, must_clamp
from shardcheck_oracles import ops
from shardcheck_oracles.case import Case
from shardcheck_oracles.infer import case_types
from shardcheck_oracles.mesh import Mesh, Sharding, SubAxis

OF_SURROUNDINGS = (
    "partitioned", "partly_manual", "transposed", "differentiated", "batched", "empty",
    "on_explicit_axes", "on_several_axes", "has_a_unit_axis", "has_partial_sums",
    "in_shardys_module", "in_nested_shard_maps", "under_checkify", "is_eager",
    "under_a_named_batch", "in_shard_map", "in_a_closing_shard_map", "at_or_in_shard_map",
    "has_an_explicit_unit_axis",
)  # fmt: skip
"""The tests that do not ask what the step's op is."""


def under_checkify(site: Site) -> bool:
    return any(op.name == "checkify" for op in site.within)


def under_explicit_axes(site: Site) -> bool:
    return any(op.name == "explicit_axes" for op in site.within)


def under_a_named_batch(site: Site) -> bool:
    return any(isinstance(op, ops.Vmap) and op.spmd_axes for op in site.within)


def in_shard_map(site: Site) -> bool:
    return bool(site.mesh.named("manual"))


def at_or_in_shard_map(site: Site) -> bool:
    return in_shard_map(site) or isinstance(site.op, ops.ShardMap)


def unchecked_with_an_unreduced_end(site: Site) -> bool:
    op = site.op
    return not op.check_vma and any(spec.unreduced for spec in op.in_specs + op.out_specs)


def takes_a_reduced_operand(site: Site) -> bool:
    return any(spec.reduced for spec in site.op.in_specs)


def is_eager(site: Site) -> bool:
    return site.case.execution == "eager"


def partitioned(site: Site) -> bool:
    return site.partitioned


def partly_manual(site: Site) -> bool:
    return site.partly_manual


def transposed(site: Site) -> bool:
    return site.transposed


def differentiated(site: Site) -> bool:
    return any(isinstance(op, ops.Derivative) for op in site.within)


def batched(site: Site) -> bool:
    return site.batched


def empty(site: Site) -> bool:
    return site.empty


def leaving(site: Site) -> bool:
    """The partitioner may add a collective for any step, so its pass tells such a fault apart."""
    return site.leaving


def untiled(site: Site) -> bool:
    return not site.op.tiled


def on_explicit_axes(site: Site) -> bool:
    return bool(site.mesh.named("explicit"))


def on_several_axes(site: Site) -> bool:
    return len(site.free_axes) > 1


def has_a_unit_axis(site: Site) -> bool:
    return 1 in site.mesh.shape


def has_an_explicit_unit_axis(site: Site) -> bool:
    return any(axis.size == 1 and axis.kind == "explicit" for axis in site.mesh.axes)


def asks_for_a_short_spec(site: Site) -> bool:
    """An `out_sharding` is written without its last dimensions, where those are not split."""
    sharding = site.step.sharding()
    dims = sharding.only(site.mesh.named("explicit")).dims if sharding else ()
    return any(dims) and not dims[-1]


def on_a_mesh_with_an_odd_factor(site: Site) -> bool:
    return site.leaving and site.mesh.size.bit_count() > 1


def has_partial_sums(site: Site) -> bool:
    return site.case.has_partial_sums


def has_compiler_options(site: Site) -> bool:
    return bool(site.case.compiler_options)


def in_shardys_module(site: Site) -> bool:
    return site.case.execution.startswith("shardy")


def in_a_closing_shard_map(site: Site) -> bool:
    return any(isinstance(op, ops.ShardMap) and op.closes for op in site.within)


def in_nested_shard_maps(site: Site) -> bool:
    return sum(isinstance(op, ops.ShardMap) for op in site.within) > 1


def complex_result(site: Site) -> bool:
    return site.results[0].traits.kind == "complex"


def has_integer_operands(site: Site) -> bool:
    return all(type_.traits.integral for type_ in site.operands)


def has_several_operands(site: Site) -> bool:
    return len(site.operands) > 1


def of_a_scalar(site: Site) -> bool:
    return not site.operands[0].rank


def has_short_rows(site: Site) -> bool:
    return site.operands[0].shape[-1] < site.mesh.size


def has_groups(site: Site) -> bool:
    return bool(site.op.feature_groups * site.op.batch_groups > 1)


def has_device_groups(site: Site) -> bool:
    return bool(site.op.groups)


def crops_low(site: Site) -> bool:
    """The gradient of a convolution crops where its input is padded by more than the window."""
    return any(dim.low < 0 or (site.transposed and dim.low >= dim.reach) for dim in site.op.window)


def clips_unsigned_indices(site: Site) -> bool:
    return (site.op.mode, site.operands[1].dtype) == ("clip", "u32")


def gathers_to_invarying_unchecked(site: Site) -> bool:
    unchecked = any(isinstance(op, ops.ShardMap) and not op.check_vma for op in site.within)
    return unchecked and site.op.to == "invarying"


def _windows(site: Site) -> tuple[ops.WindowDim, ...]:
    windowed = isinstance(site.op, ops.ReduceWindow | ops.SelectAndScatter | ops.Convolution)
    return getattr(site.op, "window", ()) if windowed else ()


def _strided(site: Site) -> bool:
    return isinstance(site.op, ops.Slice) and max(site.op.strides, default=1) > 1


def _spaced(site: Site) -> bool:
    return isinstance(site.op, ops.Pad) and any(interior for _, _, interior in site.op.config)


def strided_slice(site: Site) -> bool:
    """Written as one, or as the gradient of interior padding."""
    return site.partitioned and (_strided(site) or (site.transposed and _spaced(site)))


def interior_pad(site: Site) -> bool:
    """Written as one, or as the gradient of a stride."""
    pooled = isinstance(site.op, ops.ReduceWindow) and any(dim.stride > 1 for dim in site.op.window)
    return site.partitioned and (_spaced(site) or (site.transposed and (_strided(site) or pooled)))


def negative_pad(site: Site) -> bool:
    """Written as one, or as the gradient of edge padding."""
    if not isinstance(site.op, ops.Pad) or not site.partitioned:
        return False
    return any(edge < 0 or (edge and site.transposed) for c in site.op.config for edge in c[:2])


def dilated_base(site: Site) -> bool:
    """The gradient of a strided convolution has one too."""
    return site.partitioned and any(
        dim.base_dilation > 1 or (site.transposed and dim.stride > 1) for dim in _windows(site)
    )


def dilates(site: Site) -> bool:
    return interior_pad(site) or dilated_base(site)


def has_halo(site: Site) -> bool:
    return site.partitioned and (isinstance(site.op, ops.Pad | ops.Slice) or bool(_windows(site)))


def _cuts(site: Site) -> bool:
    if site.transposed and isinstance(site.op, ops.Concatenate):
        return True
    return site.partitioned and (
        isinstance(site.op, ops.Slice | ops.DynamicSlice) or negative_pad(site)
    )


def shared_cut(site: Site) -> bool:
    """A slice of a value that something else uses too. A gradient slices one cotangent twice."""
    if not _cuts(site):
        return False
    program = site.case.program
    uses = [*program.returns, *(operand for step in program.walk() for operand in step.operands)]
    uses += [
        value for step in program.walk() for region in step.regions for value in region.returns
    ]
    return site.transposed or uses.count(site.step.operands[0]) > 1


def concatenated_shared_cut(site: Site) -> bool:
    joined = (s for s in site.case.program.walk() if isinstance(s.op, ops.Concatenate))
    return shared_cut(site) and any(site.step.results[0] in step.operands for step in joined)


def narrow_indices(site: Site) -> bool:
    """A batched dynamic slice becomes a gather."""
    indexed = isinstance(site.op, ops.Windowed | ops.DynamicSlice | ops.DynamicUpdateSlice)
    indices = site.operands[1 if isinstance(site.op, ops.Windowed) else -1] if indexed else None
    return bool(indices and indices.traits.bits < 32)


def may_index_by_other_than_s32(site: Site) -> bool:
    """Where 64-bit types are on, JAX 0.7.1 widens the indices that it clips."""
    widened = site.op.mode == "clip" and needs_x64(case_types(site.case))
    return site.operands[1].dtype != "s32" or widened


def sparse_window(site: Site) -> bool:
    """Padding or a window that leaves a dimension with no more elements than there are devices."""
    if not site.partitioned or isinstance(site.op, ops.Slice):
        return False
    if isinstance(site.op, ops.Pad):
        moved = [any(padding) for padding in site.op.config]
    elif isinstance(site.op, ops.Convolution):
        return min(site.results[0].shape + site.operands[1].shape) < site.mesh.size and any(
            dim.low or dim.stride > 1 for dim in site.op.window
        )
    else:
        moved = [dim != ops.WindowDim() for dim in _windows(site)]
    sizes = site.results[0].shape + site.operands[0].shape * site.transposed if moved else ()
    return any(
        changes and size <= site.mesh.size for changes, size in zip(moved * 2, sizes, strict=False)
    )


def near_uneven_split(site: Site) -> bool:
    """Whether the case asks for a split that does not divide, which propagation may bring here."""
    types, mesh = case_types(site.case), site.case.mesh
    return site.partitioned and any(
        sharding and not sharding.divides(types[value].shape, mesh)
        for step in site.case.program.walk()
        for value, sharding in zip(step.results, step.shardings, strict=False)
    )


def may_split_both_in_space(site: Site) -> bool:
    return len(site.free_axes) > 1 and any(max(dim.size, dim.stride) > 1 for dim in _windows(site))


def updates(site: Site) -> bool:
    """Written as an update, or as the gradient of a dynamic slice."""
    return site.partitioned and (isinstance(site.op, ops.DynamicUpdateSlice) or site.transposed)


def slices(site: Site) -> bool:
    """Written as a dynamic slice, or as the gradient of an update."""
    return isinstance(site.op, ops.DynamicSlice) or site.transposed


def start_out_of_range(site: Site) -> bool:
    return must_clamp(site.case, site.step)


def index_out_of_range(site: Site) -> bool:
    return site.partitioned and site.op.mode == "clip" and must_clamp(site.case, site.step)


def meets_nan(site: Site) -> bool:
    return holds_nan(site.case)


def sums_a_broadcast_infinity(site: Site) -> bool:
    spread = (s for s in site.case.program.walk() if isinstance(s.op, ops.BroadcastInDim))
    return any(site.step.operands[0] in s.results for s in spread) and holds_infinity(site.case)


def follows_a_reshape(site: Site) -> bool:
    moves = (s for s in site.case.program.walk() if isinstance(s.op, ops.Reshape | ops.Transpose))
    return any(site.step.operands[0] in step.results for step in moves)


def one_of_nested_slices(site: Site) -> bool:
    """Whether it must clamp, and a dynamic slice makes its operand or takes its result."""
    step = site.step
    nested = any(
        step.operands[0] in other.results or other.operands[0] in step.results
        for other in site.case.program.walk()
        if isinstance(other.op, ops.DynamicSlice)
    )
    return nested and start_out_of_range(site)


def scatters(site: Site) -> bool:
    """Written as one, as the gradient of a gather, or as a batched update."""
    if isinstance(site.op, ops.Gather):
        return site.transposed
    return site.batched if isinstance(site.op, ops.DynamicUpdateSlice) else True


def gathers(site: Site) -> bool:
    """Written as one, or as the gradient of a scatter."""
    kind = ops.Windowed if site.transposed else ops.Gather
    return site.partitioned and isinstance(site.op, kind)


def splits_many_ways(site: Site) -> bool:
    return len(site.free_axes) > 1 and math.prod(axis.size for axis in site.free_axes) >= 8


def leaves_an_axis_automatic(site: Site) -> bool:
    return len(site.op.axes) < len(site.mesh.axes)


def leaves_all_explicit_axes(site: Site) -> bool:
    """Its operands then stay split along those, which need not divide their shards."""
    return set(site.op.axes).isdisjoint(site.mesh.named("explicit"))


def leaves_batch_axis_automatic(site: Site) -> bool:
    batch_axes = {axis for op in site.within if isinstance(op, ops.Vmap) for axis in op.spmd_axes}
    return bool(batch_axes - set(site.op.axes))


def _sub_axes(case: Case) -> bool:
    return any(isinstance(a, SubAxis) for sharding in case.shardings() for a in sharding.splitting)


def uses_sub_axes(site: Site) -> bool:
    return site.case.execution == "shardy_ops" and _sub_axes(site.case)


def _made_unreduced(site: Site) -> list[Sharding]:
    made = site.case.outputs if site.leaving else site.step.shardings
    return [each for each in made if each and each.unreduced]


def unreduces(site: Site) -> bool:
    """Written so, or as the gradient of a move to `reduced`."""
    to_reduced = any(each and each.reduced for each in site.step.shardings)
    return bool(_made_unreduced(site)) or (site.transposed and to_reduced)


def unreduces_unequal_axes(site: Site) -> bool:
    return any(
        len({site.mesh.extent((axis,)) for axis in each.unreduced}) > 1
        for each in _made_unreduced(site)
    )


def takes_extremum(site: Site) -> bool:
    """A maximum or minimum that the partitioner may finish with an all-reduce."""
    match site.op:
        case ops.AllReduce(kind=kind) | ops.Scatter(combiner=kind) | ops.Reduce(kinds=[kind]):
            return kind in ("maximum", "minimum")
    return False


def mixes_float_types(site: Site) -> bool:
    floats = {type_.dtype for type_ in site.operands if type_.traits.rounds}
    return isinstance(site.op, ops.Reduce) and len(floats) > 1


def negative_dimension(site: Site) -> bool:
    match site.op:
        case ops.AllToAll(split_dim=split, concat_dim=concat):
            return min(split, concat) < 0
        case ops.ReduceScatter(dim=dim):
            return dim < 0
    return False


def communicates_with_itself(site: Site) -> bool:
    """The gradient of a `shard_map` sums the cotangents of its replicated operands."""
    if isinstance(site.op, ops.ShardMap):
        return site.transposed and site.mesh.extent(site.op.axes) == 1
    return isinstance(site.op, ops.Collective) and site.mesh.extent(site.mesh.named("manual")) == 1


def named_against_mesh_order(site: Site) -> bool:
    return bool(site.op.axes != site.mesh.ordered(site.op.axes))


def against_mesh_order(site: Site) -> bool:
    if not isinstance(site.op, ops.Collective):
        return False
    real = tuple(axis for axis in site.op.axes if site.mesh.axis(axis).size > 1)
    return real != site.mesh.ordered(real)


def coprime_axes(mesh: Mesh) -> list[str]:
    """The smaller of each two axes whose sizes do not divide one another."""
    pairs = itertools.permutations(mesh.axes, 2)
    return [
        small.name for small, large in pairs if small.size < large.size and large.size % small.size
    ]


def on_coprime_axes(site: Site) -> bool:
    """Sub-axes of one axis can be coprime too."""
    if not site.leaving:
        return False
    return bool(coprime_axes(site.mesh)) or (_sub_axes(site.case) and site.mesh.size % 6 == 0)


def reduces_bitwise(site: Site) -> bool:
    return (
        isinstance(site.op, ops.Reduce)
        and site.partitioned
        and any(
            kind == "xor" or (kind in ("and", "or") and type_.dtype != "bool")
            for kind, type_ in zip(site.op.kinds, site.results, strict=True)
        )
    )


def needs_a_collective_that_cpu_lacks(site: Site) -> bool:
    return reduces_bitwise(site) or isinstance(site.op, ops.RaggedAllToAll)


def one_of_unlike_windows(site: Site) -> bool:
    kinds = {
        step.op.kind
        for step in site.case.program.walk()
        if isinstance(step.op, ops.ReduceWindow | ops.Cumulative)
        and step.operands == site.step.operands
    }
    return site.partitioned and len(kinds) > 1


def has_uneven_groups(site: Site) -> bool:
    return len(set(map(len, site.op.groups or ()))) > 1


def _in_loop(site: Site) -> bool:
    return any(isinstance(op, ops.While | ops.Scan) for op in site.within)


def scatters_in_loop(site: Site) -> bool:
    """Written as one, or as the gradient of a gather."""
    kind = ops.Windowed if site.transposed else ops.Scatter
    return isinstance(site.op, kind) and _in_loop(site)


def counts_in_strides(site: Site) -> bool:
    """Whether the body adds a constant other than 1 or -1 to something."""
    steps = site.step.regions[-1].steps
    scalars = [s.op for s in steps if isinstance(s.op, ops.Constant) and not s.op.type.rank]
    return any(op.type.traits.integral and abs(int(op.reference())) > 1 for op in scalars)


def reaches_past_31_bits(site: Site) -> bool:
    return bool(site.op.length > 2**31 - 1)


def has_inclusive_bound(site: Site) -> bool:
    tests = (step.op for step in site.step.regions[0].steps)
    return any(isinstance(op, ops.Compare) and op.direction in ("le", "ge") for op in tests)


def has_4_bit_result(site: Site) -> bool:
    return any(type_.traits.bits == 4 for type_ in site.results)


def has_4_bit_operand(site: Site) -> bool:
    return any(type_.traits.bits == 4 for type_ in site.operands)


def offloads(site: Site) -> bool:
    saved_on_host = isinstance(site.op, ops.Remat) and site.op.saved == "offloaded_dots"
    return saved_on_host or isinstance(site.op, ops.Offload)


def offloads_when_unrolled(site: Site) -> bool:
    inner = site.step.regions[0].walk()
    return site.op.unroll > 1 and any(isinstance(step.op, ops.Offload) for step in inner)
