"""Splits HLO text into computations and instructions. It expects XLA's own printing."""

import re
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from shardcheck_oracles.tensor import DTYPES, DType, Ints, TensorType


class UnreadableError(Exception):
    """The module uses something that the program form lacks."""


class Instruction(NamedTuple):
    name: str
    shape: str
    opcode: str
    operands: str
    attributes: str
    is_root: bool

    @property
    def types(self) -> tuple[TensorType, ...]:
        """The leaves of its shape, in order."""
        return _types(self.shape)

    @property
    def is_tuple(self) -> bool:
        return self.shape.startswith("(")

    @property
    def major_to_minor(self) -> Ints:
        """The layout of its first leaf."""
        order = re.match(r"[^\]]*\]\{([\d,]+)", self.shape)
        return integers(order[1])[::-1] if order else tuple(range(self.types[0].rank))

    def line(self) -> str:
        head = f"{'ROOT ' * self.is_root}{self.name} = {self.shape}"
        return f"  {head} {self.opcode}({self.operands}){self.attributes}"

    def operand_names(self) -> list[str]:
        listed = _COMMENT.sub("", self.operands).replace("%", "")
        return listed.split(", ") if listed else []

    def get(self, key: str, default: str = "") -> str:
        """An attribute's text, with its braces."""
        start = self.attributes.find(f", {key}=")
        if start < 0:
            return default
        value = _VALUE.match(self.attributes, start + len(key) + 3)
        assert value
        return value[0]

    def ints(self, key: str) -> Ints:
        return integers(self.get(key))


_DTYPES: dict[str, DType] = {"pred": "bool", "token": "bool", **{dtype: dtype for dtype in DTYPES}}
_COMMENT = re.compile(r"/\*.*?\*/")
_INTEGER = re.compile(r"-?\d+")
_VALUE = re.compile(r".*?(?=, (?!device_ids)[a-z_-]+=|$)")
_SHAPE = re.compile(r"([a-z]\w*)\[([^\]]*)\]")
_INSTRUCTION = re.compile(
    r"\s*(ROOT )?%?(\S+) = (\(.*?\)|\S+) ([a-z][\w-]*)\((.*?)\)((?:, [\w-]+=.*)?)$"
)


def integers(text: str) -> Ints:
    return tuple(map(int, _INTEGER.findall(text)))


@lru_cache(maxsize=4096)
def _types(text: str) -> tuple[TensorType, ...]:
    leaves = _SHAPE.findall(text)
    if any(dtype not in _DTYPES or "<" in sizes or "?" in sizes for dtype, sizes in leaves):
        raise UnreadableError(f"the shape {text[:80]}")
    return tuple(TensorType(_DTYPES[dtype], integers(sizes)) for dtype, sizes in leaves)


@lru_cache(maxsize=1024)
def elements(shape: str) -> tuple[tuple[str, slice], ...]:
    """For each element of a tuple, which may nest: its shape, and where its arrays are."""
    found, depth, start, leaves = [], 0, 1, 0
    for mark in re.finditer(r"[(\[{]|[)\]}]|,", shape):
        depth += (mark[0] in "([{") - (mark[0] in ")]}")
        if (depth, mark[0]) in ((1, ","), (0, ")")):
            text = _COMMENT.sub("", shape[start : mark.start()]).strip()
            found.append((text, slice(leaves, leaves + text.count("["))))
            start, leaves = mark.end(), leaves + text.count("[")
    return tuple(found)


def instruction(line: str) -> Instruction | None:
    match = _INSTRUCTION.match(line)
    if not match:
        return None
    root, name, shape, opcode, operands, attributes = match.groups()
    return Instruction(name, shape, opcode, operands, attributes, bool(root))


def computations(text: str) -> tuple[dict[str, list[Instruction]], str]:
    """Each computation's instructions by its name, and the name of the entry."""
    found: dict[str, list[Instruction]] = {}
    entry, current = "", list[Instruction]()
    for line in text.splitlines():
        if line.startswith(" "):
            if parsed := instruction(line):
                current.append(parsed)
        elif line.endswith("{"):
            name = line.removeprefix("ENTRY ").split()[0].lstrip("%")
            current = found[name] = []
            entry = name if line.startswith("ENTRY ") else entry
    return found, entry


def device_iota(text: str) -> Ints:
    """The devices of `[2,4]T(1,0)`: a range, reshaped and transposed."""
    shape, _, order = text.partition("T")
    dims = integers(shape)
    grid = np.arange(np.prod(dims, dtype=int)).reshape(dims)
    return tuple(grid.transpose(integers(order) or range(len(dims))).reshape(-1).tolist())
