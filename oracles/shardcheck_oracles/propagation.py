"""The rules that Shardy's documentation gives for the shardings that propagation infers."""

from collections.abc import Iterator, Mapping

import numpy as np

from shardcheck_oracles import layout, ops
from shardcheck_oracles.case import Case
from shardcheck_oracles.infer import case_types
from shardcheck_oracles.mesh import Axes, Mesh, Sharding
from shardcheck_oracles.program import Step
from shardcheck_oracles.tensor import Ints, InvalidCaseError


def _extends(mesh: Mesh, longer: Axes, prefix: Axes) -> bool:
    """Compares layouts and not names, since adjacent sub-axes merge."""
    ratio, rest = divmod(mesh.extent(longer), mesh.extent(prefix))
    coarse = [index // max(ratio, 1) for index in layout.indices(mesh, longer)]
    return not rest and coarse == list(layout.indices(mesh, prefix))


def _same(mesh: Mesh, one: Axes, other: Axes) -> bool:
    return layout.indices(mesh, one) == layout.indices(mesh, other)


def _annotation_breaks(mesh: Mesh, given: Sharding, found: Sharding) -> Iterator[str]:
    for dim, (before, after) in enumerate(zip(given.dims, found.dims, strict=True)):
        if dim not in given.open_dims and not _same(mesh, before, after):
            yield "a closed dimension changed"
        elif not _extends(mesh, after, before):
            yield "an open dimension lost its axes"


def _held(shape: Ints, sharding: Sharding, mesh: Mesh) -> list[list[int]]:
    numbered = np.arange(np.prod(shape)).reshape(shape)
    return [numbered[w].reshape(-1).tolist() for w in layout.windows(shape, sharding, mesh)]


def _lone_step_breaks(case: Case, step: Step, found: Sharding, shape: Ints) -> Iterator[str]:
    """With one step, nothing else competes for its result, so the docs fix the answer."""
    mesh, given = case.mesh, step.sharding() or Sharding(())
    if given.splitting or len(given.open_dims) < len(given.dims):
        return
    inputs = dict(zip(case.program.params, case.inputs, strict=True))
    operands = [inputs[operand] for operand in step.operands]
    match step.op, [operand.sharding for operand in operands]:
        case ops.Unary() | ops.Transpose() as op, [source]:
            order = op.permutation if isinstance(op, ops.Transpose) else range(len(shape))
            pairs = zip(order, found.dims, strict=True)
            if not all(_same(mesh, source.dims[dim], axes) for dim, axes in pairs):
                yield "an open dimension did not take its operand's axes"
        case ops.Binary(), [Sharding(dims=[a, *_]) as lhs, Sharding(dims=[b, *_]) as rhs]:
            first, second = ((side.priorities or (0,))[0] for side in (lhs, rhs))
            contest = a and b and (a, b) == (lhs.splitting, rhs.splitting) and first != second
            if contest and not _extends(mesh, found.dims[0], a if first < second else b):
                yield "a later priority won"
        case ops.Reshape(), [Sharding(dims=[[_]]) as source] if len(shape) == 2:
            count = source.counts(mesh)[0]
            expressible = shape[0] % count == 0 or count % shape[0] == 0
            before = _held(operands[0].type.shape, source, mesh)
            if expressible and before != _held(shape, found, mesh):
                yield "a reshape moves data that sub-axes could keep in place"


def broken_rule(case: Case, propagated: Mapping[int, Sharding]) -> str | None:
    types = case_types(case)
    annotations = dict(zip(case.program.params, (i.sharding for i in case.inputs), strict=True))
    for step in case.program.steps:
        annotations |= {v: s for v, s in zip(step.results, step.shardings, strict=False) if s}
    for value, found in propagated.items():
        try:
            found.validate(types[value].rank, case.mesh)
        except InvalidCaseError as error:
            return f"propagation made an invalid sharding: {error}"
        given = annotations.get(value)
        breaks = list(_annotation_breaks(case.mesh, given, found)) if given else []
        if [step.results for step in case.program.steps] == [(value,)]:
            breaks += _lone_step_breaks(case, case.program.steps[0], found, types[value].shape)
        if breaks:
            return f"{breaks[0]}: %{value} was {given or 'not annotated'}, and became {found}"
    return None
