"""General rewrites of cases: mapping over their parts, and dropping what nothing uses."""

from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from shardcheck_oracles import ops
from shardcheck_oracles.case import Case, Input
from shardcheck_oracles.data import Data, Stored
from shardcheck_oracles.evaluate import input_value
from shardcheck_oracles.infer import case_types
from shardcheck_oracles.mesh import Axis, Mesh, Sharding
from shardcheck_oracles.program import Program, Step
from shardcheck_oracles.tensor import TensorType


def picked[T](items: Sequence[T], indices: Sequence[int]) -> tuple[T, ...]:
    return tuple(items[index] for index in indices) if items else ()


def with_item[T](items: Sequence[T], index: int, *new: T) -> tuple[T, ...]:
    return (*items[:index], *new, *items[index + 1 :])


def expand_steps(case: Case, change: Callable[[Step], Sequence[Step]]) -> Case:
    """Puts any number of steps in the place of each, those of regions first."""

    def expanded(program: Program) -> Program:
        steps = (replace(s, regions=tuple(map(expanded, s.regions))) for s in program.steps)
        return replace(program, steps=tuple(new for step in steps for new in change(step)))

    return replace(case, program=expanded(case.program))


def map_steps(case: Case, change: Callable[[Step], Step]) -> Case:
    return expand_steps(case, lambda step: [change(step)])


def map_shardings(case: Case, change: Callable[[Sharding], Sharding]) -> Case:
    """Changes every sharding of one side, those of `shard_map` too."""

    def changed(step: Step) -> Step:
        op = step.op
        if isinstance(op, ops.ShardMap):
            in_specs, out_specs = (tuple(map(change, each)) for each in (op.in_specs, op.out_specs))
            op = replace(op, in_specs=in_specs, out_specs=out_specs)
        return replace(step, op=op, shardings=tuple(s and change(s) for s in step.shardings))

    inputs = tuple(replace(given, sharding=change(given.sharding)) for given in case.inputs)
    return replace(
        map_steps(case, changed), inputs=inputs, outputs=tuple(map(change, case.outputs))
    )


def variants(program: Program, vary: Callable[[Program], Iterator[Program]]) -> Iterator[Program]:
    """The program with one change that `vary` offers, in itself or in any one region."""
    yield from vary(program)
    for index, step in enumerate(program.steps):
        for place, region in enumerate(step.regions):
            for changed in variants(region, vary):
                new = replace(step, regions=with_item(step.regions, place, changed))
                yield replace(program, steps=with_item(program.steps, index, new))


def _used(program: Program) -> set[int]:
    return {*program.returns, *(operand for step in program.steps for operand in step.operands)}


def _live_carries(body: Program, carries: int, wanted: set[int]) -> set[int]:
    """These results of a loop's body, and the carries that they come to depend on."""
    while True:
        used = _used(
            without_dead_steps(replace(body, returns=picked(body.returns, sorted(wanted))))
        )
        needed = {index for index in range(carries) if body.params[index] in used}
        if needed <= wanted:
            return wanted
        wanted = wanted | needed


def _without_dead_carries(step: Step, op: ops.While | ops.Scan, live: set[int]) -> Step:
    *conditions, body = step.regions
    wanted = {index for index, result in enumerate(step.results) if result in live}
    for condition in conditions:
        used = _used(without_dead_steps(condition))
        wanted |= {index for index in range(op.carries) if condition.params[index] in used}
    kept = sorted(_live_carries(body, op.carries, wanted))
    carried = [index for index in kept if index < op.carries]
    params = [*carried, *range(op.carries, len(body.params))]
    regions = [*conditions, replace(body, returns=picked(body.returns, kept))]
    return replace(
        step,
        op=replace(op, carries=len(carried)),
        operands=picked(step.operands, params),
        results=picked(step.results, kept),
        shardings=picked(step.shardings, kept),
        regions=tuple(replace(r, params=picked(r.params, params)) for r in regions),
    )


def _without_dead_results(step: Step, live: set[int]) -> Step:
    op = step.op
    if isinstance(op, ops.While | ops.Scan):
        return _without_dead_carries(step, op, live)
    if not isinstance(op, ops.ShardMap | ops.Remat | ops.Call | ops.Vmap | ops.Switch):
        return step
    kept = [index for index, result in enumerate(step.results) if result in live]
    return replace(
        step,
        op=replace(op, out_specs=picked(op.out_specs, kept))
        if isinstance(op, ops.ShardMap)
        else op,
        results=picked(step.results, kept),
        shardings=picked(step.shardings, kept),
        regions=tuple(replace(r, returns=picked(r.returns, kept)) for r in step.regions),
    )


