"""Ops that make tensors, or rearrange them in a way that is fixed at compile time."""

import math
from typing import Any, Literal

import numpy as np

from shardcheck_oracles.data import Data
from shardcheck_oracles.ops.base import (
    Movement,
    Op,
    require_alike,
    require_dims,
    require_per_dim,
    sizes,
)
from shardcheck_oracles.tensor import NUMPY, Array, Ints, TensorType, cut, narrow, require

Via = Literal[
    "reshard", "device_put", "jit",
    "all_gather", "all_slice", "all_to_all", "collective_permute", "all_reduce", "reduce_scatter",
    "sharded_to_unreduced", "replicated_to_unreduced",
]  # fmt: skip


class Constant(Op, frozen=True):
    type: TensorType
    data: Data

    def infer(self) -> TensorType:
        return self.type

    def reference(self) -> Array:
        return self.data.array(self.type)


class Iota(Op, frozen=True):
    """Each element is its own index along `dim`."""

    type: TensorType
    dim: int

    def infer(self) -> TensorType:
        require_dims([self.dim], self.type.rank)
        require(self.type.shape[self.dim] <= self.type.traits.capacity + 1, "iota overflows")
        return self.type

    def reference(self) -> Array:
        index = np.indices(self.type.shape, sparse=True)[self.dim]
        return np.broadcast_to(narrow(index, NUMPY[self.type.dtype]), self.type.shape)


class Reshard(Movement, frozen=True):
    """Leaves the value as it is, and moves it to the step's sharding."""

    via: Via = "reshard"
    donate: bool = False

    @property
    def name(self) -> str:
        return self.via

    def infer(self, operand: TensorType) -> TensorType:
        return operand

    def reference(self, operand: Array) -> Array:
        return operand


class Offload(Movement, frozen=True):
    """Leaves the value and its sharding as they are, and moves it to this kind of memory."""

    to: Literal["host", "device"]

    def infer(self, operand: TensorType) -> TensorType:
        return operand

    def reference(self, operand: Array) -> Array:
        return operand


class OptimizationBarrier(Movement, frozen=True):
    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return operands

    def reference(self, *operands: Array) -> tuple[Array, ...]:
        return operands


class BroadcastInDim(Movement, frozen=True):
    """Operand dimension `i` becomes dimension `dims[i]` of `shape`."""

    shape: Ints
    dims: Ints

    def infer(self, operand: TensorType) -> TensorType:
        require_per_dim(operand, self.dims)
        require_dims(self.dims, len(self.shape))
        pairs = zip(operand.shape, self.dims, strict=True)
        require(all(size in (1, self.shape[dim]) for size, dim in pairs), "sizes do not broadcast")
        return operand.shaped(self.shape)

    def reference(self, operand: Array) -> Array:
        placed = dict(zip(self.dims, operand.shape, strict=True))
        ordered = operand.transpose(sorted(range(operand.ndim), key=self.dims.__getitem__))
        result = np.empty(self.shape, operand.dtype)
        result[...] = ordered.reshape([placed.get(dim, 1) for dim in range(len(self.shape))])
        return result


class Reshape(Movement, frozen=True):
    shape: Ints

    def infer(self, operand: TensorType) -> TensorType:
        require(math.prod(self.shape) == operand.size, f"{operand} does not fill {self.shape}")
        return operand.shaped(self.shape)

    def reference(self, operand: Array) -> Array:
        return operand.reshape(self.shape)


class Transpose(Movement, frozen=True):
    permutation: Ints

    def infer(self, operand: TensorType) -> TensorType:
        require_per_dim(operand, self.permutation)
        require_dims(self.permutation, operand.rank)
        return operand.shaped(sizes(operand, self.permutation))

    def reference(self, operand: Array) -> Array:
        return operand.transpose(self.permutation)


class Reverse(Movement, frozen=True):
    """Reverses the order of elements along `dims`."""

    dims: Ints

    def infer(self, operand: TensorType) -> TensorType:
        require_dims(self.dims, operand.rank)
        return operand

    def reference(self, operand: Array) -> Array:
        return np.asarray(np.flip(operand, self.dims))


class Concatenate(Movement, frozen=True):
    dim: int

    def infer(self, *operands: TensorType) -> TensorType:
        for operand in operands:
            require_dims([self.dim], operand.rank)
        require_alike(*(operand.resized(self.dim, 0) for operand in operands))
        return operands[0].resized(self.dim, sum(o.shape[self.dim] for o in operands))

    def reference(self, *operands: Array) -> Array:
        return np.concatenate(operands, self.dim)


class Slice(Movement, frozen=True):
    starts: Ints
    limits: Ints
    strides: Ints

    def infer(self, operand: TensorType) -> TensorType:
        require_per_dim(operand, self.starts, self.limits, self.strides)
        spans = list(zip(self.starts, self.limits, self.strides, strict=True))
        for (start, limit, stride), size in zip(spans, operand.shape, strict=True):
            require(0 <= start <= limit <= size and stride > 0, f"the slice leaves {operand}")
        return operand.shaped(len(range(*span)) for span in spans)

    def reference(self, operand: Array) -> Array:
        return cut(operand, map(slice, self.starts, self.limits, self.strides, strict=True))


def padded_size(size: int, low: int, high: int, interior: int) -> int:
    return low + size + max(size - 1, 0) * interior + high


def padded(operand: Array, value: Any, config: tuple[tuple[int, int, int], ...]) -> Array:
    shape, sources, targets = [], [], []
    for size, (low, high, interior) in zip(operand.shape, config, strict=True):
        shape.append(padded_size(size, low, high, interior))
        step = interior + 1
        first = max(0, -(low // step))
        last = max(first, min(size, -((low - shape[-1]) // step)))
        sources.append(slice(first, last))
        targets.append(slice(low + first * step, low + last * step, step))
    result = np.full(shape, value, operand.dtype)
    kept = cut(operand, sources)
    if kept.size:
        result[tuple(targets)] = kept
    return result


class Pad(Movement, frozen=True):
    """`config` has low, high and interior padding for each dimension. Negative edges cut."""

    config: tuple[tuple[int, int, int], ...]

    def infer(self, operand: TensorType, value: TensorType) -> TensorType:
        require_alike(operand.shaped(()), value)
        require_per_dim(operand, self.config)
        require(all(interior >= 0 for _, _, interior in self.config), "negative interior padding")
        pairs = zip(operand.shape, self.config, strict=True)
        return operand.shaped(padded_size(size, *padding) for size, padding in pairs)

    def reference(self, operand: Array, value: Array) -> Array:
        return padded(operand, value, self.config)
