"""A module that is already partitioned: its collectives, and what it computes in simulation."""

import itertools
import re
from collections.abc import Iterator, Sequence

import numpy as np
from msgspec.structs import replace

from shardcheck.hlo import collectives
from shardcheck.hlo.importing import meshing
from shardcheck.hlo.importing.module import Module
from shardcheck.hlo.reader import PARTITIONS, ModuleReader
from shardcheck.hlo.shardings import hlo_shardings
from shardcheck.hlo.text import Instruction, UnreadableError
from shardcheck.inputs.modules import original
from shardcheck.inputs.workload import Context
from shardcheck.simulation import machine
from shardcheck_oracles import layout, ops
from shardcheck_oracles.case import Case, Input
from shardcheck_oracles.data import Scattered
from shardcheck_oracles.infer import program_types
from shardcheck_oracles.judge import judge
from shardcheck_oracles.mesh import Axis, Mesh, Sharding
from shardcheck_oracles.outcome import Observation, Outcome
from shardcheck_oracles.program import Program, Step
from shardcheck_oracles.rewrite import renumbered
from shardcheck_oracles.tensor import Array, InvalidCaseError, TensorType, require

_LAYOUTS_TRIED = 4096


def devices_of(text: str) -> int:
    stated = re.search(r"num_partitions=(\d+)", text.partition("\n")[0])
    return int(stated[1]) if stated else 1


def _stacked(type_: TensorType, count: int) -> tuple[TensorType, Sharding]:
    """All devices' buffers as one array."""
    shape = (count * type_.shape[0], *type_.shape[1:])
    return type_.shaped(shape), Sharding.replicated(type_.rank).with_dim(0, PARTITIONS)


