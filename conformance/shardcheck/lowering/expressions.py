"""The JAX expression for each op that has no regions."""

from collections.abc import Sequence
from typing import assert_never

import numpy as np

from shardcheck.lowering.far import far_source
from shardcheck.lowering.library import library_source
from shardcheck.lowering.literals import array_source, dtype_source, scalar_source
from shardcheck_oracles import bounds, ops
from shardcheck_oracles.data import Stored
from shardcheck_oracles.mesh import Mesh
from shardcheck_oracles.ops.indexing import FILL_VALUE
from shardcheck_oracles.tensor import NUMPY, TensorType

_LAX_NAMES = {
    "negate": "neg", "not": "bitwise_not", "popcnt": "population_count",
    "count_leading_zeros": "clz", "exponential": "exp", "exponential_minus_one": "expm1",
    "log_plus_one": "log1p", "sine": "sin", "cosine": "cos",
    "multiply": "mul", "subtract": "sub", "divide": "div", "remainder": "rem", "power": "pow",
    "maximum": "max", "minimum": "min",
    "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor",
}  # fmt: skip
_ROUNDINGS = {"round_nearest_even": "TO_NEAREST_EVEN", "round_nearest_afz": "AWAY_FROM_ZERO"}
_FOLDS = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}


def _lax(kind: str) -> str:
    return f"lax.{_LAX_NAMES.get(kind, kind)}"


def tupled(items: Sequence[str]) -> str:
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


def _identity(kind: bounds.Combiner, type_: TensorType) -> str:
    return scalar_source(bounds.identity(kind, np.zeros((), NUMPY[type_.dtype])), type_.dtype)


def _reduce(op: ops.Reduce, args: Sequence[str], types: Sequence[TensorType]) -> str:
    if len(args) == 1:
        return f"lax.reduce_{_FOLDS.get(op.kinds[0], op.kinds[0])}({args[0]}, {op.dims})"
    starts = [_identity(kind, type_) for kind, type_ in zip(op.kinds, types, strict=True)]
    body = tupled([f"{_lax(kind)}(a[{i}], b[{i}])" for i, kind in enumerate(op.kinds)])
    return f"lax.reduce({tupled(args)}, {tupled(starts)}, lambda a, b: {body}, {op.dims})"


def _window_fields(window: Sequence[ops.WindowDim]) -> str:
    """Strides, padding and the two dilations, as both reduce_window and convolution take them."""
    fields = [
        (dim.stride, (dim.low, dim.high), dim.base_dilation, dim.window_dilation) for dim in window
    ]
    return ", ".join(repr(tuple(each[i] for each in fields)) for i in range(4))


def _reduce_window(
    kind: bounds.Combiner, window: Sequence[ops.WindowDim], x: str, type_: TensorType
) -> str:
    shape = tuple(dim.size for dim in window)
    fields = _window_fields(window)
    return f"lax.reduce_window({x}, {_identity(kind, type_)}, {_lax(kind)}, {shape}, {fields})"


def _access(op: ops.Gather | ops.Scatter) -> str:
    numbers = (
        op.window_dims, op.collapsed_dims, op.indexed_dims,
        op.operand_batching_dims, op.index_batching_dims,
    )  # fmt: skip
    return f"lax.{type(op).__name__}DimensionNumbers{numbers}"


def collective_source(op: ops.AnyCollective, args: Sequence[str]) -> str:
    start = ", ".join([*args, repr(op.axes[0] if len(op.axes) == 1 else op.axes)])
    groups = f", axis_index_groups={[list(group) for group in op.groups]}" if op.groups else ""
    match op:
        case ops.AllReduce():
            return f"lax.p{'mean' if op.mean else _FOLDS.get(op.kind, op.kind)}({start}{groups})"
        case ops.AllGather() if op.to != "varying":
            return f"all_gather_to({start}, {op.dim}, {op.tiled}, {op.to!r})"
        case ops.AllGather():
            return f"lax.all_gather({start}, axis={op.dim}, tiled={op.tiled}{groups})"
        case ops.ReduceScatter():
            return (
                f"lax.psum_scatter({start}, scatter_dimension={op.dim}, tiled={op.tiled}{groups})"
            )
        case ops.AllToAll():
            dims = f"{op.split_dim}, {op.concat_dim}"
            return f"lax.all_to_all({start}, {dims}, tiled={op.tiled}{groups})"
        case ops.CollectivePermute():
            return f"lax.ppermute({start}, {list(op.pairs)})"
        case ops.CollectiveBroadcast():
            return f"lax.pbroadcast({args[0]}, {op.axes}, {op.source})"
        case ops.AxisIndex():
            return f"lax.axis_index({start})"
        case ops.RaggedAllToAll():
            return f"lax.ragged_all_to_all({', '.join(args)}, axis_name={op.axes}{groups})"
        case _:
            assert_never(op)


