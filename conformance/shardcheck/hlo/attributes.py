"""Turns the attributes of an HLO instruction into an op."""

import re
from collections.abc import Callable
from typing import Any, get_args

import numpy as np

from shardcheck.hlo.text import Instruction, UnreadableError, integers
from shardcheck_oracles import ops
from shardcheck_oracles.bounds import Combiner
from shardcheck_oracles.data import Stored
from shardcheck_oracles.ops.elementwise import BinaryKind, Direction, UnaryKind
from shardcheck_oracles.ops.linalg import Precision
from shardcheck_oracles.tensor import NUMPY, DType, Ints, TensorType, narrow

COMBINERS: dict[str, Combiner] = {kind: kind for kind in get_args(Combiner)}
_ELEMENTWISE: dict[str, ops.AnyPlainOp] = {
    **{kind.replace("_", "-"): ops.Unary(kind) for kind in get_args(UnaryKind)},
    **{kind.replace("_", "-"): ops.Binary(kind) for kind in get_args(BinaryKind)},
    **{name: ops.Library(f"jnp.{name}") for name in ("sinh", "cosh", "exp2")},
    "asinh": ops.Library("jnp.arcsinh"),
    "select": ops.Select(),
    "clamp": ops.Clamp(),
    "dynamic-update-slice": ops.DynamicUpdateSlice(),
}
_FLOATS: dict[Ints, DType] = {(11, 52): "f64", (8, 23): "f32", (8, 7): "bf16", (5, 10): "f16"}
_ELEMENT = re.compile(r"true|false|-?nan|-?inf|-?[\d.]+(?:e[-+]?\d+)?")
_NOISE = re.compile(r"/\*.*?\*/|(?<=nan)\(0x\w+\)")


def zeros(type_: TensorType) -> ops.Constant:
    return ops.Constant(type_, Stored(bytes(NUMPY[type_.dtype].itemsize)))


def constant(i: Instruction) -> ops.Constant:
    if i.is_tuple or "..." in i.operands:
        raise UnreadableError("a constant whose elements are not printed")
    (type_,), words = i.types, _ELEMENT.findall(_NOISE.sub("", i.operands))
    kind = type_.traits
    if kind.rounds:
        values = np.array(words, float)
        values = values.view(complex) if kind.kind == "complex" else values
    elif kind.kind == "bool":
        values = np.array([word in ("true", "1") for word in words])
    else:
        values = np.array(list(map(int, words)), np.uint64 if kind.lowest == 0 else np.int64)
    return ops.Constant(type_, Stored.of(narrow(values, NUMPY[type_.dtype])))


def _per_dim(text: str) -> list[Ints]:
    return [tuple(map(int, dim.split("_"))) for dim in text.split("x") if dim]


def window(i: Instruction) -> tuple[tuple[ops.WindowDim, ...], Ints]:
    """The window, and the places in it whose kernel is reversed."""
    fields = {key: _per_dim(text) for key, text in re.findall(r"(\w+)=([-\dx_]+)", i.get("window"))}

    def field(key: str, index: int, default: Ints = (1,)) -> Ints:
        return fields[key][index] if key in fields else default

    places = range(len(fields.get("size", ())))
    dims = tuple(
        ops.WindowDim(
            *field("size", d), *field("stride", d), *field("pad", d, (0, 0)),
            *field("lhs_dilate", d), *field("rhs_dilate", d),
        )
        for d in places
    )  # fmt: skip
    return dims, tuple(d for d in places if field("rhs_reversal", d, (0,))[0])


def _precision(i: Instruction) -> Precision:
    """The program form has none between the two."""
    return "highest" if i.get("operand_precision") == "{highest,highest}" else "default"


def convolution(i: Instruction) -> tuple[ops.Convolution, Ints]:
    """The op, and the dimensions of the kernel to reverse first."""
    dims, reversed_places = window(i)
    spatial = "".join(map(str, range(len(dims))))
    lhs, rhs, result = (
        tuple(map(labels.index, first + spatial))
        for labels, first in zip(
            re.split("_|->", i.get("dim_labels")), ("bf", "oi", "bf"), strict=True
        )
    )
    feature_groups, batch_groups = (
        int(i.get(f"{k}_group_count", "1")) for k in ("feature", "batch")
    )
    op = ops.Convolution(
        i.types[0].dtype, _precision(i), dims, lhs, rhs, result, feature_groups, batch_groups
    )
    return op, tuple(rhs[2 + place] for place in reversed_places)


