"""Data and precision for imported programs, which were not built to be exact."""

import math
from collections.abc import Iterator

from msgspec.structs import replace

from shardcheck_oracles import ops
from shardcheck_oracles.case import Case
from shardcheck_oracles.data import Data, Scattered
from shardcheck_oracles.infer import Types, program_types
from shardcheck_oracles.ops.base import Movement
from shardcheck_oracles.program import Program, Step
from shardcheck_oracles.tensor import TensorType, traits

_FRACTION_BITS = 16
_NEEDS_POSITIVES = ("sqrt", "rsqrt", "log", "log_plus_one", "power", "divide", "remainder")


def _index_range(step: Step, place: int, types: Types) -> tuple[int, int] | None:
    """For an operand that is an index: values that reach a little past both ends."""
    op, shape = step.op, types[step.operands[0]].shape
    if isinstance(op, ops.Windowed) and place == 1:
        return 0, min(shape[dim] for dim in op.indexed_dims) if op.indexed_dims else 0
    if isinstance(op, ops.DynamicSlice | ops.DynamicUpdateSlice) and place >= op.carried:
        return 0, shape[place - op.carried]
    return None


def _clipped(seed: int, type_: TensorType, low: int, high: int) -> Scattered:
    kind = type_.traits
    return Scattered(
        seed, int(max(low, kind.lowest, -kind.capacity)), int(min(high, kind.capacity))
    )


def _exact_data(step: Step, place: int, types: Types) -> Data:
    op, type_ = step.op, types[step.operands[place]]
    if span := _index_range(step, place, types):
        return _clipped(place, type_, *span)
    if op.name in _NEEDS_POSITIVES or op.name.startswith("shift"):
        return _clipped(place, type_, 1, 5)
    room = (
        min(
            each.traits.capacity for each in (type_, types[step.results[0]]) if each.dtype != "bool"
        )
        if type_.dtype != "bool"
        else 1
    )
    sizes = [max(types[value].size, 1) for value in (step.operands[0], step.results[0])]
    if isinstance(op, Movement | ops.Sort | ops.TopK | ops.Compare | ops.Select | ops.Convert):
        bound = min(room, 2**30)
    elif isinstance(op, ops.DotGeneral | ops.Convolution):
        bound = math.isqrt(room // max(1, op.terms(types[step.operands[1]])))
        if op.precision == "default":  # A matrix unit may round its operands to bfloat16.
            bound = min(bound, traits("bf16").capacity)
    else:
        bound = min(
            8 if isinstance(op, ops.Elementwise | ops.RegionOp) else 2**10,
            room * sizes[1] // (8 * sizes[0]),
        )
    return _clipped(place, type_, -max(bound, 1), max(bound, 1))


def with_exact_data(case: Case) -> Case:
    """For a case of one step: small integers, for which the op is exact if it can be."""
    step, types = case.program.steps[-1], program_types(case)
    moved = {each.operands[0]: each.results[0] for each in case.program.steps[:-1] if each.operands}
    places = {operand: place for place, operand in enumerate(step.operands)}
    inputs = tuple(
        replace(given, data=_exact_data(step, places[moved.get(value, value)], types))
        for value, given in zip(case.program.params, case.inputs, strict=True)
        if moved.get(value, value) in places
    )
    return replace(case, inputs=inputs or case.inputs)


def _feeding_products(program: Program, signed: set[int]) -> None:
    """Finds the values that reach a matrix product after no more than being moved."""
    for step in reversed(program.steps):
        for region in step.regions:
            signed.update(
                r for r, v in zip(region.returns, step.results, strict=False) if v in signed
            )
            _feeding_products(region, signed)
            pairs = zip(reversed(step.operands), reversed(region.params), strict=False)
            signed.update(operand for operand, param in pairs if param in signed)
        moves = (
            isinstance(step.op, Movement | ops.Convert | ops.Gather) and step.results[0] in signed
        )
        if moves or isinstance(step.op, ops.DotGeneral | ops.Convolution):
            signed.update(step.operands)


def _model_data(case: Case, seed: int) -> Iterator[Data]:
    signed: set[int] = set()
    _feeding_products(case.program, signed)
    longest = max((size for given in case.inputs for size in given.type.shape), default=1)
    for index, (value, given) in enumerate(zip(case.program.params, case.inputs, strict=True)):
        type_, own_seed = given.type, seed + 3 * index
        bits = min(_FRACTION_BITS, type_.traits.capacity.bit_length() - 2)
        if not type_.traits.rounds:
            yield _clipped(own_seed, type_, 0, longest if seed else 3)
        elif value in signed:
            # Error bounds grow with the sum of a row's magnitudes, so that is kept near 1.
            smaller = min(max(type_.shape, default=1).bit_length() - 1, 6)
            yield Scattered(own_seed, -(2**bits), 2**bits, fraction_bits=bits + smaller)
        else:  # Scales and optimizer moments must be positive.
            yield Scattered(own_seed, 2**bits // 16 + 1, 2**bits, fraction_bits=bits)


def with_model_data(case: Case, seed: int = 0) -> Case:
    """Fractions of the size that weights have, so that no activation saturates."""
    pairs = zip(case.inputs, _model_data(case, seed), strict=True)
    return replace(case, inputs=tuple(replace(given, data=data) for given, data in pairs))
