"""Evaluates a case in float64, while each step goes wrong about as far as its own type lets it.

The error is a function of a seed and of the number itself. So equal numbers stay equal, on one
device or on several, and an error that a backend repeats many times adds up here as well.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np

from shardcheck_oracles import bounds, layout, ops
from shardcheck_oracles.accuracy import STANDARD, Accuracy
from shardcheck_oracles.bounds import Value
from shardcheck_oracles.case import Case
from shardcheck_oracles.evaluate import MAX_ITERATIONS, Lanes, Lockstep, assembled
from shardcheck_oracles.infer import Types, program_types
from shardcheck_oracles.mesh import Mesh, Sharding
from shardcheck_oracles.ops.elementwise import APPROXIMATED
from shardcheck_oracles.program import Step
from shardcheck_oracles.promotion import promoted
from shardcheck_oracles.tensor import NAMES, NUMPY, Array, DType, traits, widen

Source = Literal["steps", "constants"]
"""What rounds: each step, as on a backend; or only the constants, which were rounded in tracing."""

_ULPS_OF_NARROW_TYPES, _ULPS_OF_WIDE_TYPES = 1.5, 16
"""The most that one step is put off by. Narrow types compute in float32 and round once."""
_LEAST_ERROR = 2.0**-40
"""Far above float64's own, so that the order of the oracle's sums never matters."""
LEAST_ADDENDS = 8
"""A narrow product adds up in float32, so it rounds only once for each device's part."""
_COARSER: dict[DType, DType] = {"f64": "f32", "c128": "c64"}
"""A float64 that float32 can hold is taken to be exact."""
_ROUNDING_NAMES = (*APPROXIMATED, "add", "subtract", "multiply", "divide", "power", "atan2")


class Gap(NamedTuple):
    """What the devices of a `shard_map` give for one result, where replicas are not all alike."""

    step: Step
    spec: Sharding
    mesh: Mesh
    shards: Array
    """Stacked, in the order of the mesh."""

    @property
    def differences(self) -> Array:
        return distance(self.shards, self.shards[list(layout.first_replicas(self.spec, self.mesh))])


class Evaluation(NamedTuple):
    values: dict[int, Array]
    """Those at the top level, in their widest types."""
    gaps: dict[tuple[int, int], Gap]
    """By the step's first result, and by how many results it had given before."""


def distance(left: Array, right: Array) -> Array:
    """Zero between two NaNs, and infinite between a NaN and a number."""
    same = (left == right) | ((left != left) & (right != right))
    gap: Array = abs(left * 1.0 - right)
    # Float64 cannot tell large integers apart.
    gap = np.where(np.isnan(gap), np.inf, gap if left.dtype.kind in "fc" else np.maximum(gap, 1))
    return np.asarray(np.where(same, 0.0, gap))


def _uniform(x: Array, seed: int) -> Array:
    """From -1 to 1."""
    if x.dtype.kind == "c":
        real, imag = _uniform(x.real + x.imag / 3, seed), _uniform(x.imag + x.real / 3, seed)
        return np.asarray(real + 1j * imag)
    state = np.atleast_1d(x).view(np.uint64) ^ np.uint64(seed * 0x9E3779B97F4A7C15 % 2**64)
    for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        state ^= state >> np.uint64(32)
        state *= np.uint64(factor)
    return np.asarray(state.view(np.int64) * 2.0**-63).reshape(x.shape)


def _relative_error(dtype: DType) -> float:
    kind = traits(dtype)
    ulps = _ULPS_OF_WIDE_TYPES if kind.bits >= 32 else _ULPS_OF_NARROW_TYPES
    return max(ulps * kind.ulp, _LEAST_ERROR)


def _combiner(op: ops.Op) -> str | None:
    if isinstance(op, ops.Product | ops.SelectAndScatter):
        return "add"
    if isinstance(op, ops.Reduce):
        return op.kinds[0]
    if isinstance(op, ops.Scatter):
        return op.combiner
    folds = ops.ReduceWindow | ops.Cumulative | ops.AllReduce | ops.ReduceScatter
    return op.kind if isinstance(op, folds) else None


def _is_float(lanes: Lanes) -> bool:
    return lanes[0].array.dtype.kind in "fc"


