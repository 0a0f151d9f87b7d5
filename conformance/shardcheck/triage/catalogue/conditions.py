"""Named tests of one instruction that the partitioner gets."""

import math

from shardcheck.hlo import attributes
from shardcheck.triage.catalogue.nodes import Node
from shardcheck.triage.catalogue.windows import Slide, per_shard, slides
from shardcheck_oracles.tensor import Ints


def has_a_single_window(node: Node) -> bool:
    """The partitioner then trims all shards but one, and leaves the padding to the window."""
    return any(slide.positions == 1 for slide in slides(node))


def _is_shifted_alone(slide: Slide) -> bool:
    return slide.positions == 1 and slide.window.low != 0


def strides_to_a_single_element(node: Node) -> bool:
    """A stride of 2 has not been seen to go wrong, nor a range of several elements."""
    return any(
        _is_shifted_alone(slide)
        and slide.window.stride > 2
        and slide.size + slide.window.low + slide.window.high == 1
        for slide in slides(node)
    )


def pads_ahead_of_a_single_window(node: Node) -> bool:
    """A slice without a stride is partitioned in another way."""
    return node.opcode != "slice" and any(
        _is_shifted_alone(slide) and (slide.is_padded_and_sliced or slide.window.stride > 1)
        for slide in slides(node)
    )


def dilates_a_whole_operand(node: Node) -> bool:
    """Only whole dilations are padded ahead, and the window keeps the rest of the padding."""
    return any(
        slide.window.base_dilation > 1
        and slide.is_padded_and_sliced
        and slide.leaves_padding_to_the_window
        for slide in slides(node)
    )


def dilates_a_split_dimension(node: Node) -> bool:
    """An operand that is whole may be split to match a split kernel, and then has halos too."""
    is_windowed = node.opcode in ("convolution", "reduce-window")
    return is_windowed and any(slide.window.base_dilation > 1 for slide in slides(node))


def dilates_past_the_last_shard(node: Node) -> bool:
    """The last shard's slice is then clamped, and so starts too early."""
    return any(
        slide.window.base_dilation > 1
        and slide.window.high > 0
        and slide.is_padded_and_sliced
        and slide.last_shard_reads_less
        for slide in slides(node)
    )


def dilates_one_element_and_pads_after(node: Node) -> bool:
    return any(
        s.size == 1 and s.window.base_dilation > 1 and s.window.high > 0 for s in slides(node)
    )


def pads_a_split_dimension(node: Node) -> bool:
    return node.opcode == "reduce-window" and any(
        slide.window.low > 0 or slide.window.high > 0 for slide in slides(node)
    )


def pads_to_the_same_size(node: Node) -> bool:
    return any(
        slide.is_padded_and_sliced and slide.added_low and slide.padded_size == slide.size
        for slide in slides(node)
    )


def keeps_the_shard_shape(node: Node) -> bool:
    """The result's shard is then the operand's own instruction, under another base shape."""
    if node.opcode not in ("slice", "pad"):
        return False
    found, operand = slides(node), node.operands[0]
    if not found or any(
        (slide.window.low, slide.window.stride, slide.window.base_dilation) != (0, 1, 1)
        for slide in found
    ):
        return False
    return operand.is_split and any(
        list(map(per_shard, operand.shape, shards, strict=True))
        == list(map(per_shard, node.shape, shards, strict=True))
        for shards in (operand.shards, node.shards)
    )


def selects_from_padded_shards(node: Node) -> bool:
    """Shards are padded where they are uneven, and where windows overlap their ends."""
    return node.opcode == "select-and-scatter" and any(
        slide.size % slide.shards
        or slide.positions % slide.shards
        or slide.window.size > slide.window.stride
        for slide in slides(node)
    )


def _is_negative(constant: Node) -> bool:
    """The partitioner divides toward zero, so such a start seems to be in the first shard."""
    return constant.instruction.operands.startswith("-")


def updates_within_one_shard(node: Node) -> bool:
    """The partitioner knows that only of a single element, or where the start is a constant."""
    if node.opcode != "dynamic-update-slice":
        return False
    update, *starts = node.operands[1:]
    fits = [
        part == 1
        or (start.opcode == "constant" and (part <= per_shard(size, shards) or _is_negative(start)))
        for part, size, shards, start in zip(
            update.shape, node.shape, node.shards, starts, strict=True
        )
        if part < size and shards > 1
    ]
    return bool(fits) and all(fits)


def splits_a_dynamic_slice(node: Node) -> bool:
    """Each device then takes its shard with a second one, which XLA moves up to the first."""
    waiting, seen = [node] if node.is_split else [], set()
    while waiting:
        each = waiting.pop()
        if each.opcode == "dynamic-slice":
            return True
        seen.add(each.instruction.name)
        if each is node or not each.is_split:
            waiting += [x for x in each.operands if x.instruction.name not in seen]
    return False


def combines_across_devices(node: Node) -> bool:
    if node.opcode == "reduce":
        return any(node.operands[0].shards[dim] > 1 for dim in node.instruction.ints("dimensions"))
    if node.opcode == "scatter":
        return any(operand.is_split for operand in node.operands[1:])
    return node.opcode == "all-reduce"


def reshapes_uneven_shards(node: Node) -> bool:
    return node.opcode == "reshape" and node.is_uneven and len(node.shape) > 1


