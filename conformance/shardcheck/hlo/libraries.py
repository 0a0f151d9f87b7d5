"""Calls of LAPACK, cuBLAS, cuDNN, cuSOLVER and CUB, as the steps that they stand for."""

import json
import re
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from msgspec.structs import replace

from shardcheck.hlo import attributes
from shardcheck.hlo.text import Instruction, UnreadableError
from shardcheck_oracles import ops
from shardcheck_oracles.data import Stored
from shardcheck_oracles.ops.base import sizes
from shardcheck_oracles.tensor import NUMPY, DType, Ints, TensorType

Types = tuple[TensorType, ...]
_SIGNED: dict[int, DType] = {8: "s8", 16: "s16", 32: "s32", 64: "s64"}


class Steps(Protocol):
    def add(self, op: ops.AnyOp, *operands: int) -> int: ...

    def add_many(self, op: ops.AnyOp, operands: Ints, count: int) -> Ints: ...


def _config(i: Instruction, key: str = "") -> dict[str, Any]:
    start = i.attributes.find("backend_config={")
    if start < 0:
        return {}
    found: dict[str, Any] = json.JSONDecoder().raw_decode(i.attributes, start + 15)[0]
    return dict(found.get(key, {})) if key else found


def _filled(body: Steps, type_: TensorType, value: complex) -> int:
    number = value if type_.traits.kind == "complex" else value.real
    return body.add(ops.Constant(type_, Stored.of(np.array(number).astype(NUMPY[type_.dtype]))))


def _accumulator(result: TensorType) -> TensorType:
    """The libraries scale and add in 32 bits at least, and round once."""
    narrow = result.traits.kind == "float" and result.traits.bits < 32
    return result.typed("f32") if narrow else result


def _scaled(body: Steps, x: int, type_: TensorType, factor: complex) -> int:
    x = body.add(ops.Convert(type_.dtype), x)
    return x if factor == 1 else body.add(ops.Binary("multiply"), x, _filled(body, type_, factor))


def _biased(body: Steps, x: int, type_: TensorType, bias: int, dim: int) -> int:
    wide = body.add(ops.Convert(type_.dtype), bias)
    return body.add(ops.Binary("add"), x, body.add(ops.BroadcastInDim(type_.shape, (dim,)), wide))


def _rectified(body: Steps, x: int, type_: TensorType) -> int:
    return body.add(ops.Binary("maximum"), x, _filled(body, type_, 0))


def _matmul(body: Steps, i: Instruction, args: Ints, types: Types) -> Ints:
    """epilogue(alpha * lhs @ rhs + beta * c)"""
    config, wide = _config(i, "gemm_backend_config"), _accumulator(i.types[0])
    epilogue = config.get("epilogue", "DEFAULT")
    if epilogue not in ("DEFAULT", "RELU", "BIAS", "BIAS_RELU"):
        raise UnreadableError(f"cuBLAS's epilogue {epilogue}")
    numbers = config["dot_dimension_numbers"]
    keys = ("lhs_contracting", "rhs_contracting", "lhs_batch", "rhs_batch")
    dims = (tuple(map(int, numbers.get(f"{key}_dimensions", ()))) for key in keys)
    x = body.add(ops.DotGeneral(wide.dtype, "highest", *dims), *args[:2])
    x = body.add(ops.Reshape(wide.shape), x)
    x = _scaled(body, x, wide, complex(config.get("alpha_real", 0), config.get("alpha_imag", 0)))
    if beta := config.get("beta", 0):
        x = body.add(ops.Binary("add"), x, _scaled(body, args[2], wide, beta))
    if "BIAS" in epilogue:
        x = _biased(body, x, wide, args[-1], i.major_to_minor[-1])
    if "RELU" in epilogue:
        x = _rectified(body, x, wide)
    return (body.add(ops.Convert(i.types[0].dtype), x),)