class _Plain(Lockstep):
    """Notes replicas that differ, where the bounded oracle refuses them."""

    def __init__(self, mesh: Mesh, most_trips: int) -> None:
        super().__init__(mesh, bounded=False, most_trips=most_trips)
        self.gaps: dict[tuple[int, int], Gap] = {}
        self._open_maps: list[Step] = []
        self._results_given: dict[int, int] = {}

    def step(self, step: Step, operands: Sequence[Lanes]) -> Sequence[Lanes]:
        if not isinstance(step.op, ops.ShardMap):
            return super().step(step, operands)
        self._open_maps.append(step)
        results = super().step(step, operands)
        self._open_maps.pop()
        return results

    def whole(self, shards: Lanes, spec: Sharding, mesh: Mesh) -> Value:
        step = self._open_maps[-1]
        name = step.results[0]
        count = self._results_given[name] = self._results_given.get(name, 0) + 1
        firsts = [shards[position] for position in layout.first_replicas(spec, mesh)]
        if any(own.array is not first.array for own, first in zip(shards, firsts, strict=True)):
            gap = Gap(step, spec, mesh, np.stack([widen(shard.array) for shard in shards]))
            if gap.differences.any():
                self.gaps[name, count] = gap
        return assembled(firsts, spec, mesh)


