"""The cases of a module: each distinct instruction by itself, and then the whole."""

from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np
from msgspec.structs import replace

from shardcheck.inputs.folding import folded
from shardcheck.inputs.modules import fallback, values
from shardcheck.inputs.modules.module import Module, read_module, with_even_ends
from shardcheck.inputs.modules.scaling import scaled_down
from shardcheck.inputs.workload import Context, Workload
from shardcheck_oracles import ops
from shardcheck_oracles.bounds import magnitude
from shardcheck_oracles.case import Case, Input
from shardcheck_oracles.data import Counting, Stored
from shardcheck_oracles.evaluate import expected_outputs
from shardcheck_oracles.guessing import Guesser
from shardcheck_oracles.infer import case_types, program_types
from shardcheck_oracles.mesh import Sharding
from shardcheck_oracles.outcome import Witness
from shardcheck_oracles.program import Program, Step
from shardcheck_oracles.rewrite import map_steps, renumbered
from shardcheck_oracles.tensor import DType, InvalidCaseError, TensorType

_SMALL_ENOUGH = 1 << 16
"""Elements. A case with no more than this keeps its true sizes."""
_COUNTER, _TRIPS = TensorType("s32", ()), 2
_BYTES_PER_ELEMENT = 64
"""Of the budget, for each element of each value: the oracle keeps all of them, with slack."""


def _leaf_steps(program: Program) -> Iterator[Step]:
    """Loops and branches are looked into, while a manual region is checked as one."""
    for step in program.steps:
        if isinstance(step.op, ops.While | ops.Switch):
            for region in step.regions:
                yield from _leaf_steps(region)
        elif not isinstance(step.op, ops.Constant):
            yield step


def _alone(
    step: Step, module: Module, known: Mapping[int, Sharding], constants: Mapping[int, Step]
) -> Case:
    """Scalar constants stay constants, since the partitioner looks at their values."""
    operands = list(dict.fromkeys(step.operands))
    fixed = [v for v in operands if v in constants and not module.types[v].rank]
    params = [value for value in operands if value not in fixed]
    inputs = [Input(module.types[value], Counting(), known[value]) for value in params]
    if not params:  # A case needs an input.
        params, inputs = (
            [max(module.types) + 1],
            [Input(module.types[step.results[0]].shaped(()), Counting(), Sharding(()))],
        )
    program = Program(tuple(params), (*(constants[value] for value in fixed), step), step.results)
    outputs = tuple(known[value] for value in step.results)
    case = Case("module", step.op.name, module.case.mesh, tuple(inputs), program, outputs)
    return renumbered(case)


def _elements(case: Case) -> int:
    return sum(type_.size for type_ in program_types(case, limited=False).values())


def fitted(case: Case, context: Context) -> Case | None:
    """The case at a size that the budget allows, and on the devices that there are."""
    case = scaled_down(case) if _elements(case) > _SMALL_ENOUGH else case
    if _elements(case) * _BYTES_PER_ELEMENT > context.memory:
        return None
    return folded(with_even_ends(case), context.devices)


def _instructions(module: Module, context: Context) -> Iterator[Case]:
    known = Guesser(module.case, module.types, only_even=True).from_operands()
    constants = {
        s.results[0]: s for s in module.case.program.walk() if isinstance(s.op, ops.Constant)
    }
    counts: Counter[Case] = Counter()
    examples: dict[Case, Case] = {}
    for step in _leaf_steps(module.case.program):
        case = _alone(step, module, known, constants)
        key = map_steps(case, lambda each: replace(each, source=""))
        counts[key] += 1
        examples.setdefault(key, case)
    skipped, made = 0, set()
    for key, case in examples.items():
        small = fitted(case, context)
        skipped += counts[key] * (small is None)
        if small and (name := map_steps(small, lambda each: replace(each, source=""))) not in made:
            made.add(name)
            yield values.with_exact_data(small)
    total = counts.total() + len(module.importer.lacking)
    context.note(
        f"The oracle has a reference for {counts.total()} of {total} instructions, which are "
        f"{len(made)} distinct cases once scaled down. Operands without an annotation inherit one."
    )
    if skipped:
        context.gap(f"{skipped} instructions cannot be scaled to fit the memory budget")


