"""Finds the line of a mistake, by trying the edits that would undo an everyday one."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from msgspec.structs import replace

from shardcheck_oracles import ops
from shardcheck_oracles.case import Case
from shardcheck_oracles.data import Stored
from shardcheck_oracles.infer import Types, program_types
from shardcheck_oracles.program import Program, Step
from shardcheck_oracles.rewrite import expand_steps
from shardcheck_oracles.tensor import NUMPY, InvalidCaseError

_SECONDS = 2.0
Edit = tuple[str, Sequence[Step]]
"""What it does, in words that a place can follow, and the steps that replace the old one."""


def _manual_steps(
    program: Program, axes: tuple[str, ...]
) -> Iterator[tuple[Step, tuple[str, ...]]]:
    for step in program.steps:
        if axes:
            yield step, axes
        inner = axes + step.op.axes if isinstance(step.op, ops.ShardMap) else axes
        for region in () if isinstance(step.op, ops.Fold) else step.regions:
            yield from _manual_steps(region, inner)


def _then(step: Step, op: ops.AnyOp, fresh: int) -> list[Step]:
    return [replace(step, results=(fresh,)), Step(step.results, op, (fresh,))]


def _scaled(step: Step, factor: float, types: Types) -> list[Step]:
    type_, fresh = types[step.results[0]], max(types) + 1
    constant = ops.Constant(type_, Stored.of(np.array(factor, NUMPY[type_.dtype])))
    return [
        replace(step, results=(fresh,)),
        Step((fresh + 1,), constant),
        Step(step.results, ops.Binary("multiply"), (fresh, fresh + 1)),
    ]


def _of_collective(step: Step, axes: Sequence[str], case: Case, types: Types) -> Iterator[Edit]:
    op = step.op
    if isinstance(op, ops.CollectivePermute):
        backwards = replace(op, pairs=tuple((target, source) for source, target in op.pairs))
        yield "sending the other way in the ppermute", [replace(step, op=backwards)]
    if isinstance(op, ops.AllReduce | ops.ReduceScatter) and types[step.results[0]].traits.rounds:
        size = len(op.groups[0]) if op.groups else case.mesh.extent(op.axes)
        yield "taking the mean in place of the sum", _scaled(step, 1 / size, types)
        yield "taking the sum in place of the mean", _scaled(step, size, types)
    if isinstance(op, ops.AllReduce):
        yield "leaving out the all-reduce", [replace(step, op=ops.Reshard())]
        for name in axes:
            other = replace(op, axes=(name,), groups=None)
            yield f"reducing over `{name}` in the all-reduce", [replace(step, op=other)]


def _missing_reductions(step: Step, axes: Sequence[str], types: Types) -> Iterator[Edit]:
    op = step.op
    if not isinstance(op, ops.Product | ops.Reduce | ops.Scatter) or len(step.results) > 1:
        return
    kind = op.kinds[0] if isinstance(op, ops.Reduce) else "add"
    function = {"maximum": "pmax", "minimum": "pmin"}.get(kind, "psum")
    for name in axes:
        edit = _then(step, ops.AllReduce((name,), None, kind), max(types) + 1)
        yield f"a {function} over `{name}` after the {op.name}", edit
        if kind == "add" and types[step.results[0]].traits.rounds:
            edit = _then(step, ops.AllReduce((name,), None, kind, mean=True), max(types) + 1)
            yield f"a pmean over `{name}` after the {op.name}", edit


def cure(case: Case, is_right: Callable[[Case], bool]) -> str | None:
    """The first edit of one step with which the case is right."""
    types, deadline = program_types(case), time.monotonic() + _SECONDS
    steps = list(_manual_steps(case.program, ()))
    edits = itertools.chain(
        ((s, edit) for s, axes in steps for edit in _of_collective(s, axes, case, types)),
        ((s, edit) for s, axes in steps[::-1] for edit in _missing_reductions(s, axes, types)),
    )
    for old, (words, new) in edits:
        if time.monotonic() > deadline:
            break

        def change(step: Step, old: Step = old, new: Sequence[Step] = new) -> Sequence[Step]:
            return new if step.results == old.results else [step]

        try:
            if is_right(expand_steps(case, change)):
                return f"{words} at {old.source} makes it right"
        except InvalidCaseError:
            continue
    return None
