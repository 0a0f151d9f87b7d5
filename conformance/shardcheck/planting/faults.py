"""Faults in compiled programs, modelled on real ones. No generator knows of them."""

import os
import random
import time
from collections.abc import Callable, Iterable
from typing import NoReturn

from shardcheck.hlo.text import Instruction
from shardcheck.planting.surgery import Edit, Patch, Spot
from shardcheck_oracles.tensor import Ints

Condition = Callable[[Spot], object]
_LUCK = random.Random(0)


def _result(opcode: str, change: Callable[[Patch], str], when: Condition = bool) -> Edit:
    return lambda s: change if s.opcode == opcode and when(s) else None


def _instruction(
    opcode: str, change: Callable[[Spot], Instruction], when: Condition = bool
) -> Edit:
    return lambda s: change(s) if s.own.opcode == opcode and when(s) else None


def _with(spot: Spot, key: str, value: str) -> Instruction:
    old = f", {key}={spot.own.get(key)}"
    return spot.own._replace(attributes=spot.own.attributes.replace(old, f", {key}={value}"))


def _listed(groups: Iterable[Iterable[int]]) -> str:
    return "{" + ",".join("{" + ",".join(map(str, group)) + "}" for group in groups) + "}"


def _regrouped(
    change: Callable[[tuple[Ints, ...]], Iterable[Iterable[int]]],
) -> Callable[[Spot], Instruction]:
    return lambda spot: _with(spot, "replica_groups", _listed(change(spot.groups)))


def _repaired(change: Callable[[list[Ints]], list[Ints]]) -> Callable[[Spot], Instruction]:
    def changed(spot: Spot) -> Instruction:
        ends = spot.own.ints("source_target_pairs")
        pairs: list[Ints] = list(zip(ends[::2], ends[1::2], strict=True))
        return _with(spot, "source_target_pairs", _listed(change(pairs)))

    return changed


def _reversed(groups: tuple[Ints, ...]) -> list[Ints]:
    return [group[::-1] for group in groups]


def _sorted(groups: tuple[Ints, ...]) -> list[list[int]]:
    return [sorted(group) for group in groups]


def _consecutive(groups: tuple[Ints, ...]) -> list[range]:
    return [range(i * len(groups[0]), (i + 1) * len(groups[0])) for i in range(len(groups))]


def _alone(groups: tuple[Ints, ...]) -> list[Ints]:
    return [(member,) for group in groups for member in group]


def _last_left_out(groups: tuple[Ints, ...]) -> list[Ints]:
    return [part for group in groups for part in (group[:-1], group[-1:]) if part]


def _even(spot: Spot) -> bool:
    return len({len(group) for group in spot.groups}) == 1


def _zeros(p: Patch) -> str:
    return p.filled(0)


def _doubled(p: Patch) -> str:
    return p.op("add", p.x, p.x)


def _plus_one(p: Patch) -> str:
    return p.op("add", p.x, p.filled(1))


def _tail(change: Callable[[Patch], str], dim: int = -1) -> Callable[[Patch], str]:
    return lambda p: p.from_index(dim % p.type.rank, p.type.shape[dim] - 1, change(p))


def _without_nan(p: Patch) -> str:
    return p.op("select", p.compare(p.x, "NE", p.x), _zeros(p), p.x)


def _finite(p: Patch) -> str:
    return p.op("clamp", p.filled(-1e30), p.x, p.filled(1e30))


def _real_part(p: Patch) -> str:
    part = "f32" if p.type.dtype == "c64" else "f64"
    return p.op("complex", p.op("real", p.x, dtype=part), p.filled(0, part))


def _low_word(p: Patch) -> str:
    return p.op("convert", p.op("convert", p.x, dtype="s32"))


def _of(*dtypes: str) -> Condition:
    return lambda spot: spot.type.dtype in dtypes


def _kind(kind: str) -> Condition:
    return lambda spot: spot.type.traits.kind == kind


def _ranked(spot: Spot) -> bool:
    return spot.type.rank > 0


def _abort(spot: Spot) -> NoReturn:
    os.write(2, b"F0101 00:00:00 planted.cc:1] Check failed: chunk_count > 0\n")
    os.abort()


def _hang(spot: Spot) -> Instruction:
    time.sleep(3600)
    return spot.own


def _invalid(spot: Spot) -> NoReturn:
    raise RuntimeError("no kernel for this layout")


def _stale(spot: Spot) -> Instruction:
    return spot.own._replace(opcode="copy", attributes="")


def _shifted_halo(spot: Spot) -> Instruction:
    """Takes a generated slice from one element further along, where there is room before it."""
    start, limit, *_ = spot.own.ints("slice")
    return _with(
        spot,
        "slice",
        spot.own.get("slice").replace(f"[{start}:{limit}", f"[{start - 1}:{limit - 1}", 1),
    )


