"""Finds the collectives in a compiled module."""

import re

from shardcheck.hlo.text import instruction, replica_groups
from shardcheck_oracles.outcome import Communication

_COLLECTIVE = re.compile(
    r" (all-gather|all-reduce|reduce-scatter|(?:ragged-)?all-to-all|collective-\w+?)(-start)?\("
)


def collectives(text: str, devices: int) -> list[Communication]:
    found = []
    for match in _COLLECTIVE.finditer(text):
        start, end = text.rfind("\n", 0, match.start()) + 1, text.find("\n", match.end())
        parsed = instruction(text[start:end])
        if not parsed or not parsed.opcode.startswith(match[1]):
            continue
        if match[1] == "collective-permute":
            size = len(set(parsed.ints("source_target_pairs")))
        else:
            size = max(map(len, replica_groups(parsed.get("replica_groups"), devices)))
        # An asynchronous start lists its operands, and only then its results.
        types = (parsed.types[1:2] if match[2] else ()) or parsed.types
        sizes = [type_.nbytes for type_ in types]
        # A tuple is several collectives that XLA combined, or the parts of one all-to-all.
        sizes = [sum(sizes)] if match[1] == "all-to-all" else sizes
        for type_, nbytes in zip(types, sizes, strict=False) if size > 1 else ():
            found.append(Communication(match[1].replace("-", "_"), size, type_.dtype, nbytes))
    return found