def splits_through_groups(node: Node) -> bool:
    if node.opcode != "convolution":
        return False
    op, (lhs, rhs) = attributes.convolution(node.instruction)[0], node.operands
    grouped = op.lhs_layout[1] if op.feature_groups > 1 else op.lhs_layout[0]
    splits = (lhs.shards[grouped], rhs.shards[op.rhs_layout[0]], node.shards[op.result_layout[1]])
    return op.feature_groups * op.batch_groups > 1 and max(splits) > 1


def splits_kernel_and_space(node: Node) -> bool:
    """Where only the kernel is split in space, the partitioner splits the input to match."""
    if node.opcode != "convolution":
        return False
    op, (lhs, rhs) = attributes.convolution(node.instruction)[0], node.operands
    in_space = [lhs.shards[dim] for dim in op.lhs_layout[2:]]
    in_space += [rhs.shards[dim] for dim in op.rhs_layout[2:]]
    return rhs.is_split and max(in_space, default=1) > 1


def splits_features_and_result_in_space(node: Node) -> bool:
    """Partial sums over the features are then made in groups, but added up among all devices."""
    if node.opcode != "convolution":
        return False
    op, (lhs, rhs) = attributes.convolution(node.instruction)[0], node.operands
    in_space = any(node.shards[dim] > 1 for dim in op.result_layout[2:])
    return in_space and lhs.shards[op.lhs_layout[1]] > 1 and rhs.shards[op.rhs_layout[0]] > 1


def splits_a_dilated_kernel(node: Node) -> bool:
    if node.opcode != "convolution":
        return False
    op, kernel = attributes.convolution(node.instruction)[0], node.operands[1]
    return any(
        window.window_dilation > 1 and kernel.shards[dim] > 1
        for window, dim in zip(op.window, op.rhs_layout[2:], strict=True)
    )


def scatters_a_contraction_many_ways(node: Node) -> bool:
    """Partial products are summed into a result that is split more finely than either operand."""
    if node.opcode != "dot":
        return False
    contracted = any(
        operand.shards[dim] > 1
        for operand, side in zip(node.operands, ("lhs", "rhs"), strict=True)
        for dim in node.instruction.ints(f"{side}_contracting_dims")
    )
    split_dims = [shards for shards in node.shards if shards > 1]
    return contracted and len(split_dims) > 1 and math.prod(split_dims) >= 8


def _is_indexed(node: Node) -> bool:
    return node.opcode in ("gather", "scatter")


def _batch_of_indices(node: Node) -> list[tuple[int, int]]:
    """The size and the shards of each dimension of the indices, but that of their vectors."""
    indices, vector = node.operands[1], int(node.instruction.get("index_vector_dim"))
    dims = enumerate(zip(indices.shape, indices.shards, strict=True))
    return [pair for dim, pair in dims if dim != vector]


def _has_one_window(node: Node) -> bool:
    return all(size == 1 for size, _ in _batch_of_indices(node))


def splits_index_vectors(node: Node) -> bool:
    if not _is_indexed(node):
        return False
    batch_shards = math.prod(shards for _, shards in _batch_of_indices(node))
    return math.prod(node.operands[1].shards) > batch_shards


def splits_operand_and_indices(node: Node) -> bool:
    return node.opcode == "gather" and node.operands[0].is_split and node.operands[1].is_split


def gathers_one_window(node: Node) -> bool:
    return node.opcode == "gather" and _has_one_window(node)


def gathers_one_window_for_each_shard(node: Node) -> bool:
    if node.opcode != "gather" or _has_one_window(node):
        return False
    within = node.instruction.ints("offset_dims")
    of_result = [shards for dim, shards in enumerate(node.shards) if dim not in within]
    batch = zip(_batch_of_indices(node), of_result, strict=True)
    return all(size <= max(shards, result_shards) for (size, shards), result_shards in batch)


def gathers_between_sparse_shards(node: Node) -> bool:
    return node.opcode == "gather" and node.is_sparse and node.operands[0].is_sparse


def scatters_one_window(node: Node) -> bool:
    return node.opcode == "scatter" and _has_one_window(node) and node.is_split


def _scattered_window(node: Node) -> Ints:
    within, collapsed, _, batching, _ = attributes.access_numbers(node.instruction)
    sizes = iter(node.operands[2].shape[dim] for dim in within)
    dropped = collapsed + batching
    return tuple(1 if dim in dropped else next(sizes) for dim in range(len(node.shape)))


def scatters_part_of_a_split_dimension(node: Node) -> bool:
    """A shard then clamps a window that it should drop, or writes one that is another's."""
    if node.opcode != "scatter":
        return False
    _, _, indexed, batching, _ = attributes.access_numbers(node.instruction)
    dims = enumerate(zip(_scattered_window(node), node.shape, node.shards, strict=True))
    return any(
        part < size and shards > 1 and (dim not in indexed + batching or _has_one_window(node))
        for dim, (part, size, shards) in dims
    )


def splits_batch_and_indices(node: Node) -> bool:
    if node.opcode != "scatter":
        return False
    batching = attributes.access_numbers(node.instruction)[3]
    split_batch = any(max(node.shards[dim], node.operands[0].shards[dim]) > 1 for dim in batching)
    return split_batch and sum(shards > 1 for _, shards in _batch_of_indices(node)) > 1


def scatters_uneven_updates(node: Node) -> bool:
    return node.opcode == "scatter" and any(each.is_uneven for each in node.operands[1:])


def scatters_into_partial_sums(node: Node) -> bool:
    """By then the GPU compiler has expanded a scatter of a single update."""
    is_scatter = node.opcode in ("scatter", "dynamic-update-slice", "select")
    return is_scatter and "unreduced" in node.instruction.get("sharding")
