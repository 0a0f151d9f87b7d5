"""Type checking: gives every value of a case its type, or says which rule the case breaks."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import assert_never

from shardcheck_oracles import layout, ops
from shardcheck_oracles.case import Case
from shardcheck_oracles.compiling import is_storable
from shardcheck_oracles.mesh import Mesh, Sharding
from shardcheck_oracles.ops.base import others, require_alike, require_dims, several, sizes
from shardcheck_oracles.program import Program, Step
from shardcheck_oracles.tensor import InvalidCaseError, TensorType, require

MAX_TENSOR_BYTES = 1 << 32
MAX_RANK = 16
MAX_NESTING = 32
MAX_REPEATS = 1000

Types = Mapping[int, TensorType]
Results = tuple[TensorType, ...]


@lru_cache(maxsize=256)
def case_types(case: Case) -> Types:
    """The types of the first side's values. Both sides of a law are checked."""
    if case.law:
        require(not case.law.other.law, "a law has two sides")
        case_types(case.law.other)
    case.mesh.validate()
    require(case.mesh.axes and not case.mesh.named("manual"), "a case starts on a global mesh")
    require(1 <= case.repeats <= MAX_REPEATS, f"repeats must be from 1 to {MAX_REPEATS}")
    for name, value in case.compiler_options:
        require(is_storable(name, value), "a case cannot hold the compiler option {!r}", name)
    require(case.inputs and case.outputs, "a case needs an input and an output")
    require(len(case.program.returns) == len(case.outputs), "each output needs a sharding")
    types = program_types(case)
    shardings = (*(given.sharding for given in case.inputs), *case.outputs)
    for value, sharding in zip(case.program.params + case.program.returns, shardings, strict=True):
        _require_even(types[value], sharding, case.mesh)
    return types


def program_types(case: Case, *, limited: bool = True) -> Types:
    """Checks the steps alone. A program that is not to be run may have tensors of any size."""
    checker = _Checker(limited)
    checker.program(case.program, tuple(given.type for given in case.inputs), case.mesh)
    return checker.types


def step_types(step: Step, operands: Sequence[TensorType], mesh: Mesh) -> Results:
    return _Checker().results(step, tuple(operands), mesh)


def group_size(op: ops.Collective, mesh: Mesh) -> int:
    require(op.axes and len(set(op.axes)) == len(op.axes), "axes must be distinct")
    require(set(op.axes) <= set(mesh.named("manual")), f"axes {op.axes} are not all manual")
    size = mesh.extent(op.axes)
    if op.groups is None:
        return size
    members = sorted(index for group in op.groups for index in group)
    require(members == list(range(size)) and all(op.groups), "groups must cover each index once")
    equal = len({len(group) for group in op.groups}) == 1
    require(equal or isinstance(op, ops.AllReduce), "groups must be of one size")
    return len(op.groups[0])


def _require_even(type_: TensorType, sharding: Sharding, mesh: Mesh) -> None:
    sharding.validate(type_.rank, mesh)
    require(sharding.divides(type_.shape, mesh), "{} does not divide {}", sharding, type_)


def _without(type_: TensorType, dim: int) -> TensorType:
    require_dims([dim], type_.rank)
    return type_.shaped(sizes(type_, others(type_.rank, [dim])))


def _stacked(type_: TensorType, dim: int, size: int) -> TensorType:
    require_dims([dim], type_.rank + 1)
    return type_.shaped((*type_.shape[:dim], size, *type_.shape[dim:]))


def _keeps_sums(op: ops.Op) -> bool:
    """Whether the sum of its results for several addends is its result for their sum."""
    if isinstance(op, ops.Reduce):
        return op.kinds == ("add",)
    moves = ops.Reshape | ops.Transpose | ops.Slice | ops.Concatenate | ops.BroadcastInDim
    return isinstance(op, moves) or op.name in ("negate", "add", "subtract")


def _require_addends_unseen(op: ops.ShardMap, body: Program) -> None:
    """How an unreduced operand is divided among the devices is open, so nothing may show it."""
    pairs = zip(body.params, op.in_specs, strict=True)
    pending = {param: frozenset(spec.unreduced) for param, spec in pairs if spec.unreduced}
    for step in body.steps if pending else ():
        axes, *others = {pending.get(operand) for operand in step.operands} or {None}
        require(not others, "{} mixes addends with other values", step.op.name)
        if not axes:
            continue
        if isinstance(total := step.op, ops.AllReduce | ops.ReduceScatter):
            is_total = total.kind == "add" and not total.groups and set(total.axes) == axes
            require(is_total, "a sum of addends must be over their axes")
        else:
            require(_keeps_sums(step.op), "{} would show how a sum is divided", step.op.name)
            pending |= dict.fromkeys(step.results, axes)
    for value, spec in zip(body.returns, op.out_specs, strict=True):
        kept = pending.get(value, frozenset(spec.unreduced))
        require(kept == frozenset(spec.unreduced), "addends must leave as unreduced")


