"""Data for a user's function: its own values, and others that keep what makes those work."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from shardcheck.inputs.modules import values
from shardcheck_oracles import ops
from shardcheck_oracles.case import Case, Input
from shardcheck_oracles.data import Scattered, Stored
from shardcheck_oracles.tensor import Array, TensorType, cut, narrow, widen

_TRIPS = 3
"""An integer without an example may bound a loop."""
_SCALE_OF_ZEROS = 0.01
"""Biases and an optimizer's moments start at zero, and are small afterwards."""


def _fitted(example: Array, type_: TensorType) -> Array:
    """A case that was scaled down gets a corner of the example."""
    return cut(example, map(slice, type_.shape))


def _noise(like: Array, seed: int) -> Array:
    wide = TensorType.of(widen(like))
    return Scattered(seed, -(2**16), 2**16, fraction_bits=16).array(wide)


def _is_mask(x: Array) -> bool:
    return set(np.unique(x).tolist()) == {0, 1} or bool(np.isinf(x).any())


def _varied(example: Array, seed: int, *, keeps_signs: bool) -> Array:
    """Of the example's size, but with no two elements alike."""
    x = widen(example)
    x = np.where(np.isnan(x), 1, x)
    if not x.size or _is_mask(x):
        return narrow(x, example.dtype)
    size, noise = float(np.sqrt(np.mean(abs(x) ** 2))) or _SCALE_OF_ZEROS, _noise(x, seed)
    if not x.ndim:  # A threshold, a rate or a temperature.
        return narrow(x * (1 + noise / 16), example.dtype)
    if keeps_signs and x.dtype.kind == "f" and (x >= 0).all():
        return narrow(x / 2 + size * (0.55 + noise / 2), example.dtype)
    return narrow(size * 1.7 * noise, example.dtype)


def _regular(x: Array) -> Array:
    """A heavy diagonal makes a symmetric matrix positive definite."""
    wide = widen(x)
    symmetric = (wide + wide.swapaxes(-1, -2).conj()) / 2
    return narrow(symmetric + 2 * np.eye(x.shape[-1]) * abs(symmetric).sum(-1).max(), x.dtype)


def with_own(case: Case, examples: Sequence[Array | None]) -> Case:
    """An argument that has only a shape gets values as a model's are."""
    inputs = []
    for given, example in zip(values.with_model_data(case).inputs, examples, strict=True):
        if example is not None:
            given = replace(given, data=Stored.of(_fitted(example, given.type)))
        elif given.type.traits.integral and not given.type.rank:
            given = replace(given, data=Scattered(0, _TRIPS, _TRIPS))
        inputs.append(given)
    is_generated = [example is None for example in examples]
    return _with_regular_matrices(replace(case, inputs=tuple(inputs), measured=True), is_generated)


def _with_regular_matrices(case: Case, chosen: Sequence[bool]) -> Case:
    if not any(isinstance(s.op, ops.TriangularSolve | ops.Cholesky) for s in case.program.walk()):
        return case

    def regular(given: Input, is_chosen: bool) -> Input:
        shape = given.type.shape
        is_square = len(shape) > 1 and shape[-1] == shape[-2] and given.type.size
        if not (is_chosen and is_square and given.type.traits.rounds):
            return given
        return replace(given, data=Stored.of(_regular(given.content(case.mesh))))

    return replace(case, inputs=tuple(map(regular, case.inputs, chosen, strict=True)))


def varied(own: Case, seed: int, *, keeps_signs: bool = True, integers: bool = False) -> Case:
    """Other floats. With `integers`, arrays of those change too, within the range they have."""

    def changed(place: int, given: Input) -> Input:
        x, own_seed = given.content(own.mesh), 1 + 2 * (seed * len(own.inputs) + place)
        if given.type.traits.rounds:
            return replace(given, data=Stored.of(_varied(x, own_seed, keeps_signs=keeps_signs)))
        if not integers or x.size < 2:
            return given
        low, high = int(widen(x).min()), int(widen(x).max())
        if low == high:
            low, high = 0, int(min(max(high, _TRIPS), given.type.traits.highest))
        return replace(given, data=Scattered(own_seed, max(low, -(2**61)), min(high, 2**61)))

    inputs = tuple(changed(*pair) for pair in enumerate(own.inputs))
    return _with_regular_matrices(replace(own, inputs=inputs), [True] * len(inputs))
