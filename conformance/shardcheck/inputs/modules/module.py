"""A module as one case at its true size, with the shardings that its values probably have."""

from typing import NamedTuple

from msgspec.structs import replace

from shardcheck.errors import UsageError
from shardcheck.hlo.text import UnreadableError
from shardcheck.inputs.modules import meshing
from shardcheck.inputs.modules.importer import Importer, has_global_collectives
from shardcheck_oracles import ops
from shardcheck_oracles.case import Case, Input
from shardcheck_oracles.data import Counting
from shardcheck_oracles.guessing import Guesser
from shardcheck_oracles.infer import Types, program_types
from shardcheck_oracles.layout import evened
from shardcheck_oracles.mesh import Mesh, Sharding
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
    known = Guesser(case, types, only_even=True).from_operands()
    outputs = tuple(evened(known.get(v), types[v].shape, case.mesh) for v in case.program.returns)
    return Module(replace(case, outputs=outputs), types, importer, mesh)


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