class _Checker:
    def __init__(self, limited: bool = True) -> None:
        self.largest = MAX_TENSOR_BYTES if limited else math.inf
        self.types: dict[int, TensorType] = {}
        self.depth = 0

    def program(self, program: Program, params: Results, mesh: Mesh) -> Results:
        self.depth += 1
        require(self.depth <= MAX_NESTING, f"regions nest deeper than {MAX_NESTING}")
        scope: dict[int, TensorType] = {}

        def define(values: Sequence[int], types: Results) -> None:
            require(len(values) == len(types), f"{len(types)} values are given {len(values)} names")
            for value, type_ in zip(values, types, strict=True):
                require(value >= 0 and value not in self.types, f"%{value} is defined twice")
                require(min(type_.shape, default=0) >= 0, "{} has a negative size", type_)
                require(type_.rank <= MAX_RANK, f"a rank of {type_.rank} is over {MAX_RANK}")
                require(type_.nbytes <= self.largest, "{} is over the limit of 4 GiB", type_)
                scope[value] = self.types[value] = type_

        def used(values: Sequence[int]) -> Results:
            require(all(value in scope for value in values), f"some of {values} are not defined")
            return tuple(scope[value] for value in values)

        define(program.params, params)
        for step in program.steps:
            try:
                results = self.results(step, used(step.operands), mesh)
                define(step.results, results)
                require(len(step.shardings) in (0, len(results)), "one sharding a result")
                for sharding, type_ in zip(step.shardings, results, strict=False):
                    if sharding:
                        sharding.validate(type_.rank, mesh)
            except (ValueError, TypeError) as error:  # Either can mean a wrong number of operands.
                raise InvalidCaseError(f"{step.source or step.op.name}: {error}") from error
        self.depth -= 1
        return used(program.returns)

    def results(self, step: Step, operands: Results, mesh: Mesh) -> Results:
        op = step.op
        if isinstance(op, ops.AnyRegionOp):
            return self._region_results(op, step.regions, operands, mesh)
        require(not step.regions, "this op has no regions")
        if isinstance(op, ops.Collective):
            return several(op.infer(group_size(op, mesh), *operands))
        return several(op.infer(*operands))

    def _shard_map(self, op: ops.ShardMap, body: Program, operands: Results, mesh: Mesh) -> Results:
        require(op.axes and len(set(op.axes)) == len(op.axes), "axes must be distinct")
        require(all(mesh.axis(a).kind != "manual" for a in op.axes), "an axis is already manual")
        for spec in op.in_specs + op.out_specs:
            require(spec.only(op.axes) == spec, "{} names an axis that is not manual", spec)
        shards = []
        for type_, spec in zip(operands, op.in_specs, strict=True):
            _require_even(type_, spec, mesh)
            shards.append(type_.shaped(layout.shard_shape(type_.shape, spec, mesh)))
        results = []
        _require_addends_unseen(op, body)
        returned = self.program(body, tuple(shards), mesh.with_manual(op.axes))
        for type_, spec in zip(returned, op.out_specs, strict=True):
            spec.validate(type_.rank, mesh)
            pairs = zip(type_.shape, spec.counts(mesh), strict=True)
            results.append(type_.shaped(size * count for size, count in pairs))
        return tuple(results)

    def _region_results(
        self, op: ops.AnyRegionOp, regions: Sequence[Program], operands: Results, mesh: Mesh
    ) -> Results:
        wanted = {ops.While: 2, ops.Switch: max(1, len(regions))}.get(type(op), 1)
        require(len(regions) == wanted, f"it needs {wanted} regions")
        body = regions[-1]
        match op:
            case ops.ShardMap():
                return self._shard_map(op, body, operands, mesh)
            case ops.While():
                verdict = self.program(regions[0], operands, mesh)
                require(verdict == (TensorType("bool", ()),), "the condition must give a bool")
                results = self.program(body, operands, mesh)
                require(results == operands[: op.carries], "the body changes a carry's type")
                return results
            case ops.Scan():
                carries, stacks, rest = op.parts(operands)
                rows = tuple(_without(stack, 0) for stack in stacks)
                (trips,) = {stack.shape[0] for stack in stacks}
                require(trips > 0 and op.unroll > 0, "there must be a row")
                results = self.program(body, (*carries, *rows, *rest), mesh)
                require(results[: op.carries] == carries, "the body changes a carry's type")
                return (*carries, *(_stacked(row, 0, trips) for row in results[op.carries :]))
            case ops.Switch():
                require(operands[:1] == (TensorType("s32", ()),), "the index must be an s32")
                branches = {self.program(region, operands[1:], mesh) for region in regions}
                require(len(branches) == 1, "branches give different types")
                return branches.pop()
            case ops.Remat() | ops.Call():
                return self.program(body, operands, mesh)
            case ops.Vmap():
                pairs = list(zip(operands, op.in_dims, strict=True))
                rows_ = tuple(x if dim is None else _without(x, dim) for x, dim in pairs)
                (batch,) = {x.shape[dim] for x, dim in pairs if dim is not None}
                require(batch > 0 and mesh.extent(op.spmd_axes), "there must be a row")
                return tuple(
                    _stacked(x, op.out_dim, batch) for x in self.program(body, rows_, mesh)
                )
            case ops.Jvp() | ops.Grad():
                seed, *arguments = operands
                require_dims([op.wrt], len(arguments))
                (result,) = self.program(body, tuple(arguments), mesh)
                ends = (arguments[op.wrt], result)
                require(all(end.traits.kind == "float" for end in ends), "it needs floats")
                require_alike(seed, ends[isinstance(op, ops.Grad)])
                return (ends[isinstance(op, ops.Jvp)],)
            case ops.Fold():
                inputs, scalars = operands[: len(operands) // 2], operands[len(operands) // 2 :]
                require(self.program(body, scalars * 2, mesh) == scalars, "the body changes a type")
                require_dims(op.dims, inputs[0].rank)
                return tuple(x.shaped(sizes(x, others(x.rank, op.dims))) for x in inputs)
            case ops.SortBy():
                require_dims([op.dim], operands[0].rank)
                self.program(body, tuple(x.shaped(()) for x in operands for _ in "ab"), mesh)
                return operands
            case _:
                assert_never(op)