def op_source(
    op: ops.AnyPlainOp, args: Sequence[str], types: Sequence[TensorType], out: str, mesh: Mesh
) -> str:
    """`out` is an `out_sharding` argument, for the ops that take one. Many results are a tuple."""
    x, listed = args[0] if args else "", ", ".join(args)
    match op:
        case ops.Unary() if op.kind in _ROUNDINGS:
            return f"lax.round({x}, lax.RoundingMethod.{_ROUNDINGS[op.kind]})"
        case ops.Unary() | ops.Binary():
            return f"{_lax(op.kind)}({listed})"
        case ops.Compare():
            return f"lax.{op.direction}({listed})"
        case ops.Select():
            return f"lax.select({listed})"
        case ops.Clamp():
            return f"lax.clamp({listed})"
        case ops.Convert():
            return f"lax.convert_element_type({x}, {dtype_source(op.dtype)})"
        case ops.BitcastConvert():
            return f"lax.bitcast_convert_type({x}, {dtype_source(op.dtype)})"
        case ops.Constant(data=Stored(content)) if len(content) < op.type.nbytes:
            element = array_source(op.data.array(op.type.shaped(())))
            return f"lax.broadcast({element}, {op.type.shape})"
        case ops.Opaque():
            results = [f"({type_.shape}, {dtype_source(type_.dtype)})" for type_ in op.types]
            call = f"call_module({op.module!r}, {tupled(results)}, {listed})"
            return f"tuple({call})" if results[1:] else f"{call}[0]"
        case ops.Constant():
            return array_source(op.reference())
        case ops.Iota():
            dtype = dtype_source(op.type.dtype)
            return f"lax.broadcasted_iota({dtype}, {op.type.shape}, {op.dim}{out})"
        case ops.Reshard():
            return x
        case ops.Offload():
            return f"jax.device_put({x}, jax.memory.Space.{op.to.title()})"
        case ops.OptimizationBarrier():
            return f"lax.optimization_barrier({tupled(args) if len(args) > 1 else x})"
        case ops.BroadcastInDim():
            return f"lax.broadcast_in_dim({x}, {op.shape}, {op.dims}{out})"
        case ops.Reshape():
            return f"lax.reshape({x}, {op.shape}{out})"
        case ops.Transpose():
            return f"lax.transpose({x}, {op.permutation})"
        case ops.Reverse():
            return f"lax.rev({x}, {op.dims})"
        case ops.Concatenate():
            return f"lax.concatenate([{listed}], {op.dim})"
        case ops.Slice():
            return f"lax.slice({x}, {op.starts}, {op.limits}, {op.strides})"
        case ops.Pad():
            return f"lax.pad({listed}, {list(op.config)})"
        case ops.DynamicSlice():
            wrap = "" if op.wrap else ", allow_negative_indices=False"
            return f"lax.dynamic_slice({x}, {tupled(args[1:])}, {op.shape}{wrap})"
        case ops.DynamicUpdateSlice():
            wrap = "" if op.wrap else ", allow_negative_indices=False"
            return f"lax.dynamic_update_slice({x}, {args[1]}, {tupled(args[2:])}{wrap})"
        case ops.Gather():
            fill = f", fill_value={FILL_VALUE}" if op.mode == "fill" else ""
            return f"lax.gather({listed}, {_access(op)}, {op.window}, mode={op.mode!r}{fill})"
        case ops.Scatter():
            suffix = f"_{_LAX_NAMES.get(op.combiner, op.combiner)}" if op.combiner else ""
            return f"lax.scatter{suffix}({listed}, {_access(op)}, mode={op.mode!r})"
        case ops.Reduce(kinds=("add",)) if "unreduced" in out:
            return f"lax.reduce_sum({x}, {op.dims}{out})"
        case ops.Reduce():
            return _reduce(op, args, types)
        case ops.ArgReduce():
            return f"lax.arg{'max' if op.largest else 'min'}({x}, {op.dim}, jnp.int32)"
        case ops.Cumulative():
            return f"lax.cum{_FOLDS[op.kind]}({x}, {op.dim}, reverse={op.reverse})"
        case ops.ReduceWindow():
            return _reduce_window(op.kind, op.window, x, types[0])
        case ops.SelectAndScatter():
            pool = _reduce_window("maximum" if op.largest else "minimum", op.window, "x", types[0])
            return f"gradient(lambda x: {pool}, {listed})"
        case ops.Sort():
            operands = tupled(args) if len(args) > 1 else x
            return f"lax.sort({operands}, {op.dim}, is_stable={op.stable}, num_keys={op.keys})"
        case ops.TopK():
            return f"tuple(lax.top_k({x}, {op.k}))"
        case ops.ApproxTopK():
            return f"approx_top_k({x}, {op.k}, {op.dim}, largest={op.largest})"
        case ops.DotGeneral():
            dims = ((op.lhs_contracting, op.rhs_contracting), (op.lhs_batching, op.rhs_batching))
            dtype = dtype_source(op.dtype)
            return f"lax.dot_general({listed}, {dims}, {op.precision!r}, {dtype}{out})"
        case ops.Convolution():
            layouts = (op.lhs_layout, op.rhs_layout, op.result_layout)
            return (
                f"lax.conv_general_dilated({listed}, {_window_fields(op.window)}, "
                f"lax.ConvDimensionNumbers{layouts}, {op.feature_groups}, {op.batch_groups}, "
                f"{op.precision!r}, {dtype_source(op.dtype)})"
            )
        case ops.Fft():
            return f"lax.fft({x}, lax.FftType.{op.kind.upper()}, {op.lengths})"
        case ops.TriangularSolve():
            return (
                f"lax.linalg.triangular_solve({listed}, left_side={op.left_side}, "
                f"lower={op.lower}, unit_diagonal={op.unit_diagonal}, transpose_a={op.transpose})"
            )
        case ops.Cholesky():
            return f"lax.linalg.cholesky({x})"
        case ops.Library():
            return library_source(op, args, types, out)
        case ops.FarSlice():
            return far_source(op, x, mesh.named("auto"))
        case ops.Callback():
            result = f"jax.ShapeDtypeStruct({x}.shape, {x}.dtype)"
            if op.has_effects:
                return f"jax.experimental.io_callback(np.flip, {result}, {x})"
            return f"jax.pure_callback(np.flip, {result}, {x}, vmap_method='sequential')"
        case ops.RandomBits():
            key = f"jax.random.wrap_key_data({x}, impl='threefry2x32')"
            return f"jax.random.bits({key}, {op.shape}, jnp.uint32)"
        case _:
            assert_never(op)
