"""The ways to run a law: JAX's `reshard`, collectives in `shard_map`, and Shardy's own ops."""

import itertools
from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from shardcheck_oracles import layout, ops
from shardcheck_oracles.case import Case, Input, Law
from shardcheck_oracles.data import Stored
from shardcheck_oracles.infer import case_types, step_types
from shardcheck_oracles.laws import LawDefinition, Route, Setting, Side
from shardcheck_oracles.mesh import Axes, Mesh, Sharding
from shardcheck_oracles.program import Program, Step
from shardcheck_oracles.tensor import NUMPY, TensorType


def law_case(law: LawDefinition, setting: Setting, route: Route) -> Case:
    sides = Side(setting, setting.mesh), Side(setting, setting.mesh)
    results = law.state(setting, *sides)
    cases = [side.case(law.name, result) for side, result in zip(sides, results, strict=True)]
    if route == "shard_map":
        cases = [_ManualSide(case).case() for case in cases]
    elif route == "shardy":
        cases = [replace(case, execution="shardy_ops") for case in cases]
    return replace(cases[0], law=Law(law.name, route, cases[1], law.witness))


def forced_apart(case: Case) -> Iterator[Case]:
    """The same law with ever stronger walls between its steps, for when its sides collapse."""
    assert case.law
    left, right = map(_with_barriers, (replace(case, law=None), case.law.other))
    yield replace(left, law=replace(case.law, other=right))
    if case.law.route == "reshard":
        other = replace(case.law.other, execution="stepwise")
        yield replace(case, law=replace(case.law, other=other))


def _with_barriers(case: Case) -> Case:
    fresh = itertools.count(max(case_types(case)) + 1)

    def rewritten(program: Program) -> Program:
        steps: list[Step] = []
        for step in program.steps:
            if step.regions:
                steps.append(replace(step, regions=tuple(map(rewritten, step.regions))))
                continue
            hidden = (next(fresh),)
            barrier = Step(step.results, ops.OptimizationBarrier(), hidden, step.shardings)
            steps += [replace(step, results=hidden), barrier]
        return replace(program, steps=tuple(steps))

    return replace(case, program=rewritten(case.program))


def _stacked(sharding: Sharding) -> Sharding:
    return Sharding((sharding.unreduced, *sharding.dims)) if sharding.unreduced else sharding


