"""Counter-based random bits, which must not depend on how they are sharded."""

import math

import numpy as np

from shardcheck_oracles.ops.base import Op
from shardcheck_oracles.tensor import Array, Ints, TensorType, require

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)


class RandomBits(Op, frozen=True):
    """JAX's partitionable generator: Threefry-2x32 of each flat index, its two words xor-ed."""

    shape: Ints

    def infer(self, key: TensorType) -> TensorType:
        require(key == TensorType("u32", (2,)), "the key must be u32[2]")
        return key.shaped(self.shape)

    def reference(self, key: Array) -> Array:
        schedule = (key[0], key[1], key[0] ^ key[1] ^ _PARITY)
        low = np.arange(math.prod(self.shape), dtype=np.uint32) + schedule[1]
        high = np.full_like(low, schedule[0])
        for block in range(1, 6):
            for rotation in _ROTATIONS[(block - 1) % 2]:
                high += low
                low = (low << np.uint32(rotation) | low >> np.uint32(32 - rotation)) ^ high
            high += schedule[block % 3]
            low += schedule[(block + 1) % 3] + np.uint32(block)
        return np.asarray(high ^ low).reshape(self.shape)
