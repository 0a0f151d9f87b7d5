"""Runs one side of a case on the backend, and records what happened."""

import base64
import contextlib
import tempfile
import zlib
from typing import Any

import jax
from msgspec.structs import replace

from shardcheck.child import compat, failures, propagation, runtime
from shardcheck.child.failures import SOURCE_NAME, failure_of
from shardcheck.hlo import witness
from shardcheck.hlo.dumps import Dump
from shardcheck.lowering import shardy
from shardcheck.lowering.source import case_source, needs_x64
from shardcheck.platforms import kinds
from shardcheck_oracles import ops
from shardcheck_oracles.case import Case, Partitioner
from shardcheck_oracles.compiling import Options, is_storable
from shardcheck_oracles.infer import Types, case_types, program_types
from shardcheck_oracles.mesh import Mesh
from shardcheck_oracles.outcome import (
    Buffers,
    Communication,
    Failure,
    Observation,
    Retry,
    Witness,
    without_folders,
)
from shardcheck_oracles.rewrite import picked
from shardcheck_oracles.run import Environment
from shardcheck_oracles.tensor import NUMPY, Ints

_LONGEST_RETRY = 160
_MOST_PLANNED_BYTES = 1 << 26


def partitioner_of(case: Case, environment: Environment) -> Partitioner:
    if case.execution.startswith("shardy"):
        return "shardy"
    return case.partitioner or environment.partitioner


def load(case: Case, types: Types, given: Options = ()) -> dict[str, Any]:
    namespace = {
        **vars(compat),
        **vars(runtime),
        "base64": base64,
        "zlib": zlib,
    }
    exec(compile(case_source(case, types), SOURCE_NAME, "exec"), namespace)
    # Those that a case can hold are in it already.
    namespace["options"] |= {name: value for name, value in given if not is_storable(name, value)}
    return namespace


def configure(partitioner: Partitioner, *, x64: bool) -> None:
    compat.use_shardy(partitioner == "shardy")
    if jax.config.jax_enable_x64 != x64:
        jax.config.update("jax_enable_x64", x64)


def lacking(case: Case, types: Types, environment: Environment) -> str | None:
    """What the case needs and the backend does not have."""
    if case.devices_needed > environment.devices:
        return f"the case needs {case.devices_needed} devices"
    if (partitioner := partitioner_of(case, environment)) not in environment.partitioners:
        return f"this JAX has no {partitioner}"
    if dtypes := {type_.dtype for type_ in types.values()} - set(environment.dtypes):
        return f"the backend has no {min(dtypes)}"
    needed = shardy.needed_ops(case) if case.execution == "shardy_ops" else set()
    if missing := needed - set(environment.shardy_ops):
        return f"this jaxlib cannot lower Shardy's {min(missing)}"
    meshes = {sharding.mesh or case.mesh for sharding in case.shardings()}
    if environment.processes > 1 and any(mesh.size < environment.devices for mesh in meshes):
        return "on several processes, a mesh must have all the devices"
    return None


def _same(one: tuple[Buffers, ...], other: tuple[Buffers, ...]) -> bool:
    return all(
        a[device].tobytes() == b[device].tobytes()
        for a, b in zip(one, other, strict=True)
        for device in a
    )


def _compiled_text(executable: Any) -> str:
    try:
        return "\n".join(map(compat.module_text, executable.hlo_modules()))
    except jax.errors.JaxRuntimeError:  # A plugin need not show its programs.
        return ""


def planned_memory(executable: Any) -> int:
    try:
        plan = executable.get_compiled_memory_stats()
    except jax.errors.JaxRuntimeError:
        return 0
    held = plan.argument_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes
    return int(held + plan.temp_size_in_bytes)


def _witnessed(
    seen: Observation, log: runtime.Log, partitioner: Partitioner, mesh: Mesh
) -> Observation:
    executables = [executable for _, executable in log if executable]
    found: list[Communication] = []
    device_lists: set[Ints] = set()
    for text in map(_compiled_text, executables):
        found += witness.collectives(text, mesh.size)
        device_lists.update(
            picked(mesh.devices, group) for group in witness.groups(text, mesh.size)
        )
    memory = max(map(planned_memory, executables), default=0)
    ran = Witness(partitioner if log else None, tuple(found), len(executables), memory)
    return replace(seen, witness=ran, device_lists=frozenset(device_lists))


def _texts(log: runtime.Log) -> dict[str, str]:
    texts = {
        "stablehlo.mlir": [each if isinstance(each, str) else each.as_text() for each, _ in log],
        "partitioned.hlo": [_compiled_text(executable) for _, executable in log if executable],
    }
    return {name: "\n".join(parts) for name, parts in texts.items() if any(parts)}