def _without_dead_params(step: Step) -> Step:
    op, regions = step.op, step.regions
    if not regions or isinstance(op, ops.Fold | ops.SortBy):
        return step
    needed = {i for region in regions for i, p in enumerate(region.params) if p in _used(region)}
    match op:
        case ops.While():
            needed |= set(range(op.carries))
        case ops.Scan():
            stacks = needed & set(range(op.carries, op.carries + op.stacks)) or {op.carries}
            needed |= set(range(op.carries)) | stacks
            op = replace(op, stacks=len(stacks))
        case ops.Jvp() | ops.Grad():
            needed.add(op.wrt)
            op = replace(op, wrt=sorted(needed).index(op.wrt))
        case ops.Vmap():
            needed.add(next(i for i, dim in enumerate(op.in_dims) if dim is not None))
            op = replace(op, in_dims=picked(op.in_dims, sorted(needed)))
        case ops.ShardMap():
            op = replace(op, in_specs=picked(op.in_specs, sorted(needed)))
    own = len(step.operands) - len(regions[0].params)
    return replace(
        step,
        op=op,
        operands=step.operands[:own] + picked(step.operands[own:], sorted(needed)),
        regions=tuple(replace(r, params=picked(r.params, sorted(needed))) for r in regions),
    )


def without_dead_steps(program: Program) -> Program:
    live, steps = set(program.returns), []
    for step in reversed(program.steps):
        if live & set(step.results):
            step = _without_dead_results(step, live)
            step = _without_dead_params(
                replace(step, regions=tuple(map(without_dead_steps, step.regions)))
            )
            live.update(step.operands)
            steps.append(step)
    return replace(program, steps=tuple(reversed(steps)))


def pruned(case: Case) -> Case:
    """Drops the steps and inputs that no output depends on."""
    program = without_dead_steps(case.program)
    kept = [index for index, param in enumerate(program.params) if param in _used(program)]
    program = replace(program, params=picked(program.params, kept))
    return replace(case, inputs=picked(case.inputs, kept), program=program)


def joined(cases: Sequence[Case]) -> Case:
    """Cases on one mesh, side by side in one program."""
    whole = renumbered(cases[0])
    for case in cases[1:]:
        ours, theirs = whole.program, renumbered(case, len(case_types(whole))).program
        program = Program(
            ours.params + theirs.params, ours.steps + theirs.steps, ours.returns + theirs.returns
        )
        inputs, outputs = whole.inputs + case.inputs, whole.outputs + case.outputs
        whole = replace(whole, inputs=inputs, program=program, outputs=outputs)
    return whole


def renumbered(case: Case, first: int = 0) -> Case:
    """Numbers the values in the order that a listing shows them."""
    numbers: dict[int, int] = {}

    def new(values: Sequence[int]) -> tuple[int, ...]:
        return tuple(numbers.setdefault(value, first + len(numbers)) for value in values)

    def step_(step: Step) -> Step:
        step = replace(step, results=new(step.results), operands=new(step.operands))
        return replace(step, regions=tuple(map(program_, step.regions)))

    def program_(program: Program) -> Program:
        return Program(new(program.params), tuple(map(step_, program.steps)), new(program.returns))

    return replace(case, program=program_(case.program))


def on_one_device(case: Case) -> Case | None:
    """The same program without shardings. A `shard_map` has no such form."""
    if any(isinstance(step.op, ops.ShardMap) for step in case.program.walk()):
        return None

    def bare(step: Step) -> Step:
        op = replace(step.op, spmd_axes=()) if isinstance(step.op, ops.Vmap) else step.op
        return replace(step, op=op, shardings=())

    def whole(given: Input) -> Input:
        summed = given.sharding.unreduced and Stored.of(input_value(given, case.mesh).array)
        return Input(given.type, summed or given.data, Sharding.replicated(given.type.rank))

    return replace(
        map_steps(case, bare),
        mesh=Mesh.over([Axis("x", 1)]),
        inputs=tuple(map(whole, case.inputs)),
        outputs=tuple(Sharding.replicated(len(output.dims)) for output in case.outputs),
        execution="eager" if case.execution == "eager" else "jit",
        law=None,
    )


def annotated_values(case: Case) -> Iterator[tuple[int, Sharding]]:
    yield from zip(case.program.params, (given.sharding for given in case.inputs), strict=True)
    yield from zip(case.program.returns, case.outputs, strict=True)
    for step in case.program.walk():
        yield from ((v, s) for v, s in zip(step.results, step.shardings, strict=False) if s)
        if isinstance(step.op, ops.ShardMap):
            yield from zip(step.operands, step.op.in_specs, strict=True)


def retyped(
    case: Case,
    change: Callable[[TensorType], TensorType],
    convert: Callable[[Data, TensorType, TensorType], Data],
) -> Case:
    """Changes each type that the case spells out. `convert` takes data from one type to another."""

    def changed(step: Step) -> Step:
        op = step.op
        if isinstance(op, ops.Constant):
            op = ops.Constant(change(op.type), convert(op.data, op.type, change(op.type)))
        elif isinstance(op, ops.Iota):
            op = replace(op, type=change(op.type))
        elif isinstance(op, ops.Convert | ops.DotGeneral | ops.Convolution):
            op = replace(op, dtype=change(TensorType(op.dtype, ())).dtype)
        return replace(step, op=op)

    inputs = tuple(
        replace(i, type=change(i.type), data=convert(i.data, i.type, change(i.type)))
        for i in case.inputs
    )
    return replace(map_steps(case, changed), inputs=inputs)