def _traffic(witness: Witness) -> str:
    counts = Counter(each.op for each in witness.collectives)
    listed = ", ".join(f"{count} {op}" for op, count in sorted(counts.items())) or "no collectives"
    moved = sum(each.nbytes for each in witness.collectives)
    return f"{listed}; {moved:,} bytes moved and {witness.memory:,} planned on each device"


def _true_size_plans(module: Module, context: Context) -> None:
    case = with_even_ends(module.case)
    for partitioner in context.checker.environment.partitioners:
        seen = context.checker.plan(replace(case, partitioner=partitioner))
        found = (
            seen.failure.message.partition("\n")[0][:200]
            if seen.failure
            else _traffic(seen.witness)
        )
        context.note(
            f"At its true size, compiled by {seen.witness.partitioner or partitioner}: {found}."
        )


def _widest_float(context: Context) -> DType:
    return "f64" if "f64" in context.checker.environment.dtypes else "f32"


def widest(case: Case, context: Context) -> Case:
    return values.promoted(case, _widest_float(context))


def _with_short_loops(case: Case, context: Context) -> Case:
    """Error bounds multiply from layer to layer, and after a few they would let anything pass."""

    def limited(step: Step) -> Step:
        op = step.op
        if isinstance(op, ops.Constant) and op.type == _COUNTER and op.reference() > _TRIPS:
            context.note(f"In the whole module, counted loops stop after {_TRIPS} trips.")
            return replace(step, op=ops.Constant(_COUNTER, Stored.of(np.array(_TRIPS, np.int32))))
        return step

    def shortened(step: Step) -> Step:
        if not isinstance(step.op, ops.While):
            return step
        condition, body = step.regions
        return replace(
            step, regions=(replace(condition, steps=tuple(map(limited, condition.steps))), body)
        )

    return map_steps(case, shortened)


def _whole(module: Module, context: Context) -> Iterator[Case]:
    small = fitted(module.case, context)
    if small is None:
        context.note(
            "NOT CHECKED: the whole module, which cannot be scaled to fit the memory budget."
        )
        return
    try:
        case = values.with_model_data(widest(_with_short_loops(small, context), context))
        case_types(case)
        wanted = [value for value in expected_outputs(case) if value.array.size]
    except InvalidCaseError as error:
        context.note(f"NOT CHECKED: the whole module, since on generated data {error}.")
        return
    share = [np.median(v.spread) / max(float(magnitude(v.array).max()), 1e-300) for v in wanted]
    judged = [ratio for ratio in share if ratio < 1e-3]
    context.note(
        f"The whole module has {_elements(small):,} of its {_elements(module.case):,} elements, in "
        f"{_widest_float(context)}. "
        f"{len(judged)} of its {len(wanted)} outputs have a tolerance under 0.1%"
        + (f" (at most {max(judged):.0e} of their size)." if judged else ".")
    )
    for partitioner in context.checker.environment.partitioners:
        yield replace(case, partitioner=partitioner)


def _cases(module: Module, context: Context) -> Iterator[Case]:
    mesh = module.case.mesh
    context.note(f"The annotations fit the mesh {mesh}.")
    if mesh.size > context.devices:
        context.note(f"Folded: the mesh is cut to {context.devices} devices, for want of more.")
    for remark in module.importer.remarks:
        context.note(remark)
    yield from _whole(module, context)
    for case in (*_instructions(module, context), *fallback.cases(module, context)):
        for partitioner in context.checker.environment.partitioners:
            yield replace(case, partitioner=partitioner)
    if mesh.size <= context.devices:
        _true_size_plans(module, context)


def module_workload(text: str, origin: str) -> Workload:
    module = read_module(text, origin)
    return Workload(module.case.mesh.size, partial(_cases, module))
