"""A module as one case at its true size, with the shardings that its values probably have."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from shardcheck.errors import UsageError
from shardcheck.hlo.importing import meshing
from shardcheck.hlo.importing.importer import Importer, has_global_collectives
from shardcheck.hlo.text import UnreadableError
from shardcheck_oracles import ops
from shardcheck_oracles.case import Case, Input
from shardcheck_oracles.data import Counting
from shardcheck_oracles.guessing import Guesser
from shardcheck_oracles.infer import Types, program_types
from shardcheck_oracles.layout import evened
from shardcheck_oracles.mesh import Sharding
from shardcheck_oracles.program import Program, Step
from shardcheck_oracles.rewrite import map_shardings, map_steps, without_dead_steps
from shardcheck_oracles.tensor import InvalidCaseError, require


class PartitionedError(UsageError):
    """The module is each device's own program."""


class Module(NamedTuple):
    case: Case
    """Its data is still to be chosen, and its shardings may not divide its inputs and outputs."""
    types: Types
    importer: Importer
    unjoined: Case
    """The same, before axes that are only used together were joined."""


def read_module(text: str, origin: str) -> Module:
    try:
        return _read(Importer(text, origin))
    except (InvalidCaseError, UnreadableError) as error:
        raise UsageError(f"{origin} cannot be checked: {error}") from None


def _specs(program: Program) -> Iterator[Sharding]:
    for step in program.walk():
        if isinstance(step.op, ops.ShardMap):
            yield from step.op.in_specs + step.op.out_specs


def _with_sums_taken(case: Case, fresh: Iterator[int]) -> Case:
    """JAX has unreduced values only on explicit axes, which would refuse many of the steps."""

    def summed(step: Step) -> Step:
        if not isinstance(op := step.op, ops.ShardMap):
            return step
        (body,) = step.regions
        steps, returns = [], list(body.returns)
        require(
            not any(spec.unreduced for spec in op.in_specs),
            f"the manual region at {step.source} takes unreduced values, whose addends are open",
        )
        for place, spec in enumerate(op.out_specs):
            if spec.unreduced:
                total = ops.AllReduce(tuple(map(str, spec.unreduced)), None, "add")
                steps.append(Step((next(fresh),), total, (returns[place],), source=step.source))
                returns[place] = steps[-1].results[0]
        body = replace(body, steps=(*body.steps, *steps), returns=tuple(returns))
        in_specs, out_specs = (
            tuple(replace(s, unreduced=()) for s in specs) for specs in (op.in_specs, op.out_specs)
        )
        return replace(
            step, op=replace(op, in_specs=in_specs, out_specs=out_specs), regions=(body,)
        )

    return map_shardings(map_steps(case, summed), lambda each: replace(each, unreduced=()))


def _read(importer: Importer) -> Module:
    param_types = [t for held in importer.parameters(importer.entry) for t in held.types]
    program = importer.program()
    if importer.problems:
        lines = [f"{importer.origin} has invalid shardings:", *importer.problems[:20]]
        raise UsageError("\n  ".join(lines))
    if has_global_collectives(program.steps):
        raise PartitionedError(f"{importer.origin} is already partitioned")
    specs = list(_specs(program))
    mesh = meshing.common_mesh([*importer.shardings.values(), *specs], importer.meshes.values())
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
    case = Case("module", "whole", mesh, inputs, without_dead_steps(program), ())
    if case.has_partial_sums or any(spec.unreduced for spec in _specs(program)):
        case = _with_sums_taken(case, importer.numbers)
        importer.remarks["Where it is lowered again, unreduced values are summed at once."] = None
    unjoined = case
    own_meshes = [each.mesh for each in (*importer.shardings.values(), *specs) if each.mesh]
    if not any(set(mesh.axes) <= set(own.axes) for own in (*own_meshes, *importer.meshes.values())):
        case = meshing.with_joined_axes(case)
    types = program_types(case, limited=False)
    return Module(_with_outputs(case, types), types, importer, _with_outputs(unjoined, types))


def _with_outputs(case: Case, types: Types) -> Case:
    known = Guesser(case, types, only_even=True).from_operands()
    outputs = (evened(known.get(v), types[v].shape, case.mesh) for v in case.program.returns)
    return replace(case, outputs=tuple(outputs))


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
