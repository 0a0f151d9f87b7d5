"""Runs a program in NumPy: unsharded, and inside a `shard_map` on all devices in lockstep."""

import copy
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import assert_never

import numpy as np

from shardcheck_oracles import bounds, derivatives, differences, layout, ops
from shardcheck_oracles.accuracy import STANDARD, Accuracy, maybe_flushed
from shardcheck_oracles.bounds import Value, settled
from shardcheck_oracles.case import Case, Input
from shardcheck_oracles.mesh import Mesh, Sharding
from shardcheck_oracles.ops.base import others, several
from shardcheck_oracles.program import Program, Step
from shardcheck_oracles.tensor import Array, cut, require, widen

MAX_ITERATIONS = 1000
"""For a case's own loops. XLA turns some ops into longer ones."""

Lanes = Sequence[Value]
"""A value on each device of the manual axes, or just once if all of them hold the same."""


def input_value(given: Input, mesh: Mesh) -> Value:
    content = maybe_flushed(Value(given.content(mesh)))
    return apply(ops.Reduce(("add",), (0,)), [content])[0] if given.sharding.unreduced else content


def bounded_values(
    case: Case, accuracy: Accuracy = STANDARD, most_trips: int = MAX_ITERATIONS
) -> dict[int, Value]:
    """Every value at the top level of the case, with the worst error that it can have."""
    with np.errstate(all="ignore"):
        inputs = [[input_value(given, case.mesh)] for given in case.inputs]
        scope = Lockstep(case.mesh, accuracy=accuracy, most_trips=most_trips).scope(
            case.program, inputs
        )
    return {number: lanes[0] for number, lanes in scope.items()}


def apply(
    op: ops.Op, operands: Sequence[Value], *, bounded: bool = True, accuracy: Accuracy = STANDARD
) -> list[Value]:
    given = [operand.array for operand in operands]
    if not bounded:
        return [Value(array) for array in several(op.computed(*given))]
    result = op.reference(*given)
    arrays = several(result)
    if isinstance(op, ops.Constant):
        return [maybe_flushed(Value(result))]
    slack = op.slack(operands, result)
    if accuracy != STANDARD and not isinstance(slack, tuple):
        slack = bounds.total(slack, accuracy.slack(op, operands, arrays[0]))
    if slack is None:
        return [Value(array) for array in arrays]
    slacks = slack if isinstance(slack, tuple) else (slack,) * len(arrays)
    return [settled(*pair) for pair in zip(arrays, slacks, strict=True)]


def _lanewise(function: Callable[..., Sequence[Value]], *operands: Lanes) -> list[Lanes]:
    count = max(map(len, operands), default=1)
    if count == 1:
        return [[value] for value in function([lanes[0] for lanes in operands])]
    full = [lanes if len(lanes) == count else [lanes[0]] * count for lanes in operands]
    return list(zip(*map(function, zip(*full, strict=True)), strict=True))


def _at_once(function: Callable[..., Sequence[Value]], operands: Sequence[Lanes]) -> list[Lanes]:
    """Applies a function that treats a new first dimension as a batch, to all devices together."""
    count = max(map(len, operands))
    if count == 1 or len({lanes[0].array.ndim for lanes in operands}) > 1:
        return _lanewise(function, *operands)
    stacks = [Value(np.array([value.array for value in lanes])) for lanes in operands]
    return [[Value(out.array[i, ...]) for i in range(count)] for out in function(stacks)]


def _taken(lanes: Lanes, index: int, dim: int) -> Lanes:
    return [value.map(lambda x: np.asarray(x.take(index, dim))) for value in lanes]


def _stacked(rows: Sequence[Lanes], dim: int) -> Lanes:
    def stack(values: Sequence[Value]) -> list[Value]:
        slack = None if bounds.all_exact(values) else np.stack([v.spread for v in values], dim)
        return [Value(np.stack([value.array for value in values], dim), slack)]

    return _lanewise(stack, *rows)[0]


def _chosen(choices: Sequence[int], options: Sequence[Sequence[Lanes]]) -> list[Lanes]:
    """For each lane, the results of the option that it chose."""
    return [
        [result[choice][lane % len(result[choice])] for lane, choice in enumerate(choices)]
        for result in zip(*options, strict=True)
    ]


