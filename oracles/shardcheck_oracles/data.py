"""Tensor contents, in forms that are small to store and the same under every NumPy."""

import numpy as np
from msgspec import Struct

from shardcheck_oracles.tensor import NUMPY, Array, TensorType, narrow, require

_MAX_PERMUTED = 1 << 16


def _hashes(seed: int, count: int) -> Array:
    """SplitMix64. NumPy does not promise to keep its generators' streams."""
    state = np.arange(1, count + 1, dtype=np.uint64) + np.uint64(seed << 32 & (1 << 64) - 1)
    state *= np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state ^= state >> np.uint64(shift)
        state *= np.uint64(factor)
    return state ^ (state >> np.uint64(31))


class Scattered(Struct, frozen=True, tag="scattered", omit_defaults=True):
    """Pseudo-random integers from `low` to `high`; distinct where the range has room."""

    seed: int
    low: int
    high: int
    specials: bool = False
    """Puts NaN, infinities and signed zeros, or integer extremes, in a quarter of the places."""
    fraction_bits: int = 0
    """Divides by this power of two."""

    def _integers(self, seed: int, count: int) -> Array:
        span = self.high - self.low + 1
        require(0 < span < 2**63 and -(2**63) <= self.low <= self.high < 2**63, "bad data range")
        if span <= min(_MAX_PERMUTED, 64 * count) and count <= span:
            offsets = np.argsort(_hashes(seed, span))[:count]
        else:
            offsets = _hashes(seed, count) % np.uint64(span)
        return np.asarray(offsets.astype(np.int64) + self.low)

    def array(self, type_: TensorType) -> Array:
        traits = type_.traits
        values = self._integers(self.seed, type_.size)
        if traits.kind == "complex":
            values = values + 1j * self._integers(self.seed + 1, type_.size)
        if self.fraction_bits:
            values = values * 0.5**self.fraction_bits
        array = narrow(values, NUMPY[type_.dtype])
        if self.specials and (traits.kind == "float" or traits.integral):
            extremes = [traits.lowest, traits.highest, 0]
            palette = [np.nan, np.inf, -np.inf, -0.0, 0.0] if traits.rounds else extremes
            picks = _hashes(self.seed + 2, type_.size) % np.uint64(4 * len(palette))
            chosen = picks < len(palette)
            array[chosen] = np.array(palette, array.dtype)[picks[chosen]]
        return array.reshape(type_.shape)


class Counting(Struct, frozen=True, tag="counting"):
    """1, 2, 3 and so on, starting over where the type runs out of exact integers."""

    def array(self, type_: TensorType) -> Array:
        values = np.arange(1, type_.size + 1) % min(type_.traits.capacity + 1, 2**62)
        return narrow(values, NUMPY[type_.dtype]).reshape(type_.shape)


class Stored(Struct, frozen=True, tag="stored"):
    """The elements themselves, row-major and little-endian. One element fills any shape."""

    content: bytes

    @classmethod
    def of(cls, array: Array) -> Stored:
        return cls(array.tobytes())

    def array(self, type_: TensorType) -> Array:
        dtype = NUMPY[type_.dtype]
        if len(self.content) == dtype.itemsize:
            return np.full(type_.shape, np.frombuffer(self.content, dtype)[0], dtype)
        require(
            len(self.content) == type_.nbytes, "{} bytes are not a {}", len(self.content), type_
        )
        return np.frombuffer(self.content, dtype).reshape(type_.shape)


Data = Scattered | Counting | Stored


def filler(type_: TensorType) -> Data:
    """Small, positive values that the type holds exactly."""
    return Scattered(0, int(type_.dtype != "bool"), min(7, type_.traits.capacity))
