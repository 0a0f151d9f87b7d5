"""Cases as short listings, in the notation of StableHLO and Shardy."""

from collections.abc import Iterator

import msgspec
import numpy as np

from shardcheck_oracles import ops
from shardcheck_oracles.case import Case
from shardcheck_oracles.compiling import option_text
from shardcheck_oracles.infer import Types, case_types
from shardcheck_oracles.mesh import Sharding
from shardcheck_oracles.program import Program
from shardcheck_oracles.tensor import Array, widen

Row = tuple[str, str, str]
_VALUES_SHOWN = 12
_ALIGNED_UP_TO = 60


def values_text(array: Array) -> str:
    flat = widen(array.reshape(-1)[:_VALUES_SHOWN])
    shown = [
        f"{x:g}" if np.iscomplexobj(x) or isinstance(x, float) else str(x) for x in flat.tolist()
    ]
    return "[" + " ".join(shown + ["..."] * (array.size > _VALUES_SHOWN)) + "]"


def _field_text(value: object) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(_field_text, value))}]"
    if isinstance(value, ops.WindowDim):
        return "{" + " ".join(f"{k}={v}" for k, v in msgspec.to_builtins(value).items()) + "}"
    return str(value)


def _parameters(op: ops.Op) -> str:
    if isinstance(op, ops.Slice):
        spans = zip(op.starts, op.limits, op.strides, strict=True)
        return f"[{', '.join(f'{a}:{b}' + f':{c}' * (c > 1) for a, b, c in spans)}]"
    if isinstance(op, ops.Constant):
        return f"{op.type} {values_text(op.reference())}"
    fields = [(field, getattr(op, field.name)) for field in msgspec.structs.fields(op)]
    return " ".join(
        f"{field.name}={_field_text(value)}"
        for field, value in fields
        if value not in (field.default, op.name, None, ())
    )


def _listed(values: tuple[int, ...]) -> str:
    return ", ".join(f"%{value}" for value in values)


def _shardings(shardings: tuple[Sharding | None, ...]) -> str:
    return "; ".join(str(sharding or "-") for sharding in shardings)


def _rows(program: Program, types: Types, indent: str) -> Iterator[Row]:
    for step in program.steps:
        parts = (
            f"{_listed(step.results)} = {step.op.name}",
            _listed(step.operands),
            _parameters(step.op),
        )
        yield indent + " ".join(filter(None, parts)), _shardings(step.shardings), step.source
        for region in step.regions:
            params = ", ".join(f"%{value}: {types[value]}" for value in region.params)
            yield f"{indent}  with {params}", "", ""
            yield from _rows(region, types, indent + "    ")
            yield f"{indent}    yield {_listed(region.returns)}", "", ""


def _side_lines(case: Case) -> list[str]:
    rows = [
        (
            f"%{value} = input {given.type}",
            f"{given.sharding}{', donated' * given.donated}",
            values_text(given.content(case.mesh)),
        )
        for value, given in zip(case.program.params, case.inputs, strict=True)
    ]
    rows += _rows(case.program, case_types(case), "")
    rows.append((f"return {_listed(case.program.returns)}", _shardings(case.outputs), ""))
    widths = [
        max((len(r[i]) for r in rows if len(r[i]) <= _ALIGNED_UP_TO), default=0) for i in (0, 1)
    ]
    lines = [
        f"{code:{widths[0]}}   {sharding:{widths[1]}}   {rest}".rstrip()
        for code, sharding, rest in rows
    ]
    how = [] if case.execution == "jit" else [f"run as  {case.execution.replace('_', ' ')}"]
    options = [f"option  {option_text(*option)}" for option in case.compiler_options]
    return [f"mesh    {case.mesh}", *how, *options, *lines]


def case_lines(case: Case) -> list[str]:
    lines = _side_lines(case)
    if case.law:
        lines += [f"equals, by {case.law.name}:", *_side_lines(case.law.other)]
    return lines
