"""Screens cases without generating code: XLA partitions them, and NumPy runs what it made."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from msgspec.structs import replace

from shardcheck import simulation
from shardcheck.backend import compat, execute, runtime
from shardcheck.lowering.source import needs_x64
from shardcheck_oracles.case import Case, Partitioner
from shardcheck_oracles.infer import Types, case_types
from shardcheck_oracles.judge import judge
from shardcheck_oracles.outcome import (
    Buffers,
    Communication,
    Failure,
    Observation,
    Outcome,
    Witness,
)
from shardcheck_oracles.run import Environment
from shardcheck_oracles.tensor import NUMPY

# These prepare a module for CPU's code generator, which a screen never reaches.
_SKIPPED_PASSES = (
    "select_and_scatter_expander", "scatter_expander", "embedded_scatter_expansion",
    "post_scatter_expansion_simplification", "tree_reduction_rewriter",
    "layout-assignment", "shape-canonicalizer", "hlo normalization", "reshape-decomposer",
    "dot-library-passes", "fusion", "fusion-wrapper", "simplification after layout assignment",
    "cpu-parallel-task-assigner", "copy-insertion",
)  # fmt: skip
_OPTIONS = {"xla_disable_hlo_passes": ",".join(_SKIPPED_PASSES)}


class _PartitionedError(Exception):
    """Ends a compilation."""


def _stopped_early(compile_: Callable[[], object]) -> str:
    modules: list[bytes] = []

    def keep(proto: bytes) -> None:
        modules.append(proto)
        raise _PartitionedError

    with compat.transforming_modules(keep, "shardcheck-screen"):
        try:
            compile_()
        except jax.errors.JaxRuntimeError:
            if not modules:
                raise
    return compat.hlo_text(modules[0])


def _partitioned(function: Any, arguments: Any, shardings: Any, mesh: Any) -> tuple[Any, str]:
    """The types of a function's results, and its partitioned module."""
    with jax.set_mesh(mesh), compat.embedding_constants(), compat.without_tracebacks():
        traced = jax.jit(function, out_shardings=shardings, keep_unused=True).trace(*arguments)
        return traced.jaxpr.out_avals, _stopped_early(lambda: traced.lower().compile(_OPTIONS))


def _partitioned_text(
    cases: Sequence[Case], types: Sequence[Types], refused: dict[int, Failure]
) -> str:
    """A case that cannot be traced goes into `refused`, and gives zeros in the module."""
    namespaces = list(map(execute.load, cases, types))

    def traced(index: int, arguments: Any) -> Any:
        try:
            with jax.named_scope(f"{simulation.SCOPE}{index}"):
                return namespaces[index]["program"](*arguments)
        except Exception as error:
            refused[index] = execute.failure_of(error)
            results = (types[index][value] for value in cases[index].program.returns)
            return tuple(jax.lax.full(each.shape, 0, NUMPY[each.dtype]) for each in results)

    def packed(*groups: Any) -> Any:
        return list(itertools.starmap(traced, enumerate(groups)))

    arguments = list(map(execute.abstract_arguments, cases, namespaces))
    outputs = [tuple(namespace["out_shardings"]) for namespace in namespaces]
    return _partitioned(packed, arguments, outputs, namespaces[0]["mesh"])[1]


def screen(cases: Sequence[Case], partitioner: Partitioner) -> list[Outcome] | Failure:
    """The cases share a mesh, and are compiled as one. A failure may be any one's."""
    types = [case_types(case) for case in cases]
    execute.configure(partitioner, x64=any(map(needs_x64, types)))
    refused: dict[int, Failure] = {}
    try:
        text = _partitioned_text(cases, types, refused)
    except Exception as error:
        return (
            next(iter(refused.values()))
            if len(cases) == len(refused)
            else execute.failure_of(error)
        )
    outcomes = simulation.judged(cases, text, partitioner)
    return [refused[i].outcome() if i in refused else each for i, each in enumerate(outcomes)]


class _Imitation:
    """Stands in for the calls of `runtime` that run compiled code, for one side of a case."""

    def __init__(self) -> None:
        self.collectives: list[Communication] = []
        self.modules = 0

    def _simulated(self, text: str, args: Iterable[Any], mesh: Any) -> simulation.Simulated:
        order = _indices(mesh)
        held = [[each[device] for device in order] for each in map(compat.buffers, args)]
        ran = simulation.simulate(text, mesh.size, held)
        self.collectives += ran.collectives(ran.program.returns)
        self.modules += 1
        return ran

    def jit_call(
        self, function: Any, args: Any, shardings: Any, log: runtime.Log, donate: Any = ()
    ) -> list[Any]:
        types, text = _partitioned(function, args, tuple(shardings), shardings[0].mesh)
        ran = self._simulated(text, args, shardings[0].mesh)
        results = zip(ran.program.returns, types, shardings, strict=True)
        return [
            compat.assemble(type_.shape, sharding, ran.buffers(value, len(type_.shape)))
            for value, type_, sharding in results
        ]

    def module_call(self, mesh: Any, text: str, args: Any, log: runtime.Log) -> list[Buffers]:
        partitioned = _stopped_early(lambda: runtime.compile_module(mesh, text, _OPTIONS.items()))
        ran, order = self._simulated(partitioned, args, mesh), _indices(mesh)
        return [dict(zip(order, ran.buffers(value), strict=True)) for value in ran.program.returns]

    def observe(self, side: Case, environment: Environment) -> Observation:
        seen = execute.observe(
            side, environment, jit_call=self.jit_call, module_call=self.module_call
        )
        partitioner = execute.partitioner_of(side, environment)
        return replace(seen, witness=Witness(partitioner, tuple(self.collectives), self.modules))


def _indices(mesh: Any) -> list[int]:
    index = {device: i for i, device in enumerate(jax.devices())}
    return [index[device] for device in mesh.devices.flat]


def imitate(case: Case, environment: Environment) -> list[Outcome]:
    """Screens a case that cannot be packed. Its arrays are real, and each call is simulated."""
    sides = [_Imitation().observe(replace(side, law=None), environment) for side in case.sides]
    return [judge(case, sides)]
