"""Compilers, the options that a case may give them, and their passes over collectives."""

import re
from collections.abc import Mapping, Sequence
from typing import Literal

Compiler = Literal["cpu", "gpu", "other"]
"""XLA's pipeline for CPUs, its pipeline for GPUs, or a vendor's own."""

OptionValue = bool | int | float | str
Option = tuple[str, OptionValue]
Options = tuple[Option, ...]

PARTITIONER = "spmd-partitioning"
"""Its output is the first program for one device, so it also stands for all that came before."""

COLLECTIVE_PASSES = (
    "collective-permute-motion", "windowed-einsum-handler",
    "ragged-all-to-all-canonicalizer", "ragged-all-to-all-decomposer",
    "all-reduce-simplifier", "all-reduce-folder", "all-reduce-splitter", "all-reduce-decomposer",
    "all-gather-optimizer", "all-gather-dynamic-slice-simplifier", "all-gather-pad-ds-simplifier",
    "all-gather-to-collective-permute-simplifier",
    "all-reduce-reassociate", "reduce-scatter-reassociate", "while-loop-all-reduce-code-motion",
    "collective-quantizer", "collective-pipeliner-forward", "collective-pipeliner-backward",
    "collective-permute-cycle-decomposer", "collective-permute-decomposer",
    "reduce-scatter-creator", "all-gather-bcast-reorder", "all-gather-remove-degenerate-dims",
    "schedule-aware-collective-cse", "all-reduce-promotion", "all-gather-major-dimension-rewriter",
    "sub-byte-collective-normalization", "host-offloader",
    "gpu-all-gather-combiner", "gpu-all-reduce-combiner", "gpu-reduce-scatter-combiner",
    "collective-permute-combiner", "all-reduce-contiguous", "all-reduce-blueconnect",
    "loop-double-buffer-transformer",
)  # fmt: skip
"""The passes of the GPU pipeline that rewrite communication, in the order that it runs them.

Those that only annotate a collective, or make it asynchronous, are left out.
"""

_DISABLED = "xla_disable_hlo_passes"
_NAME = re.compile(r"[a-z][a-z0-9_]*")
_NAMES_A_FILE = re.compile(r"_(dir|file|path)|_(to|from)$")
_ENUM = re.compile(r"[A-Z0-9_,]*")
_PASS_NAMES = re.compile(r"[\w,-]*")


def is_storable(name: str, value: OptionValue) -> bool:
    """A case is data, so none of its options may have the compiler read, write or run a file."""
    if not _NAME.fullmatch(name) or "dump" in name:
        return False
    if not isinstance(value, str):
        return True
    words = _PASS_NAMES if name == _DISABLED else _ENUM
    return bool(words.fullmatch(value)) and not _NAMES_A_FILE.search(name)


def option_text(name: str, value: OptionValue) -> str:
    """As `--compiler-option` takes it."""
    return f"{name}={str(value).lower() if isinstance(value, bool) else value}"


def without_passes(
    options: Mapping[str, OptionValue], names: Sequence[str]
) -> dict[str, OptionValue]:
    listed = [str(options.get(_DISABLED, "")), *names]
    return {**options, _DISABLED: ",".join(filter(None, listed))}
