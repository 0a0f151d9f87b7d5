"""How the partitioner's `ReshardAsWindowedInput` cuts up an operand, one dimension at a time."""

import math
from dataclasses import dataclass
from functools import cached_property

from shardcheck.hlo import attributes
from shardcheck.triage.catalogue.nodes import Node
from shardcheck_oracles import ops

_WINDOWED = ("slice", "pad", "reduce-window", "select-and-scatter", "convolution")


def per_shard(size: int, shards: int) -> int:
    return -(-size // shards)


@dataclass(frozen=True)
class Slide:
    """A window that slides along a split dimension. Slices and pads are partitioned as such."""

    window: ops.WindowDim
    size: int
    shards: int
    is_held_whole: bool
    """Whether each device has all of the operand's windowed dimensions to begin with."""

    @property
    def positions(self) -> int:
        return self.window.positions(self.size)

    @property
    def _held(self) -> int:
        return self.size if self.is_held_whole else per_shard(self.size, self.shards)

    @property
    def _advance(self) -> int:
        """From one shard's first window to the next one's, in the dilated operand."""
        return self.window.stride * per_shard(self.positions, self.shards)

    @cached_property
    def working_shards(self) -> int:
        """Those at the end that have neither input nor output are left out."""
        window = self.window
        if self.positions >= self.shards or window.base_dilation * window.window_dilation > 1:
            return self.shards
        with_input = per_shard(self.size + window.high, max(self._held, 1))
        return min(self.shards, max(with_input, self.positions))

    @property
    def added_low(self) -> int:
        """Whole dilations of the low padding become elements. The window keeps the rest."""
        return math.trunc(self.window.low / self.window.base_dilation)

    @property
    def _kept_low(self) -> int:
        return self.window.low - self.added_low * self.window.base_dilation

    @cached_property
    def _spans(self) -> list[range]:
        """The elements of the padded operand that each shard reads."""
        window, spans = self.window, []
        for shard in range(self.working_shards):
            start = shard * self._advance - self._kept_low
            end = start + self._advance - window.stride + window.reach
            spans.append(range(*(per_shard(x, window.base_dilation) for x in (start, end))))
        return spans

    @property
    def padded_size(self) -> int:
        return self._spans[-1].stop

    @property
    def last_shard_reads_less(self) -> bool:
        return len(self._spans[-1]) < max(map(len, self._spans))

    @property
    def is_given_up(self) -> bool:
        """The op is then computed whole, on every device."""
        return self.window.stride > 1 and self._advance % self.window.base_dilation != 0

    @property
    def leaves_padding_to_the_window(self) -> bool:
        window, dilation = self.window, self.window.base_dilation
        if self.working_shards == 1:
            return bool(window.low or window.high)
        longest = max(map(len, self._spans))
        wanted = self._advance - window.stride + window.reach
        gaps = [
            span.start * dilation + self._kept_low - shard * self._advance
            for shard, span in enumerate(self._spans)
        ]
        return any(gaps) or wanted > (longest - 1) * dilation + 1

    @property
    def has_too_wide_a_halo(self) -> bool:
        """The partitioner then gathers the dimension, and goes on as if it had been whole."""
        own = [shard * self._held + self.added_low for shard in range(self.working_shards)]
        pairs = list(zip(own, self._spans, strict=True))
        left = max((start - span.start for start, span in pairs[1:]), default=0)
        right = max((span.stop - start - self._held for start, span in pairs[:-1]), default=0)
        return max(left, right) > self._held and left + right >= self._held * (len(own) - 1)

    @property
    def is_padded_and_sliced(self) -> bool:
        """The other way is to exchange halos."""
        return not self.is_given_up and (self.is_held_whole or self.has_too_wide_a_halo)


def _windows(node: Node) -> list[ops.WindowDim]:
    op = attributes.plain_op(node.instruction)
    if isinstance(op, ops.Slice):
        spans = zip(op.starts, op.limits, op.strides, node.operands[0].shape, strict=True)
        return [ops.WindowDim(1, step, -start, end - size) for start, end, step, size in spans]
    if isinstance(op, ops.Pad):
        return [ops.WindowDim(1, 1, low, high, between + 1) for low, high, between in op.config]
    return list(attributes.window(node.instruction)[0])


def slides(node: Node) -> list[Slide]:
    """The windows that do something, in the dimensions that the operand or the result splits."""
    if node.opcode not in _WINDOWED or len(node.operands[0].shape) != len(node.shape):
        return []
    operand, places = node.operands[0], [(dim, dim) for dim in range(len(node.shape))]
    if node.opcode == "convolution":
        convolution = attributes.convolution(node.instruction)[0]
        places = list(zip(convolution.lhs_layout[2:], convolution.result_layout[2:], strict=True))
    moving = [
        (window, source, target)
        for window, (source, target) in zip(_windows(node), places, strict=True)
        if window != ops.WindowDim()
    ]
    # An operand that is split in any other way is first resharded like the result.
    others = set(places) - {(source, target) for _, source, target in moving}
    is_whole = not operand.is_split or (
        all(operand.shards[source] == 1 for _, source, _ in moving)
        and all(operand.shards[source] == node.shards[target] for source, target in others)
    )
    return [
        Slide(window, operand.shape[source], shards, is_whole)
        for window, source, target in moving
        for shards in {operand.shards[source], node.shards[target]} - {1}
    ]