class _Disturbed(_Plain):
    def __init__(
        self, mesh: Mesh, own_types: Types, seed: int, source: Source, accuracy: Accuracy
    ) -> None:
        super().__init__(mesh, MAX_ITERATIONS)
        self.own_types, self.seed, self.source, self.accuracy = own_types, seed, source, accuracy

    def step(self, step: Step, operands: Sequence[Lanes]) -> Sequence[Lanes]:
        op, own = step.op, self.own_types.get(step.results[0]) if step.results else None
        if own is None or not own.traits.rounds or (step.regions and not isinstance(op, ops.Fold)):
            return super().step(step, operands)
        widest: DType = "c128" if own.traits.kind == "complex" else "f64"
        dtype = own.dtype if self.source == "steps" or isinstance(op, ops.Constant) else widest
        if _combiner(op) in ("add", "multiply"):
            return self._combination(step, operands, dtype)
        if isinstance(op, ops.Fft | ops.TriangularSolve | ops.Cholesky | ops.Fold):
            return self._mixture(step, operands, dtype)
        results = super().step(step, operands)
        if isinstance(op, ops.Constant) and self.source == "constants":
            return [[self._constant(value.array, dtype) for value in results[0]]]
        if op.name in _ROUNDING_NAMES or isinstance(op, ops.Convert):
            error = _relative_error(dtype) + self._error_of_hardware(op)
            return [[self._rounded(value.array, dtype, error) for value in results[0]]]
        return results

    def _error_of_hardware(self, op: ops.Op) -> float:
        is_function = op.name in APPROXIMATED or op.name in ("power", "atan2")
        ulps = self.accuracy.division if op.name == "divide" else 0
        return (self.accuracy.functions if is_function else ulps) * traits("f32").ulp

    def _moved(self, x: Array, by: Array, dtype: DType) -> Value:
        """Also overflows and underflows as the type would."""
        kind, size = traits(dtype), abs(x)
        moved = x + by * _uniform(x, self.seed)
        if not kind.tiny <= size.min(initial=1) <= size.max(initial=1) <= kind.highest:
            held = widen(x.astype(NUMPY[dtype]))
            moved = np.where(np.isfinite(held), moved, held)
            moved = np.where(size < kind.tiny, 0 if self.seed % 2 else held, moved)
        return Value(np.asarray(moved))

    def _rounded(self, x: Array, dtype: DType, error: float) -> Value:
        """What the type holds exactly stays as it is, so that counters still count."""
        is_exact = x == widen(x.astype(NUMPY[_COARSER.get(dtype, dtype)]))
        return self._moved(x, np.where(is_exact, 0, error * abs(x)), dtype)

    def _constant(self, x: Array, dtype: DType) -> Value:
        is_exact = (x == np.rint(x)) | (np.frexp(abs(x))[0] == 0.5) | ~np.isfinite(x)
        error = max(traits(dtype).ulp, _LEAST_ERROR)
        return self._moved(x, np.where(is_exact, 0, error * abs(x)), NAMES[x.dtype])

    def _mixture(self, step: Step, operands: Sequence[Lanes], dtype: DType) -> Sequence[Lanes]:
        """Each result of these ops can take on the error of any other element."""
        error = _relative_error(dtype)
        if not step.regions:
            operands = [
                [self._moved(v.array, error * abs(v.array), dtype) for v in lanes]
                for lanes in operands
            ]
        return [
            [
                self._moved(v.array, error * bounds.magnitude(v.array).max(initial=0), dtype)
                for v in lanes
            ]
            if _is_float(lanes)
            else lanes
            for lanes in super().step(step, operands)
        ]

    def _as_matrix_units_see(self, step: Step, operands: Sequence[Lanes]) -> Sequence[Lanes]:
        is_default = isinstance(step.op, ops.Product) and step.op.precision == "default"
        is_single = self.own_types[step.operands[0]].dtype == "f32"
        if not (is_default and is_single and self.source == "steps"):
            return operands
        error = _relative_error("bf16")
        return [[self._rounded(v.array, "bf16", error) for v in lanes] for lanes in operands]

    def _combination(self, step: Step, operands: Sequence[Lanes], dtype: DType) -> Sequence[Lanes]:
        """A sum's error follows the sizes of its terms, which may be far above its own."""
        op, kind = step.op, traits(dtype)
        operands = self._as_matrix_units_see(step, operands)
        results, *others = super().step(step, operands)
        if all(bounds.grid(v.array) == 1 for lanes in operands for v in lanes):
            sizes = self._summed(step, operands, 1)
            if max(size.max(initial=0) for size in sizes) <= kind.capacity:
                return [results, *others]
        if isinstance(op, ops.Product):
            count = op.terms(operands[1][0].array)
            if kind.bits < 32:
                count = min(count, max(LEAST_ADDENDS, self.mesh.size))
            counts = [np.array(float(count))] * len(results)
        else:
            counts = self._summed(step, operands, 0)
        error = _relative_error(dtype)
        if isinstance(op, ops.Convolution):
            error += self.accuracy.convolution * traits("f32").ulp
        moved = []
        for value, squares, terms in zip(
            results, self._summed(step, operands, 2), counts, strict=True
        ):
            size = np.maximum(abs(value.array), np.sqrt(squares) * (_combiner(op) == "add"))
            # A long sum in one accumulator starts to lose whole terms.
            growth = np.sqrt(np.maximum(terms / 3, 1)) + terms**2 * kind.ulp / 32
            moved.append(self._moved(value.array, error * growth * size, dtype))
        return [moved, *others]

    def _summed(self, step: Step, operands: Sequence[Lanes], power: int) -> list[Array]:
        """For each element of the result, the sum of its terms' magnitudes to this power."""
        op = step.op
        if _combiner(op) == "multiply":
            terms = operands[0][0].array.size * self.grid.size
            lanes = super().step(step, operands)[0]
            return [np.array(math.inf if power == 1 else terms / v.array.size) for v in lanes]
        first = 1 if isinstance(op, ops.SelectAndScatter) else 0  # Its operand only selects.
        powers = [
            [Value(np.asarray(bounds.magnitude(v.array) ** power, v.array.dtype)) for v in lanes]
            if place >= first and _is_float(lanes)
            else lanes
            for place, lanes in enumerate(operands)
        ]
        return [abs(value.array) for value in super().step(step, powers)[0]]


@lru_cache(maxsize=4)
def _prepared(case: Case) -> tuple[Case, Types, list[Lanes]]:
    wide = promoted(case, "f64")
    inputs: list[Lanes] = []
    for given in wide.inputs:
        content = given.content(wide.mesh)
        inputs.append([Value(np.asarray(content.sum(0)) if given.sharding.unreduced else content)])
    return wide, program_types(case), inputs


def _evaluation(case: Case, machine: _Plain) -> Evaluation:
    wide, _, inputs = _prepared(case)
    with np.errstate(all="ignore"):
        scope = machine.scope(wide.program, inputs)
    return Evaluation({number: lanes[0].array for number, lanes in scope.items()}, machine.gaps)


def undisturbed(case: Case, most_trips: int = MAX_ITERATIONS) -> Evaluation:
    return _evaluation(case, _Plain(case.mesh, most_trips))


def disturbed(case: Case, seed: int, source: Source, accuracy: Accuracy = STANDARD) -> Evaluation:
    return _evaluation(case, _Disturbed(case.mesh, _prepared(case)[1], seed, source, accuracy))
