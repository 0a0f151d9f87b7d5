"""Finds out what the backend in this process is, and what it can do."""

import os

import jax
import jaxlib
import numpy as np
from jaxlib.mlir import ir

from shardcheck.backend import compat, runtime
from shardcheck.lowering import shardy
from shardcheck_oracles import ops
from shardcheck_oracles.case import Case, Input, Partitioner
from shardcheck_oracles.data import Counting
from shardcheck_oracles.mesh import Axis, Mesh, Sharding
from shardcheck_oracles.ops.shape import Via
from shardcheck_oracles.program import Program, Step
from shardcheck_oracles.run import Environment
from shardcheck_oracles.tensor import DTYPES, NUMPY, WIDE_DTYPES, DType, TensorType

_WHOLE, _ROWS, _COLUMNS = Sharding(((), ())), Sharding((("x",), ())), Sharding(((), ("x",)))
_PENDING = Sharding(((), ()), unreduced=("x",))
_MOVES: dict[Via, tuple[Sharding, Sharding]] = {
    "all_gather": (_ROWS, _WHOLE),
    "all_slice": (_WHOLE, _ROWS),
    "all_to_all": (_ROWS, _COLUMNS),
    "collective_permute": (_ROWS, Sharding((("y",), ()))),
    "all_reduce": (_PENDING, _WHOLE),
    "reduce_scatter": (_PENDING, _ROWS),
    "sharded_to_unreduced": (_ROWS, _PENDING),
    "replicated_to_unreduced": (_WHOLE, _PENDING),
    "reshard": (_ROWS, _COLUMNS),
}
# Only settings that change what is compiled: the rest of the environment may hold secrets.
_RECORDED = ("XLA_FLAGS", "LIBTPU_INIT_ARGS", "JAX_DEFAULT_MATMUL_PRECISION")


def _lowers(via: Via) -> bool:
    source, target = _MOVES[via]
    case = Case(
        "",
        "",
        Mesh.over([Axis("x", 2), Axis("y", 2)]),
        (Input(TensorType("f32", (2, 2)), Counting(), source),),
        Program((0,), (Step((1,), ops.Reshard(via), (0,), (target,)),), (1,)),
        (target,),
    )
    try:
        runtime.shardy_passes(shardy.module_text(case), runtime.localizing_passes())
    except (ValueError, ir.MLIRError):
        return False
    return True


def _holds(dtype: DType, device: jax.Device) -> bool:
    # A TPU accepts 64-bit arrays, but emulates them with less precision.
    if device.platform == "tpu" and dtype in WIDE_DTYPES:
        return False
    try:
        held = np.asarray(jax.device_put(np.ones(2, NUMPY[dtype]), device))
    except (jax.errors.JaxRuntimeError, TypeError, ValueError):
        return False
    return bool(held.dtype == NUMPY[dtype])


def _partitioners() -> list[Partitioner]:
    """Those that JAX really lowers for, its default first."""
    found: list[Partitioner] = []
    default = jax.config.jax_use_shardy_partitioner
    for wanted in (default, not default):
        compat.use_shardy(wanted)
        found.append("shardy" if compat.lowers_with_shardy() else "gspmd")
    return list(dict.fromkeys(found))


def environment(with_plugin: bool) -> Environment:
    device = jax.local_devices()[0]
    partitioners = _partitioners()
    jax.config.update("jax_enable_x64", True)
    builtin = device.platform == "cpu" and not with_plugin
    return Environment(
        jax=jax.__version__,
        jaxlib=jaxlib.__version__,
        platform=device.platform,
        partitioner=partitioners[0],
        devices=jax.device_count(),
        device_kind=device.device_kind,
        platform_version=" ".join(device.client.platform_version.split()),
        partitioners=tuple(partitioners),
        dtypes=tuple(dtype for dtype in DTYPES if _holds(dtype, device)),
        shardy_ops=tuple(via for via in _MOVES if _lowers(via)),
        can_screen=compat.can_transform_modules(),
        builtin_cpu=builtin,
        processes=jax.process_count(),
        flags={name: os.environ[name] for name in _RECORDED if os.environ.get(name)},
    )
