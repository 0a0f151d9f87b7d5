"""The ops of the program form, by family."""

from shardcheck_oracles.ops.base import Op
from shardcheck_oracles.ops.calls import Callback, Library
from shardcheck_oracles.ops.collectives import (
    AllGather,
    AllReduce,
    AllToAll,
    AxisIndex,
    Collective,
    CollectiveBroadcast,
    CollectivePermute,
    RaggedAllToAll,
    ReduceScatter,
)
from shardcheck_oracles.ops.elementwise import (
    Binary,
    BitcastConvert,
    Clamp,
    Compare,
    Convert,
    Elementwise,
    Select,
    Unary,
)
from shardcheck_oracles.ops.far import FarSlice
from shardcheck_oracles.ops.indexing import (
    DynamicSlice,
    DynamicUpdateSlice,
    Gather,
    Scatter,
    Windowed,
)
from shardcheck_oracles.ops.linalg import (
    Cholesky,
    Convolution,
    DotGeneral,
    Fft,
    Product,
    TriangularSolve,
)
from shardcheck_oracles.ops.opaque import Opaque
from shardcheck_oracles.ops.ordering import ApproxTopK, Sort, TopK
from shardcheck_oracles.ops.random import RandomBits
from shardcheck_oracles.ops.reduction import (
    ArgReduce,
    Cumulative,
    Reduce,
    ReduceWindow,
    SelectAndScatter,
    WindowDim,
)
from shardcheck_oracles.ops.regions import (
    Call,
    Derivative,
    Fold,
    Grad,
    Jvp,
    RegionOp,
    Remat,
    Scan,
    ShardMap,
    SortBy,
    Switch,
    Vmap,
    While,
)
from shardcheck_oracles.ops.shape import (
    BroadcastInDim,
    Concatenate,
    Constant,
    Iota,
    Offload,
    OptimizationBarrier,
    Pad,
    Reshape,
    Reshard,
    Reverse,
    Slice,
    Transpose,
)

AnyCollective = (
    AllReduce | AllGather | ReduceScatter | AllToAll | CollectivePermute | CollectiveBroadcast
    | AxisIndex | RaggedAllToAll
)  # fmt: skip
AnyRegionOp = (
    ShardMap | While | Scan | Switch | Remat | Call | Vmap | Jvp | Grad | Fold | SortBy
)  # fmt: skip
AnyPlainOp = (
    Unary | Binary | Compare | Select | Clamp | Convert | BitcastConvert | DynamicSlice
    | DynamicUpdateSlice | Gather | Scatter | DotGeneral | Convolution | Fft | TriangularSolve
    | Cholesky | Sort | TopK | ApproxTopK | Opaque | Library | Callback | FarSlice
    | RandomBits | Reduce | ArgReduce | Cumulative
    | ReduceWindow | SelectAndScatter | Constant | Iota | Reshard | OptimizationBarrier
    | BroadcastInDim | Reshape | Transpose | Reverse | Concatenate | Slice | Pad | Offload
)  # fmt: skip
AnyOp = AnyPlainOp | AnyCollective | AnyRegionOp

__all__ = [
    "AllGather",
    "AllReduce",
    "AllToAll",
    "AnyCollective",
    "AnyOp",
    "AnyPlainOp",
    "AnyRegionOp",
    "ApproxTopK",
    "ArgReduce",
    "AxisIndex",
    "Binary",
    "BitcastConvert",
    "BroadcastInDim",
    "Call",
    "Callback",
    "Cholesky",
    "Clamp",
    "Collective",
    "CollectiveBroadcast",
    "CollectivePermute",
    "Compare",
    "Concatenate",
    "Constant",
    "Convert",
    "Convolution",
    "Cumulative",
    "Derivative",
    "DotGeneral",
    "DynamicSlice",
    "DynamicUpdateSlice",
    "Elementwise",
    "FarSlice",
    "Fft",
    "Fold",
    "Gather",
    "Grad",
    "Iota",
    "Jvp",
    "Library",
    "Offload",
    "Op",
    "Opaque",
    "OptimizationBarrier",
    "Pad",
    "Product",
    "RaggedAllToAll",
    "RandomBits",
    "Reduce",
    "ReduceScatter",
    "ReduceWindow",
    "RegionOp",
    "Remat",
    "Reshape",
    "Reshard",
    "Reverse",
    "Scan",
    "Scatter",
    "Select",
    "SelectAndScatter",
    "ShardMap",
    "Slice",
    "Sort",
    "SortBy",
    "Switch",
    "TopK",
    "Transpose",
    "TriangularSolve",
    "Unary",
    "Vmap",
    "While",
    "WindowDim",
    "Windowed",
]  # fmt: skip
