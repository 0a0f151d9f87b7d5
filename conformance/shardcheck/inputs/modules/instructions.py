"""Single instructions of a module as cases, and the data on which each is most at risk."""

from collections.abc import Iterator, Mapping

import numpy as np
from msgspec.structs import replace

from shardcheck.inputs.modules import values
from shardcheck_oracles import ops
from shardcheck_oracles.case import IF, Case, Input
from shardcheck_oracles.data import Counting, Scattered
from shardcheck_oracles.guessing import Guesser
from shardcheck_oracles.infer import Types, program_types
from shardcheck_oracles.mesh import Sharding
from shardcheck_oracles.program import Program, Step
from shardcheck_oracles.rewrite import map_steps, renumbered

_MEETS_NAN = "it meets a NaN"


def _leaf_steps(program: Program) -> Iterator[Step]:
    """Loops and branches are looked into, while a manual region is checked as one."""
    for step in program.steps:
        if isinstance(step.op, ops.While | ops.Switch):
            for region in step.regions:
                yield from _leaf_steps(region)
        elif not isinstance(step.op, ops.Constant):
            yield step


def _alone(
    step: Step,
    whole: Case,
    types: Types,
    known: Mapping[int, Sharding],
    constants: Mapping[int, Step],
) -> Case:
    """Scalar constants stay constants, since the partitioner looks at their values."""
    operands = list(dict.fromkeys(step.operands))
    fixed = [v for v in operands if v in constants and not types[v].rank]
    params = [value for value in operands if value not in fixed]
    inputs = [Input(types[value], Counting(), known[value]) for value in params]
    if not params:  # A case needs an input.
        params = [max(types) + 1]
        inputs = [Input(types[step.results[0]].shaped(()), Counting(), Sharding(()))]
    program = Program(tuple(params), (*(constants[value] for value in fixed), step), step.results)
    outputs = tuple(known[value] for value in step.results)
    return renumbered(Case(whole.suite, step.op.name, whole.mesh, tuple(inputs), program, outputs))


def _guessed(whole: Case, types: Types) -> dict[int, Sharding]:
    """A loop's carry that starts unsplit, as a cache of zeros does, is split as its result is."""
    guesser = Guesser(whole, types, only_even=True)
    forward, backward = guesser.from_operands(), guesser.from_users()
    starts = {
        operand: backward[result]
        for step in whole.program.steps
        if isinstance(step.op, ops.While)
        for operand, result in zip(step.operands, step.results, strict=False)
        if result in backward and not forward[operand].splitting
        if types[operand].rank and backward[result].divides(types[operand].shape, whole.mesh)
    }
    return guesser.from_operands(starts) if starts else forward


def each_alone(whole: Case, types: Types, steps: list[Step] | None = None) -> Iterator[Case]:
    """An operand without an annotation inherits one."""
    known = _guessed(whole, types)
    constants = {s.results[0]: s for s in whole.program.walk() if isinstance(s.op, ops.Constant)}
    for step in _leaf_steps(whole.program) if steps is None else steps:
        yield _alone(step, whole, types, known, constants)


def without_sources(case: Case) -> Case:
    return map_steps(case, lambda step: replace(step, source=""))


def _spread(program: Program, reached: set[int]) -> None:
    """Adds the values that depend on those reached. A scan's counter depends on none."""
    for step in program.steps:
        if not isinstance(step.op, ops.While):
            if not reached.isdisjoint(step.operands):
                reached.update(step.results)
                for region in step.regions:
                    reached.update(region.params)
                    _spread(region, reached)
            continue
        (condition, body), before = step.regions, -1
        while before < len(reached):
            before = len(reached)
            reached.update(
                c for c, b in zip(condition.params, body.params, strict=True) if b in reached
            )
            _spread(condition, reached)
            if condition.returns[0] in reached:  # The inputs decide how far it counts.
                reached.update(body.params)
            for ends in zip(step.operands, body.params, body.returns, step.results, strict=False):
                if not reached.isdisjoint(ends):
                    reached.update((ends[1], ends[3]))
            _spread(body, reached)


