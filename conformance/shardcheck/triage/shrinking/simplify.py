"""Edits that keep a case's steps, and make its mesh, shardings, types and data plainer."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from shardcheck_oracles import ops
from shardcheck_oracles.case import Case, Input
from shardcheck_oracles.data import Counting, Data, Scattered, Stored, filler
from shardcheck_oracles.infer import case_types, program_types
from shardcheck_oracles.layout import evened
from shardcheck_oracles.mesh import Mesh, Sharding
from shardcheck_oracles.program import Program, Step
from shardcheck_oracles.rewrite import (
    annotated_values,
    map_shardings,
    map_steps,
    retyped,
    variants,
    with_item,
)
from shardcheck_oracles.tensor import DType, Ints, InvalidCaseError, TensorType, cut

_SIZE_FIELDS = ("shape", "limits", "window", "lengths")


def refitted(case: Case) -> Case:
    """Keeps as much of the inputs' and outputs' shardings as still divides them."""
    with contextlib.suppress(InvalidCaseError, ValueError):
        types = program_types(case)
        inputs = tuple(
            i if i.sharding.divides(i.type.shape, case.mesh)
            else replace(i, sharding=evened(i.sharding, i.type.shape, case.mesh))
            for i in case.inputs
        )  # fmt: skip
        pairs = zip(case.outputs, case.program.returns, strict=True)
        outputs = tuple(evened(output, types[value].shape, case.mesh) for output, value in pairs)
        return replace(case, inputs=inputs, outputs=outputs)
    return case


def options(case: Case) -> Iterator[Case]:
    """Half of the compiler's options, and then all but one."""
    listed, half = case.compiler_options, len(case.compiler_options) // 2
    parts = [listed[:half], listed[half:]] if half > 1 else []
    for kept in (*parts, *(with_item(listed, index) for index in range(len(listed)))):
        yield replace(case, compiler_options=kept)


def settings(case: Case) -> Iterator[Case]:
    yield replace(case, mesh=Mesh.over(case.mesh.axes))
    yield replace(case, partitioner=None)
    yield replace(case, repeats=1)
    if case.execution == "eager":
        yield replace(case, execution="jit")
    yield replace(case, inputs=tuple(Input(i.type, i.data, i.sharding) for i in case.inputs))
    automatic = tuple(replace(axis, kind="auto") for axis in case.mesh.axes)
    if not case.has_partial_sums:
        yield replace(case, mesh=Mesh(automatic, case.mesh.devices))


def _without_axis(case: Case, name: str) -> Case:
    def change(step: Step) -> Step:
        op = step.op
        if isinstance(op, ops.Collective | ops.ShardMap):
            op = replace(op, axes=tuple(axis for axis in op.axes if axis != name))
        elif isinstance(op, ops.Vmap):
            op = replace(op, spmd_axes=tuple(axis for axis in op.spmd_axes if axis != name))
        return replace(step, op=op)

    case = map_shardings(map_steps(case, change), lambda s: s if s.mesh else s.renamed({name: ()}))
    return replace(case, mesh=Mesh.over(axis for axis in case.mesh.axes if axis.name != name))


