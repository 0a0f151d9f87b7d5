"""Chooses meshes and shardings for a function's arguments and results, apart from pinned ones."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from shardcheck_generators import basics
from shardcheck_generators.choices import Choices
from shardcheck_generators.target import Target
from shardcheck_oracles.case import Case
from shardcheck_oracles.infer import program_types
from shardcheck_oracles.mesh import Axis, Mesh, Sharding
from shardcheck_oracles.tensor import Ints, require

_MESHES_DRAWN = 4


def as_mesh(mesh: Any) -> Mesh:
    """Takes axis sizes by name, and JAX's own meshes."""
    sizes: Mapping[str, int] = mesh if isinstance(mesh, Mapping) else mesh.shape
    return mesh if isinstance(mesh, Mesh) else Mesh.over(Axis(*pair) for pair in sizes.items())


def _pinned(pin: Any, shape: Ints, mesh: Mesh, declared: Mesh) -> Sharding:
    if not isinstance(pin, Sharding):
        spec = getattr(pin, "spec", pin)
        dims = tuple((axes,) if isinstance(axes, str) else tuple(axes or ()) for axes in spec)
        pin = Sharding(dims + ((),) * (len(shape) - len(dims)))
    sharding: Sharding = pin.renamed(
        {axis.name: () for axis in declared.axes if axis not in mesh.axes and axis.size == 1}
    )
    sharding.validate(len(shape), mesh)
    require(
        sharding.divides(shape, mesh), f"{sharding} does not divide the shape {shape} on {mesh}"
    )
    return sharding


class Placer:
    """A pin is a spec, a `NamedSharding`, or None. There is one for each array."""

    def __init__(
        self, target: Target, mesh: Mesh | None, inputs: Sequence[Any], outputs: Sequence[Any]
    ) -> None:
        self.target, self.mesh, self.input_pins, self.output_pins = target, mesh, inputs, outputs

    def _shardings(
        self, choose: Choices, shapes: Sequence[Ints], mesh: Mesh, pins: Sequence[Any]
    ) -> list[Sharding]:
        return [
            basics.fitting_sharding(choose, shape, mesh, mesh.names)
            if pin is None
            else _pinned(pin, shape, mesh, self.mesh or mesh)
            for shape, pin in zip(shapes, pins, strict=True)
        ]

    def _mesh(self, case: Case, choose: Choices) -> Mesh:
        """A function with a mesh of its own keeps it. Otherwise, meshes that fit are preferred."""
        if case.mesh.size > 1:
            return case.mesh
        if self.mesh:
            return self.mesh
        sizes = [size for given in case.inputs for size in given.type.shape]

        def fit(mesh: Mesh) -> int:
            """The number of dimensions that its least useful axis divides."""
            counts = [sum(size % n == 0 for size in sizes) for n in mesh.shape if n > 1]
            return min(counts, default=0)

        meshes = [basics.mesh(choose, self.target, ["auto"]) for _ in range(_MESHES_DRAWN)]
        return max(meshes, key=fit)

    def placed(self, case: Case, choose: Choices) -> Case:
        types, mesh = program_types(case), self._mesh(case, choose)
        shapes = [each.type.shape for each in case.inputs]
        given = self._shardings(choose, shapes, mesh, self.input_pins)
        shapes = [types[value].shape for value in case.program.returns]
        outputs = self._shardings(choose, shapes, mesh, self.output_pins)
        inputs = tuple(
            replace(old, sharding=new) for old, new in zip(case.inputs, given, strict=True)
        )
        return replace(case, mesh=mesh, inputs=inputs, outputs=tuple(outputs))
