"""Edits that take away what sets a known fault off, and leave the steps at fault in place."""

import itertools
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from shardcheck.lowering.source import without_sub_axes
from shardcheck.triage.catalogue.entries import Entry
from shardcheck.triage.catalogue.steps import coprime_axes
from shardcheck.triage.shrinking.simplify import refitted
from shardcheck_oracles import ops
from shardcheck_oracles.case import Case, Input
from shardcheck_oracles.compiling import without_passes
from shardcheck_oracles.data import Data, Stored
from shardcheck_oracles.infer import case_types
from shardcheck_oracles.mesh import Axes, AxisRef, Sharding
from shardcheck_oracles.program import Step
from shardcheck_oracles.rewrite import expand_steps, map_shardings, map_steps, with_item
from shardcheck_oracles.tensor import NUMPY, TensorType


class Patient:
    """A case, with the results of the steps that an entry suspects."""

    def __init__(self, case: Case, entry: Entry, culprits: Collection[int]) -> None:
        self.case, self.entry, self.culprits = case, entry, set(culprits)
        self.types = case_types(case)
        self.fresh = itertools.count(max(self.types, default=0) + 1)

    def is_culprit(self, step: Step) -> bool:
        return not self.culprits.isdisjoint(step.results)

    def rewritten(self, change: Callable[[Step], list[Step]]) -> Case:
        return expand_steps(self.case, lambda s: change(s) if self.is_culprit(s) else [s])

    def with_op(self, **fields: object) -> Case:
        return self.rewritten(lambda step: [replace(step, op=replace(step.op, **fields))])

    def scalar(self, value: int, like: int) -> Step:
        type_ = self.types[like].shaped(())
        content = np.array(min(value, type_.traits.highest), NUMPY[type_.dtype])
        return Step((next(self.fresh),), ops.Constant(type_, Stored.of(content)))


def _replicated(patient: Patient) -> Case:
    """A transform gives its steps more dimensions, so the transform is replicated as well."""
    types = patient.types

    def move(result: int, operand: int, sharding: Sharding) -> Step:
        return Step((result,), ops.Reshard(), (operand,), (sharding,))

    def pinned(step: Step) -> list[Step]:
        inner = (each for region in step.regions for each in region.walk())
        transforms = isinstance(step.op, ops.Vmap | ops.Derivative)
        if not (patient.is_culprit(step) or (transforms and any(map(patient.is_culprit, inner)))):
            return [step]
        whole = {v: Sharding.replicated(types[v].rank) for v in step.operands + step.results}
        renamed = {value: next(patient.fresh) for value in whole if types[value].rank}
        op = replace(step.op, spmd_axes=()) if isinstance(step.op, ops.Vmap) else step.op
        own = replace(
            step,
            op=op,
            operands=tuple(renamed.get(value, value) for value in step.operands),
            results=tuple(renamed.get(value, value) for value in step.results),
            shardings=tuple(whole[value] for value in step.results),
        )
        before = [move(renamed[v], v, whole[v]) for v in renamed if v in step.operands]
        after = [
            move(value, renamed[value], step.sharding(index) or whole[value])
            for index, value in enumerate(step.results)
            if value in renamed
        ]
        return [*before, own, *after]

    return expand_steps(patient.case, pinned)


def _clamped(patient: Patient) -> Case:
    def clamped(step: Step) -> list[Step]:
        op, shape = step.op, patient.types[step.operands[0]].shape
        if isinstance(op, ops.Gather):
            rooms = [min(shape[dim] - op.window[dim] for dim in op.indexed_dims)]
        else:
            part = step.results[0] if isinstance(op, ops.DynamicSlice) else step.operands[1]
            rooms = [size - n for size, n in zip(shape, patient.types[part].shape, strict=True)]
        steps, first = [], len(step.operands) - len(rooms)
        for place, room in enumerate(rooms, first):
            start = step.operands[place]
            low, high = patient.scalar(0, start), patient.scalar(room, start)
            bounded = (next(patient.fresh),)
            steps += [low, high, Step(bounded, ops.Clamp(), (*low.results, start, *high.results))]
            step = replace(step, operands=with_item(step.operands, place, *bounded))
        return [*steps, step]

    return patient.rewritten(clamped)


def _with_finite_data(patient: Patient) -> Case:
    def finite(data: Data, type_: TensorType) -> Data:
        array = data.array(type_)
        return Stored.of(np.where(np.isfinite(array), array, np.ones_like(array)))

    def changed(step: Step) -> Step:
        op = step.op
        if isinstance(op, ops.Constant):
            return replace(step, op=replace(op, data=finite(op.data, op.type)))
        return step

    case = patient.case
    inputs = tuple(
        replace(given, data=finite(given.data, TensorType.of(given.content(case.mesh))))
        for given in case.inputs
    )
    return replace(map_steps(case, changed), inputs=inputs)


def _tiled(patient: Patient) -> Case:
    def tiled(step: Step) -> list[Step]:
        kept = (next(patient.fresh),)
        squeeze = ops.Reshape(patient.types[step.results[0]].shape)
        return [
            Step(kept, replace(step.op, tiled=True), step.operands),
            replace(step, op=squeeze, operands=kept),
        ]

    return patient.rewritten(tiled)


def _with_positive_dimensions(patient: Patient) -> Case:
    def positive(step: Step) -> list[Step]:
        op, rank = step.op, patient.types[step.operands[0]].rank
        if isinstance(op, ops.ReduceScatter):
            return [replace(step, op=replace(op, dim=op.dim % rank))]
        assert isinstance(op, ops.AllToAll)
        op = replace(op, split_dim=op.split_dim % rank, concat_dim=op.concat_dim % rank)
        return [replace(step, op=op)]

    return patient.rewritten(positive)


