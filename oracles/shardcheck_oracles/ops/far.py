"""A few elements of an array that is too long to exist."""

from typing import Literal

import numpy as np

from shardcheck_oracles.ops.base import Op
from shardcheck_oracles.tensor import NUMPY, Array, DType, TensorType, require, traits

Way = Literal["slice", "rows", "dynamic_slice", "pad", "concatenate", "reverse"]
ROW = 4
"""The length of a row, where the array is reshaped before it is sliced."""


class FarSlice(Op, frozen=True):
    """Takes from an iota that all automatic axes split. Each `way` gives the same elements.

    The operand is a zero, which makes the start of a dynamic slice unknown.
    """

    way: Way
    dtype: DType
    length: int
    start: int
    count: int
    stride: int = 1

    @property
    def limit(self) -> int:
        return self.start + (self.count - 1) * self.stride + 1

    def infer(self, zero: TensorType) -> TensorType:
        require(zero == TensorType(self.dtype, ()) and zero.traits.integral, "it needs a zero")
        require(self.start >= 0 and min(self.count, self.stride) > 0, "the slice is empty")
        room = min(traits(self.dtype).highest, 2**48)
        require(self.limit <= self.length <= room, "the slice does not fit")
        require(self.stride == 1 or self.way not in ("rows", "dynamic_slice"), "it has no stride")
        whole_rows = not any(n % ROW for n in (self.length, self.start, self.count))
        require(whole_rows or self.way != "rows", "it takes whole rows")
        return TensorType(self.dtype, (self.count,))

    def reference(self, zero: Array) -> Array:
        require(zero == 0, "it needs a zero")
        return np.arange(self.start, self.limit, self.stride).astype(NUMPY[self.dtype])
