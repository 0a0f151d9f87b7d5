"""Scales a case down, by a size map that keeps every sharding and every shape equation."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from msgspec.structs import replace
from scipy import optimize, sparse

from shardcheck_generators.basics import prime_factors
from shardcheck_oracles import ops
from shardcheck_oracles.case import Case
from shardcheck_oracles.dimensions import SMALL, Dim, Product, Tie, relations
from shardcheck_oracles.infer import Types, program_types
from shardcheck_oracles.ops.base import others
from shardcheck_oracles.program import Step
from shardcheck_oracles.rewrite import annotated_values, map_steps
from shardcheck_oracles.tensor import Ints


def _classes(types: Types, ties: Sequence[Tie]) -> dict[Dim, int]:
    dims = [(value, dim) for value, type_ in types.items() for dim in range(type_.rank)]
    index = {dim: place for place, dim in enumerate(dims)}
    edges = np.array(
        [(index[tie.dims[0]], index[d]) for tie in ties for d in tie.dims], int
    ).reshape(-1, 2)
    graph = sparse.coo_matrix((np.ones(len(edges)), edges.T), (len(dims), len(dims)))
    return dict(zip(dims, sparse.csgraph.connected_components(graph)[1].tolist(), strict=True))


def _largest_divisor(number: int, limit: int) -> int:
    small = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return max(d for each in small for d in (each, number // each) if d <= max(limit, 1))


def _caps(
    case: Case, types: Types, ties: Sequence[Tie], classes: Mapping[Dim, int]
) -> dict[int, int]:
    """The largest factor that each class could shrink by, were there no reshapes."""
    common: dict[int, int] = defaultdict(int)
    limit: dict[int, int] = {}

    def keep(dim: Dim, size: int, at_least: int) -> None:
        which = classes[dim]
        common[which] = math.gcd(common[which], size)
        limit[which] = min(limit.get(which, size), size // at_least)

    for value, dim in classes:
        keep((value, dim), types[value].shape[dim], SMALL)
    for value, sharding in annotated_values(case):
        pairs = zip(types[value].shape, sharding.counts(case.mesh), strict=True)
        for dim, (size, count) in enumerate(pairs):
            # An uneven split stays uneven, since a divisor of its size is no multiple either.
            keep((value, dim), *((size, count) if size % count else (size // count, 2)))
    for tie in ties:
        common[classes[tie.dims[0]]] = math.gcd(common[classes[tie.dims[0]]], *tie.multiples)
    return {which: _largest_divisor(common[which] or 1, limit[which]) for which in limit}


def _factors(caps: Mapping[int, int], equations: set[tuple[Ints, Ints]]) -> dict[int, int]:
    """Each prime is a small integer program: shrink most, with reshapes' exponents balanced."""
    involved = sorted({which for equation in equations for side in equation for which in side})
    factors = dict(caps) | dict.fromkeys(involved, 1)
    column = {which: place for place, which in enumerate(involved)}
    matrix = sparse.lil_matrix((len(equations), len(involved)))
    for row, (before, after) in enumerate(sorted(equations)):
        for sign, side in ((1, before), (-1, after)):
            for which in side:
                matrix[row, column[which]] += sign
    primes = {which: prime_factors(caps[which]) for which in involved}
    for prime in {prime for listed in primes.values() for prime in listed}:
        most = [primes[which].count(prime) for which in involved]
        best = optimize.milp(
            -np.ones(len(involved)),
            constraints=optimize.LinearConstraint(matrix, 0, 0),
            integrality=1,
            bounds=optimize.Bounds(0, most),
        )
        for which, exponent in zip(involved, best.x, strict=True):
            factors[which] *= prime ** round(exponent)
    return factors


def _rescaled(step: Step, old: Types, new: Mapping[int, Ints]) -> Step:
    op, shape = step.op, new[step.results[0]]
    source = step.operands[0] if step.operands else step.results[0]
    before, after = old[source].shape, new[source]

    def scaled(numbers: Sequence[int]) -> Iterator[int]:
        return (n * a // max(b, 1) for n, a, b in zip(numbers, after, before, strict=True))

    match op:
        case ops.Constant() | ops.Iota():
            op = replace(op, type=op.type.shaped(shape))
        case ops.BroadcastInDim() | ops.Reshape() | ops.DynamicSlice():
            op = replace(op, shape=shape)
        case ops.Slice() if before != after:
            reaches = [
                (n - 1) * stride + 1 if n else 0
                for n, stride in zip(shape, op.strides, strict=True)
            ]
            starts = tuple(
                min(s, a - r) for s, a, r in zip(scaled(op.starts), after, reaches, strict=True)
            )
            op = replace(
                op, starts=starts, limits=tuple(s + r for s, r in zip(starts, reaches, strict=True))
            )
        case ops.Pad() if op.config:
            lows, highs, interiors = zip(*op.config, strict=True)
            op = ops.Pad(
                tuple(zip(scaled(lows), scaled(highs), interiors, strict=True))
                if all(before)
                else op.config
            )
        case ops.Gather():
            kept = others(len(after), op.collapsed_dims + op.operand_batching_dims)
            sizes = {dim: shape[place] for dim, place in zip(kept, op.window_dims, strict=True)}
            op = replace(op, window=tuple(sizes.get(dim, 1) for dim in range(len(after))))
    return replace(step, op=op)


def scaled_down(case: Case) -> Case:
    types = program_types(case, limited=False)
    found = [each for step in case.program.walk() for each in relations(step, types, case.mesh)]
    ties = [each for each in found if isinstance(each, Tie)]
    if not any(type_.rank for type_ in types.values()):
        return case
    classes = _classes(types, ties)
    equations = {
        (tuple(classes[d] for d in each.before), tuple(classes[d] for d in each.after))
        for each in found
        if isinstance(each, Product)
    }
    factors = _factors(_caps(case, types, ties, classes), equations)
    shapes = {
        value: tuple(size // factors[classes[value, dim]] for dim, size in enumerate(type_.shape))
        for value, type_ in types.items()
    }
    pairs = zip(case.program.params, case.inputs, strict=True)
    inputs = tuple(replace(given, type=given.type.shaped(shapes[value])) for value, given in pairs)
    return replace(map_steps(case, lambda step: _rescaled(step, types, shapes)), inputs=inputs)