def _forward(
    i: Instruction, image: TensorType, kernel: TensorType, output: TensorType
) -> tuple[ops.Convolution, Ints]:
    """Each of cuDNN's calls has the attributes of the forward convolution."""
    if re.search(r"dim_labels=\S*\?", i.attributes):
        raise UnreadableError("a convolution of vectorized features")
    op, reversed_dims = attributes.convolution(i)
    wanted = (image.shape[op.lhs_layout[0]] // op.batch_groups, kernel.shape[op.rhs_layout[0]])
    if sizes(output, op.result_layout[:2]) != wanted:
        raise UnreadableError("a call of cuDNN whose shapes do not agree")
    return replace(op, dtype=_accumulator(i.types[0]).dtype), reversed_dims


def _finished(body: Steps, i: Instruction, x: int, rest: Ints = (), feature_dim: int = 0) -> Ints:
    """activation(scale * x + side_scale * side + bias)"""
    config, wide = _config(i, "cudnn_conv_backend_config"), _accumulator(i.types[0])
    x = _scaled(body, x, wide, config.get("conv_result_scale", 1))
    if rest[1:]:
        side = _scaled(body, rest[1], wide, config.get("side_input_scale", 0))
        x = body.add(ops.Binary("add"), x, side)
    if rest:
        x = _biased(body, x, wide, rest[0], feature_dim)
    activation = config.get("activation_mode", "kNone")
    if activation not in ("kNone", "kRelu"):
        raise UnreadableError(f"cuDNN's activation {activation}")
    if activation == "kRelu":
        x = _rectified(body, x, wide)
    return (body.add(ops.Convert(i.types[0].dtype), x),)


def _convolution(body: Steps, i: Instruction, args: Ints, types: Types) -> Ints:
    op, reversed_dims = _forward(i, types[0], types[1], i.types[0])
    x = body.add(op, args[0], body.add(ops.Reverse(reversed_dims), args[1]))
    return _finished(body, i, x, args[2:], op.result_layout[1])


def _swapped(layout: Ints) -> Ints:
    return (layout[1], layout[0], *layout[2:])


def _fitted(dim: ops.WindowDim, size: int, positions: int) -> ops.WindowDim:
    """The window with the high padding that gives it this many positions."""
    needed = (positions - 1) * dim.stride + dim.reach
    return replace(dim, high=needed - dim.low - (size - 1) * dim.base_dilation - 1)


def _input_gradient(body: Steps, i: Instruction, args: Ints, types: Types) -> Ints:
    """The output's gradient, spread out by the strides, meets the kernel back to front."""
    (op, reversed_dims), (gradient, kernel) = _forward(i, i.types[0], types[1], types[0]), args
    groups, (outputs, inputs, *space) = op.feature_groups, sizes(types[1], op.rhs_layout)
    flipped = tuple(dim for dim in op.rhs_layout[2:] if dim not in reversed_dims)
    kernel = body.add(ops.Transpose(op.rhs_layout), body.add(ops.Reverse(flipped), kernel))
    kernel = body.add(ops.Reshape((groups, outputs // groups, inputs, *space)), kernel)
    kernel = body.add(ops.Transpose((0, 2, 1, *range(3, len(space) + 3))), kernel)
    kernel = body.add(ops.Reshape((groups * inputs, outputs // groups, *space)), kernel)
    lengths = sizes(types[0], op.result_layout[2:]), sizes(i.types[0], op.lhs_layout[2:])
    window = tuple(
        _fitted(ops.WindowDim(d.size, 1, d.reach - 1 - d.low, 0, d.stride, d.window_dilation), m, n)
        for d, m, n in zip(op.window, *lengths, strict=True)
    )
    layouts = op.result_layout, tuple(range(len(space) + 2)), op.lhs_layout
    backward = ops.Convolution(op.dtype, "highest", window, *layouts, groups)
    return _finished(body, i, body.add(backward, gradient, kernel))


def _kernel_gradient(body: Steps, i: Instruction, args: Ints, types: Types) -> Ints:
    """The output's gradient is the kernel here, and the batch is what is summed over."""
    op, reversed_dims = _forward(i, types[0], i.types[0], types[1])
    lengths = sizes(types[0], op.lhs_layout[2:]), sizes(types[1], op.result_layout[2:])
    window = tuple(
        _fitted(ops.WindowDim(m, d.window_dilation, d.low, 0, 1, d.stride), n, d.size)
        for d, n, m in zip(op.window, *lengths, strict=True)
    )
    layouts = map(_swapped, (op.lhs_layout, op.result_layout, op.rhs_layout))
    lhs, rhs, result = layouts
    backward = ops.Convolution(op.dtype, "highest", window, lhs, rhs, result, 1, op.feature_groups)
    return _finished(body, i, body.add(ops.Reverse(reversed_dims), body.add(backward, *args)))


def _radix_sort(body: Steps, i: Instruction, args: Ints, types: Types) -> Ints:
    """A stable sort of each row by the keys' bits, in which both zeros are alike."""
    key, type_ = args[0], types[0]
    if type_.traits.kind == "float":
        integers = type_.typed(_SIGNED[type_.traits.bits])
        key = body.add(ops.Binary("add"), key, _filled(body, type_, 0))
        bits = body.add(ops.BitcastConvert(integers.dtype), key)
        negative = body.add(ops.Compare("lt"), bits, _filled(body, integers, 0))
        largest = ops.Constant(
            integers, Stored.of(np.array(integers.traits.highest, NUMPY[integers.dtype]))
        )
        key = body.add(
            ops.Select(), negative, body.add(ops.Binary("xor"), bits, body.add(largest)), bits
        )
    if re.search(r'descending"?\s*[:=]\s*true', i.attributes):
        key = body.add(ops.Unary("not"), key)
    return body.add_many(ops.Sort(type_.rank - 1), (key, *args), len(args) + 1)[1:]


def _cublas_solve(body: Steps, i: Instruction, args: Ints, types: Types) -> Ints:
    config = _config(i)
    left, lower, unit = (bool(config.get(key)) for key in ("left_side", "lower", "unit_diagonal"))
    return (solved(body, left, lower, unit, config.get("transpose_a", ""), args, types[0]),)


def solved(
    body: Steps, left: bool, lower: bool, unit: bool, transpose: str, args: Ints, matrix: TensorType
) -> int:
    if transpose == "ADJOINT" and matrix.traits.kind == "complex":
        raise UnreadableError("a solve with the adjoint")
    op = ops.TriangularSolve(left, lower, unit, transpose in ("TRANSPOSE", "ADJOINT"))
    return body.add(op, *args[:2])


def _lapack_solve(body: Steps, i: Instruction, args: Ints, types: Types) -> Ints:
    letters = {key: chr(int(code)) for key, code in re.findall(r"(\w+) = (\d+)", i.attributes)}
    transpose = {"T": "TRANSPOSE", "C": "ADJOINT"}.get(letters["trans_x"], "")
    left, lower, unit = letters["side"] == "L", letters["uplo"] == "L", letters["diag"] == "U"
    return (solved(body, left, lower, unit, transpose, args, types[0]),)


def _cholesky(body: Steps, i: Instruction, args: Ints, types: Types) -> Ints:
    return (body.add(ops.Cholesky(), *args),)


def _top_k(body: Steps, i: Instruction, args: Ints, types: Types) -> Ints:
    return body.add_many(ops.TopK(i.types[0].shape[-1]), args, 2)


def _unwritten(body: Steps, i: Instruction, args: Ints, types: Types) -> Ints:
    """Zeros would hide a read of memory that nothing has written."""
    return tuple(_filled(body, type_, min(type_.traits.capacity, 77)) for type_ in i.types)


def _unchanged(body: Steps, i: Instruction, args: Ints, types: Types) -> Ints:
    return args


_CALLS: dict[str, Callable[[Steps, Instruction, Ints, Types], Ints]] = {
    r"TopK|__gpu\$TopK": _top_k,
    r"lapack_.trsm_ffi": _lapack_solve,
    r"\w+potrf_ffi": _cholesky,
    r"__cublas\$(gemm|lt\$matmul)": _matmul,
    r"__cublas\$triangularSolve": _cublas_solve,
    r"__cudnn\$conv(BiasActivation)?Forward": _convolution,
    r"__cudnn\$convBackwardInput": _input_gradient,
    r"__cudnn\$convBackwardFilter": _kernel_gradient,
    r"xla\.gpu\.ext\.cub_sort_\w+|__cub\$DeviceRadixSort\w*": _radix_sort,
    r"AllocateBuffer": _unwritten,
    r"MoveToHost|MoveToDevice|annotate_device_placement|LayoutConstraint": _unchanged,
}


def call(body: Steps, i: Instruction, args: Ints, types: Types) -> Ints:
    target = i.get("custom_call_target").strip('"')
    for pattern, read in _CALLS.items():
        if re.fullmatch(pattern, target):
            results = read(body, i, args, types)
            # The rest are scratch space, and a status in which zero means success.
            rest = (
                type_.shaped(()) if type_.traits.bits == 8 else type_
                for type_ in i.types[len(results) :]
            )
            return (*results, *(body.add(attributes.zeros(type_)) for type_ in rest))
    raise UnreadableError(f"custom call {target}")
