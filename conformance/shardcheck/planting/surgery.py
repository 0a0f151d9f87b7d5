"""Edits to the text of a compiled module."""

import itertools
import re
from collections.abc import Callable
from typing import NamedTuple

from shardcheck.hlo.shardings import replica_groups
from shardcheck.hlo.text import Instruction, instruction
from shardcheck_oracles.tensor import Ints, TensorType


class Spot(NamedTuple):
    """An instruction. An element of a tuple stands for the instruction that made the tuple."""

    own: Instruction
    maker: Instruction
    devices: int
    fused: bool

    @property
    def opcode(self) -> str:
        return self.maker.opcode

    @property
    def type(self) -> TensorType:
        return self.own.types[0]

    @property
    def groups(self) -> tuple[Ints, ...]:
        return replica_groups(self.maker.get("replica_groups"), self.devices)

    @property
    def group_size(self) -> int:
        return max(map(len, self.groups))


class Patch:
    """Instructions that turn a result `x` into another of the same shape."""

    def __init__(self, spot: Spot, x: str, device: str, prefix: str) -> None:
        self.spot, self.x, self._device = spot, x, device
        self.type = spot.type
        self.lines: list[str] = []
        self._names = (f"{prefix}.{index}" for index in itertools.count())
        self._element, _, dims = spot.own.shape.partition("[")
        self._dims = "[" + re.sub(r":E\(\d\)", "", dims)

    def op(
        self,
        opcode: str,
        *operands: str,
        dtype: str = "",
        attributes: str = "",
        scalar: bool = False,
    ) -> str:
        name = next(self._names)
        shape = (dtype or self._element) + ("[]" if scalar else self._dims)
        self.lines.append(f"  {name} = {shape} {opcode}({', '.join(operands)}){attributes}")
        return name

    def spread(self, scalar: str, dtype: str = "") -> str:
        return self.op("broadcast", scalar, dtype=dtype, attributes=", dimensions={}")

    def filled(self, value: float, dtype: str = "") -> str:
        source = "s32" if isinstance(value, int) else "f32"
        constant = self.op("constant", str(value), dtype=source, scalar=True)
        return self.spread(self.op("convert", constant, dtype=dtype, scalar=True), dtype)

    def compare(self, lhs: str, direction: str, rhs: str) -> str:
        return self.op("compare", lhs, rhs, dtype="pred", attributes=f", direction={direction}")

    def on_device(self, device: int, wrong: str) -> str:
        here = self.compare(self.spread(self._device, "u32"), "EQ", self.filled(device, "u32"))
        return self.op("select", here, wrong, self.x)

    def from_index(self, dim: int, first: int, wrong: str) -> str:
        index = self.op("iota", dtype="s32", attributes=f", iota_dimension={dim}")
        return self.op(
            "select", self.compare(index, "GE", self.filled(first, "s32")), wrong, self.x
        )

    def through(self, exponent_bits: int, mantissa_bits: int) -> str:
        """The result after a trip through a narrower float type."""
        bits = f", exponent_bits={exponent_bits}, mantissa_bits={mantissa_bits}"
        wide = self.op("convert", self.x, dtype="f64")
        return self.op("convert", self.op("reduce-precision", wide, dtype="f64", attributes=bits))

    def reversed(self, dim: int) -> str:
        return self.op("reverse", self.x, attributes=f", dimensions={{{dim}}}")


Edit = Callable[[Spot], Callable[[Patch], str] | Instruction | None]
"""Gives a patch for the result, an instruction to stand in its place, or nothing."""


def _patched(spot: Spot, change: Callable[[Patch], str]) -> tuple[list[str], list[str]]:
    """The lines that replace the instruction, and a computation that they call, if any."""
    own, prefix = spot.own, f"{spot.own.name}.planted"
    before = own._replace(name=f"{prefix}.before", is_root=False)
    if spot.fused:
        patch = Patch(spot, before.name, "", prefix)
        last = own._replace(opcode="copy", operands=change(patch), attributes="")
        return [before.line(), *patch.lines, last.line()], []
    # Outside a fusion, CPU generates code only for whole fusions.
    patch = Patch(spot, f"{prefix}.x", f"{prefix}.device", prefix)
    result = change(patch)
    # XLA rejects a fusion with a parameter that it does not use.
    given = {"x": (own.shape, before.name), "device": ("u32[]", f"{prefix}.id")}
    used = {key: given[key] for key in given if re.search(rf"\.{key}\b", "".join(patch.lines))}
    body = [
        f"{prefix}.body {{",
        *(f"  {prefix}.{key} = {used[key][0]} parameter({i})" for i, key in enumerate(used)),
        *patch.lines,
        f"  ROOT {prefix}.result = {own.shape} copy({result})",
        "}",
    ]
    operands = ", ".join(name for _, name in used.values())
    call = own._replace(
        opcode="fusion", operands=operands, attributes=f", kind=kLoop, calls={prefix}.body"
    )
    return [before.line(), f"  {prefix}.id = u32[] partition-id()", call.line()], body


def operated(text: str, devices: int, edit: Edit) -> str | None:
    """The module with `edit` made wherever it applies, or None if that is nowhere."""
    fusions = set(re.findall(r"kind=kLoop, calls=%?([\w.-]+)", text))
    # Reducers, comparators and library fusions must keep their form.
    fixed = set(re.findall(r"(?:kind=kCustom, calls|select|scatter)=%?([\w.-]+)", text))
    fixed |= set(
        re.findall(
            r"^(?!.* call\().*(?:to_apply=|computations=\{(?=[^,]*\}))%?([\w.-]+)", text, re.M
        )
    )
    header, *rest = text.splitlines()
    added: list[str] = []
    lines: list[str] = []
    defined: dict[str, Instruction] = {}
    computation, changed = "", False
    for line in rest:
        own = instruction(line) if line.startswith(" ") else None
        if line.endswith("{") and not own:
            computation = line.split()[0].lstrip("%")
        change = None
        if own and computation not in fixed:
            defined[own.name] = maker = own
            if own.opcode == "get-tuple-element":
                maker = defined[own.operand_names()[0]]
            spot = Spot(own, maker, devices, computation in fusions)
            change = edit(spot) if own.types and own.types[0].size else None
        if isinstance(change, Instruction):
            lines.append(change.line())
        elif change and own and not own.is_tuple and spot.type.traits.bits >= 8:
            new, body = _patched(spot, change)
            lines += new
            added += body
        else:
            lines.append(line)
            continue
        changed = True
    return "\n".join([header, "", *added, *lines]) if changed else None
