"""Runs a partitioned module on all its devices in lockstep, with the oracle's own references."""

import traceback
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from shardcheck.hlo.compiled import CompiledReader
from shardcheck.hlo.reader import PARTITIONS
from shardcheck.hlo.text import UnreadableError
from shardcheck.simulation.limits import LACKING
from shardcheck_oracles import layout
from shardcheck_oracles.bounds import Value
from shardcheck_oracles.case import Case
from shardcheck_oracles.evaluate import Lanes, Lockstep
from shardcheck_oracles.judge import judge
from shardcheck_oracles.mesh import Axis, Mesh
from shardcheck_oracles.outcome import Communication, Failure, Observation, Outcome, Witness
from shardcheck_oracles.program import Program
from shardcheck_oracles.tensor import Array, cut

SCOPE = "packed_case_"
"""With its place in the pack, this is in the name of each of a case's instructions."""
_MOST_BUFFERS = 1 << 20
"""CPU writes an all-to-all with several instructions for each member of its group."""


class SimulatorError(Exception):
    """The simulator cannot read a module, or went wrong by itself. Neither is a finding."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure


class Simulated(NamedTuple):
    """A module after it has run."""

    program: Program
    scope: dict[int, Lanes]
    devices: int
    communications: dict[int, Communication]

    def buffers(self, value: int, rank: int | None = None) -> list[Array]:
        """What each device holds, in the mesh's order."""
        lanes = self.scope[value]
        arrays = [lanes[i % len(lanes)].array for i in range(self.devices)]
        # Recent JAX gives an unreduced value a leading dimension for each unreduced axis.
        return arrays if rank is None else [x.reshape(x.shape[x.ndim - rank :]) for x in arrays]

    def collectives(self, outputs: Sequence[int]) -> tuple[Communication, ...]:
        """Those that these values depend on."""
        live, found = set(outputs), list[Communication]()
        for step in reversed(self.program.steps):
            if not live.isdisjoint(step.results):
                live.update(step.operands)
                for inner in Program((), (step,), ()).walk():
                    found += filter(None, map(self.communications.get, inner.results))
        return tuple(found)


def simulate(text: str, devices: int, given: Sequence[Sequence[Array]]) -> Simulated:
    """Each argument has a buffer for each device, or one for all."""
    machine = Lockstep(Mesh.over([Axis(PARTITIONS[0], devices)]), PARTITIONS, bounded=False)
    try:
        reader = CompiledReader(text, devices)
        declared = [type_ for each in reader.parameters(reader.entry) for type_ in each.types]
        if [len(each[0].flat) for each in given] != [type_.size for type_ in declared]:
            raise UnreadableError("arguments that JAX added or dropped")
        pairs = zip(given, declared, strict=True)
        lanes = [[Value(x.reshape(type_.shape)) for x in each] for each, type_ in pairs]
        program = reader.program()
        if len(program.steps) * devices > _MOST_BUFFERS:
            raise UnreadableError("room for so many instructions on so many devices")
        with np.errstate(all="ignore"):
            return Simulated(program, machine.scope(program, lanes), devices, reader.communications)
    except UnreadableError as error:
        raise SimulatorError(Failure("inconclusive", f"{LACKING}: {error}")) from None
    except Exception:
        message = f"the simulator failed\n{traceback.format_exc(-4)}"
        raise SimulatorError(Failure("harness", message)) from None


def arguments(case: Case) -> Iterator[list[Array]]:
    for given in case.inputs:
        content = given.content(case.mesh)
        windows = layout.windows(content.shape, given.sharding, case.mesh)
        yield [cut(content, w) for w in (windows if given.sharding.splitting else windows[:1])]


def judged(cases: Sequence[Case], text: str, witness: Witness) -> list[Outcome]:
    """`text` is the module that takes all the cases' inputs, and gives all their outputs."""
    mesh = cases[0].mesh
    try:
        ran = simulate(text, mesh.size, [each for case in cases for each in arguments(case)])
    except SimulatorError as error:
        return [error.failure.outcome()] * len(cases)
    returns, outcomes = iter(ran.program.returns), []
    for case in cases:
        values = [next(returns) for _ in case.outputs]
        outputs = tuple(
            dict(zip(mesh.devices, ran.buffers(value, len(sharding.dims)), strict=True))
            for value, sharding in zip(values, case.outputs, strict=True)
        )
        own = replace(witness, collectives=ran.collectives(values))
        outcomes.append(judge(case, [Observation((outputs,), own)]))
    return outcomes
