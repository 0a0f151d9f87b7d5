"""An op that the oracle has no reference for."""

import re

from shardcheck_oracles.data import Data
from shardcheck_oracles.ops.base import Op
from shardcheck_oracles.tensor import Array, TensorType, require


class Opaque(Op, frozen=True):
    """A StableHLO module, with what the backend made of the case's inputs without sharding."""

    opcode: str
    module: str
    types: tuple[TensorType, ...]
    results: tuple[Data, ...]

    @property
    def name(self) -> str:
        return self.opcode

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        # A custom call could reach native code, and an escape could hide its name.
        require(not re.search(r"custom_call|\\", self.module), "a module may not make custom calls")
        require(len(self.types) == len(self.results), "each result needs its data")
        return self.types

    def reference(self, *operands: Array) -> tuple[Array, ...]:
        return tuple(data.array(t) for data, t in zip(self.results, self.types, strict=True))
