"""The two ways to write a parallel model: by annotation, and by hand in a `shard_map`."""

from dataclasses import replace
from typing import Literal

from shardcheck_generators import basics
from shardcheck_generators.builder import Builder, Node
from shardcheck_generators.training.loops import offset, supplied
from shardcheck_oracles import layout, ops
from shardcheck_oracles.data import Data
from shardcheck_oracles.mesh import Sharding
from shardcheck_oracles.tensor import DType, TensorType

Dim = Literal["batch", "features", "stored_features", "hidden"]
"""FSDP splits a weight's features while it is stored, and gathers them for use."""
Names = tuple[str, ...]


class Style:
    """Which axes split the batch and which the model, and the sizes that follow."""

    def __init__(self, b: Builder, dtype: DType, *, longest: int | None = None) -> None:
        """`longest` bounds the weights' dimensions, at the price of leaving them whole."""
        choose, self.dtype, self.mesh = b.choose, dtype, b.mesh
        axes = sorted(choose.shuffled(b.free_axes), key=lambda a: b.mesh.axis(a).size == 1)
        cut = choose.integer(1, len(axes))
        self.data: Names = tuple(name for name in b.mesh.names if name in axes[:cut])
        self.model: Names = tuple(name for name in b.mesh.names if name in axes[cut:])
        stored = self.data
        if longest:
            stored = stored if b.mesh.extent(stored) <= longest else ()
            self.model = self.model if b.mesh.extent(self.model) <= longest else ()
        self._axes: dict[Dim, Names] = {
            "batch": self.data,
            "features": (),
            "stored_features": stored if choose.chance(0.7) else (),
            "hidden": self.model,
        }
        features = self._size(b, stored)
        self._sizes: dict[Dim, int] = {
            "batch": self._size(b, self.data),
            "features": features,
            "stored_features": features,
            "hidden": self._size(b, self.model),
        }

    @staticmethod
    def _size(b: Builder, axes: Names) -> int:
        count = b.mesh.extent(axes)
        return count * (
            b.choose.integer(2, 3) if count == 1 else b.choose.integer(1, 2 if count < 5 else 1)
        )

    def sharding(self, *dims: Dim) -> Sharding:
        return Sharding(tuple(self._axes[dim] for dim in dims))

    def type(self, *dims: Dim) -> TensorType:
        """As the program sees it."""
        return TensorType(self.dtype, tuple(self._sizes[dim] for dim in dims))

    def given(
        self, b: Builder, *dims: Dim, dtype: DType | None = None, data: Data | None = None
    ) -> Node:
        return supplied(b, self.type(*dims).typed(dtype or self.dtype), self.sharding(*dims), data)

    def summed(self, b: Builder, x: Node, axes: Names, way: int) -> Node:
        """Adds up partial sums along these axes. Values that get one `way` are treated alike."""
        raise NotImplementedError

    def gathered(self, b: Builder, x: Node, *dims: Dim) -> Node:
        """Undoes FSDP."""
        raise NotImplementedError

    def shifted(self, b: Builder, x: Node) -> Node:
        """Passes each part of the batch on to the next device."""
        raise NotImplementedError


class Automatic(Style):
    def summed(self, b: Builder, x: Node, axes: Names, way: int) -> Node:
        whole = Sharding.replicated(x.rank)
        dims = [dim for dim, size in enumerate(x.shape) if size % self.mesh.extent(axes) == 0]
        if way % 4 == 1 and dims:  # ZeRO
            return b.reshard(x, whole.with_dim(dims[way // 4 % len(dims)], axes))
        return b.reshard(x, whole) if way % 4 == 2 or b.explicit else x

    def gathered(self, b: Builder, x: Node, *dims: Dim) -> Node:
        in_use = self.sharding(*("features" if dim == "stored_features" else dim for dim in dims))
        return b.reshard(x, in_use) if b.explicit or b.choose.chance(0.7) else x

    def shifted(self, b: Builder, x: Node) -> Node:
        rows, part = x.shape[0], x.shape[0] // self.mesh.extent(self.data)
        if rows == part:
            return x

        def span(start: int, limit: int) -> Node:
            op = ops.Slice((start, *[0] * (x.rank - 1)), (limit, *x.shape[1:]), (1,) * x.rank)
            return b.add(op, x, sharding=False)

        pinned = Sharding.replicated(x.rank).with_dim(0, self.data)
        if b.choose.chance(0.4):
            config = ((part, 0, 0), *[(0, 0, 0)] * (x.rank - 1))
            return b.add(
                ops.Pad(config), span(0, rows - part), b.constant(x.type.dtype, 0), sharding=pinned
            )
        cut = b.choose.pick((rows - part, part))
        return b.add(ops.Concatenate(0), span(cut, rows), span(0, cut), sharding=pinned)


class Manual(Style):
    def type(self, *dims: Dim) -> TensorType:
        whole = super().type(*dims)
        return whole.shaped(layout.shard_shape(whole.shape, self.sharding(*dims), self.mesh))

    def own_part(
        self, b: Builder, x: Node, dim: int, axes: Names, index: Node | None = None
    ) -> Node:
        """One of as many slices as there are devices along the axes: by default, this device's."""
        part = x.type.resized(dim, x.shape[dim] // self.mesh.extent(axes))
        index = index or b.add(ops.AxisIndex(axes, None))
        starts = [b.constant("s32", 0)] * x.rank
        starts[dim] = offset(b, "multiply", index, part.shape[dim])
        return b.add(ops.DynamicSlice(part.shape, wrap=b.choose.chance(0.3)), x, *starts)

    def summed(self, b: Builder, x: Node, axes: Names, way: int) -> Node:
        if not axes:
            return x
        count = self.mesh.extent(axes)
        x = b.summed(x, count)
        dims = [dim for dim, size in enumerate(x.shape) if size % count == 0]
        dim = dims[way // 8 % len(dims)] if dims else None
        if way % 8 in (1, 5) and dim is not None:
            return b.add(ops.ReduceScatter(axes, None, dim, tiled=True), x)
        if way % 8 == 2:
            for axis in axes:
                x = b.add(ops.AllReduce((axis,), None, "add"), x)
            return x
        mean = way % 8 == 6 and count.bit_count() == 1 and x.type.traits.rounds
        total = b.add(ops.AllReduce(axes, None, "add", mean), x)
        return self.own_part(b, total, dim, axes) if way % 8 == 3 and dim is not None else total

    def gathered(self, b: Builder, x: Node, *dims: Dim) -> Node:
        if "stored_features" not in dims or not (axes := self._axes["stored_features"]):
            return x
        return b.add(ops.AllGather(axes, None, dims.index("stored_features"), tiled=True), x)

    def shifted(self, b: Builder, x: Node) -> Node:
        return b.add(ring(b, self.data, open_ended=b.choose.chance(0.4)), x)


def ring(b: Builder, axes: Names, *, open_ended: bool = False) -> ops.CollectivePermute:
    count, by = b.mesh.extent(axes), b.choose.weighted((1, -1, 2), (4, 2, 0.5))
    pairs = [(i, (i + by) % count) for i in range(count) if not open_ended or 0 <= i + by < count]
    return ops.CollectivePermute(axes, None, tuple(pairs) or ((0, 0),))


def small(b: Builder, dtype: DType, bound: int = 3) -> Data:
    return basics.data(basics.seed(b.choose), dtype, bound)


def no_larger(node: Node, than: float) -> Node:
    return replace(node, scale=than, degree=0)
