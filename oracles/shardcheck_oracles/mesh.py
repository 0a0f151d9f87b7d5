"""Meshes and shardings, in Shardy's vocabulary."""

import math
from collections.abc import Iterable, Mapping
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from shardcheck_oracles.scope import MAX_DEVICES
from shardcheck_oracles.tensor import Ints, InvalidCaseError, require

AxisKind = Literal["auto", "explicit", "manual"]


class Axis(Struct, frozen=True):
    name: str
    size: int
    kind: AxisKind = "auto"


class SubAxis(Struct, frozen=True):
    """The middle factor of axis `name`, seen as `[pre_size, size, rest]`."""

    name: str
    pre_size: int
    size: int

    def __str__(self) -> str:
        return f'"{self.name}":({self.pre_size}){self.size}'


AxisRef = str | SubAxis
Axes = tuple[AxisRef, ...]


class Mesh(Struct, frozen=True):
    """Named axes over `devices`, which are indices into the backend's list, in row-major order."""

    axes: tuple[Axis, ...]
    devices: Ints

    @classmethod
    def over(cls, axes: Iterable[Axis]) -> Mesh:
        """The mesh with these axes on the first devices, in order."""
        axes = tuple(axes)
        return cls(axes, tuple(range(math.prod(axis.size for axis in axes))))

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(axis.name for axis in self.axes)

    @property
    def shape(self) -> Ints:
        return tuple(axis.size for axis in self.axes)

    @property
    def size(self) -> int:
        return len(self.devices)

    def axis(self, name: str) -> Axis:
        for axis in self.axes:
            if axis.name == name:
                return axis
        raise InvalidCaseError(f"axis {name!r} is not in the mesh {self}")

    def named(self, kind: AxisKind) -> tuple[str, ...]:
        return tuple(axis.name for axis in self.axes if axis.kind == kind)

    def span(self, axis: AxisRef) -> SubAxis:
        return SubAxis(axis, 1, self.axis(axis).size) if isinstance(axis, str) else axis

    def extent(self, axes: Iterable[AxisRef]) -> int:
        """How many ways these axes split something."""
        return math.prod([(self.axis(a) if isinstance(a, str) else a).size for a in axes])

    def ordered(self, axes: Iterable[AxisRef]) -> Axes:
        def place(axis: AxisRef) -> tuple[int, int]:
            span = self.span(axis)
            return self.axes.index(self.axis(span.name)), span.pre_size

        return tuple(sorted(axes, key=place))

    def with_manual(self, names: Iterable[str]) -> Mesh:
        """The mesh as the body of a `shard_map` over these axes sees it."""
        manual = set(names)
        axes = tuple(replace(a, kind="manual") if a.name in manual else a for a in self.axes)
        return Mesh(axes, self.devices)

    def with_kind(self, kind: AxisKind) -> Mesh:
        """The mesh as a body under `auto_axes` or `explicit_axes` sees it."""
        axes = tuple(a if a.kind == "manual" else replace(a, kind=kind) for a in self.axes)
        return Mesh(axes, self.devices)

    def validate(self) -> None:
        require(len(set(self.names)) == len(self.axes), "mesh {} repeats an axis name", self)
        plain = all(name.isprintable() and not {*name} & {*"'\"\\"} for name in self.names)
        require(plain, "axis names cannot hold quotes, backslashes or control characters")
        require(all(size > 0 for size in self.shape), "mesh {} has an empty axis", self)
        require(math.prod(self.shape) == self.size, "mesh {} lists {} devices", self, self.size)
        require(len(set(self.devices)) == self.size, "mesh {} repeats a device", self)
        require(
            all(0 <= device < MAX_DEVICES for device in self.devices),
            f"devices must be numbered from 0 to {MAX_DEVICES - 1}",
        )

    def __str__(self) -> str:
        text = " ".join(
            f"{axis.name}={axis.size}" + ("" if axis.kind == "auto" else f" ({axis.kind})")
            for axis in self.axes
        )
        in_order = self.devices == tuple(range(self.size))
        return text if in_order else f"{text}, devices {list(self.devices)}"


