"""A target's answers to the calls that `execute` answers for a real backend."""

from shardcheck.child import execute
from shardcheck.child.compilers import TargetCompiler
from shardcheck.child.failures import failure_of
from shardcheck.child.imitation import Imitation, lowered_for
from shardcheck.hlo import witness
from shardcheck.lowering.source import needs_x64
from shardcheck.simulation.limits import LACKING, can_screen
from shardcheck_oracles.case import Case
from shardcheck_oracles.infer import program_types
from shardcheck_oracles.judge import is_bitwise
from shardcheck_oracles.outcome import Failure, Observation, Witness
from shardcheck_oracles.run import Environment


def _compiler(environment: Environment) -> TargetCompiler:
    assert environment.target
    return TargetCompiler(environment.target, in_full=True)


def observe(case: Case, environment: Environment, with_texts: bool = False) -> Observation:
    if is_bitwise(case):
        return Observation(failure=Failure("unsupported", "a plain transfer compiles nothing"))
    if not can_screen(case):
        return Observation(failure=Failure("inconclusive", f"{LACKING}: what only devices can run"))
    return Imitation(_compiler(environment)).observe(case, environment, with_texts)


def plan(case: Case, environment: Environment) -> Observation:
    types = program_types(case, limited=False)
    partitioner = execute.partitioner_of(case, environment)
    execute.configure(partitioner, x64=needs_x64(types))
    compiler = _compiler(environment)
    try:
        namespace = execute.load(case, types, environment.compiler_options)
        arguments = execute.abstract_arguments(case, namespace)
        lowered, _ = lowered_for(
            compiler, namespace["program"], arguments, namespace["out_shardings"]
        )
        module = compiler.module(lowered.compile, namespace["options"])
    except Exception as error:
        return Observation(failure=failure_of(error))
    collectives = tuple(witness.collectives(module.text, case.mesh.size))
    memory = execute.planned_memory(module.executable.runtime_executable())
    return Observation(witness=Witness(partitioner, collectives, 1, memory, module.passes))