def meshes(case: Case) -> Iterator[Case]:
    """Fewer or shorter axes, with the dimensions that they split scaled to match, or not."""
    for index, axis in enumerate(case.mesh.axes):
        for size in sorted(
            {1, 2, 3, 4, axis.size // 2} & set(range(1, axis.size + (axis.size == 1)))
        ):
            if size == 1:
                smaller = _without_axis(case, axis.name)
            else:
                axes = with_item(case.mesh.axes, index, replace(axis, size=size))
                smaller = replace(case, mesh=Mesh.over(axes))
            types = case_types(case)
            split = {
                length
                for value, sharding in annotated_values(case)
                for length, names in zip(types[value].shape, sharding.dims, strict=True)
                if axis.name in names and length % axis.size == 0
            }
            yield refitted(_resized(smaller, {n: n // axis.size * size for n in split}))
            yield refitted(smaller)


def _plainer(sharding: Sharding) -> Iterator[Sharding]:
    yield replace(sharding, open_dims=(), priorities=())
    for axis in (*sharding.splitting, *sharding.reduced):
        yield sharding.renamed({axis: ()})


def _step_variants(case: Case, vary: Callable[[Step], Iterator[Step]]) -> Iterator[Case]:
    def each(program: Program) -> Iterator[Program]:
        for index, step in enumerate(program.steps):
            for new in vary(step):
                yield replace(program, steps=with_item(program.steps, index, new))

    return (refitted(replace(case, program=program)) for program in variants(case.program, each))


def shardings(case: Case) -> Iterator[Case]:
    def vary(step: Step) -> Iterator[Step]:
        if not isinstance(step.op, ops.Reshard):
            yield replace(step, shardings=())
        for index, sharding in enumerate(step.shardings):
            for new in _plainer(sharding) if sharding and case.execution != "stepwise" else ():
                yield replace(step, shardings=with_item(step.shardings, index, new))

    yield from _step_variants(case, vary)
    for index, given in enumerate(case.inputs):
        for new in _plainer(given.sharding):
            yield replace(case, inputs=with_item(case.inputs, index, replace(given, sharding=new)))
    for index, output in enumerate(case.outputs):
        for new in _plainer(output):
            yield replace(case, outputs=with_item(case.outputs, index, new))


def _retyped_data(data: Data, old: TensorType, new: TensorType) -> Data:
    if old == new:
        return data
    if old.dtype != new.dtype:
        fits = isinstance(data, Scattered) and max(-data.low, data.high) <= new.traits.capacity
        return data if fits else filler(new)
    if isinstance(data, Stored):
        return Stored.of(cut(data.array(old), map(slice, new.shape)))
    return data


def _with_plain_type(case: Case, old: DType) -> Case:
    new: DType = "f32" if TensorType(old, ()).traits.rounds else "s32"
    return retyped(case, lambda t: t.typed(new) if t.dtype == old else t, _retyped_data)


def dtypes(case: Case) -> Iterator[Case]:
    for old in sorted({given.type.dtype for given in case.inputs} - {"f32", "s32"}):
        yield _with_plain_type(case, old)


def _resized(case: Case, mapping: Mapping[int, int]) -> Case:
    def sizes(shape: Ints) -> Ints:
        return tuple(mapping.get(size, size) for size in shape)

    def changed(step: Step) -> Step:
        fields = {name: getattr(step.op, name, ()) for name in _SIZE_FIELDS}
        op = replace(step.op, **{name: sizes(value) for name, value in fields.items() if value})
        return replace(step, op=op)

    return map_steps(retyped(case, lambda t: t.shaped(sizes(t.shape)), _retyped_data), changed)


def shapes(case: Case) -> Iterator[Case]:
    lengths = {size for given in case.inputs for size in given.type.shape}
    for old in sorted(lengths, reverse=True):
        for new in sorted({1, 2, case.mesh.size, *case.mesh.shape, old // 2, old - 1}):
            if 0 < new < old:
                yield refitted(_resized(case, {old: new}))


def _plainer_ops(op: Any, operand: TensorType | None) -> Iterator[Any]:
    for field, plain in (
        ("wrap", False),
        ("groups", None),
        ("reverse", False),
        ("spmd_axes", ()),
        ("unroll", 1),
        ("closes", False),
        ("saved", "nothing"),
        ("style", "direct"),
    ):
        if getattr(op, field, plain) != plain:
            yield replace(op, **{field: plain})
    for dim, size in enumerate(operand.shape if operand else ()):
        if isinstance(op, ops.Slice):
            for name, plain_ in (("starts", 0), ("limits", size), ("strides", 1)):
                yield replace(op, **{name: with_item(getattr(op, name), dim, plain_)})
        elif isinstance(op, ops.Pad):
            for part in range(3):
                padding: Any = with_item(op.config[dim], part, 0)
                yield replace(op, config=with_item(op.config, dim, padding))
        elif isinstance(op, ops.DynamicSlice):
            yield replace(op, shape=with_item(op.shape, dim, size))
        elif isinstance(op, ops.ReduceWindow):
            for name in op.window[dim].__struct_fields__:
                window = replace(op.window[dim], **{name: getattr(ops.WindowDim(), name)})
                yield replace(op, window=with_item(op.window, dim, window))


def parameters(case: Case) -> Iterator[Case]:
    types = case_types(case)

    def vary(step: Step) -> Iterator[Step]:
        operand = types[step.operands[0]] if step.operands else None
        return (replace(step, op=op) for op in _plainer_ops(step.op, operand))

    return _step_variants(case, vary)


def data(case: Case) -> Iterator[Case]:
    for index, given in enumerate(case.inputs):
        if given.type.size > 1:
            yield replace(
                case, inputs=with_item(case.inputs, index, replace(given, data=Counting()))
            )


EDITS = (options, settings, meshes, shardings, parameters, shapes, dtypes, data)
