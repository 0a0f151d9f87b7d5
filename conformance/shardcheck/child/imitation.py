"""Runs a case's usual source on CPU arrays, with the simulator in place of each compiled call."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import jax
from msgspec.structs import replace

from shardcheck.child import absent, compat, execute, runtime
from shardcheck.child.compilers import Compiler, Module
from shardcheck.simulation import limits, machine
from shardcheck_oracles.case import Case
from shardcheck_oracles.outcome import Buffers, Communication, Observation
from shardcheck_oracles.run import Environment


def lowered_for(
    compiler: Compiler, function: Any, args: Any, shardings: Any, donate: Any = ()
) -> Any:
    """The module takes exactly these arguments, so that the simulator can pass them."""
    with compat.embedding_constants(), compat.without_tracebacks():
        return absent.lowered_on(
            compiler.devices, function, args, shardings, keep_unused=True, donate_argnums=donate
        )


class Imitation:
    """Stands in for the calls of `runtime` that run compiled code, for one side of a case."""

    def __init__(self, compiler: Compiler) -> None:
        self.compiler = compiler
        self.collectives: list[Communication] = []
        self.modules: list[Module] = []

    def _simulated(self, module: Module, args: Iterable[Any], mesh: Any) -> machine.Simulated:
        self.modules.append(module)
        order = _indices(mesh)
        held = [[each[device] for device in order] for each in map(compat.buffers, args)]
        with limits.marked_in_log():
            ran = machine.simulate(module.text, mesh.size, held)
        self.collectives += ran.collectives(ran.program.returns)
        return ran

    def jit_call(
        self,
        function: Any,
        args: Any,
        shardings: Any,
        log: runtime.Log,
        options: Any,
        donate: Any = (),
    ) -> list[Any]:
        lowered, types = lowered_for(self.compiler, function, args, shardings, donate)
        log.append((lowered, None))
        module = self.compiler.module(lowered.compile, options)
        ran = self._simulated(module, args, shardings[0].mesh)
        results = zip(ran.program.returns, types, shardings, strict=True)
        return [
            _array(type_, sharding, ran.buffers(value, len(type_.shape)))
            for value, type_, sharding in results
        ]

    def module_call(
        self, mesh: Any, text: str, args: Any, log: runtime.Log, options: Any
    ) -> list[Buffers]:
        log.append((text, None))
        compile_ = partial(absent.compile_text, self.compiler.devices, mesh, text, args, log)
        module = self.compiler.module(compile_, options)
        ran, order = self._simulated(module, args, mesh), _indices(mesh)
        return [dict(zip(order, ran.buffers(value), strict=True)) for value in ran.program.returns]

    def observe(
        self, side: Case, environment: Environment, with_texts: bool = False
    ) -> Observation:
        seen = execute.run_side(
            replace(side, law=None, repeats=1),
            environment,
            with_texts,
            jit_call=self.jit_call,
            module_call=self.module_call,
            all_buffers=_all_buffers,
        )
        passes = tuple(dict.fromkeys(name for module in self.modules for name in module.passes))
        witness = replace(
            seen.witness,
            collectives=tuple(self.collectives),
            executables=len(self.modules),
            passes=passes,
        )
        texts = seen.texts
        if with_texts and self.modules:
            texts = texts | {"partitioned.hlo": "\n".join(module.text for module in self.modules)}
        return replace(seen, witness=witness, texts=texts)


class _Misshapen(dict[int, Any]):
    """Buffers that JAX would not make an array of. The judge says what is wrong with them."""


def _array(type_: Any, sharding: Any, parts: list[Any]) -> Any:
    if (parts[0].shape, parts[0].dtype) != (sharding.shard_shape(type_.shape), type_.dtype):
        return _Misshapen(zip(_indices(sharding.mesh), parts, strict=True))
    return compat.assemble(type_.shape, sharding, parts)


def _all_buffers(arrays: Iterable[Any]) -> list[Buffers]:
    return [dict(x) if isinstance(x, _Misshapen) else compat.buffers(x) for x in arrays]


def _indices(mesh: Any) -> list[int]:
    index = {device: i for i, device in enumerate(jax.devices())}
    return [index[device] for device in mesh.devices.flat]
