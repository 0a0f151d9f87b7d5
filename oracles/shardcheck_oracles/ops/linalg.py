"""Matrix products, convolutions, transforms and factorizations."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from shardcheck_oracles import bounds
from shardcheck_oracles.bounds import Slack, Value, all_exact, magnitude, total, undefined_where
from shardcheck_oracles.ops.base import Op, others, require_dims, sizes
from shardcheck_oracles.ops.reduction import WindowDim, slide
from shardcheck_oracles.tensor import (
    NUMPY,
    Array,
    DType,
    Ints,
    InvalidCaseError,
    TensorType,
    narrow,
    require,
    traits,
    traits_of,
    widen,
)

Precision = Literal["default", "highest"]


def _finite(operands: Sequence[Value]) -> bool:
    return all(np.isfinite(widen(operand.array)).all() for operand in operands)


def _as_matrix_units_see(operand: Value) -> Value:
    """At default precision, a matrix unit may round operands to TF32 or bfloat16."""
    kind, wide = traits_of(operand.array), widen(operand.array)
    if not kind.rounds or kind.ulp >= traits("bf16").ulp:
        return operand
    exact = operand.spread == 0
    for part in (wide.real, wide.imag):
        exact = exact & (part == widen(narrow(part, NUMPY["bf16"])))
    lost = np.where(exact, 0, traits("bf16").ulp * (magnitude(wide) + operand.spread))
    return Value(operand.array, operand.spread + lost) if lost.any() else operand


class Product(Op, frozen=True):
    """A bilinear op whose result has element type `dtype`."""

    dtype: DType
    precision: Precision

    def product(self, lhs: Array, rhs: Array) -> Array:
        raise NotImplementedError

    def terms(self, rhs: Array | TensorType) -> int:
        raise NotImplementedError

    def reference(self, lhs: Array, rhs: Array) -> Array:
        working = widen(np.zeros((), NUMPY[self.dtype])).dtype
        result = self.product(widen(lhs).astype(working), widen(rhs).astype(working))
        return narrow(result, NUMPY[self.dtype])

    def slack(self, operands: Sequence[Value], result: Array) -> Slack:
        lhs, rhs = map(_as_matrix_units_see, operands) if self.precision == "default" else operands
        slack = bounds.multiplied(self.product, lhs, rhs, traits(self.dtype), self.terms(rhs.array))
        if _finite(operands):
            return slack
        # Fast algorithms turn infinities into NaN, and may skip or multiply padding.
        spoiled = np.array(np.inf)
        if isinstance(self, DotGeneral):
            left, right = (~np.isfinite(widen(v.array)) * 1.0 for v in operands)
            reached = self.product(left, right + 1) + self.product(left + 1, right)
            spoiled = undefined_where(reached > 0)
        return total(slack, spoiled)


class DotGeneral(Product, frozen=True):
    lhs_contracting: Ints
    rhs_contracting: Ints
    lhs_batching: Ints = ()
    rhs_batching: Ints = ()

    def free_dims(self, lhs_rank: int, rhs_rank: int) -> tuple[Ints, Ints]:
        return (
            others(lhs_rank, self.lhs_batching + self.lhs_contracting),
            others(rhs_rank, self.rhs_batching + self.rhs_contracting),
        )

    def infer(self, lhs: TensorType, rhs: TensorType) -> TensorType:
        left, right = (
            self.lhs_batching + self.lhs_contracting,
            self.rhs_batching + self.rhs_contracting,
        )
        require_dims(left, lhs.rank)
        require_dims(right, rhs.rank)
        matched = len(self.lhs_batching) == len(self.rhs_batching)
        require(matched and sizes(lhs, left) == sizes(rhs, right), f"{lhs} and {rhs} do not meet")
        rows, columns = self.free_dims(lhs.rank, rhs.rank)
        return TensorType(self.dtype, sizes(lhs, self.lhs_batching + rows) + sizes(rhs, columns))

    def product(self, lhs: Array, rhs: Array) -> Array:
        def stacked(array: Array, *parts: Ints) -> Array:
            shape = [math.prod(sizes(array, part)) for part in parts]
            return array.transpose(sum(parts, ())).reshape(shape)

        rows, columns = self.free_dims(lhs.ndim, rhs.ndim)
        left = stacked(lhs, self.lhs_batching, rows, self.lhs_contracting)
        right = stacked(rhs, self.rhs_batching, self.rhs_contracting, columns)
        shape = sizes(lhs, self.lhs_batching + rows) + sizes(rhs, columns)
        return np.asarray(left @ right).reshape(shape)

    def terms(self, rhs: Array | TensorType) -> int:
        return math.prod(sizes(rhs, self.rhs_contracting))


class Convolution(Product, frozen=True):
    """Layouts list batch, feature and spatial dimensions; the kernel's starts output, input."""

    window: tuple[WindowDim, ...]
    lhs_layout: Ints
    rhs_layout: Ints
    result_layout: Ints
    feature_groups: int = 1
    batch_groups: int = 1

    def infer(self, lhs: TensorType, rhs: TensorType) -> TensorType:
        rank = len(self.window) + 2
        for layout in (self.lhs_layout, self.rhs_layout, self.result_layout):
            require(len(layout) == lhs.rank == rhs.rank == rank, "ranks differ")
            require_dims(layout, rank)
        batch, features, *space = sizes(lhs, self.lhs_layout)
        outputs, inputs, *kernel = sizes(rhs, self.rhs_layout)
        groups = self.feature_groups * self.batch_groups
        require(min(self.feature_groups, self.batch_groups) == 1, "one kind of group at most")
        require(features == inputs * self.feature_groups, "input features differ")
        require(batch % self.batch_groups == outputs % groups == 0, "groups must be even")
        require(kernel == [dim.size for dim in self.window], "the kernel is not the window")
        space = [dim.positions(size) for dim, size in zip(self.window, space, strict=True)]
        shape = [batch // self.batch_groups, outputs, *space]
        return TensorType(self.dtype, tuple(shape[i] for i in np.argsort(self.result_layout)))

    def product(self, lhs: Array, rhs: Array) -> Array:
        spatial = len(self.window)
        windows = slide(lhs.transpose(self.lhs_layout), 0, (WindowDim(), WindowDim(), *self.window))
        windows = windows.squeeze((spatial + 2, spatial + 3))
        groups = self.feature_groups * self.batch_groups
        summed = ([1, *range(spatial + 2, windows.ndim)], range(1, spatial + 2))
        parts = [
            np.moveaxis(np.tensordot(inputs, kernel, (summed[0], list(summed[1]))), -1, 1)
            for inputs, kernel in zip(
                np.split(windows, groups, 0 if self.batch_groups > 1 else 1),
                np.split(rhs.transpose(self.rhs_layout), groups),
                strict=True,
            )
        ]
        return np.concatenate(parts, 1).transpose(np.argsort(self.result_layout).tolist())

    def terms(self, rhs: Array | TensorType) -> int:
        return math.prod(sizes(rhs, self.rhs_layout[1:]))


class Fft(Op, frozen=True):
    """A Fourier transform over the last dimensions, whose real-space sizes are `lengths`."""

    kind: Literal["fft", "ifft", "rfft", "irfft"]
    lengths: Ints

    def infer(self, operand: TensorType) -> TensorType:
        require(1 <= len(self.lengths) <= min(3, operand.rank), "1 to 3 dimensions")
        require(min(self.lengths) > 0, "lengths must be positive")
        half = (*self.lengths[:-1], self.lengths[-1] // 2 + 1)
        before = half if self.kind == "irfft" else self.lengths
        require(operand.shape[-len(before) :] == before, f"{operand} does not end in {before}")
        real: DType = "f64" if operand.dtype in ("f64", "c128") else "f32"
        complex_: DType = "c128" if real == "f64" else "c64"
        require(operand.dtype == (real if self.kind == "rfft" else complex_), "wrong element type")
        after = half if self.kind == "rfft" else self.lengths
        shape = operand.shape[: -len(after)] + after
        return TensorType(real if self.kind == "irfft" else complex_, shape)

    def reference(self, operand: Array) -> Array:
        transform: Callable[..., Array] = getattr(np.fft, f"{self.kind}n")
        result = transform(widen(operand), self.lengths, range(-len(self.lengths), 0))
        return narrow(result, NUMPY[self.infer(TensorType.of(operand)).dtype])

    def slack(self, operands: Sequence[Value], result: Array) -> Slack:
        (operand,) = operands
        dims, count = tuple(range(-len(self.lengths), 0)), math.prod(self.lengths)
        error = bounds.relative(8 * math.log2(2 * count), traits_of(result))
        terms = error * magnitude(operand.array) + operand.spread
        terms = terms + undefined_where(~np.isfinite(operand.array))
        if self.kind == "irfft":
            # Only a spectrum with Hermitian symmetry has a defined inverse.
            ideal = np.fft.irfftn(widen(operand.array), self.lengths, dims)
            terms = 2 * (terms + abs(np.fft.rfftn(ideal, self.lengths, dims) - operand.array))
        scale = 1 / count if self.kind.startswith("i") else 1
        return np.asarray(scale * terms.sum(dims, keepdims=True))


def _require_square(operand: TensorType) -> None:
    square = operand.rank >= 2 and operand.shape[-1] == operand.shape[-2] > 0
    require(square and operand.traits.rounds, f"{operand} is not a stack of square matrices")


def _adjoint(matrices: Array) -> Array:
    return matrices.swapaxes(-1, -2).conj()


def _each_matrix(reference: Callable[..., Array], *operands: Array) -> Array:
    """A matrix without an answer gives NaN, and leaves the others of its batch alone."""
    result = np.full_like(operands[-1], np.nan)
    for index in np.ndindex(result.shape[:-2]):
        with contextlib.suppress(InvalidCaseError):
            result[index] = reference(*(operand[index] for operand in operands))
    return result


class TriangularSolve(Op, frozen=True):
    """Solves `a @ x = b`, or `x @ a = b`, reading one triangle of `a`."""

    left_side: bool
    lower: bool
    unit_diagonal: bool
    transpose: bool

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        _require_square(a)
        require(a.rank == b.rank, "ranks differ")
        require(b.resized(-1 if self.left_side else -2, a.shape[-1]) == a, "sizes differ")
        return b

    def _matrix(self, a: Array) -> Array:
        matrix = (np.tril if self.lower else np.triu)(widen(a))
        if self.unit_diagonal:
            matrix = np.where(np.eye(a.shape[-1], dtype=bool), 1, matrix)
        require(np.isfinite(matrix).all() and matrix.diagonal(0, -1, -2).all(), "singular matrix")
        return matrix.swapaxes(-1, -2) if self.transpose else matrix

    def reference(self, a: Array, b: Array) -> Array:
        inverse = np.linalg.inv(self._matrix(a))
        return narrow(inverse @ widen(b) if self.left_side else widen(b) @ inverse, b.dtype)

    def computed(self, *operands: Array) -> Array:
        return _each_matrix(self.reference, *operands)

    def slack(self, operands: Sequence[Value], result: Array) -> Slack:
        a, b = operands
        if a.slack is not None or not _finite(operands):
            return np.array(np.inf)
        matrix = self._matrix(a.array)
        inverse, size = abs(np.linalg.inv(matrix)), magnitude(b.array) + b.spread
        # This bound also holds where a backend inverts diagonal blocks and multiplies by them.
        error = bounds.relative(4 * matrix.shape[-1], traits_of(result))
        growth = error * (inverse @ abs(matrix) @ inverse)
        if self.left_side:
            return np.asarray(growth @ size + inverse @ b.spread)
        return np.asarray(size @ growth + b.spread @ inverse)


class Cholesky(Op, frozen=True):
    """The lower factor of a positive definite matrix, with zeros above the diagonal."""

    def infer(self, operand: TensorType) -> TensorType:
        _require_square(operand)
        return operand

    def reference(self, operand: Array) -> Array:
        wide = widen(operand)
        hermitian = np.isfinite(wide).all() and np.array_equal(wide, _adjoint(wide))
        definite = hermitian and (np.linalg.eigvalsh(wide) > 0).all()
        require(definite, "the matrix is not positive definite")
        return narrow(np.linalg.cholesky(wide), operand.dtype)

    def computed(self, *operands: Array) -> Array:
        """Only the lower triangle is read."""
        (operand,) = operands
        return _each_matrix(self.reference, np.tril(operand) + _adjoint(np.tril(operand, -1)))

    def slack(self, operands: Sequence[Value], result: Array) -> Slack:
        if not all_exact(operands) or not result.size:
            return np.array(np.inf)
        error = bounds.relative(4 * result.shape[-1], traits_of(result))
        condition = np.linalg.cond(widen(operands[0].array))
        scale = condition * np.linalg.norm(widen(result), axis=(-1, -2))
        return np.tril(np.broadcast_to(error * scale[..., None, None], result.shape))
