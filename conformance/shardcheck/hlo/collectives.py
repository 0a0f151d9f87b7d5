"""Reads the instructions that communicate, in their plain and their asynchronous forms."""

import re

from shardcheck.hlo.shardings import replica_groups
from shardcheck.hlo.text import Instruction, elements
from shardcheck_oracles.tensor import Ints

OPCODES = (
    "all-gather", "all-reduce", "reduce-scatter", "all-to-all", "ragged-all-to-all",
    "collective-permute", "collective-broadcast",
)  # fmt: skip
_BY_PARTITION = ("all-to-all", "ragged-all-to-all", "collective-broadcast")
_SENT_PAIRS = re.compile(r"_xla_send_recv_source_target_pairs=\"?(\{[\d,{} ]*\})")


def result_of(start: Instruction) -> tuple[str, slice]:
    """The shape of the result, and where it is, in the tuple that starts an asynchronous op.

    The operands come first, and some context last. The old forms of two ops differ from that.
    """
    if start.opcode == "copy-start":
        return elements(start.shape)[0]
    if start.opcode == "all-reduce-start" and len(start.types) == len(start.operand_names()):
        return start.shape, slice(None)
    return elements(start.shape)[1]


def as_synchronous(start: Instruction) -> Instruction:
    """The instruction that a start and its done stand for together."""
    opcode = "call" if start.opcode == "async-start" else start.opcode.removesuffix("-start")
    return start._replace(opcode=opcode, shape=result_of(start)[0])


def pairs(i: Instruction) -> tuple[tuple[int, int], ...]:
    """The sources and targets of a permute, a send or a receive."""
    listed = _SENT_PAIRS.search(i.attributes)
    ends = tuple(
        map(int, re.findall(r"\d+", listed[1] if listed else i.get("source_target_pairs")))
    )
    return tuple(zip(ends[::2], ends[1::2], strict=True))


def groups(i: Instruction, devices: int) -> tuple[Ints, ...]:
    """The devices that take part together. Those of a permute are one group."""
    if i.opcode in ("collective-permute", "recv"):
        return (tuple(sorted({end for pair in pairs(i) for end in pair})),)
    if not i.get("channel_id"):  # It is between replicas, of which there is one.
        return tuple((device,) for device in range(devices))
    by_partition = i.opcode in _BY_PARTITION or i.get("use_global_device_ids") == "true"
    return replica_groups(i.get("replica_groups") if by_partition else "", devices)