def _widest(lanes: Lanes) -> Lanes:
    dtype = lanes[0].array.dtype
    if dtype.kind in "biu" or dtype in (np.float64, np.complex128):
        return lanes
    return [value.map(widen) for value in lanes]


def _decided(lanes: Lanes) -> list[int]:
    require(bounds.all_exact(lanes), "control flow depends on an uncertain value")
    return [int(value.array) for value in lanes]


class Lockstep:
    """Evaluates programs on every device of `manual` at once.

    With `bounded` off it computes values alone, as a backend would.
    """

    def __init__(
        self,
        mesh: Mesh,
        manual: Sequence[str] = (),
        *,
        bounded: bool = True,
        accuracy: Accuracy = STANDARD,
        most_trips: int = MAX_ITERATIONS,
    ) -> None:
        self.mesh, self.most_trips = mesh, most_trips
        self.grid = Mesh.over(map(mesh.axis, manual))
        self.bounded, self.accuracy = bounded, accuracy
        self.trace: list[Array] | None = None
        """Where this is set, floats are computed in their widest types, and every value is kept."""

    def scope(self, program: Program, params: Sequence[Lanes]) -> dict[int, Lanes]:
        scope = dict(zip(program.params, params, strict=True))
        for step in program.steps:
            operands = [scope[operand] for operand in step.operands]
            if self.trace is None:
                results = self.step(step, operands)
            else:
                results = list(map(_widest, self.step(differences.widened(step), operands)))
                self.trace += [value.array for lanes in results for value in lanes]
                self.trace += differences.hidden_kinks(step, operands)
            scope.update(zip(step.results, results, strict=True))
        return scope

    def run(self, program: Program, params: Sequence[Lanes]) -> list[Lanes]:
        scope = self.scope(program, params)
        return [scope[number] for number in program.returns]

    def step(self, step: Step, operands: Sequence[Lanes]) -> Sequence[Lanes]:
        op = step.op
        if isinstance(op, ops.Collective):
            return [self._collective(op, operands)]
        if step.regions and isinstance(op, ops.AnyRegionOp):
            return self._regions(op, step.regions, operands)
        function = partial(apply, op, bounded=self.bounded, accuracy=self.accuracy)
        if not self.bounded and isinstance(op, ops.Elementwise):
            return _at_once(function, operands)
        return _lanewise(function, *operands)

    def _collective(self, op: ops.Collective, operands: Sequence[Lanes]) -> Lanes:
        groups = layout.groups(self.grid, op.axes)
        if op.groups is not None:
            groups = tuple(tuple(along[i] for i in part) for along in groups for part in op.groups)
        results: dict[int, Value] = {}
        for group in groups:
            members = [[lanes[lane % len(lanes)] for lane in group] for lanes in operands]
            arrays = op.reference(len(group), *([v.array for v in values] for values in members))
            slacks = (op.group_slack(members) if self.bounded else ()) or [None] * len(group)
            results.update(zip(group, map(settled, arrays, slacks, strict=True), strict=True))
        lanes = [results[lane] for lane in range(self.grid.size)]
        uniform = bounds.all_exact(lanes) and all(v.array is lanes[0].array for v in lanes)
        return lanes[:1] if uniform else lanes

    def _regions(
        self, op: ops.AnyRegionOp, regions: Sequence[Program], operands: Sequence[Lanes]
    ) -> Sequence[Lanes]:
        body = regions[-1]
        match op:
            case ops.ShardMap():
                return self._shard_map(op, body, operands)
            case ops.While():
                return self._while(op, regions[0], body, operands)
            case ops.Scan():
                return self._scan(op, body, operands)
            case ops.Switch():
                choices = [i if 0 <= i < len(regions) else -1 for i in _decided(operands[0])]
                taken = sorted(set(choices))
                options = [self.run(regions[choice], operands[1:]) for choice in taken]
                return (
                    options[0]
                    if len(taken) == 1
                    else _chosen([taken.index(choice) for choice in choices], options)
                )
            case ops.Remat() | ops.Call():
                return self.run(body, operands)
            case ops.Vmap():
                pairs = list(zip(operands, op.in_dims, strict=True))
                size = next(x[0].array.shape[dim] for x, dim in pairs if dim is not None)
                results = [
                    self.run(body, [x if dim is None else _taken(x, row, dim) for x, dim in pairs])
                    for row in range(size)
                ]
                return [_stacked(rows_, op.out_dim) for rows_ in zip(*results, strict=True)]
            case ops.Jvp() | ops.Grad():
                return [self._derivative(op, body, operands)]
            case ops.Fold():
                return _lanewise(partial(self._fold, op, body), *operands)
            case ops.SortBy():
                return _lanewise(partial(self._sort_by, op, body), *operands)
            case _:
                assert_never(op)

    def _scan(self, op: ops.Scan, body: Program, operands: Sequence[Lanes]) -> Sequence[Lanes]:
        carries, stacks, rest = op.parts(operands)
        trips = range(len(stacks[0][0].array))
        written = {}
        for index in reversed(trips) if op.reverse else trips:
            rows = [_taken(stack, index, 0) for stack in stacks]
            results = self.run(body, [*carries, *rows, *rest])
            carries, written[index] = tuple(results[: op.carries]), results[op.carries :]
        outputs = zip(*(written[index] for index in trips), strict=True)
        return [*carries, *(_stacked(rows_, 0) for rows_ in outputs)]

    def _while(
        self, op: ops.While, condition: Program, body: Program, operands: Sequence[Lanes]
    ) -> Sequence[Lanes]:
        carries, rest = list(operands[: op.carries]), list(operands[op.carries :])
        limit = self.most_trips * (1 if self.bounded else 20)
        for _ in range(limit):
            going = _decided(self.run(condition, carries + rest)[0])
            if not any(going):
                break
            after = self.run(body, carries + rest)
            carries = after if all(going) else _chosen(going, [carries, after])
        require(not any(going), f"a loop runs more than {limit} times")
        return carries

    def _shard_map(self, op: ops.ShardMap, body: Program, operands: Sequence[Lanes]) -> list[Lanes]:
        inner = copy.copy(self)
        inner.grid = Mesh.over(map(self.mesh.axis, self.grid.names + op.axes))
        local = Mesh.over(map(self.mesh.axis, op.axes))
        params: list[Lanes] = []
        for lanes, spec in zip(operands, op.in_specs, strict=True):
            windows = layout.windows(lanes[0].array.shape, spec, local)
            params.append(
                [
                    lanes[outer % len(lanes)].map(partial(cut, window=window))
                    for outer in range(self.grid.size)
                    for window in windows
                ]
            )
            if spec.unreduced:
                params[-1] = inner._as_addends(params[-1], spec)
        results: list[Lanes] = []
        for lanes, spec in zip(inner.run(body, params), op.out_specs, strict=True):
            if spec.unreduced:
                total = ops.AllReduce(tuple(map(str, spec.unreduced)), None, "add")
                lanes = inner._collective(total, [lanes])
            full = [lanes[lane % len(lanes)] for lane in range(inner.grid.size)]
            starts = range(0, len(full), local.size)
            results.append([self.whole(full[i : i + local.size], spec, local) for i in starts])
        return results

    def whole(self, shards: Lanes, spec: Sharding, mesh: Mesh) -> Value:
        """Joins what the devices of a `shard_map` give."""
        for shard, twin in zip(shards, layout.first_replicas(spec, mesh), strict=True):
            own, first = shard.array, shards[twin].array
            require(
                own is first or np.array_equal(widen(own), widen(first), equal_nan=True),
                "a result differs along an axis that {} calls replicated",
                spec,
            )
        return assembled(shards, spec, mesh)

    def _as_addends(self, lanes: Lanes, spec: Sharding) -> Lanes:
        """One device of each group holds the whole sum."""
        firsts = {group[0] for group in layout.groups(self.grid, spec.unreduced)}
        return [v if lane in firsts else v.map(np.zeros_like) for lane, v in enumerate(lanes)]

    def _derivative(
        self, op: ops.Jvp | ops.Grad, body: Program, operands: Sequence[Lanes]
    ) -> Lanes:
        """All devices' values are stacked, so that the body is one function of one array."""
        count, (seed, *arguments) = self.grid.size, operands

        def stacked(lanes: Lanes) -> Value:
            return _stacked([[lanes[lane % len(lanes)]] for lane in range(count)], 0)[0]

        def unstacked(value: Value) -> Lanes:
            return [value.map(partial(cut, window=[lane])) for lane in range(count)]

        def function(point: Value, *, bounded: bool, trace: list[Array] | None = None) -> Value:
            machine = copy.copy(self)
            machine.bounded, machine.trace = bounded, trace
            params = [unstacked(point) if i == op.wrt else x for i, x in enumerate(arguments)]
            given = params if trace is None else list(map(_widest, params))
            return stacked(machine.run(body, given)[0])

        at, reverse = stacked(arguments[op.wrt]), isinstance(op, ops.Grad)
        if op.nonlinear or not self.bounded:
            exact = all(map(bounds.all_exact, operands))
            found = differences.derivative(function, at, stacked(seed), reverse=reverse)
            if not self.bounded:
                return unstacked(Value(np.where(found.spread == np.inf, np.nan, found.array)))
            is_defined = exact and (function(at, bounded=True).spread < np.inf).all()
            return unstacked(found if is_defined else settled(found.array, np.array(np.inf)))
        if reverse and any(map(self._averages_cotangents, body.walk())):
            return unstacked(settled(np.zeros_like(at.array), np.array(np.inf)))
        rule = derivatives.vjp if reverse else derivatives.jvp
        return unstacked(rule(function, at, stacked(seed), quadratic=op.quadratic))

    def _averages_cotangents(self, step: Step) -> bool:
        """JAX transposes an unchecked replicated result by a division, which may round."""
        op = step.op
        return (isinstance(op, ops.ShardMap) and not op.check_vma) and any(
            (self.mesh.extent(op.axes) // self.mesh.extent(spec.splitting)).bit_count() > 1
            for spec in op.out_specs
        )

    def _elementwise(self, body: Program, arrays: Sequence[Array]) -> list[Array]:
        results = Lockstep(self.mesh, bounded=False).run(body, [[Value(x)] for x in arrays])
        shape = np.broadcast_shapes(*(array.shape for array in arrays))
        return [np.broadcast_to(lanes[0].array, shape) for lanes in results]

    def _fold(self, op: ops.Fold, body: Program, operands: Lanes) -> Lanes:
        count = len(operands) // 2
        shape = operands[0].array.shape
        kept = others(len(shape), op.dims)
        flat = (math.prod(shape[d] for d in op.dims), *(shape[d] for d in kept))
        rows = [
            np.concatenate(
                [
                    np.full((1, *flat[1:]), start.array),
                    x.array.transpose(op.dims + kept).reshape(flat),
                ]
            )
            for x, start in zip(operands[:count], operands[count:], strict=True)
        ]
        while pairs := len(rows[0]) // 2:
            halves = [row[first : 2 * pairs : 2] for first in (0, 1) for row in rows]
            merged = zip(self._elementwise(body, halves), rows, strict=True)
            rows = [np.concatenate([new, row[2 * pairs :]]) for new, row in merged]
        state = [row[0, ...] for row in rows]
        doubt = sum(value.spread for value in operands[:count]) + np.zeros(shape)
        return [settled(x, bounds.undefined_where((doubt > 0).any(op.dims))) for x in state]

    def _sort_by(self, op: ops.SortBy, body: Program, operands: Lanes) -> Lanes:
        rows = [np.moveaxis(value.array, op.dim, -1) for value in operands]
        pairs = [side for row in rows for side in (row[..., :, None], row[..., None, :])]
        (less,) = self._elementwise(body, pairs)
        # An element's place is the number of others that must come before it.
        earlier = np.triu(np.ones(less.shape[-2:], bool), 1)
        places = (less | (earlier & ~less.swapaxes(-1, -2))).sum(-2)
        order = np.moveaxis(np.argsort(places, -1, "stable"), -1, op.dim)
        doubt = sum(value.spread for value in operands) + np.zeros(order.shape)
        slack = bounds.undefined_where((doubt > 0).any(op.dim, keepdims=True))
        return [settled(np.take_along_axis(v.array, order, op.dim), slack) for v in operands]


def assembled(shards: Lanes, spec: Sharding, mesh: Mesh) -> Value:
    first = shards[0].array
    shape = tuple(n * count for n, count in zip(first.shape, spec.counts(mesh), strict=True))
    array = np.empty(shape, first.dtype)
    slack = None if bounds.all_exact(shards) else np.zeros(shape)
    for shard, window in zip(shards, layout.windows(shape, spec, mesh), strict=True):
        array[window] = shard.array
        if slack is not None:
            slack[window] = np.maximum(slack[window], shard.spread)
    return Value(array, slack)