def _in_mesh_order(patient: Patient) -> Case:
    def ordered(step: Step) -> list[Step]:
        assert isinstance(step.op, ops.Collective)
        return [replace(step, op=replace(step.op, axes=patient.case.mesh.ordered(step.op.axes)))]

    return patient.rewritten(ordered)


def _with_signed_indices(patient: Patient) -> Case:
    def signed(step: Step) -> list[Step]:
        converted = Step((next(patient.fresh),), ops.Convert("s32"), step.operands[1:2])
        return [converted, replace(step, operands=with_item(step.operands, 1, *converted.results))]

    return patient.rewritten(signed)


def _uncropped(patient: Patient) -> Case:
    def shifted(step: Step) -> list[Step]:
        assert isinstance(step.op, ops.Convolution)
        window = tuple(replace(dim, low=0, high=dim.low + dim.high) for dim in step.op.window)
        return [replace(step, op=replace(step.op, window=window))]

    return patient.rewritten(shifted)


def _without_partial_sums(patient: Patient) -> Case:
    case = patient.case
    inputs = tuple(
        replace(given, data=Stored.of(given.content(case.mesh)[0]))
        if given.sharding.unreduced
        else given
        for given in case.inputs
    )
    plain = map_shardings(
        replace(case, inputs=inputs), lambda each: replace(each, unreduced=(), reduced=())
    )
    return replace(plain, execution="jit")


def _on_whole_axes(patient: Patient) -> Case:
    mesh, mapping = without_sub_axes(patient.case.mesh, patient.case.shardings())
    case = map_shardings(patient.case, lambda sharding: sharding.renamed(mapping))
    return replace(case, mesh=mesh)


def _off_coprime_axes(patient: Patient) -> Case:
    case = patient.case
    mapping: dict[AxisRef, Axes] = dict.fromkeys(coprime_axes(case.mesh), ())

    def plainer(step: Step) -> Step:
        return replace(step, shardings=tuple(s and s.renamed(mapping) for s in step.shardings))

    return replace(
        map_steps(case, plainer),
        inputs=tuple(replace(i, sharding=i.sharding.renamed(mapping)) for i in case.inputs),
        outputs=tuple(output.renamed(mapping) for output in case.outputs),
    )


def _shortened(patient: Patient) -> Case:
    def shorter(step: Step) -> list[Step]:
        assert isinstance(step.op, ops.FarSlice)
        length, stride = 1 << 12, min(step.op.stride, 2)
        return [replace(step, op=replace(step.op, length=length, start=length // 2, stride=stride))]

    return patient.rewritten(shorter)


def _unsplit(patient: Patient) -> Case:
    return refitted(map_shardings(patient.case, lambda each: Sharding.replicated(len(each.dims))))


def _without_option(patient: Patient) -> Case:
    case = patient.case
    others = tuple(each for each in case.compiler_options if each[0] != patient.entry.option)
    return replace(case, compiler_options=others)


def _without_pass(patient: Patient) -> Case:
    options = without_passes(dict(patient.case.compiler_options), patient.entry.passes)
    return patient.case.with_options(tuple(options.items()))


class Cure(NamedTuple):
    advice: str
    """For a user. The entry's `option` and `passes` are filled in."""
    applied_to: Callable[[Patient], Case]


CURES = {
    "replicate": Cure("replicate the op's operands and its result", _replicated),
    "clamp_starts": Cure("clamp the start yourself", _clamped),
    "finite_data": Cure("test for NaN with isnan, and not through a maximum", _with_finite_data),
    "tile": Cure("use tiled=True, and squeeze the result", _tiled),
    "positive_dimensions": Cure("count the axes from the front", _with_positive_dimensions),
    "mesh_order": Cure("name the axes in the mesh's order", _in_mesh_order),
    "signed_indices": Cure("use int32 indices", _with_signed_indices),
    "no_cropping": Cure("slice the input, in place of negative padding", _uncropped),
    "no_partial_sums": Cure("do without reduced and unreduced", _without_partial_sums),
    "gather_to_varying": Cure("gather to 'varying'", lambda p: p.with_op(to="varying")),
    "check_vma": Cure("leave check_vma on", lambda p: p.with_op(check_vma=True)),
    "stay_below_31_bits": Cure("keep each dimension below 2**31", _shortened),
    "one_group": Cure("use groups of one size", lambda p: p.with_op(groups=None)),
    "whole_axes": Cure("give the mesh an axis for each sub-axis", _on_whole_axes),
    "off_coprime_axes": Cure("split only along axes that divide each other", _off_coprime_axes),
    "split_nothing": Cure("leave the array whole", _unsplit),
    "drop_option": Cure("leave out {option}", _without_option),
    "skip_pass": Cure("set xla_disable_hlo_passes={passes}", _without_pass),
}


def workaround(entry: Entry) -> str:
    advice = "; ".join(CURES[name].advice for name in entry.cures)
    return advice.format(option=entry.option, passes=",".join(entry.passes))


def cured(case: Case, entry: Entry, culprits: Collection[int]) -> list[Case]:
    return [CURES[name].applied_to(Patient(case, entry, culprits)) for name in entry.cures]


def with_tame_data(case: Case) -> Case:
    """Generated inputs lose their NaNs, and their integers become 0. Stored ones are a user's."""

    def tamed(given: Input) -> Input:
        if isinstance(given.data, Stored):
            return given
        value = 0 if given.type.traits.integral else 1
        return replace(given, data=Stored.of(np.array(value, NUMPY[given.type.dtype])))

    return replace(case, inputs=tuple(map(tamed, case.inputs)))