_ACCESS_KEYS = {
    "gather": (
        "offset_dims", "collapsed_slice_dims", "start_index_map",
        "operand_batching_dims", "start_indices_batching_dims",
    ),
    "scatter": (
        "update_window_dims", "inserted_window_dims", "scatter_dims_to_operand_dims",
        "input_batching_dims", "scatter_indices_batching_dims",
    ),
}  # fmt: skip


def access_numbers(i: Instruction) -> tuple[Ints, Ints, Ints, Ints, Ints]:
    """Dimension numbers for indices whose vector dimension has been moved to the end."""
    within, collapsed, indexed, batching, index_batching = map(i.ints, _ACCESS_KEYS[i.opcode])
    vector_dim = int(i.get("index_vector_dim"))
    return within, collapsed, indexed, batching, tuple(d - (d > vector_dim) for d in index_batching)


def reduced_type(i: Instruction) -> DType:
    """The type that `reduce-precision` rounds to. JAX puts one on what a checkpoint saves."""
    bits = (int(i.get("exponent_bits")), int(i.get("mantissa_bits")))
    if bits not in _FLOATS:
        raise UnreadableError("reduce-precision to bits that no type has")
    return _FLOATS[bits]


def known_trip_count(loop: Instruction) -> int | None:
    """The runtime trusts this, and then never evaluates the loop's condition."""
    found = re.search(r'"known_trip_count":\{(?:"n":"(\d+)")?\}', loop.attributes)
    return int(found[1] or 0) if found else None


def _slice(i: Instruction) -> ops.Slice:
    spans = [(*integers(span), 1) for span in re.findall(r"\[(.*?)\]", i.get("slice"))]
    starts, limits, strides = (tuple(span[part] for span in spans) for part in range(3))
    return ops.Slice(starts, limits, strides)


def _pad(i: Instruction) -> ops.Pad:
    return ops.Pad(tuple((low, high, sum(rest)) for low, high, *rest in _per_dim(i.get("padding"))))


def _dot(i: Instruction) -> ops.DotGeneral:
    keys = ("lhs_contracting", "rhs_contracting", "lhs_batch", "rhs_batch")
    return ops.DotGeneral(i.types[0].dtype, _precision(i), *(i.ints(f"{key}_dims") for key in keys))


def direction(i: Instruction) -> Direction:
    found: Direction = _lower(i, "direction")
    return found


def _lower(i: Instruction, key: str) -> Any:
    return i.get(key).lower()


_READERS: dict[str, Callable[[Instruction], ops.AnyPlainOp | None]] = {
    "compare": lambda i: ops.Compare(direction(i), "TOTAL" in i.get("type") + i.get("order")),
    "convert": lambda i: ops.Convert(i.types[0].dtype),
    "bitcast-convert": lambda i: ops.BitcastConvert(i.types[0].dtype),
    "iota": lambda i: ops.Iota(i.types[0], int(i.get("iota_dimension"))),
    "broadcast": lambda i: ops.BroadcastInDim(i.types[0].shape, i.ints("dimensions")),
    "reshape": lambda i: ops.Reshape(i.types[0].shape),
    "transpose": lambda i: ops.Transpose(i.ints("dimensions")),
    "reverse": lambda i: ops.Reverse(i.ints("dimensions")),
    "concatenate": lambda i: ops.Concatenate(*i.ints("dimensions")),
    "dynamic-slice": lambda i: ops.DynamicSlice(i.types[0].shape),
    "fft": lambda i: ops.Fft(_lower(i, "fft_type"), i.ints("fft_length")),
    "topk": lambda i: ops.TopK(int(i.get("k"))) if i.get("largest") == "true" else None,
    "slice": _slice,
    "pad": _pad,
    "dot": _dot,
}


def is_elementwise(opcode: str) -> bool:
    return opcode in (*_ELEMENTWISE, "compare", "convert")


def plain_op(i: Instruction) -> ops.AnyPlainOp | None:
    """The op of an instruction that is exactly one step."""
    reader = _READERS.get(i.opcode)
    return reader(i) if reader else _ELEMENTWISE.get(i.opcode)
