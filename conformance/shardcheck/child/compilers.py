"""The compilers whose output the simulator runs: CPU's, stopped early, and a target's."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple, Protocol

import jax

from shardcheck.child import absent, compat
from shardcheck.hlo.dumps import Dump, Stage
from shardcheck.platforms import gpus
from shardcheck_oracles.compiling import OptionValue, without_passes
from shardcheck_oracles.run import Environment

Settings = Mapping[str, OptionValue]
Compile = Callable[[Settings], Any]
"""Compiles one lowered program with these options."""

# These prepare a module for CPU's code generator, which a screen never reaches.
_SKIPPED_ON_CPU = (
    "select_and_scatter_expander", "scatter_expander", "embedded_scatter_expansion",
    "post_scatter_expansion_simplification", "tree_reduction_rewriter",
    "layout-assignment", "shape-canonicalizer", "hlo normalization", "reshape-decomposer",
    "dot-library-passes", "fusion", "fusion-wrapper", "simplification after layout assignment",
    "cpu-parallel-task-assigner", "copy-insertion",
)  # fmt: skip
# These choose and tune a GPU's kernels, and take most of the time that is left.
_SKIPPED_ON_GPU = (
    "priority-fusion", "multi_output_fusion", "multi-phase-fusion", "autotuner", "config-assigner",
    "triton-gemm-rewriter", "triton-softmax-rewriter", "cudnn-fused-convolution-rewriter",
    "conv-fusion-rewriter", "fusion-dispatch-pipeline", "remat-pipeline",
)  # fmt: skip


class Module(NamedTuple):
    text: str
    passes: tuple[str, ...] = ()
    """The collective passes that changed it."""
    stages: Sequence[Stage] = ()
    """Its earlier forms, from the partitioner's output on."""
    executable: Any = None


class Compiler(Protocol):
    @property
    def devices(self) -> Sequence[Any]:
        """One for each of this process's CPU devices, which hold the data."""

    def module(self, compile_: Compile, options: Settings) -> Module: ...


class _PartitionedError(Exception):
    """Ends a compilation."""


class CpuScreen:
    @property
    def devices(self) -> Sequence[Any]:
        return list(jax.devices())

    def module(self, compile_: Compile, options: Settings) -> Module:
        modules: list[bytes] = []

        def keep(proto: bytes) -> None:
            modules.append(proto)
            raise _PartitionedError

        with compat.transforming_modules(keep, "shardcheck-screen"):
            try:
                compile_(without_passes(options, _SKIPPED_ON_CPU))
            except jax.errors.JaxRuntimeError:
                if not modules:
                    raise
        return Module(compat.hlo_text(modules[0]))


@cache
def target_devices(target: str) -> list[Any]:
    count = jax.device_count()
    return absent.absent_gpus(gpus.TARGETS[target].config(), gpus.topology(count))[:count]


class TargetCompiler(NamedTuple):
    target: str
    in_full: bool = False
    """Otherwise it stops before code generation."""
    each_pass: bool = False
    skipped: Sequence[str] = ()

    @property
    def devices(self) -> Sequence[Any]:
        return target_devices(self.target)

    def module(self, compile_: Compile, options: Settings) -> Module:
        with tempfile.TemporaryDirectory() as folder:
            dump, executable = Dump(folder), None
            options = {**options, **dump.options(each_pass=self.each_pass)}
            if self.skipped:
                options = without_passes(options, self.skipped)
            try:
                executable = compile_(options if self.in_full else options | dump.stopping_early())
            except jax.errors.JaxRuntimeError:
                if self.in_full or dump.final() is None:
                    raise
            text = dump.final()
            assert text, "the compiler wrote no module"
            stages = dump.stages() if self.each_pass else dump.partitioned()
            return Module(text, dump.changing_passes(), stages, executable)


def screening(environment: Environment) -> Compiler:
    target = environment.target
    return TargetCompiler(target, skipped=_SKIPPED_ON_GPU) if target else CpuScreen()
