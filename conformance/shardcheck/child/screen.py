"""Screens cases without generating code: XLA partitions them, and NumPy runs what it made."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import jax

from shardcheck.child import compat, compilers, execute, failures
from shardcheck.child.imitation import Imitation, lowered_for
from shardcheck.lowering.source import ends_source, needs_x64
from shardcheck.simulation import limits, machine
from shardcheck_oracles import ops
from shardcheck_oracles.case import Case
from shardcheck_oracles.compiling import Options
from shardcheck_oracles.infer import Types, case_types
from shardcheck_oracles.judge import judge
from shardcheck_oracles.outcome import Failure, Outcome, Witness
from shardcheck_oracles.run import Environment
from shardcheck_oracles.tensor import NUMPY


def _loaded(cases: Sequence[Case], types: Sequence[Types], given: Options) -> list[dict[str, Any]]:
    """Cases that differ only in their ends' shardings share a function, which JAX traces once."""
    keys = [(case.program, tuple(each.type for each in case.inputs)) for case in cases]
    counts, firsts, namespaces = Counter(keys), dict[object, dict[str, Any]](), []
    for key, case, its_types in zip(keys, cases, types, strict=True):
        if key not in firsts:
            firsts[key] = namespace = execute.load(case, its_types, given)
            if counts[key] > 1:
                namespace["program"] = jax.jit(namespace["program"])
        else:
            namespace = firsts[key].copy()
            exec(ends_source(case), namespace)
        namespaces.append(namespace)
    return namespaces


def _attempt(
    case: Case, namespace: dict[str, Any], trace_it: Callable[[], Any]
) -> tuple[Any, Failure | None]:
    try:
        return trace_it(), failures.of_case(case, namespace.get("retried", ()))
    except Exception as error:
        return None, failures.of_case(case, namespace.get("retried", ()), error)


def _packed_module(
    cases: Sequence[Case],
    types: Sequence[Types],
    environment: Environment,
    refused: dict[int, Failure],
) -> compilers.Module:
    """A case that cannot be traced goes into `refused`, and gives zeros in the module."""
    namespaces = _loaded(cases, types, environment.compiler_options)

    def traced(index: int, arguments: Any) -> Any:
        case, namespace = cases[index], namespaces[index]
        with jax.named_scope(f"{machine.SCOPE}{index}"):
            results, failure = _attempt(case, namespace, lambda: namespace["program"](*arguments))
        if failure is None:
            return results
        refused[index] = failure
        returned = (types[index][value] for value in case.program.returns)
        return tuple(jax.lax.full(each.shape, 0, NUMPY[each.dtype]) for each in returned)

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
        return failures.failure_of(error)
    return [refused[i].outcome() if i in refused else each for i, each in enumerate(outcomes)]


def _imitated(case: Case, environment: Environment) -> Outcome:
    """For a case that cannot be packed. Its arrays are real, and each call is simulated."""
    compiler = compilers.screening(environment)
    return judge(case, [Imitation(compiler).observe(side, environment) for side in case.sides])


def trace(cases: Sequence[Case], environment: Environment) -> list[Failure | None]:
    """What goes wrong in JAX's own rules. Nothing is compiled, so no case can be said to pass."""
    return [_traced(case, environment) for case in cases]


def _traced(case: Case, environment: Environment) -> Failure | None:
    types = case_types(case)
    execute.configure(execute.partitioner_of(case, environment), x64=needs_x64(types))
    namespace = execute.load(case, types)
    jitted, arguments = jax.jit(namespace["program"]), execute.abstract_arguments(case, namespace)
    # Some functions are traced only as they are lowered, and on explicit axes that can fail.
    calls_a_function = any(isinstance(step.op, ops.Library) for step in case.program.walk())
    stage = jitted.lower if calls_a_function and case.mesh.named("explicit") else jitted.trace
    with jax.set_mesh(namespace["mesh"]), compat.without_tracebacks():
        return _attempt(case, namespace, lambda: stage(*arguments))[1]
