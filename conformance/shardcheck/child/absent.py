"""Compiles for GPUs that are not there. `repro.py` gets copies of these functions too."""

from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from shardcheck.child.compat import assemble
from shardcheck.child.runtime import module_settings


def absent_gpus(config: str, topology: str) -> list[Any]:
    from jax.experimental import topologies

    found = topologies.get_topology_desc(platform="cuda", target_config=config, topology=topology)
    return list(found.devices)


def mesh_on(devices: Any, mesh: Any) -> Any:
    """The same mesh, with each CPU device replaced by the one of its number."""
    grid = np.array([devices[device.id] for device in mesh.devices.flat])
    return jax.sharding.Mesh(
        grid.reshape(mesh.devices.shape), mesh.axis_names, axis_types=mesh.axis_types
    )


def lowered_on(devices: Any, function: Any, args: Any, shardings: Any, **settings: Any) -> Any:
    """The lowered call, and the types of its results."""

    def moved(sharding: Any) -> Any:
        return NamedSharding(mesh_on(devices, sharding.mesh), sharding.spec)

    types = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=moved(x.sharding)) for x in args]
    outputs = tuple(map(moved, shardings))
    with jax.set_mesh(outputs[0].mesh):
        traced = jax.jit(function, out_shardings=outputs, **settings).trace(*types)
        return traced.lower(), traced.out_info


def compile_jit(
    gpus: Any, function: Any, args: Any, shardings: Any, log: Any, options: Any, donate: Any = ()
) -> Any:
    """Compiles a call for the GPUs, and gives zeros in place of its results."""
    lowered, types = lowered_on(gpus, function, args, shardings, donate_argnums=donate)
    lowered.compile(options)
    return zeros_on(types, shardings)


def zeros_on(types: Any, shardings: Any) -> list[Any]:
    results = []
    for type_, sharding in zip(types, shardings, strict=True):
        zeros = np.zeros(sharding.shard_shape(type_.shape), type_.dtype)
        results.append(assemble(type_.shape, sharding, [zeros] * sharding.mesh.size))
    return results


def compile_text(gpus: Any, mesh: Any, text: str, args: Any, log: Any, options: Any) -> Any:
    """Compiles a module for these devices, and gives no results."""
    from jax.interpreters.mlir import make_ir_context
    from jaxlib.mlir import ir

    with make_ir_context():
        settings = module_settings(mesh_on(gpus, mesh), options)
        client = gpus[0].client
        # In some versions CPU has no compiler but its client's own.
        compile_ = client.compile_and_load if client.platform == "cpu" else client.compile
        compile_(ir.Module.parse(text), *settings)
    return []
