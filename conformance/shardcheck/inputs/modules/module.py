"""A module as one case at its true size, with the shardings that its values probably have."""

import contextlib
from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from shardcheck.errors import UsageError
from shardcheck.hlo.text import UnreadableError
from shardcheck.inputs.modules import meshing
from shardcheck.inputs.modules.dimensions import Product, relations
from shardcheck.inputs.modules.importer import Importer, has_global_collectives
from shardcheck.triage.shrinking.cuts import evened
from shardcheck_oracles import ops
from shardcheck_oracles.case import Case, Input
from shardcheck_oracles.data import Counting
from shardcheck_oracles.infer import Types, program_types
from shardcheck_oracles.mesh import Axes, Mesh, Sharding
from shardcheck_oracles.program import Program, Step
from shardcheck_oracles.rewrite import without_dead_steps
from shardcheck_oracles.tensor import InvalidCaseError


class Module(NamedTuple):
    case: Case
    """Its data is still to be chosen, and its shardings may not divide its inputs and outputs."""
    types: Types
    importer: Importer
    prime_mesh: Mesh


def read_module(text: str, origin: str) -> Module:
    try:
        return _read(Importer(text, origin))
    except (InvalidCaseError, UnreadableError) as error:
        raise UsageError(f"{origin} cannot be checked: {error}") from None


def _read(importer: Importer) -> Module:
    param_types = [t for held in importer.parameters(importer.entry) for t in held.types]
    program = importer.program()
    if importer.problems:
        lines = [f"{importer.origin} has invalid shardings:", *importer.problems[:20]]
        raise UsageError("\n  ".join(lines))
    if has_global_collectives(program.steps):
        raise InvalidCaseError("it is already partitioned; give the dump from before optimizations")
    specs = [
        s for step in program.walk() if isinstance(step.op, ops.ShardMap) for s in step.op.in_specs
    ]
    mesh = meshing.common_mesh([*importer.shardings.values(), *specs])
    program, lost = meshing.on_mesh(program, mesh, importer.manual)
    if lost:
        remark = (
            f"Left to propagation: {len(lost)} shardings that need a second mesh, as at {lost[0]}."
        )
        importer.remarks[remark] = None

    def given(value: int, rank: int) -> Sharding:
        own = importer.shardings.get(value)
        return (own and meshing.expressed(mesh, own)) or Sharding.replicated(rank)

    pairs = zip(program.params, param_types, strict=True)
    inputs = tuple(Input(type_, Counting(), given(value, type_.rank)) for value, type_ in pairs)
    case = meshing.with_joined_axes(
        Case("module", "whole", mesh, inputs, without_dead_steps(program), ())
    )
    types = program_types(case, limited=False)
    known = inferred_shardings(case, types)
    outputs = tuple(evened(known.get(v), types[v].shape, case.mesh) for v in case.program.returns)
    return Module(replace(case, outputs=outputs), types, importer, mesh)


def inferred_shardings(case: Case, types: Types) -> Mapping[int, Sharding]:
    """Where there is no annotation, each dimension takes the axes of its operand's."""
    known = {v: given.sharding for v, given in zip(case.program.params, case.inputs, strict=True)}

    def visit(program: Program) -> None:
        for step in program.steps:
            if isinstance(step.op, ops.ShardMap):
                known.update(zip(step.results, step.op.out_specs, strict=True))
                continue
            for region in step.regions if not isinstance(step.op, ops.Fold) else ():
                pairs = zip(reversed(region.params), reversed(step.operands), strict=False)
                known.update(
                    {param: known[operand] for param, operand in pairs if operand in known}
                )
                visit(region)
            dims: dict[int, list[Axes]] = {
                value: [()] * types[value].rank for value in step.results
            }
            for relation in relations(step, types, case.mesh):
                tied = (
                    [relation.before[0], relation.after[0]]
                    if isinstance(relation, Product)
                    else relation.dims
                )
                axes = next(
                    (known[v].dims[d] for v, d in tied if v in known and known[v].dims[d]), ()
                )
                for value, dim in tied:
                    with contextlib.suppress(KeyError):
                        unused = not set(axes) & {axis for each in dims[value] for axis in each}
                        if (
                            unused
                            and axes
                            and types[value].shape[dim] % case.mesh.extent(axes) == 0
                        ):
                            dims[value][dim] = axes
            for index, value in enumerate(step.results):
                known[value] = step.sharding(index) or Sharding(tuple(dims[value]))

    visit(case.program)
    return known


def with_even_ends(case: Case) -> Case:
    """JAX places only even shards, so an uneven input is split by a first step."""
    types = program_types(case, limited=False)
    params, inputs, steps = list(case.program.params), list(case.inputs), []
    for index, (value, given) in enumerate(zip(case.program.params, case.inputs, strict=True)):
        if not given.sharding.divides(given.type.shape, case.mesh):
            params[index] = max(types) + 1 + index
            inputs[index] = replace(
                given, sharding=evened(given.sharding, given.type.shape, case.mesh)
            )
            steps.append(Step((value,), ops.Reshard(), (params[index],), (given.sharding,)))
    program = Program(tuple(params), (*steps, *case.program.steps), case.program.returns)
    pairs = zip(case.outputs, program.returns, strict=True)
    outputs = tuple(evened(output, types[value].shape, case.mesh) for output, value in pairs)
    return replace(case, inputs=tuple(inputs), program=program, outputs=outputs)
