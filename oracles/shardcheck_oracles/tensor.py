"""Element types and tensor types."""

import math
from collections.abc import Iterable
from functools import cache
from typing import Any, Literal, NamedTuple, get_args

import ml_dtypes
import numpy as np
from msgspec import Struct

Array = np.ndarray[Any, Any]
Ints = tuple[int, ...]

DType = Literal[
    "f32", "s32", "bf16", "f16", "f64", "bool",
    "s8", "s16", "s64", "u8", "u16", "u32", "u64",
    "c64", "c128", "f8e4m3fn", "f8e5m2", "s4", "u4",
]  # fmt: skip
DTYPES: tuple[DType, ...] = get_args(DType)
WIDE_DTYPES: tuple[DType, ...] = ("f64", "s64", "u64", "c128")
EXOTIC_DTYPES: tuple[DType, ...] = ("f8e4m3fn", "f8e5m2", "s4", "u4")

NUMPY: dict[DType, np.dtype[Any]] = {
    "bool": np.dtype(bool),
    "s4": np.dtype(ml_dtypes.int4),
    "s8": np.dtype("int8"),
    "s16": np.dtype("int16"),
    "s32": np.dtype("int32"),
    "s64": np.dtype("int64"),
    "u4": np.dtype(ml_dtypes.uint4),
    "u8": np.dtype("uint8"),
    "u16": np.dtype("uint16"),
    "u32": np.dtype("uint32"),
    "u64": np.dtype("uint64"),
    "f8e4m3fn": np.dtype(ml_dtypes.float8_e4m3fn),
    "f8e5m2": np.dtype(ml_dtypes.float8_e5m2),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "f16": np.dtype("float16"),
    "f32": np.dtype("float32"),
    "f64": np.dtype("float64"),
    "c64": np.dtype("complex64"),
    "c128": np.dtype("complex128"),
}
NAMES: dict[np.dtype[Any], DType] = {dtype: name for name, dtype in NUMPY.items()}

Kind = Literal["bool", "signed", "unsigned", "float", "complex"]


class InvalidCaseError(ValueError):
    """A case breaks a rule of the program form, so it has no right answer."""


def require(condition: object, rule: str, *subjects: object) -> None:
    """`subjects` fill the rule's braces only if it is broken, which matters in hot code."""
    if not condition:
        raise InvalidCaseError(rule.format(*subjects) if subjects else rule)


class Traits(NamedTuple):
    """The arithmetic of an element type."""

    kind: Kind
    bits: int
    lowest: float
    highest: float
    capacity: int
    """Every integer up to this magnitude is representable."""
    ulp: float = 0.0
    tiny: float = 0.0
    """The smallest normal number."""

    @property
    def rounds(self) -> bool:
        return self.kind in ("float", "complex")

    @property
    def integral(self) -> bool:
        return self.kind in ("signed", "unsigned")


@cache
def traits(dtype: DType) -> Traits:
    if dtype == "bool":
        return Traits("bool", 1, 0, 1, 1)
    if dtype[0] in "su":
        limits = ml_dtypes.iinfo(NUMPY[dtype])
        kind: Kind = "signed" if dtype[0] == "s" else "unsigned"
        return Traits(kind, limits.bits, int(limits.min), int(limits.max), int(limits.max))
    info = ml_dtypes.finfo(NUMPY[dtype])
    return Traits(
        "complex" if dtype[0] == "c" else "float",
        NUMPY[dtype].itemsize * 8,
        float(info.min),
        float(info.max),
        2 ** (int(info.nmant) + 1),
        float(info.eps),
        float(info.tiny),
    )


def traits_of(array: Array) -> Traits:
    return traits(NAMES[array.dtype])


def _working_type(dtype: DType) -> DType:
    by_kind: dict[Kind, DType] = {"float": "f64", "complex": "c128"}
    by_name: dict[DType, DType] = {"s4": "s8", "u4": "u8"}
    return by_kind.get(traits(dtype).kind) or by_name.get(dtype, dtype)


_WORKING = {NUMPY[dtype]: NUMPY[_working_type(dtype)] for dtype in DTYPES}


def widen(array: Array) -> Array:
    """Converts to the type that references compute in, so that each op rounds only once."""
    return array.astype(_WORKING[array.dtype], copy=False)


def narrow(array: Any, dtype: np.dtype[Any]) -> Array:
    return np.asarray(array).astype(dtype, copy=False)


def cut(array: Array, window: Iterable[slice | int]) -> Array:
    # The ellipsis keeps a rank-0 result from turning into a scalar.
    index: Any = (*window, ...)
    part: Array = array[index]
    return part


class TensorType(Struct, frozen=True):
    dtype: DType
    shape: Ints

    @classmethod
    def of(cls, array: Array) -> TensorType:
        return cls(NAMES[array.dtype], array.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * NUMPY[self.dtype].itemsize

    @property
    def traits(self) -> Traits:
        return traits(self.dtype)

    def shaped(self, shape: Any) -> TensorType:
        return TensorType(self.dtype, tuple(shape))

    def typed(self, dtype: DType) -> TensorType:
        return TensorType(dtype, self.shape)

    def resized(self, dim: int, size: int) -> TensorType:
        shape = list(self.shape)
        shape[dim] = size
        return self.shaped(shape)

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"
