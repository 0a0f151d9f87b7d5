"""Counter-based random bits, which must not depend on how they are sharded."""

from shardcheck_oracles.library.samplers import bits
from shardcheck_oracles.ops.base import Op
from shardcheck_oracles.tensor import Array, Ints, TensorType, require


class RandomBits(Op, frozen=True):
    shape: Ints

    def infer(self, key: TensorType) -> TensorType:
        require(key == TensorType("u32", (2,)), "the key must be u32[2]")
        return key.shaped(self.shape)

    def reference(self, key: Array) -> Array:
        return bits(key, self.shape)
