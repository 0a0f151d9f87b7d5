"""What lowered cases call. Each function that a case needs is copied into its `repro.py`.

Slices come from JAX's own index maps, never from the oracle, or a fault could cancel itself.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import checkify
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from shardcheck.child.compat import assemble, buffers, call, dimensions, from_parts

Log = list[tuple[Any, Any]]
"""Collects the input and the executable of each compilation."""


def make_mesh(sizes: dict[str, int], explicit: Sequence[str], devices: Sequence[int]) -> Any:
    grid = np.array([jax.devices()[index] for index in devices]).reshape(tuple(sizes.values()))
    kinds = tuple(AxisType.Explicit if name in explicit else AxisType.Auto for name in sizes)
    return jax.sharding.Mesh(grid, tuple(sizes), axis_types=kinds)


def parts_of(value: Any, sharding: Any) -> list[Any]:
    """Each device's part, in the mesh's order. An unreduced value comes as stacked addends."""
    mesh, spec = sharding.mesh, sharding.spec
    pending = tuple(name for name in mesh.axis_names if name in spec.unreduced)
    if pending:
        stacked = NamedSharding(mesh, P(pending, *dimensions(spec)))
        return [part[0, ...] for part in parts_of(value, stacked)]
    windows = sharding.devices_indices_map(value.shape)
    return [value[(*windows[device], ...)] for device in mesh.devices.flat]


def put_addends(stack: Any, sharding: Any) -> Any:
    return assemble(stack.shape[1:], sharding, parts_of(stack, sharding))


def put(value: Any, sharding: Any, how: str = "device_put") -> Any:
    if how == "shards":
        return from_parts(value.shape, sharding, parts_of(value, sharding))
    if how == "callback" or not sharding.is_fully_addressable:
        return jax.make_array_from_callback(value.shape, sharding, lambda i: value[(*i, ...)])
    return jax.device_put(value, sharding)


def jit_call(
    function: Any, args: Any, shardings: Any, log: Log, options: Any, donate: Any = ()
) -> Any:
    with jax.set_mesh(shardings[0].mesh):
        jitted = jax.jit(
            function,
            out_shardings=tuple(shardings),
            donate_argnums=donate,
            compiler_options=options,
        )
        lowered = jitted.lower(*args)
        log.append((lowered, None))
        compiled = lowered.compile()
        log[-1] = (lowered, compiled.runtime_executable())
        return call(jitted, compiled, args)


def all_buffers(arrays: Sequence[Any]) -> list[dict[int, Any]]:
    return [buffers(array) for array in arrays]


def eager_call(function: Any, args: Any, shardings: Any) -> Any:
    with jax.set_mesh(shardings[0].mesh):
        return list(map(jax.device_put, function(*args), shardings, strict=True))


def typed(name: str, op: Any, operands: Any, specs: Any, retried: list[Any]) -> Any:
    """Applies an op on explicit axes. Where JAX has no rule for it, the compiler decides."""
    try:
        return op(*operands)
    except Exception as refusal:
        retried.append((name, refusal, {jax.typeof(x).sharding.spec for x in operands}))
    explicit = jax.sharding.get_abstract_mesh().explicit_axes

    def same_structure(*args: Any) -> Any:
        results = op(*args)
        return tuple(results) if isinstance(results, list) else results

    def summed(x: Any) -> Any:
        """Automatic axes take no unreduced value."""
        spec = jax.typeof(x).sharding.spec
        return with_spec(x, P(*dimensions(spec))) if spec.unreduced else x

    operands = map(summed, operands)
    return jax.sharding.auto_axes(same_structure, axes=explicit, out_sharding=specs)(*operands)


def while_explicit(spec: Any) -> dict[str, Any]:
    """Older versions of some functions have no such argument."""
    return {"out_sharding": spec} if jax.sharding.get_abstract_mesh().explicit_axes else {}


def sharded_as(spec: Any, x: Any) -> Any:
    found = [*dimensions(jax.typeof(x).sharding.spec), *[None] * x.ndim][: x.ndim]
    if P(*found) != spec:
        raise AssertionError(f"out_sharding is ignored: found {P(*found)}, wanted {spec}")
    return x


def with_spec(x: Any, spec: Any) -> Any:
    return x if jax.typeof(x).sharding.spec == spec else jax.sharding.reshard(x, spec)


def like(x: Any, model: Any) -> Any:
    """Gives `x` the explicit sharding of `model`, as carries and tangents need."""
    return with_spec(x, jax.typeof(model).sharding.spec)


def with_custom_vjp(function: Any) -> Any:
    custom = jax.custom_vjp(function)
    custom.defvjp(
        lambda *args: (function(*args), args),
        lambda args, cotangent: jax.vjp(function, *args)[1](cotangent),
    )
    return custom


def with_saving_vjp(function: Any) -> Any:
    custom = jax.custom_vjp(function)
    custom.defvjp(
        lambda *args: jax.vjp(function, *args),
        lambda pullback, cotangent: pullback(cotangent),
        optimize_remat=True,
    )
    return custom


def with_custom_jvp(function: Any) -> Any:
    custom = jax.custom_jvp(function)
    custom.defjvp(lambda args, tangents: jax.jvp(function, args, tangents))
    return custom


def with_checks(function: Any) -> Any:
    def checked(*args: Any) -> Any:
        for x in args[:1]:
            checkify.check(jnp.all(x == x), "a user's own check")
        return function(*args)

    return checkify.checkify(checked, checkify.all_checks)


def gradient(function: Callable[[Any], Any], x: Any, cotangent: Any) -> Any:
    result, pullback = jax.vjp(function, x)
    spec = jax.typeof(result).sharding.spec
    if jax.sharding.get_abstract_mesh().explicit_axes:
        dual = P(*dimensions(spec), unreduced=spec.reduced, reduced=spec.unreduced)
        cotangent = jax.sharding.reshard(cotangent, dual)
    return pullback(cotangent)[0]


def transposed(function: Callable[[Any], Any], x: Any, cotangent: Any) -> Any:
    result, linear = jax.linearize(function, x)
    return jax.linear_transpose(linear, x)(like(cotangent, result))[0]


def weighted_sum(x: Any, weights: Any) -> Any:
    return jnp.sum(x * like(weights, x))


def contracted(x: Any, y: Any, dims: int) -> Any:
    x, y = (with_spec(each, P(*[None] * each.ndim)) for each in (x, y))
    return jnp.tensordot(x, y, dims, precision="highest")


def as_rbg(key: Any) -> Any:
    return jax.random.wrap_key_data(jnp.tile(jax.random.key_data(key), 2), impl="rbg")


def approx_top_k(x: Any, k: int, dim: int, largest: bool) -> tuple[Any, Any]:
    """The values, and whether each stands at its index, in order, and apart from the others."""
    search = lax.approx_max_k if largest else lax.approx_min_k
    values, indices = search(x, k, reduction_dimension=dim)
    ranks = jnp.moveaxis(indices, dim, -1)
    alone = jnp.moveaxis((ranks[..., None] == ranks[..., None, :]).sum(-1) == 1, -1, dim)
    in_order = values == (lax.cummin if largest else lax.cummax)(values, dim)
    return values, (jnp.take_along_axis(x, indices, dim) == values) & in_order & alone


def call_module(text: str, results: Sequence[tuple[Any, Any]], *operands: Any) -> Any:
    """Calls a StableHLO module from within a JAX function."""
    from jax.extend.core import Primitive
    from jax.interpreters import mlir
    from jaxlib.mlir import ir
    from jaxlib.mlir.dialects import func

    def lowering(context: Any, *arguments: Any) -> Any:
        into, module = context.module_context, ir.Module.parse(text)
        types = ir.SymbolTable(module.operation)["main"].type.results
        name = mlir.merge_mlir_modules(into.module, "imported", module, into.symbol_table)
        return func.CallOp(types, ir.FlatSymbolRefAttr.get(name), arguments).results

    primitive = Primitive("imported")
    primitive.multiple_results = True
    primitive.def_abstract_eval(lambda *_: [jax.core.ShapedArray(*each) for each in results])
    mlir.register_lowering(primitive, lowering)
    return primitive.bind(*operands)


def shardy_passes(text: str, passes: str) -> str:
    """Runs passes of the Shardy that is inside jaxlib."""
    from jax.interpreters.mlir import make_ir_context
    from jaxlib.mlir import ir, passmanager

    with make_ir_context():
        module = ir.Module.parse(text)
        passmanager.PassManager.parse(f"builtin.module({passes})").run(module.operation)
        return str(module)


def localizing_passes() -> str:
    """The last pass needs idle permutes removed. Other patterns would fold a law's sides."""
    pattern = "mlir::sdy::(anonymous namespace)::CollectivePermuteNoopPattern"
    return (
        f"func.func(sdy-reshard-to-collectives),canonicalize{{enable-patterns='{pattern}'}},"
        "sdy-convert-global-to-local"
    )