class _LoweredError(Exception):
    pass


class _StoppingLog(list[tuple[Any, Any]]):
    def append(self, entry: tuple[Any, Any]) -> None:
        super().append(entry)
        raise _LoweredError


def lowered_texts(case: Case, environment: Environment) -> dict[str, str]:
    """The compiler's input alone, for a case that kills the compiler."""
    types, log = case_types(case), _StoppingLog()
    configure(partitioner_of(case, environment), x64=needs_x64(types))
    with contextlib.suppress(_LoweredError):
        load(case, types, environment.compiler_options)["run"](
            [given.content(case.mesh) for given in case.inputs], log
        )
    return _texts(log)


def abstract_arguments(case: Case, namespace: dict[str, Any]) -> list[Any]:
    return [
        jax.ShapeDtypeStruct(given.type.shape, NUMPY[given.type.dtype], sharding=sharding)
        for given, sharding in zip(case.inputs, namespace["in_shardings"], strict=True)
    ]


def plan(case: Case, environment: Environment) -> Observation:
    types, partitioner = program_types(case, limited=False), partitioner_of(case, environment)
    configure(partitioner, x64=needs_x64(types))
    try:
        namespace = load(case, types, environment.compiler_options)
        with jax.set_mesh(namespace["mesh"]):
            jitted = jax.jit(namespace["program"], out_shardings=tuple(namespace["out_shardings"]))
            lowered = jitted.lower(*abstract_arguments(case, namespace))
            log = [(lowered, lowered.compile(namespace["options"]).runtime_executable())]
    except Exception as error:
        return Observation(failure=failure_of(error))
    return _witnessed(Observation(), log, partitioner, case.mesh)


def observe(case: Case, environment: Environment, with_texts: bool = False) -> Observation:
    is_far = any(isinstance(step.op, ops.FarSlice) for step in case.program.walk())
    if is_far and plan(case, environment).witness.memory > _MOST_PLANNED_BYTES:
        return Observation(failure=Failure("inconclusive", "the compiler keeps the whole array"))
    if kinds.platform_of(environment).compiler != "gpu":
        return run_side(case, environment, with_texts)
    with tempfile.TemporaryDirectory() as folder:
        dump = Dump(folder)
        seen = run_side(case, environment, with_texts, tuple(dump.options().items()))
        return replace(seen, witness=replace(seen.witness, passes=dump.changing_passes()))


def run_side(
    case: Case, environment: Environment, with_texts: bool, dumping: Options = (), **stand_ins: Any
) -> Observation:
    """`stand_ins` take the place of functions of `runtime`."""
    types = case_types(case)
    if reason := lacking(case, types, environment):
        return Observation(failure=Failure("unsupported", reason))
    partitioner = partitioner_of(case, environment)
    configure(partitioner, x64=needs_x64(types))
    log: runtime.Log = []
    namespace: dict[str, Any] = {}
    try:
        namespace = load(case, types, environment.compiler_options)
        namespace.update(stand_ins)
        namespace["options"] = dict(dumping) | namespace["options"]
        inputs = [given.content(case.mesh) for given in case.inputs]
        runs = [tuple(namespace["run"](inputs, log))]
        for _ in range(case.repeats - 1):
            again = tuple(namespace["run"](inputs, []))
            if len(runs) == 1 and not _same(runs[0], again):
                runs.append(again)
        seen = Observation(
            tuple(runs), failure=failures.of_case(case, namespace.get("retried", ()))
        )
        if case.execution == "shardy_propagation":
            seen = replace(seen, propagated=propagation.propagated(namespace["module"]))
        elif case.suite == "propagation":
            seen = replace(seen, note=propagation.sideways_rule(case.topic))
    except Exception as error:
        seen = Observation(failure=failures.of_case(case, namespace.get("retried", ()), error))
    texts = _texts(log) if with_texts else {}
    seen = _witnessed(replace(seen, texts=texts), log, partitioner, case.mesh)
    return replace(seen, witness=replace(seen.witness, retries=_retries(case, namespace)))


def _retries(case: Case, namespace: dict[str, Any]) -> tuple[Retry, ...]:
    found = []
    for op, refusal, specs in namespace.get("retried", ()):
        if failures.of_case(case, [(op, refusal, specs)]):
            continue
        message = " ".join(f"{type(refusal).__name__}: {refusal}".split())
        found.append(Retry(op, without_folders(message)[:_LONGEST_RETRY]))
    return tuple(dict.fromkeys(found))
