"""Finds the collectives in a compiled module."""

import re
from collections.abc import Iterator

from shardcheck.hlo import collectives as forms
from shardcheck.hlo.text import Instruction, instruction
from shardcheck_oracles.outcome import Communication
from shardcheck_oracles.tensor import Ints

_OPCODES = (*forms.OPCODES, "recv")
_MENTION = re.compile(rf" (?:{'|'.join(_OPCODES)})(?:-start)?\(")


def communications(i: Instruction, devices: int) -> list[Communication]:
    """A tuple is several collectives that XLA combined, or the parts of one all-to-all."""
    size = max(map(len, forms.groups(i, devices)))
    if size <= 1:
        return []
    if i.opcode == "recv":  # It is what is left of a permute.
        return [Communication("collective_permute", size, i.types[0].dtype, i.types[0].nbytes)]
    name = i.opcode.replace("-", "_")
    if i.opcode == "all-to-all":
        return [Communication(name, size, i.types[0].dtype, sum(t.nbytes for t in i.types))]
    return [Communication(name, size, type_.dtype, type_.nbytes) for type_ in i.types]


def _instructions(text: str) -> Iterator[Instruction]:
    for match in _MENTION.finditer(text):
        start, end = text.rfind("\n", 0, match.start()) + 1, text.find("\n", match.end())
        parsed = instruction(text[start:end])
        if parsed and parsed.opcode.removesuffix("-start") in _OPCODES:
            yield forms.as_synchronous(parsed) if parsed.opcode.endswith("-start") else parsed


def collectives(text: str, devices: int) -> list[Communication]:
    return [each for i in _instructions(text) for each in communications(i, devices)]


def groups(text: str, devices: int) -> set[Ints]:
    """The ordered groups of several devices, by their places in the mesh."""
    return {group for i in _instructions(text) for group in forms.groups(i, devices) if group[1:]}