FAULTS: dict[str, Edit] = {
    "all-reduce-dropped": _instruction("all-reduce", _regrouped(_alone)),
    "all-reduce-doubled": _result("all-reduce", _doubled),
    "all-reduce-wrong-groups": _instruction("all-reduce", _regrouped(_consecutive), _even),
    "all-reduce-misses-last-rank": _instruction("all-reduce", _regrouped(_last_left_out)),
    "all-reduce-one-bad-replica": _result("all-reduce", lambda p: p.on_device(1, _plus_one(p))),
    "all-reduce-bad-on-device-7": _result("all-reduce", lambda p: p.on_device(7, _zeros(p))),
    "all-reduce-groups-of-3": _result("all-reduce", _doubled, lambda s: s.group_size == 3),
    "all-reduce-f16-only": _result("all-reduce", _plus_one, _of("f16")),
    "all-reduce-integers-through-bf16": _result(
        "all-reduce", lambda p: p.through(8, 7), _of("s32")
    ),
    "all-reduce-f32-through-tf32": _result("all-reduce", lambda p: p.through(8, 10), _of("f32")),
    "all-reduce-f64-through-f32": _result("all-reduce", lambda p: p.through(8, 23), _of("f64")),
    "all-reduce-drops-imaginary-part": _result("all-reduce", _real_part, _kind("complex")),
    "all-reduce-saturates-infinity": _result("all-reduce", _finite, _of("f32")),
    "all-reduce-above-1-kb": _result("all-reduce", _tail(_zeros), lambda s: s.type.nbytes > 1024),
    "all-reduce-scalars": _result("all-reduce", _doubled, lambda s: s.type.size == 1),
    "all-reduce-now-and-then": _result("all-reduce", _plus_one, lambda s: _LUCK.random() < 0.05),
    "all-gather-reversed": _instruction("all-gather", _regrouped(_reversed)),
    "all-gather-sorts-groups": _instruction("all-gather", _regrouped(_sorted)),
    "all-gather-loses-last-element": _result("all-gather", _tail(_zeros)),
    "all-gather-one-bad-replica": _result("all-gather", lambda p: p.on_device(2, _zeros(p))),
    "all-gather-odd-meshes": _result(
        "all-gather", lambda p: p.reversed(0), lambda s: s.devices % 2
    ),
    "all-gather-groups-of-8": _result("all-gather", _tail(_zeros, 0), lambda s: s.group_size == 8),
    "all-gather-loses-nan": _result("all-gather", _without_nan, _kind("float")),
    "all-gather-low-word": _result("all-gather", _low_word, _of("s64", "u64")),
    "all-gather-past-a-tile": _result(
        "all-gather",
        lambda p: p.from_index(p.type.rank - 1, 128, _zeros(p)),
        lambda s: s.type.shape[-1] > 128,
    ),
    "all-to-all-reversed": _instruction("all-to-all", _regrouped(_reversed)),
    "all-to-all-sorts-groups": _instruction("all-to-all", _regrouped(_sorted)),
    "all-to-all-8-bit-only": _result("all-to-all", _plus_one, _of("s8", "u8")),
    "all-to-all-one-bad-device": _result("all-to-all", lambda p: p.on_device(3, _zeros(p))),
    "reduce-scatter-reversed": _instruction("reduce-scatter", _regrouped(_reversed)),
    "reduce-scatter-groups-of-4": _result("reduce-scatter", _doubled, lambda s: s.group_size == 4),
    "permute-backwards": _instruction(
        "collective-permute", _repaired(lambda ps: [p[::-1] for p in ps])
    ),
    "permute-drops-last-pair": _instruction(
        "collective-permute", _repaired(lambda ps: ps[:-1] or ps)
    ),
    "permute-stale-buffer": _instruction("collective-permute", _stale),
    "permute-leaves-garbage": _result(
        "collective-permute",
        lambda p: p.on_device(0, _plus_one(p)),
        lambda s: 0 not in s.own.ints("source_target_pairs")[1::2],
    ),
    "halo-off-by-one": _instruction(
        "slice", _shifted_halo, lambda s: _ranked(s) and s.own.ints("slice")[0]
    ),
    "padding-leaks": _result(
        "select",
        lambda p: p.op("select", p.compare(p.x, "EQ", p.x), p.spot.own.operand_names()[1], p.x),
        lambda s: s.fused and "broadcast" in s.own.operand_names()[2],
    ),
    "device-index-wraps-at-4": _result("partition-id", lambda p: p.op("and", p.x, p.filled(3))),
    "dynamic-slice-reversed": _result(
        "dynamic-slice", lambda p: p.reversed(0), lambda s: s.type.rank > 2
    ),
    "dot-through-bf16": _result("dot", lambda p: p.through(8, 7), _of("f32")),
    "convolution-edge": _result("convolution", _tail(_zeros)),
    "sort-descends": _result("sort", lambda p: p.reversed(p.spot.maker.ints("dimensions")[0])),
    "maximum-loses-nan": _result("maximum", _without_nan, _kind("float")),
    "abort-in-compiler": _instruction("all-to-all", _abort, lambda s: s.group_size == 4),
    "hang-in-compiler": _instruction("reduce-scatter", _hang, lambda s: s.group_size == 3),
    "error-in-compiler": _instruction("collective-permute", _invalid, _of("f16")),
}
SYMPTOMS = {
    "abort-in-compiler": "crash",
    "hang-in-compiler": "timeout",
    "error-in-compiler": "error",
}
"""Each other fault gives a wrong value."""
RUNTIME_FAULTS = (
    "runtime-stale-result",
    "runtime-drops-a-bit",
    "runtime-flips-a-bit-now-and-then",
    "transfer-ignores-device-order",
    "transfer-loses-negative-zero",
)


def _flushed(p: Patch) -> str:
    small = p.compare(p.op("abs", p.x), "LT", p.filled(p.type.traits.tiny))
    return p.op("select", small, _zeros(p), p.x)


def _flushes(spot: Spot) -> Callable[[Patch], str] | None:
    arithmetic = spot.opcode in ("add", "subtract", "multiply", "divide", "exponential", "convert")
    return _flushed if arithmetic and spot.type.dtype in ("f16", "bf16", "f32") else None


COMPILED_QUIRKS: dict[str, Edit] = {
    "other-reduction-order": _instruction("all-reduce", _regrouped(_reversed)),
    "flushed-subnormals": _flushes,
}
QUIRKS = (
    *COMPILED_QUIRKS,
    "tf32-matrix-unit",
    "bf16-matrix-unit",
    "fused-multiply-add",
    "no-64-bit",
)
"""Backends that are right, but different. None may get a finding."""