def _collective_case(reader: ModuleReader, i: Instruction, operands: Sequence[Instruction]) -> Case:
    held = [reader.fresh(each.types) for each in operands]
    body, count = reader.body(), reader.devices
    params: list[int] = []
    types, given = [], []
    for value in held:
        (type_,) = value.types
        types.append(type_ if type_.rank else type_.shaped((1,)))
        params += reader.fresh([type_]).numbers
        given.append(value._replace(numbers=(body.add(ops.Reshape(type_.shape), params[-1]),)))
    results = body.read(i, given)
    shapes = [type_.shape or (1,) for type_ in i.types]
    returns = tuple(body.add(ops.Reshape(s), x) for s, x in zip(shapes, results, strict=True))
    inputs = []
    for seed, (whole, split) in enumerate(_stacked(type_, count) for type_ in types):
        bound = max(1, min(whole.traits.capacity, 2**30) // count)
        inputs.append(
            Input(whole, Scattered(seed, int(max(-bound, whole.traits.lowest)), bound), split)
        )
    outputs = tuple(Sharding.replicated(len(s)).with_dim(0, PARTITIONS) for s in shapes)
    op = ops.ShardMap(PARTITIONS, tuple(each.sharding for each in inputs), outputs, check_vma=False)
    outer, made = reader.fresh(types).numbers, reader.fresh(i.types).numbers
    step = Step(made, op, outer, regions=(Program(tuple(params), tuple(body.steps), returns),))
    mesh = Mesh.over([Axis(PARTITIONS[0], count)])
    topic = i.opcode.replace("-", "_")
    case = renumbered(
        Case("module", topic, mesh, tuple(inputs), Program(outer, (step,), made), outputs)
    )
    program_types(case, limited=False)
    return case


def distinct_collectives(text: str) -> tuple[list[Case], list[str]]:
    """Each by itself, on generated data. Also says why any could not be read."""
    reader, found, unread = ModuleReader(text, devices_of(text)), [], []
    for instructions in reader.computations.values():
        named = {i.name: i for i in instructions}
        for i in instructions:
            if i.opcode.removesuffix("-start") not in collectives.OPCODES:
                continue
            try:
                plain = collectives.as_synchronous(i) if i.opcode.endswith("-start") else i
                found.append(_collective_case(reader, plain, [named[n] for n in i.operand_names()]))
            except (UnreadableError, ValueError, KeyError) as error:
                unread.append(f"{i.name} ({error})")
    return list(dict.fromkeys(found)), unread


def _layouts(guess: Sharding, whole: TensorType, part: Array, mesh: Mesh) -> Iterator[Sharding]:
    """The compiler chooses an output's layout, and its text keeps only the shape of a shard."""

    def split(order: Sequence[str], dims: Sequence[int]) -> Sharding:
        placed = list(zip(order, dims, strict=True))
        return Sharding(tuple(tuple(n for n, d in placed if d == dim) for dim in range(whole.rank)))

    tried = (
        split(order, dims)
        for order in itertools.permutations(mesh.names)
        for dims in itertools.product(range(-1, whole.rank), repeat=len(order))
    )
    for each in dict.fromkeys([guess, *itertools.islice(tried, _LAYOUTS_TRIED)]):
        if (
            each.divides(whole.shape, mesh)
            and layout.shard_shape(whole.shape, each, mesh) == part.shape
        ):
            yield each


def _placed_as(text: str, case: Case) -> Case:
    """Some compilers keep the shardings that propagation gave the arguments."""
    reader = ModuleReader(text)
    params = {
        int(i.operands): i for i in reader.computations[reader.entry] if i.opcode == "parameter"
    }
    require(len(params) == len(case.inputs), "their arguments differ")
    inputs = []
    for place, given in enumerate(case.inputs):
        (own,) = hlo_shardings(params[place].get("sharding"), [given.type.rank])
        sharding = meshing.expressed(case.mesh, own) if own else given.sharding
        require(
            sharding and sharding.divides(given.type.shape, case.mesh),
            f"argument {place} has no even layout on {case.mesh}",
        )
        inputs.append(replace(given, sharding=sharding))
    return replace(case, inputs=tuple(inputs))


def _simulated(module: Module, text: str, context: Context) -> tuple[Case, Outcome]:
    case = _placed_as(text, original.true_size(module, context))
    require(case.mesh.size == devices_of(text), "their numbers of devices differ")
    require(case.mesh.devices == tuple(range(case.mesh.size)), "its devices are not in order")
    elements = sum(type_.size for type_ in module.types.values()) * case.mesh.size
    require(elements * 8 <= context.memory, "all devices' values do not fit the memory budget")
    ran = machine.simulate(text, case.mesh.size, list(machine.arguments(case)))
    require(len(ran.program.returns) == len(case.outputs), "their results differ in number")
    buffers = [dict(enumerate(ran.buffers(value))) for value in ran.program.returns]
    case = replace(case, topic="optimized, in simulation")
    choices = [
        _layouts(guess, module.types[value], held[0], case.mesh)
        for guess, value, held in zip(case.outputs, case.program.returns, buffers, strict=True)
    ]
    outputs = [next(each, guess) for each, guess in zip(choices, case.outputs, strict=True)]
    first = None
    while True:
        tried = replace(case, outputs=tuple(outputs))
        outcome = judge(tried, [Observation((tuple(buffers),))], context.checker.platform.accuracy)
        if not outcome.mismatch:
            return tried, outcome
        place = outcome.mismatch.output
        if first is None or first[1].mismatch is None or first[1].mismatch.output != place:
            first = (tried, outcome)
        if (other := next(choices[place], None)) is None:
            return first
        outputs[place] = other


def compare(module: Module, optimized: str, context: Context) -> None:
    """Simulates what the compiler made of a module, against the oracle's meaning of the module."""
    try:
        with np.errstate(all="ignore"):
            case, outcome = _simulated(module, optimized, context)
    except (InvalidCaseError, UnreadableError, machine.SimulatorError) as error:
        reason = str(error).partition("\n")[0]
        context.note(f"The optimized module is not simulated against it: {reason}.")
    else:
        context.judged(case, outcome, {"partitioned.hlo": optimized})
