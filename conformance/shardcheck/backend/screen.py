"""Screens cases without generating code: XLA partitions them, and NumPy runs what it made."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax

from shardcheck import simulation
from shardcheck.backend import compat, execute
from shardcheck.lowering.source import needs_x64
from shardcheck_oracles.case import Case, Partitioner
from shardcheck_oracles.infer import Types, case_types
from shardcheck_oracles.outcome import Failure, Outcome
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


def _stopped_early(lowered: Any) -> str:
    modules: list[bytes] = []

    def keep(proto: bytes) -> None:
        modules.append(proto)
        raise _PartitionedError

    with compat.transforming_modules(keep, "shardcheck-screen"):
        try:
            lowered.compile(_OPTIONS)
        except jax.errors.JaxRuntimeError:
            if not modules:
                raise
    return compat.hlo_text(modules[0])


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
    with jax.set_mesh(namespaces[0]["mesh"]), compat.embedding_constants():
        jitted = jax.jit(packed, out_shardings=outputs, keep_unused=True)
        return _stopped_early(jitted.lower(*arguments))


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