class _ManualSide:
    """Rewrites a side as the body of a `shard_map`.

    There, an unreduced value is just each device's addend. It comes in and goes out stacked
    along a new first dimension, so each addend is judged by itself.
    """

    def __init__(self, case: Case) -> None:
        self.original = case
        self.mesh: Mesh = case.mesh.with_manual(case.mesh.names)
        self.types: list[TensorType] = []
        self.steps: list[Step] = []

    def _define(self, type_: TensorType) -> int:
        self.types.append(type_)
        return len(self.types) - 1

    def _add(self, op: ops.AnyOp, *operands: int) -> int:
        (type_,) = step_types(Step((), op), [self.types[x] for x in operands], self.mesh)
        self.steps.append(Step((self._define(type_),), op, operands))
        return len(self.types) - 1

    def _filled(self, type_: TensorType, value: int) -> int:
        return self._add(ops.Constant(type_, Stored.of(np.array(value, NUMPY[type_.dtype]))))

    def _starts(self, index: int, dim: int, like: TensorType) -> list[int]:
        scalar = self.types[index]
        start = self._add(ops.Binary("multiply"), index, self._filled(scalar, like.shape[dim]))
        return [start if d == dim else self._filled(scalar, 0) for d in range(like.rank)]

    def _placed(self, whole: int, part: int, index: int, dim: int) -> int:
        starts = self._starts(index, dim, self.types[part])
        return self._add(ops.DynamicUpdateSlice(), whole, part, *starts)

    def _empty(self, part: int, dim: int, axes: tuple[str, ...]) -> int:
        type_ = self.types[part]
        return self._filled(type_.resized(dim, type_.shape[dim] * self.mesh.extent(axes)), 0)

    def _ring(self, x: int, dim: int, axes: tuple[str, ...]) -> int:
        size = self.mesh.extent(axes)
        onward = ops.CollectivePermute(axes, None, tuple((i, (i + 1) % size) for i in range(size)))
        owner = self._add(ops.AxisIndex(axes, None))
        whole = self._placed(self._empty(x, dim, axes), x, owner, dim)
        for _ in range(size - 1):
            x, owner = self._add(onward, x), self._add(onward, owner)
            whole = self._placed(whole, x, owner, dim)
        return whole

    def _permuted(self, x: int, source: Sharding, target: Sharding) -> int:
        axes = _names(self.mesh.ordered(source.splitting))
        local = Mesh.over(map(self.mesh.axis, axes))
        before, after = (layout.indices(local, s.splitting) for s in (source, target))
        pairs = tuple((before.index(shard), position) for position, shard in enumerate(after))
        return self._add(ops.CollectivePermute(axes, None, pairs), x)

    def _moved(self, via: str, x: int, source: Sharding, target: Sharding) -> int:
        lost_dim, lost = _removed(source, target)
        new_dim, new = _removed(target, source)
        type_ = self.types[x]
        match via:
            case "all_gather":
                return self._add(ops.AllGather(lost, None, lost_dim, tiled=True), x)
            case "all_slice":
                part = type_.resized(new_dim, type_.shape[new_dim] // self.mesh.extent(new))
                starts = self._starts(self._add(ops.AxisIndex(new, None)), new_dim, part)
                return self._add(ops.DynamicSlice(part.shape), x, *starts)
            case "all_to_all":
                return self._add(ops.AllToAll(new, None, new_dim, lost_dim, tiled=True), x)
            case "collective_permute":
                return self._ring(x, lost_dim, lost) if lost else self._permuted(x, source, target)
            case "all_reduce":
                axes = _names(tuple(a for a in source.unreduced if a not in target.unreduced))
                return self._add(ops.AllReduce(axes, None, "add"), x)
            case "reduce_scatter":
                return self._add(ops.ReduceScatter(new, None, new_dim, tiled=True), x)
            case "sharded_to_unreduced":
                index = self._add(ops.AxisIndex(lost, None))
                return self._placed(self._empty(x, lost_dim, lost), x, index, lost_dim)
        assert via == "replicated_to_unreduced"
        index = self._add(ops.AxisIndex(_names(target.unreduced), None))
        first = self._add(ops.Compare("eq"), index, self._filled(self.types[index], 0))
        return self._add(ops.Select(), first, x, self._filled(type_, 0))

    def case(self) -> Case:
        case = self.original
        inputs = [self._stacked_input(given) for given in case.inputs]
        params = [
            self._define(i.type.shaped(layout.shard_shape(i.type.shape, i.sharding, self.mesh)))
            for i in inputs
        ]
        local, shardings = {}, {}
        for value, param, given in zip(case.program.params, params, case.inputs, strict=True):
            local[value], shardings[value] = param, given.sharding
            if given.sharding.unreduced:
                local[value] = self._add(ops.Reshape(self.types[param].shape[1:]), param)
        for step in case.program.steps:
            (value,), (target,), operands = step.results, step.shardings, step.operands
            assert target
            shardings[value] = target
            if isinstance(step.op, ops.Reshard):
                source = shardings[operands[0]]
                local[value] = self._moved(step.op.via, local[operands[0]], source, target)
            else:
                local[value] = self._add(step.op, *(local[operand] for operand in operands))
        returns = [
            self._add(ops.Reshape((1, *self.types[local[value]].shape)), local[value])
            if shardings[value].unreduced
            else local[value]
            for value in case.program.returns
        ]
        outputs = tuple(map(_stacked, case.outputs))
        op = ops.ShardMap(self.mesh.names, tuple(i.sharding for i in inputs), outputs, False)
        numbers = itertools.count(len(self.types))
        operands, results = (tuple(next(numbers) for _ in each) for each in (inputs, outputs))
        body = Program(tuple(params), tuple(self.steps), tuple(returns))
        program = Program(operands, (Step(results, op, operands, regions=(body,)),), results)
        return replace(case, inputs=tuple(inputs), program=program, outputs=outputs)

    def _stacked_input(self, given: Input) -> Input:
        if not given.sharding.unreduced:
            return given
        shape = (self.mesh.extent(given.sharding.unreduced), *given.type.shape)
        return Input(given.type.shaped(shape), given.data, _stacked(given.sharding))


def _names(axes: Axes) -> tuple[str, ...]:
    return tuple(map(str, axes))


def _removed(source: Sharding, target: Sharding) -> tuple[int, tuple[str, ...]]:
    """The dimension that has fewer axes in `target`, and the axes that it lost."""
    for dim, (before, after) in enumerate(zip(source.dims, target.dims, strict=True)):
        if len(before) > len(after):
            return dim, _names(before[len(after) :])
    return 0, ()
