"""The JAX expression for a few elements of an array that is too long to exist."""

from collections.abc import Sequence

from shardcheck.lowering.literals import dtype_source
from shardcheck_oracles import ops
from shardcheck_oracles.ops.far import ROW


def far_source(op: ops.FarSlice, zero: str, axes: Sequence[str]) -> str:
    def split(source: str) -> str:
        return f"lax.with_sharding_constraint({source}, P({tuple(axes)}))" if axes else source

    dtype = dtype_source(op.dtype)
    iota = f"lax.iota({dtype}, {op.length})"
    window = f"({op.start},), ({op.limit},), ({op.stride},)"
    match op.way:
        case "slice":
            whole = iota
        case "rows":
            rows = split(f"{iota}.reshape(-1, {ROW})")
            return f"lax.slice_in_dim({rows}, {op.start // ROW}, {op.limit // ROW}).ravel()"
        case "dynamic_slice":
            start = f"{zero} + {dtype}({op.start})"
            return f"lax.dynamic_slice({split(iota)}, ({start},), ({op.count},))"
        case "reverse":
            whole = f"lax.rev({dtype}({op.length - 1}) - {iota}, (0,))"
        case "pad":
            rest = f"lax.iota({dtype}, {op.length - op.start}) + {dtype}({op.start})"
            whole = f"lax.pad({rest}, {zero}, [({op.start}, 0, 0)])"
        case "concatenate":
            half = op.length // 2
            rest = f"lax.iota({dtype}, {op.length - half}) + {dtype}({half})"
            whole = f"lax.concatenate([lax.iota({dtype}, {half}), {rest}], 0)"
    return f"lax.slice({split(whole)}, {window})"
