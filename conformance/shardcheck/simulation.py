"""Runs a partitioned module on all its devices in lockstep, with the oracle's own references."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shardcheck.hlo.reader import PARTITIONS, ModuleReader
from shardcheck.hlo.text import UnreadableError
from shardcheck_oracles import layout, ops
from shardcheck_oracles.bounds import Value
from shardcheck_oracles.case import Case, Partitioner
from shardcheck_oracles.evaluate import Lanes, Lockstep
from shardcheck_oracles.judge import judge
from shardcheck_oracles.mesh import Axis, Mesh
from shardcheck_oracles.outcome import Buffers, Communication, Observation, Outcome, Witness
from shardcheck_oracles.program import Program
from shardcheck_oracles.tensor import NAMES, Array, InvalidCaseError, cut

SCOPE = "packed_case_"
"""With its place in the pack, this is in the name of each of a case's instructions."""
CANNOT_SIMULATE = "the simulator lacks"


class Simulated(NamedTuple):
    outputs: tuple[Buffers, ...]
    collectives: tuple[Communication, ...]


def can_screen(case: Case) -> bool:
    return (
        case.execution == "jit"
        and not case.law
        and not any(i.sharding.unreduced for i in case.inputs)
    )


def _arguments(case: Case) -> Iterator[Lanes]:
    for given in case.inputs:
        content = given.content(case.mesh)
        windows = layout.windows(content.shape, given.sharding, case.mesh)
        yield [
            Value(cut(content, w)) for w in (windows if given.sharding.splitting else windows[:1])
        ]


def _buffers(case: Case, output: int, lanes: Lanes) -> Buffers:
    def buffer(array: Array) -> Array:
        # Recent JAX gives an unreduced value a leading dimension for each unreduced axis.
        return array.reshape(array.shape[array.ndim - len(case.outputs[output].dims) :])

    return {d: buffer(lanes[i % len(lanes)].array) for i, d in enumerate(case.mesh.devices)}


def _communication(
    program: Program, scope: dict[int, Lanes], outputs: Sequence[int], devices: int
) -> list[Communication]:
    """The collectives that these outputs depend on."""
    live, found = set(outputs), []
    for step in reversed(program.steps):
        if not live.isdisjoint(step.results):
            live.update(step.operands)
            if isinstance(step.op, ops.Collective) and step.operands:
                array, op = scope[step.results[0]][0].array, step.op
                size = max(map(len, op.groups)) if op.groups else devices
                if isinstance(op, ops.CollectivePermute):
                    size = len({end for pair in op.pairs for end in pair})
                if size > 1:
                    found.append(Communication(op.name, size, NAMES[array.dtype], array.nbytes))
    return found


def simulate(cases: Sequence[Case], text: str) -> list[Simulated]:
    """`text` is the module that takes all the cases' inputs, and gives all their outputs."""
    devices = cases[0].mesh.size
    program = ModuleReader(text, devices).program()
    machine = Lockstep(Mesh.over([Axis(PARTITIONS[0], devices)]), PARTITIONS, bounded=False)
    arguments = [lanes for case in cases for lanes in _arguments(case)]
    if len(arguments) != len(program.params):
        raise UnreadableError("arguments that JAX added or dropped")
    with np.errstate(all="ignore"):
        scope = machine.scope(program, arguments)
    returns, results = iter(program.returns), []
    for case in cases:
        values = [next(returns) for _ in case.outputs]
        outputs = tuple(_buffers(case, index, scope[value]) for index, value in enumerate(values))
        results.append(Simulated(outputs, tuple(_communication(program, scope, values, devices))))
    return results


def judged(cases: Sequence[Case], text: str, partitioner: Partitioner | None) -> list[Outcome]:
    try:
        results = simulate(cases, text)
    except (UnreadableError, InvalidCaseError) as error:
        return [Outcome("unsupported", f"{CANNOT_SIMULATE}: {error}")] * len(cases)
    return [
        judge(case, [Observation((result.outputs,), Witness(partitioner, result.collectives))])
        for case, result in zip(cases, results, strict=True)
    ]
