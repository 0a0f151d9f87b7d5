"""`jax.numpy` and indexing. Most functions are NumPy's of the same name."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from shardcheck_oracles.library.function import Function, Kind
from shardcheck_oracles.tensor import Array, Ints, require


def _numpy(names: str, kind: Kind, keywords: str = "", **traits: Any) -> dict[str, Function]:
    return {f"jnp.{n}": Function(getattr(np, n), kind, keywords, **traits) for n in names.split()}


def _of_a_list(join: Callable[..., Array]) -> Function:
    return Function(lambda *parts, axis: join(parts, axis), "moves", "axis")


def _along(axis: int, index: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * axis, index)


def _sliced(x: Array, axis: int, span: Ints) -> Array:
    return np.asarray(x[_along(axis, slice(*span))])


def _overwritten(x: Array, update: Array, index: Any, axis: int) -> Array:
    places = np.arange(x.shape[axis])[index]
    require(np.unique(places).size == places.size, "two updates have one place")
    result = x.copy()
    result[_along(axis, index)] = update
    return result


def _combined(ufunc: np.ufunc, x: Array, update: Array, index: Array, axis: int) -> Array:
    result = x.copy()
    ufunc.at(result, _along(axis, index), update)
    return result


def _inserted(x: Array, row: Array, obj: int, axis: int) -> Array:
    before, after = np.split(x, [obj], axis)
    return np.concatenate([before, row, after], axis)


def _put_along_axis(x: Array, update: Array, index: Array, axis: int) -> Array:
    require(index.shape[axis] == 1, "two updates may have one place")
    result = x.copy()
    np.put_along_axis(result, index, update, axis)
    return result


def _segment_sum(x: Array, segments: Array, num_segments: int) -> Array:
    require((segments >= 0).all(), "a segment is negative")
    return _combined(np.add, np.zeros((num_segments, *x.shape[1:]), x.dtype), x, segments, 0)


def _filled_to(x: Array, size: int) -> Array:
    return np.concatenate([x, np.zeros(size, x.dtype)])[:size]


def _argwhere(x: Array, size: int) -> Array:
    return np.concatenate([np.argwhere(x), np.zeros((size, x.ndim), int)])[:size]


def _searchsorted(x: Array, wanted: Array, side: Any) -> Array:
    return np.asarray(np.searchsorted(np.sort(x), wanted, side))


FUNCTIONS = {
    **_numpy("flip expand_dims squeeze unstack", "moves", "axis"),
    **_numpy("ravel fliplr diag diagflat atleast_3d matrix_transpose", "moves"),
    **_numpy("tril triu", "moves", "k"),
    **_numpy("rot90", "moves", "k axes"),
    **_numpy("roll", "moves", "shift axis"),
    **_numpy("repeat", "moves", "repeats axis"),
    **_numpy("tile", "moves", "reps"),
    **_numpy("pad", "moves", "pad_width mode"),
    **_numpy("moveaxis", "moves", "source destination"),
    **_numpy("diagonal", "moves", "offset axis1 axis2"),
    **_numpy("array_split", "moves", "indices_or_sections axis"),
    **_numpy("delete", "moves", "obj axis"),
    **_numpy("broadcast_to", "moves", "shape"),
    **_numpy("take take_along_axis", "moves", "axis", indices=1),
    **_numpy("resize", "moves", "new_shape"),
    **_numpy("append", "moves", "axis"),
    **{
        f"jnp.{join.__name__}": Function(lambda *parts, join=join: join(parts), "moves")
        for join in (np.hstack, np.vstack, np.dstack)
    },
    "jnp.reshape": Function(lambda x: x.reshape(x.shape[::-1], order="F"), "moves"),
    "jnp.insert": Function(_inserted, "moves", "obj axis"),
    "jnp.meshgrid": Function(np.meshgrid, "moves"),
    "jnp.select": Function(lambda x, y, mask: np.select([mask, ~mask], [x, y]), "moves", indices=1),
    "jnp.zeros_like": Function(lambda x: x, "moves"),
    "jnp.put_along_axis": Function(_put_along_axis, "moves", "axis", indices=1),
    "jax.image.resize": Function(lambda x, axis: np.repeat(x, 2, axis), "moves", "axis"),
    "jax.scipy.linalg.block_diag": Function(lambda x: np.kron(np.eye(2, dtype=int), x), "moves"),
    "jnp.apply_along_axis": Function(np.flip, "moves", "axis"),
    "jnp.vectorize": Function(lambda x: np.flip(x, -1), "moves"),
    "lax.map": Function(lambda x, batch_size: np.flip(np.flip(x), 0), "moves", "batch_size"),
    "lax.fori_loop": Function(lambda x: np.roll(x, 2), "moves"),
    "jax.debug.callback": Function(lambda x: x, "moves", needs_devices=True),
    "x[None, ..., i]": Function(lambda x, i: x[None, ..., i], "moves", "i"),
    "jnp.stack": _of_a_list(np.stack),
    "jnp.concatenate": _of_a_list(np.concatenate),
    "jnp.where": Function(lambda x, y, mask: np.where(mask, x, y), "moves", indices=1),
    "jnp.fft.fftshift": Function(np.fft.fftshift, "moves", "axes"),
    "x[a:b:c]": Function(_sliced, "moves", "axis span"),
    "x[i]": Function(lambda x, i, axis: x[_along(axis, i)], "moves", "axis", indices=1),
    "x[i, j]": Function(lambda x, i, j: x[i, j], "moves", indices=2),
    "x.at[a:b:c].set": Function(
        lambda x, y, axis, span: _overwritten(x, y, slice(*span), axis), "moves", "axis span"
    ),
    "x.at[i].set": Function(_overwritten, "moves", "axis", indices=1),
    "x.at[i].add": Function(partial(_combined, np.add), "polynomial", "axis", indices=1),
    "x.at[i].max": Function(
        partial(_combined, np.maximum), "exact", "axis", indices=1, is_gentle=True
    ),
    "jax.ops.segment_sum": Function(_segment_sum, "polynomial", "num_segments", indices=1),
    **_numpy("max min nanmax", "exact", "axis keepdims", is_gentle=True),
    **_numpy("sort", "exact", "axis", is_gentle=True),
    **_numpy("argmax argmin nanargmin count_nonzero", "exact", "axis keepdims", dtype="s32"),
    **_numpy("argsort", "exact", "axis stable", dtype="s32"),
    **_numpy("any all", "exact", "axis keepdims", dtype="bool"),
    **_numpy("isin", "exact", dtype="bool"),
    "jnp.searchsorted": Function(_searchsorted, "exact", "side", "s32"),
    "jnp.bincount": Function(
        lambda x, length: _filled_to(np.bincount(x), length), "exact", "length", "s32"
    ),
    "jnp.flatnonzero": Function(
        lambda x, size: _filled_to(np.flatnonzero(x), size), "exact", "size", "s32"
    ),
    "jnp.argwhere": Function(_argwhere, "exact", "size", "s32"),
    "jnp.histogram": Function(lambda x: np.histogram(x, 4, (-8, 8))[0], "exact", dtype="s32"),
    "jnp.lexsort": Function(lambda x, y: np.lexsort((x, y)), "exact", dtype="s32"),
    "jnp.packbits": Function(lambda x, axis: np.packbits(x > 0, axis), "exact", "axis", "s32"),
    "jnp.unique": Function(lambda x, size: _filled_to(np.unique(x), size), "exact", "size"),
    **_numpy("sum nansum ptp", "polynomial", "axis keepdims"),
    **_numpy("cumsum diff", "polynomial", "axis"),
    **_numpy("trace", "polynomial", "offset axis1 axis2"),
    **_numpy("add matmul outer kron vdot dot inner vecdot cross", "polynomial"),
    **_numpy("tensordot", "polynomial", "axes"),
    **_numpy("convolve correlate", "polynomial", "mode"),
    "jnp.einsum": Function(
        lambda *xs, subscripts: np.einsum(subscripts, *xs), "polynomial", "subscripts"
    ),
    **_numpy("mean median", "rounds", "axis keepdims", is_gentle=True),
    **_numpy("var std", "rounds", "axis keepdims"),
    **_numpy("gradient", "rounds", "axis", is_gentle=True),
    **_numpy("nanmean average", "rounds", "axis keepdims", is_gentle=True),
    "jnp.quantile": Function(partial(np.quantile, q=0.3), "rounds", "axis keepdims"),
    "jnp.prod": Function(lambda x, axis: np.prod(np.tanh(x), axis), "rounds", "axis"),
    "jnp.cumprod": Function(lambda x, axis: np.cumprod(np.tanh(x), axis), "rounds", "axis"),
    "jnp.trapezoid": Function(np.trapezoid, "rounds", "axis"),
    "jnp.fft.rfft": Function(lambda x, axis: np.fft.rfft(x, axis=axis).real, "rounds", "axis"),
    "jnp.fft.ifft": Function(lambda x, axis: np.fft.ifft(x, axis=axis).imag, "rounds", "axis"),
}