def _condition(step: Step, types: Types, reached: set[int]) -> str:
    """What the user's data could do at this step that compilers often get wrong."""
    op, shape = step.op, types[step.operands[0]].shape if step.operands else ()
    if isinstance(op, ops.DynamicSlice | ops.DynamicUpdateSlice):
        window = op.shape if isinstance(op, ops.DynamicSlice) else types[step.operands[1]].shape
        starts = zip(step.operands[op.carried :], shape, window, strict=True)
        limits = [size - part for start, size, part in starts if start in reached]
        return f"its start passes {min(limits)}" if limits else ""
    if isinstance(op, ops.Gather) and step.operands[1] in reached and op.indexed_dims:
        return f"an index passes {min(shape[dim] - op.window[dim] for dim in op.indexed_dims)}"
    return _MEETS_NAN if _takes_extremum(step, types) and step.results[0] in reached else ""


def _takes_extremum(step: Step, types: Types) -> bool:
    match step.op:
        case ops.Reduce(kinds=[kind]) | ops.Scatter(combiner=kind) | ops.AllReduce(kind=kind):
            return kind in ("maximum", "minimum") and types[step.results[0]].traits.rounds
    return False


def _collective_alone(step: Step, axes: tuple[str, ...], whole: Case, types: Types) -> Case:
    """In its whole region, a NaN would reach a product first, where nothing is judged."""
    local = types[step.operands[0]]
    stacked = local.shaped((whole.mesh.extent(axes), *local.shape))
    split = Sharding.replicated(stacked.rank).with_dim(0, axes)
    body = Program((2,), (replace(step, results=(3,), operands=(2,), shardings=()),), (3,))
    mapped = Step((1,), ops.ShardMap(axes, (split,), (split,), False), (0,), regions=(body,))
    topic = f"{step.op.name} at {step.source}{IF}{_MEETS_NAN}"
    inputs = (Input(stacked, Counting(), split),)
    return Case(whole.suite, topic, whole.mesh, inputs, Program((0,), (mapped,), (1,)), (split,))


def _collective_hazards(whole: Case, types: Types, reached: set[int]) -> Iterator[Case]:
    for outer in whole.program.walk():
        if isinstance(outer.op, ops.ShardMap):
            for step in outer.regions[0].walk():
                is_own = isinstance(step.op, ops.AllReduce) and set(step.op.axes) <= set(
                    outer.op.axes
                )
                if is_own and _condition(step, types, reached):
                    yield _collective_alone(step, outer.op.axes, whole, types)


def hazards(whole: Case, types: Types) -> Iterator[Case]:
    """The instructions that the inputs can give a NaN or a wild index, with that in the topic."""
    reached = set(whole.program.params)
    _spread(whole.program, reached)
    risky = {s: text for s in _leaf_steps(whole.program) if (text := _condition(s, types, reached))}
    cases = each_alone(whole, types, list(risky))
    for case, (step, condition) in zip(cases, risky.items(), strict=True):
        yield replace(case, topic=f"{step.op.name} at {step.source}{IF}{condition}")
    yield from _collective_hazards(whole, types, reached)


def with_hostile_data(case: Case) -> Case:
    """For one of `hazards`. The data stays generated, which tells it from the user's own."""
    case, types = values.with_exact_data(case), program_types(case)
    step = case.program.steps[-1]
    longest = max(types[step.operands[0]].shape, default=0)
    is_indexed = isinstance(step.op, ops.DynamicSlice | ops.DynamicUpdateSlice | ops.Gather)
    first_index = 2 if isinstance(step.op, ops.DynamicUpdateSlice) else 1

    def hostile(value: int, given: Input) -> Input:
        if is_indexed and value in step.operands[first_index:]:
            past = int(np.minimum(longest, given.type.traits.highest))
            return replace(given, data=Scattered(0, past, past))
        if not is_indexed and isinstance(given.data, Scattered) and given.type.traits.rounds:
            seeded = (replace(given.data, seed=seed, specials=True) for seed in range(64))
            with_nan = (data for data in seeded if np.isnan(data.array(given.type) * 1.0).any())
            return replace(given, data=next(with_nan, given.data))
        return given

    return replace(case, inputs=tuple(map(hostile, case.program.params, case.inputs, strict=True)))
