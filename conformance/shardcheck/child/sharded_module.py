"""Shows a case as the partitioner gets it, or as each pass leaves it."""

import contextlib
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import jax

from shardcheck.child import absent, compat, compilers, execute, runtime
from shardcheck.child.compilers import Compile
from shardcheck.child.imitation import lowered_for
from shardcheck.hlo.dumps import LOWERED, Dump
from shardcheck_oracles.case import Case
from shardcheck_oracles.compiling import PARTITIONER, OptionValue
from shardcheck_oracles.outcome import RAISED_IN
from shardcheck_oracles.run import Environment


def partitioner_inputs(case: Case, environment: Environment) -> list[str]:
    """A module for each compiled call. Only an eager case is run."""
    compiler = compilers.screening(environment)
    with tempfile.TemporaryDirectory() as folder:
        dumping: dict[str, OptionValue] = {
            "xla_dump_to": folder,
            "xla_dump_hlo_as_text": True,
            "xla_dump_hlo_pass_re": PARTITIONER,
            "xla_dump_disable_metadata": True,
        }

        def dump(compile_: Compile, options: Any) -> None:
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                if environment.can_screen:
                    compiler.module(lambda settings: compile_({**settings, **dumping}), options)
                else:
                    compile_(options | dumping)

        def jit_call(
            function: Any, args: Any, shardings: Any, log: Any, options: Any, donate: Any = ()
        ) -> list[Any]:
            lowered, types = lowered_for(compiler, function, args, shardings)
            dump(lowered.compile, options)
            return absent.zeros_on(types, shardings)

        def module_call(mesh: Any, text: str, args: Any, log: Any, options: Any) -> list[Any]:
            dump(partial(absent.compile_text, compiler.devices, mesh, text, args, log), options)
            return []

        def eager_call(function: Any, args: Any, shardings: Any) -> Any:
            """Under `jit`, other shardings would propagate, and unused steps would be dropped."""
            with compat.compiling_with(dumping):
                return runtime.eager_call(function, args, shardings)

        calls = {"jit_call": jit_call, "module_call": module_call, "eager_call": eager_call}
        for side in case.sides:
            execute.run_side(side, environment, False, (), **calls)
        return [
            path.read_text() for path in sorted(Path(folder).glob(f"*.before_{PARTITIONER}.txt"))
        ]


def dump_each_pass(case: Case, environment: Environment, folder: str) -> None:
    """Compiles in full. The folder is the parent's, so it outlives an abort."""
    target = environment.target
    compiler = compilers.TargetCompiler(target) if target else compilers.CpuScreen()
    # With this pattern, XLA also dumps after the passes that change nothing.
    dumping = Dump(folder).options() | {"xla_dump_hlo_pass_re": ".+"}

    def jit_call(
        function: Any, args: Any, shardings: Any, log: Any, options: Any, donate: Any = ()
    ) -> list[Any]:
        lowered, types = lowered_for(compiler, function, args, shardings, donate)
        Path(folder, LOWERED).touch()
        lowered.compile(options | dumping)
        return absent.zeros_on(types, shardings)

    def module_call(mesh: Any, text: str, args: Any, log: Any, options: Any) -> list[Any]:
        Path(folder, LOWERED).touch()
        absent.compile_text(compiler.devices, mesh, text, args, log, options | dumping)
        return []

    seen = execute.run_side(case, environment, False, jit_call=jit_call, module_call=module_call)
    # An op that failed on explicit axes was tried again on others, and so got further.
    if seen.failure and RAISED_IN.match(seen.failure.message):
        Path(folder, LOWERED).unlink(missing_ok=True)
