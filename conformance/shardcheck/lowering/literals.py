"""Python source for data. Text from a case enters the source through `repr` alone."""

import base64
import math
import zlib
from typing import Any

import numpy as np

from shardcheck_oracles.mesh import Axes, Mesh, Sharding
from shardcheck_oracles.tensor import NAMES, NUMPY, Array, DType, widen

_FEW, _LARGEST_READABLE = 6, 512


def dtype_source(dtype: DType) -> str:
    return "jnp.bool_" if dtype == "bool" else f"jnp.{NUMPY[dtype].name}"


def _elements(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_elements, value))}]"
    if isinstance(value, complex):
        return f"complex({_elements(value.real)}, {_elements(value.imag)})"
    if isinstance(value, float) and not math.isfinite(value):
        return repr(value).replace("nan", "np.nan").replace("inf", "np.inf")
    return repr(value)


def array_source(array: Array) -> str:
    dtype, raw = dtype_source(NAMES[array.dtype]), array.tobytes()
    if array.size == 0:
        return f"np.zeros({array.shape}, {dtype})"
    if array.ndim and raw == raw[: array.itemsize] * array.size:
        return f"np.full({array.shape}, {_elements(widen(array).flat[0].item())}, {dtype})"
    if array.size > _FEW and np.array_equal(widen(array).ravel(), np.arange(array.size) + 1):
        reshaped = f".reshape{array.shape}" * (array.ndim > 1)
        return f"np.arange(1, {array.size + 1}).astype({dtype}){reshaped}"
    if array.size <= _LARGEST_READABLE:
        return f"np.array({_elements(widen(array).tolist())}, {dtype})"
    packed = base64.b64encode(zlib.compress(raw, 1)).decode()
    unpacked = f"zlib.decompress(base64.b64decode({packed!r}))"
    return f"np.frombuffer({unpacked}, {dtype}).reshape({array.shape})"


def scalar_source(value: Any, dtype: DType) -> str:
    return array_source(np.asarray(value).astype(NUMPY[dtype]))


def _entry(axes: Axes) -> str:
    return repr(axes[0] if len(axes) == 1 else axes or None)


def spec_source(sharding: Sharding, *, short: bool = False) -> str:
    """People often leave out the last dimensions, where those are not split."""
    entries = [_entry(axes) for axes in sharding.dims]
    while short and entries[-1:] == ["None"]:
        entries.pop()
    for label, axes in (("unreduced", sharding.unreduced), ("reduced", sharding.reduced)):
        if axes:
            entries.append(f"{label}={{{', '.join(map(repr, axes))}}}")
    return f"P({', '.join(entries)})"


def mesh_source(mesh: Mesh) -> str:
    sizes = dict(zip(mesh.names, mesh.shape, strict=True))
    in_order = mesh.devices == tuple(range(mesh.size))
    devices = f"range({mesh.size})" if in_order else list(mesh.devices)
    return f"make_mesh({sizes}, explicit={list(mesh.named('explicit'))}, devices={devices})"


def sharding_source(sharding: Sharding) -> str:
    mesh = mesh_source(sharding.mesh) if sharding.mesh else "mesh"
    return f"NamedSharding({mesh}, {spec_source(sharding)})"
