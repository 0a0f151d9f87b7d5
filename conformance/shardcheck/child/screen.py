"""Screens cases without generating code: XLA partitions them, and NumPy runs what it made."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax

from shardcheck.child import compilers, execute
from shardcheck.child.imitation import Imitation, lowered_for
from shardcheck.lowering.source import needs_x64
from shardcheck.simulation import limits, machine
from shardcheck_oracles.case import Case
from shardcheck_oracles.infer import Types, case_types
from shardcheck_oracles.judge import judge
from shardcheck_oracles.outcome import Failure, Outcome, Witness
from shardcheck_oracles.run import Environment
from shardcheck_oracles.tensor import NUMPY


def _packed_module(
    cases: Sequence[Case],
    types: Sequence[Types],
    environment: Environment,
    refused: dict[int, Failure],
) -> compilers.Module:
    """A case that cannot be traced goes into `refused`, and gives zeros in the module."""
    given = environment.compiler_options
    namespaces = [execute.load(*pair, given) for pair in zip(cases, types, strict=True)]

    def traced(index: int, arguments: Any) -> Any:
        try:
            with jax.named_scope(f"{machine.SCOPE}{index}"):
                return namespaces[index]["program"](*arguments)
        except Exception as error:
            refused[index] = execute.failure_of(error)
            results = (types[index][value] for value in cases[index].program.returns)
            return tuple(jax.lax.full(each.shape, 0, NUMPY[each.dtype]) for each in results)

    def packed(*arguments: Any) -> Any:
        left = iter(arguments)
        groups = [list(itertools.islice(left, len(case.inputs))) for case in cases]
        return tuple(itertools.chain(*itertools.starmap(traced, enumerate(groups))))

    arguments = list(
        itertools.chain(*map(execute.abstract_arguments, cases, namespaces, strict=True))
    )
    outputs = [sharding for namespace in namespaces for sharding in namespace["out_shardings"]]
    compiler = compilers.screening(environment)
    lowered, _ = lowered_for(compiler, packed, arguments, outputs)
    return compiler.module(lowered.compile, namespaces[0]["options"])


def screen(cases: Sequence[Case], environment: Environment) -> list[Outcome] | Failure:
    """The cases share a mesh and options, and are compiled as one. A failure may be any one's."""
    if not limits.can_pack(cases[0]):
        return [_imitated(case, environment) for case in cases]
    types = [case_types(case) for case in cases]
    partitioner = execute.partitioner_of(cases[0], environment)
    execute.configure(partitioner, x64=any(map(needs_x64, types)))
    refused: dict[int, Failure] = {}
    try:
        module = _packed_module(cases, types, environment, refused)
        with limits.marked_in_log():
            outcomes = machine.judged(
                cases, module.text, Witness(partitioner, passes=module.passes)
            )
    except Exception as error:
        if len(cases) == len(refused):
            return refused[0]
        return execute.failure_of(error)
    return [refused[i].outcome() if i in refused else each for i, each in enumerate(outcomes)]


def _imitated(case: Case, environment: Environment) -> Outcome:
    """For a case that cannot be packed. Its arrays are real, and each call is simulated."""
    compiler = compilers.screening(environment)
    return judge(case, [Imitation(compiler).observe(side, environment) for side in case.sides])