def module_settings(mesh: Any, overrides: Any) -> tuple[Any, Any]:
    """The devices and the options that a client compiles a module with."""
    from jax.extend.backend import get_compile_options
    from jaxlib.xla_client import DeviceList

    devices = tuple(mesh.devices.flat)
    options = get_compile_options(1, len(devices), np.array([[device.id for device in devices]]))
    options.executable_build_options.use_spmd_partitioning = True
    options.executable_build_options.use_shardy_partitioner = True
    options.env_option_overrides = list(overrides.items())
    return DeviceList(devices), options


def compile_module(mesh: Any, text: str, overrides: Any) -> Any:
    with jax.set_mesh(mesh):
        return mesh.devices.flat[0].client.compile_and_load(text, *module_settings(mesh, overrides))


def module_call(mesh: Any, text: str, args: Any, log: Log, options: Any) -> list[dict[int, Any]]:
    log.append((text, None))
    executable = compile_module(mesh, text, options)
    log[-1] = (text, executable)
    outputs = executable.execute_sharded(list(args)).disassemble_into_single_device_arrays()
    index = {device: i for i, device in enumerate(jax.devices())}
    return [{index[part.device]: np.array(part) for part in parts} for parts in outputs]


def localized(text: str, wrapper: str) -> str:
    """Has Shardy turn its collectives into each device's program, which `wrapper` then calls."""
    local = shardy_passes(text, localizing_passes())
    body = local[local.index("  func.func") : local.rindex("}")]
    bare = re.sub(r" \{sdy\.sharding = [^\n]*?>\}", "", body)
    return wrapper + bare.replace("func.func @main", "func.func private @local")


def stacked_parts(value: Any, sharding: Any) -> Any:
    rows = NamedSharding(sharding.mesh, P(sharding.mesh.axis_names))
    return put(np.stack(parts_of(value, sharding)), rows)


def unstacked(outputs: Sequence[dict[int, Any]]) -> list[dict[int, Any]]:
    return [{device: part[0, ...] for device, part in output.items()} for output in outputs]
