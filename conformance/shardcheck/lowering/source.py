"""A whole case as a Python module, whose `run(inputs, log)` gives each output's buffers."""

import itertools
from collections.abc import Collection, Iterable, Sequence
from typing import assert_never

from msgspec.structs import replace

from shardcheck.lowering import shardy
from shardcheck.lowering.expressions import tupled
from shardcheck.lowering.functions import Writer
from shardcheck.lowering.literals import mesh_source, sharding_source
from shardcheck_oracles.case import Case, Input
from shardcheck_oracles.infer import Types
from shardcheck_oracles.mesh import Axes, Axis, AxisRef, Mesh, Sharding
from shardcheck_oracles.tensor import WIDE_DTYPES


def needs_x64(types: Types) -> bool:
    """It is off for every other case, as it is for most users."""
    return any(type_.dtype in WIDE_DTYPES for type_ in types.values())


def without_sub_axes(mesh: Mesh, shardings: Sequence[Sharding]) -> tuple[Mesh, dict[AxisRef, Axes]]:
    """JAX has no sub-axes, but a mesh with more axes places arrays in the same way."""
    used = {axis for each in shardings for axis in each.splitting + each.unreduced}
    spans = {ref: mesh.span(ref) for ref in used}
    axes: list[Axis] = []
    mapping: dict[AxisRef, Axes] = dict.fromkeys(used, ())
    for axis in mesh.axes:
        own = {ref: s for ref, s in spans.items() if s.name == axis.name}
        cuts = sorted(
            {1, axis.size, *(n for s in own.values() for n in (s.pre_size, s.pre_size * s.size))}
        )
        for start, end in itertools.pairwise(cuts) if len(cuts) > 2 else [(1, axis.size)]:
            name = f"{axis.name}:{start}" if len(cuts) > 2 else axis.name
            axes.append(Axis(name, end // start, "explicit"))
            for ref, span in own.items():
                if span.pre_size <= start and end <= span.pre_size * span.size:
                    mapping[ref] += (name,)
    return Mesh(tuple(axes), mesh.devices), mapping


def _text_source(text: str) -> str:
    return "(\n" + "".join(f"    {line!r}\n" for line in text.splitlines(keepends=True)) + ")"


def _listed(name: str, shardings: Iterable[Sharding]) -> str:
    return f"{name} = [{', '.join(map(sharding_source, shardings))}]"


def ends_source(case: Case) -> str:
    """For a case whose program has been loaded with other shardings."""
    ins = _listed("in_shardings", (given.sharding for given in case.inputs))
    return f"{ins}\n{_listed('out_shardings', case.outputs)}"


def _placed(place: int, given: Input) -> str:
    how = "" if given.placement == "device_put" else f", {given.placement!r}"
    function, how = ("put_addends", "") if given.sharding.unreduced else ("put", how)
    return f"{function}(inputs[{place}], in_shardings[{place}]{how})"


def case_source(case: Case, types: Types, retried: Collection[str] | None = None) -> str:
    mesh, shardings = case.mesh, [given.sharding for given in case.inputs]
    if case.execution.startswith("shardy"):
        mesh, mapping = without_sub_axes(mesh, shardings)
        shardings = [replace(each.renamed(mapping), priorities=()) for each in shardings]
    lines = [
        f"mesh = {mesh_source(mesh)}",
        f"options = {dict(case.compiler_options)!r}",
        _listed("in_shardings", shardings),
    ]
    placed = tupled([_placed(place, given) for place, given in enumerate(case.inputs)])
    match case.execution:
        case "jit" if text := case.text_as_given:
            lines.append(f"module = {_text_source(text)}")
            call = f"module_call(mesh, module, {placed}, log, options)"
        case "jit" | "eager":
            lines.append(_listed("out_shardings", case.outputs))
            lines += ["", "", *Writer(types, retried).function("program", case.program, mesh)]
            donated = tuple(i for i, given in enumerate(case.inputs) if given.donated)
            donate = f", donate={donated}" if donated else ""
            call = f"all_buffers(jit_call(program, {placed}, out_shardings, log, options{donate}))"
            if case.execution == "eager":
                call = f"all_buffers(eager_call(program, {placed}, out_shardings))"
        case "stepwise":
            lines += ["", "", *Writer(types, retried).stepwise("program", case.program, mesh)]
            call = f"all_buffers(program(log, *{placed}))"
        case "shardy_ops":
            text = case.text_as_given or shardy.module_text(case)
            lines.append(f"module = {_text_source(text)}")
            lines.append(f"wrapper = {_text_source(shardy.wrapper_text(case))}")
            placed = "map(stacked_parts, inputs, in_shardings)"
            call = (
                f"unstacked(module_call(mesh, localized(module, wrapper), {placed}, log, options))"
            )
        case "shardy_propagation":
            lines.append(f"module = {_text_source(shardy.module_text(case))}")
            call = f"module_call(mesh, module, {placed}, log, options)"
        case _:
            assert_never(case.execution)
    if any("retried" in line for line in lines):
        lines.insert(1, "retried = []")
    return "\n".join([*lines, "", "", "def run(inputs, log):", f"    return {call}", ""])