class Sharding(Struct, frozen=True, omit_defaults=True):
    """For each dimension, the axes that split it, major first. Other axes replicate."""

    dims: tuple[Axes, ...]
    unreduced: Axes = ()
    """Devices along these axes hold addends of the value."""
    reduced: Axes = ()
    """Replicated, with a gradient that is unreduced."""
    open_dims: Ints = ()
    """Propagation may append axes to these dimensions."""
    priorities: Ints = ()
    """One for each dimension, or none; 0 propagates first."""
    mesh: Mesh | None = None
    """Set where the value is not on the case's mesh."""

    @classmethod
    def replicated(cls, rank: int) -> Sharding:
        return cls(((),) * rank)

    @property
    def splitting(self) -> Axes:
        return tuple(axis for axes in self.dims for axis in axes)

    def with_dim(self, dim: int, axes: Iterable[AxisRef]) -> Sharding:
        dims = list(self.dims)
        dims[dim] = tuple(axes)
        return replace(self, dims=tuple(dims))

    def renamed(self, mapping: Mapping[AxisRef, Axes]) -> Sharding:
        """Replaces each axis in `mapping` by any number of others."""

        def rename(axes: Axes) -> Axes:
            return tuple(new for axis in axes for new in mapping.get(axis, (axis,)))

        return replace(
            self,
            dims=tuple(map(rename, self.dims)),
            unreduced=rename(self.unreduced),
            reduced=rename(self.reduced),
        )

    def only(self, names: Iterable[str]) -> Sharding:
        kept = set(names)
        used = (*self.splitting, *self.unreduced, *self.reduced)
        return self.renamed({axis: () for axis in used if axis not in kept})

    def counts(self, mesh: Mesh) -> Ints:
        """The number of shards along each dimension."""
        return tuple((self.mesh or mesh).extent(axes) for axes in self.dims)

    def divides(self, shape: Ints, mesh: Mesh) -> bool:
        return len(shape) == len(self.dims) and all(
            size % count == 0 for size, count in zip(shape, self.counts(mesh), strict=True)
        )

    def validate(self, rank: int, mesh: Mesh) -> None:
        if self.mesh:
            self.mesh.validate()
        mesh = self.mesh or mesh
        require(len(self.dims) == rank, "sharding {} is not of rank {}", self, rank)
        require(len(self.priorities) in (0, rank), "sharding {} lacks a priority", self)
        used = mesh.ordered((*self.splitting, *self.unreduced, *self.reduced))
        require(len(set(used)) == len(used), "sharding {} uses an axis twice", self)
        reached: dict[str, int] = {}
        for span in map(mesh.span, used):
            end = span.pre_size * span.size
            divides = min(span.pre_size, span.size) > 0 and mesh.axis(span.name).size % end == 0
            require(divides, "{} is not a factor of axis {!r}", span, span.name)
            apart = span.pre_size % reached.get(span.name, 1) == 0
            require(apart, "sharding {} uses a part of axis {!r} twice", self, span.name)
            reached[span.name] = end

    def __str__(self) -> str:
        dims = []
        for dim, axes in enumerate(self.dims):
            is_open = dim in self.open_dims
            priority = self.priorities[dim] if self.priorities and (axes or is_open) else 0
            dims.append(axes_text(axes, is_open=is_open) + (f"p{priority}" if priority else ""))
        text = f"[{', '.join(dims)}]"
        for label, axes in (("unreduced", self.unreduced), ("reduced", self.reduced)):
            if axes:
                text += f", {label}={axes_text(axes)}"
        return f"{text} on {self.mesh}" if self.mesh else text


def axes_text(axes: Axes, *, is_open: bool = False) -> str:
    entries = [f'"{axis}"' if isinstance(axis, str) else str(axis) for axis in axes]
    return "{" + ", ".join(entries + ["?"] * is_open) + "}"
