"""The cases of a module: each distinct instruction by itself, and then the whole."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterator
from functools import partial

import numpy as np
from msgspec.structs import replace

from shardcheck.errors import UsageError
from shardcheck.hlo.importing.module import Module, PartitionedError, read_module, with_even_ends
from shardcheck.inputs.folding import folded
from shardcheck.inputs.modules import fallback, instructions, original, partitioned, values
from shardcheck.inputs.modules.instructions import without_sources
from shardcheck.inputs.modules.scaling import scaled_down
from shardcheck.inputs.workload import Context, Workload
from shardcheck.protocol.calls import Parsed
from shardcheck_oracles import ops
from shardcheck_oracles.case import Case
from shardcheck_oracles.data import Stored
from shardcheck_oracles.expected import expected_outputs
from shardcheck_oracles.infer import case_types, program_types
from shardcheck_oracles.measuring import FEW_SAMPLES, is_judged
from shardcheck_oracles.outcome import Observation, Witness
from shardcheck_oracles.program import Step
from shardcheck_oracles.promotion import promoted
from shardcheck_oracles.rewrite import map_steps
from shardcheck_oracles.tensor import DType, InvalidCaseError, TensorType

_SMALL_ENOUGH = 1 << 16
"""Elements. A case with no more than this keeps its true sizes."""
_COUNTER, _TRIPS = TensorType("s32", ()), 2


def _elements(case: Case) -> int:
    return sum(type_.size for type_ in program_types(case, limited=False).values())


def fitted(case: Case, context: Context) -> Case | None:
    """The case at a size that the budget allows, and on the devices that there are."""
    case = scaled_down(case) if _elements(case) > _SMALL_ENOUGH else case
    if _elements(case) * original.BYTES_PER_ELEMENT > context.memory:
        return None
    return folded(with_even_ends(case), context.devices)


def _instructions(module: Module, context: Context) -> Iterator[Case]:
    counts: Counter[Case] = Counter()
    examples: dict[Case, Case] = {}
    for case in instructions.each_alone(module.case, module.types):
        key = without_sources(case)
        counts[key] += 1
        examples.setdefault(key, case)
    skipped, made = 0, set()
    for key, case in examples.items():
        small = fitted(case, context)
        skipped += counts[key] * (small is None)
        if small and (name := without_sources(small)) not in made:
            made.add(name)
            yield values.with_exact_data(small)
    total = counts.total() + len(module.importer.lacking)
    context.note(
        f"The oracle has a reference for {counts.total()} of {total} instructions, which are "
        f"{len(made)} distinct cases once scaled down. Operands without an annotation inherit one."
    )
    if skipped:
        context.gap(f"{skipped} instructions cannot be scaled to fit the memory budget")


def hazards(whole: Case, context: Context) -> Iterator[Case]:
    """Looks for known faults that other data than the user's would set off."""
    for case in dict.fromkeys(instructions.hazards(whole, program_types(whole, limited=False))):
        is_split = any(sharding.splitting for sharding in case.shardings())
        if is_split and (small := fitted(case, context)):
            yield instructions.with_hostile_data(small)


def _traffic(witness: Witness) -> str:
    counts = Counter(each.op for each in witness.collectives)
    listed = ", ".join(f"{count} {op}" for op, count in sorted(counts.items())) or "no collectives"
    moved = sum(each.nbytes for each in witness.collectives)
    return f"{listed}; {moved:,} bytes moved and {witness.memory:,} planned on each device"


def _note_plan(seen: Observation, how: str, context: Context) -> None:
    failure = seen.failure and seen.failure.message.partition("\n")[0][:200]
    context.note(f"At its true size, compiled {how}: {failure or _traffic(seen.witness)}.")


def _true_size_plans(module: Module, context: Context) -> None:
    case = with_even_ends(module.case)
    for partitioner in context.checker.environment.partitioners:
        seen = context.checker.plan(replace(case, partitioner=partitioner))
        _note_plan(seen, f"by {seen.witness.partitioner or partitioner}", context)


def _widest_float(context: Context) -> DType:
    return "f64" if "f64" in context.checker.environment.dtypes else "f32"


def widest(case: Case, context: Context) -> Case:
    return promoted(case, _widest_float(context))


def _with_short_loops(case: Case, context: Context) -> Case:
    """The trips of a loop over layers differ only in their data."""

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
    own = replace(values.with_model_data(_with_short_loops(small, context)), measured=True)
    for case in dict.fromkeys((own, widest(own, context))):
        try:
            case_types(case)
            wanted = expected_outputs(case, context.checker.platform.accuracy, FEW_SAMPLES)
        except InvalidCaseError as error:
            context.note(f"NOT CHECKED: the whole module, since on generated data {error}.")
            return
        judged = sum(int(is_judged(value).sum()) for value in wanted)
        context.note(
            f"The whole module has {_elements(small):,} of its {_elements(module.case):,} elements."
            f" In {'its own types' if case is own else _widest_float(context)}, {judged:,} of the"
            f" {sum(value.array.size for value in wanted):,} in its outputs are judged."
        )
        partitioners = context.checker.environment.partitioners
        for partitioner in partitioners[:1] if case is own else partitioners:
            yield replace(case, partitioner=partitioner)


def _cases(parsed: Parsed, module: Module, optimized: str, context: Context) -> Iterator[Case]:
    mesh = module.case.mesh
    context.note(f"The annotations fit the mesh {mesh}.")
    if mesh.size > context.devices:
        context.note(f"Folded: the mesh is cut to {context.devices} devices, for want of more.")
    for remark in module.importer.remarks:
        context.note(remark)
    if optimized:
        partitioned.compare(module, optimized, context)
    as_given = original.as_given(parsed, module, context)
    if as_given:
        yield as_given
    yield from _whole(module, context)
    for move in original.shardy_moves(module):
        if small := fitted(move, context):
            yield values.with_exact_data(small)
    parts = (
        _instructions(module, context),
        hazards(module.case, context),
        fallback.cases(module, context),
    )
    for case in itertools.chain(*parts):
        for partitioner in context.checker.environment.partitioners:
            yield replace(case, partitioner=partitioner)
    if as_given:
        _note_plan(context.checker.observe(as_given), "as given", context)
    elif mesh.size <= context.devices:
        _true_size_plans(module, context)


def _replays(cases: list[Case], unread: list[str], context: Context) -> Iterator[Case]:
    context.note(
        f"It is already partitioned, so only its distinct collectives ({len(cases)}) are replayed, "
        "on generated data."
    )
    if unread:
        context.gap(f"{len(unread)} collectives were not checked, such as {unread[0]}")
    for case in cases:
        if small := fitted(case, context):
            yield small
        else:
            context.gap(f"an {case.topic} cannot be scaled to fit the memory budget")


def module_workload(parsed: Parsed, origin: str, optimized: str = "") -> Workload:
    """`optimized` is what a compiler made of it."""
    devices = partitioned.devices_of(parsed.hlo)
    if devices == 1 or "is_scheduled=true" not in parsed.hlo.partition("\n")[0]:
        with contextlib.suppress(PartitionedError):
            module = read_module(parsed.hlo, origin)
            return Workload(module.case.mesh.size, partial(_cases, parsed, module, optimized))
    if devices == 1:
        raise UsageError(f"{origin} has collectives outside manual regions, but no num_partitions")
    return Workload(devices, partial(_replays, *partitioned.distinct_collectives(parsed.hlo)))
