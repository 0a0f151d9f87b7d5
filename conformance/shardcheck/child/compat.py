"""Every difference between the supported JAX versions. Features are probed, never versions.

Functions that a case needs are copied into its `repro.py`, so they import only JAX and NumPy.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P


def dimensions(spec: Any) -> tuple[Any, ...]:
    """Some versions will not iterate over a spec that has unreduced axes."""
    return tuple(getattr(spec, "partitions", spec))


def call(jitted: Any, compiled: Any, args: Any) -> Any:
    """Some versions check the layout of 4-bit arguments wrongly, but only ahead of time."""
    packed = any("int4" in arg.dtype.name for arg in args)
    return (jitted if packed else compiled)(*args)


def assemble(shape: tuple[int, ...], sharding: Any, parts: list[Any]) -> Any:
    """Makes an array of each device's buffer, given in the mesh's order."""
    from jax._src import array

    mesh, spec = sharding.mesh, sharding.spec
    pending = [name for name in mesh.axis_names if name in spec.unreduced]
    if pending and hasattr(array, "UnreducedArray"):
        # Here an unreduced array wraps a stack of its addends, and has no public constructor.
        stack = assemble(
            (*(mesh.shape[name] for name in pending), *shape),
            NamedSharding(mesh, P(*pending, *dimensions(spec))),
            [part.reshape((1,) * len(pending) + part.shape) for part in parts],
        )
        abstract = NamedSharding(mesh.abstract_mesh, spec)
        return array.UnreducedArray(
            jax.core.ShapedArray(shape, stack.dtype, sharding=abstract), stack
        )
    return from_parts(shape, sharding, parts)


def from_parts(shape: tuple[int, ...], sharding: Any, parts: list[Any]) -> Any:
    pairs = zip(parts, sharding.mesh.devices.flat, strict=True)
    placed = [jax.device_put(part, d) for part, d in pairs if d in sharding.addressable_devices]
    return jax.make_array_from_single_device_arrays(shape, sharding, placed)


def buffers(array: Any) -> dict[int, Any]:
    """What each local device holds, by its index in `jax.devices()`."""
    # Reading the shards of a wrapped unreduced array would compile a reshape for each device.
    stored = getattr(array, "_lo_val", array)
    first = (0,) * (stored.ndim - array.ndim)
    index = {device: i for i, device in enumerate(jax.devices())}
    return {index[s.device]: np.array(s.data)[(*first, ...)] for s in stored.addressable_shards}


def all_gather_to(x: Any, axes: tuple[str, ...], axis: int, tiled: bool, to: str) -> Any:
    if not hasattr(lax, "all_gather_invariant") or hasattr(lax, "pcast"):
        return lax.all_gather(x, axes, axis=axis, tiled=tiled, to=to)
    if to == "reduced":
        raise NotImplementedError("this JAX has no all_gather(to='reduced')")
    return lax.all_gather_invariant(x, axes, axis=axis, tiled=tiled)


def as_unreduced(x: Any, axes: tuple[str, ...]) -> Any:
    if not hasattr(lax, "pcast"):
        raise NotImplementedError("this JAX has no unreduced values in shard_map")
    return lax.pcast(x, axes, to="unreduced")


def varying(x: Any) -> Any:
    """Marks a value as differing along every manual axis."""
    type_ = jax.typeof(x)
    known = type_.manual_axis_type.varying if hasattr(type_, "manual_axis_type") else type_.vma
    axes = tuple(a for a in jax.sharding.get_abstract_mesh().manual_axes if a not in known)
    return lax.pcast(x, axes, to="varying") if hasattr(lax, "pcast") else lax.pvary(x, axes)


def lowers_with_shardy() -> bool:
    """In some versions the flag that selects GSPMD is accepted and ignored."""
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("x",))
    operand = jax.ShapeDtypeStruct((mesh.size,), np.float32, sharding=NamedSharding(mesh, P("x")))
    return "sdy.mesh" in jax.jit(lambda x: x).lower(operand).as_text()


def uses_shardy() -> bool:
    """A JAX that has dropped GSPMD has no such setting."""
    return bool(jax.config.values.get("jax_use_shardy_partitioner", True))


def use_shardy(wanted: bool) -> None:
    if uses_shardy() != wanted and "jax_use_shardy_partitioner" in jax.config.values:
        jax.config.update("jax_use_shardy_partitioner", wanted)


def verify_on_one_thread() -> None:
    """MLIR's threads can deadlock with Python's lock while they report an invalid module."""
    from jax._src.interpreters import mlir

    if context_class := getattr(mlir, "JaxIrContext", None):
        context_class.set_thread_pool = lambda context, _: context.enable_multithreading(False)


def errors_of_platforms() -> dict[str, str]:
    """Why each platform that JAX tried did not start."""
    from jax._src import xla_bridge

    return dict(getattr(xla_bridge, "_backend_errors", {}))


def load_plugins() -> None:
    """Loads their libraries, which takes a second, and starts none of them."""
    from jax._src import xla_bridge

    xla_bridge._discover_and_register_pjrt_plugins()


@contextlib.contextmanager
def on_cpu_alone(devices: int) -> Iterator[None]:
    """Keeps JAX off the accelerators, and leaves it as it was: with no backend started."""
    from jax._src import xla_bridge
    from jax.extend.backend import clear_backends

    if xla_bridge.backends_are_initialized():
        yield
        return
    wanted = {"jax_platforms": "cpu", "jax_num_cpu_devices": devices}
    before = {name: jax.config.values[name] for name in wanted}
    for name, value in wanted.items():
        jax.config.update(name, value)
    try:
        yield
    finally:
        clear_backends()
        for name, value in before.items():
            jax.config.update(name, value)


@contextlib.contextmanager
def under_abstract_mesh(mesh: Any) -> Iterator[None]:
    """In place of whatever mesh is in context. Early versions cannot unset that one."""
    from jax._src import mesh as meshes

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(ValueError):
            stack.enter_context(jax.set_mesh(None))
        stack.enter_context(meshes.use_abstract_mesh(mesh or meshes.empty_abstract_mesh))
        yield


def inner_jaxprs(jaxpr: Any) -> Iterator[Any]:
    from jax._src import core

    yield from core.subjaxprs(jaxpr)


def can_transform_modules() -> bool:
    try:
        import jax.extend.xla
    except ImportError:
        return False
    return hasattr(jax.extend.xla, "register_hlo_module_transformation")


@contextlib.contextmanager
def transforming_modules(callback: Callable[[bytes], bytes | None], name: str) -> Iterator[None]:
    """Hands each partitioned module to `callback`, as a proto, before code is generated for it."""
    import jax.extend.xla

    jax.extend.xla.register_hlo_module_transformation(callback, name=name)
    try:
        yield
    finally:
        jax.extend.xla.clear_hlo_module_transformation(name)


@contextlib.contextmanager
def compiling_with(options: Mapping[str, Any]) -> Iterator[None]:
    """Eager ops take no compiler options. Within this, each is compiled anew with these."""
    from jax._src import compiler

    plain = compiler.get_compile_options

    def with_options(*args: Any, env_options_overrides: Any = None, **named: Any) -> Any:
        overrides = {**(env_options_overrides or {}), **options}
        return plain(*args, env_options_overrides=overrides, **named)

    jax.clear_caches()
    compiler.get_compile_options = with_options
    try:
        yield
    finally:
        compiler.get_compile_options = plain


def embedding_constants() -> contextlib.AbstractContextManager[Any]:
    """Keeps constants in the module. Recent versions pass large ones as hidden arguments."""
    from jax._src import config

    limit = getattr(config, "embedded_constants_max_bytes", None)
    return limit(1 << 30) if limit is not None else contextlib.nullcontext()


def module_text(module: Any, with_metadata: bool = False) -> str:
    from jax._src.lib import xla_client

    options = getattr(xla_client, "hlo", xla_client._xla).HloPrintOptions.short_parsable()
    options.print_large_constants, options.print_metadata = True, with_metadata
    options.print_control_dependencies = True  # They order the writes to a reused buffer.
    return str(module.to_string(options))


def parse_hlo(text: str) -> Any:
    from jax._src.lib import xla_client

    return getattr(xla_client, "hlo", xla_client._xla).hlo_module_from_text(text)


def from_bytecode(data: bytes) -> str:
    """`jax.export` writes the versioned dialect, which is turned back into StableHLO."""
    from jax.extend.mlir import deserialize_portable_artifact
    from jaxlib.mlir import ir

    module = ir.Module.parse(data)
    if "vhlo." in str(module):
        module = deserialize_portable_artifact(data)
    return (
        module if isinstance(module, str) else str(module.operation.get_asm(enable_debug_info=True))
    )


def mlir_to_hlo(text: str) -> Any:
    from jax._src.lib import _jax

    return _jax.mlir.mlir_module_to_xla_computation(text, False, False).get_hlo_module()


def attribute_names(attributes: Any) -> list[str]:
    return [attributes[index].name for index in range(len(attributes))]


def plain_locations() -> contextlib.AbstractContextManager[Any]:
    """Gives each op the user's own line as its location, in place of a whole traceback."""
    from jax._src import config

    setting: contextlib.AbstractContextManager[Any] = config.include_full_tracebacks_in_locations(
        False
    )
    return setting


@contextlib.contextmanager
def without_tracebacks() -> Iterator[None]:
    """Ops keep their names, and lose the Python frames that made them."""
    limit = jax.config.jax_traceback_in_locations_limit
    jax.config.update("jax_traceback_in_locations_limit", 0)
    try:
        yield
    finally:
        jax.config.update("jax_traceback_in_locations_limit", limit)


def hlo_text(proto: bytes) -> str:
    from jaxlib import _hlo

    return module_text(_hlo.HloModule.from_serialized_hlo_module_proto(proto))


def keep_gloo_on_loopback() -> None:
    """Gloo would otherwise listen on the address that this machine's name resolves to."""
    from jax._src.lib import _jax

    _jax.make_gloo_tcp_collectives = partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
