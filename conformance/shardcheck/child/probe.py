"""Finds out what the backend in this process is, and what it can do."""

import os
import re
from collections.abc import Sequence
from typing import Any

import jax
import jaxlib
import numpy as np
from jaxlib.mlir import ir
from msgspec.structs import replace

from shardcheck.child import compat, compilers, runtime
from shardcheck.lowering import shardy
from shardcheck.platforms import gpus, kinds
from shardcheck.platforms.options import BackendOptions
from shardcheck_oracles import ops
from shardcheck_oracles.case import Case, Input, Partitioner
from shardcheck_oracles.compiling import Option
from shardcheck_oracles.data import Counting
from shardcheck_oracles.mesh import Axis, Mesh, Sharding
from shardcheck_oracles.ops.shape import Via
from shardcheck_oracles.outcome import without_folders
from shardcheck_oracles.program import Program, Step
from shardcheck_oracles.run import Environment
from shardcheck_oracles.tensor import DTYPES, NUMPY, DType, TensorType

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
    except ValueError, ir.MLIRError:
        return False
    return True


def _holds(dtype: DType, device: jax.Device) -> bool:
    if dtype in kinds.platform_named(platform_name()).emulated_dtypes:
        return False
    try:
        held = np.asarray(jax.device_put(np.ones(2, NUMPY[dtype]), device))
    except jax.errors.JaxRuntimeError, TypeError, ValueError:
        return False
    return bool(held.dtype == NUMPY[dtype])


def _partitioners() -> list[Partitioner]:
    """Those that JAX really lowers for, its default first."""
    found: list[Partitioner] = []
    default = compat.uses_shardy()
    for wanted in (default, not default):
        compat.use_shardy(wanted)
        found.append("shardy" if compat.lowers_with_shardy() else "gspmd")
    return list(dict.fromkeys(found))


def platform_name() -> str:
    return str(jax.local_devices()[0].platform)


def local_devices() -> tuple[str, int]:
    return platform_name(), jax.local_device_count()


def _idle_program(target: str | None) -> Any:
    device = compilers.target_devices(target)[0] if target else jax.local_devices()[0]
    operand = jax.ShapeDtypeStruct(
        (), np.float32, sharding=jax.sharding.SingleDeviceSharding(device)
    )
    return jax.jit(lambda x: x).lower(operand)


def refused_options(options: Sequence[Option], target: str | None) -> dict[Option, str]:
    """Why the compiler does not take some of these options. They come and go between versions."""
    program = _idle_program(target)

    refused: dict[Option, str] = {}
    left = list(options)
    while left:
        together = dict(left)
        try:
            program.compile(together)
        except (jax.errors.JaxRuntimeError, TypeError) as error:
            named = [each for each in together.items() if re.search(rf"\b{each[0]}\b", str(error))]
            if not named and len(together) > 1:  # The message does not say which it is.
                return refused | {
                    k: v for each in left for k, v in refused_options([each], target).items()
                }
            culprit = (named or left)[0]
            refused[culprit] = str(error)
            left.remove(culprit)
        else:
            left = [each for each in left if each not in together.items()]
    return refused


def environment(options: BackendOptions) -> Environment:
    found = _backend(bool(options.plugin))
    return _with_target(found, options.target) if options.target else found


def _with_target(host: Environment, target: str) -> Environment:
    try:
        device = compilers.target_devices(target)[0]
        operand = jax.ShapeDtypeStruct(
            (2,), np.float32, sharding=jax.sharding.SingleDeviceSharding(device)
        )
        jax.jit(lambda x: x + x).lower(operand).compile()
    except (RuntimeError, NotImplementedError) as error:
        install = gpus.INSTALL.format(version=jax.__version__)
        cause = " ".join(str(error).split())[:300]
        raise RuntimeError(
            f"JAX's CUDA plugin cannot compile here ({cause}). Install it: {install}"
        ) from None
    return replace(
        host,
        platform=device.platform,
        device_kind=device.device_kind,
        platform_version=" ".join(device.client.platform_version.split()),
        can_screen=True,
        builtin_cpu=False,
        target=target,
    )


def _nearest_target(device: jax.Device) -> str | None:
    capability = getattr(device, "compute_capability", "")  # AMD's is like gfx942.
    return gpus.nearest_target(float(capability)) if capability[:1].isdigit() else None


def _backend(with_plugin: bool) -> Environment:
    device = jax.local_devices()[0]
    partitioners = _partitioners()
    jax.config.update("jax_enable_x64", True)
    builtin = kinds.platform_named(platform_name()) is kinds.CPU and not with_plugin
    return Environment(
        jax=jax.__version__,
        jaxlib=jaxlib.__version__,
        platform=platform_name(),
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
        flags={
            name: without_folders(os.environ[name]) for name in _RECORDED if os.environ.get(name)
        },
        nearest_target=_nearest_target(device),
    )
