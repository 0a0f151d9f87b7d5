"""Screens cases without generating code: XLA partitions them, and NumPy runs what it made."""

from collections.abc import Sequence
from typing import Any

import jax

from shardcheck import simulation
from shardcheck.backend import compat, execute
from shardcheck.lowering.source import needs_x64
from shardcheck_oracles.case import Case, Partitioner
from shardcheck_oracles.infer import case_types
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


def _partitioned_text(lowered: Any) -> str:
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


def _lowered(cases: Sequence[Case], namespaces: Sequence[dict[str, Any]]) -> Any:
    def packed(*groups: Any) -> Any:
        return [each["program"](*group) for each, group in zip(namespaces, groups, strict=True)]

    arguments = [
        [
            jax.ShapeDtypeStruct(given.type.shape, NUMPY[given.type.dtype], sharding=sharding)
            for given, sharding in zip(case.inputs, namespace["in_shardings"], strict=True)
        ]
        for case, namespace in zip(cases, namespaces, strict=True)
    ]
    outputs = [tuple(namespace["out_shardings"]) for namespace in namespaces]
    with jax.set_mesh(namespaces[0]["mesh"]), compat.embedding_constants():
        return jax.jit(packed, out_shardings=outputs, keep_unused=True).lower(*arguments)


def screen(cases: Sequence[Case], partitioner: Partitioner) -> list[Outcome] | Failure:
    """The cases share a mesh, and are compiled as one. A failure may be any one's."""
    types = [case_types(case) for case in cases]
    execute.configure(partitioner, x64=any(map(needs_x64, types)))
    try:
        text = _partitioned_text(_lowered(cases, list(map(execute.load, cases, types))))
    except Exception as error:
        return execute.failure_of(error)
    return simulation.judged(cases, text, partitioner)
