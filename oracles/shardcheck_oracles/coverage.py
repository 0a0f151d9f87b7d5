"""What a case exercises, as a set of small facts that can be counted across a run."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple, get_args

from shardcheck_oracles import ops
from shardcheck_oracles.case import Case
from shardcheck_oracles.infer import Types, case_types
from shardcheck_oracles.library import FUNCTIONS
from shardcheck_oracles.mesh import Mesh, Sharding
from shardcheck_oracles.ops.elementwise import BinaryKind, UnaryKind
from shardcheck_oracles.ops.regions import Wrapper
from shardcheck_oracles.ops.shape import Via
from shardcheck_oracles.outcome import Witness
from shardcheck_oracles.program import Program
from shardcheck_oracles.tensor import Ints

Split = Literal["whole", "propagated", "even", "uneven", "sparse", "unreduced", "reduced", "local"]
"""How an op's values were sharded. `sparse` is more devices than elements; `local`, per device."""
SPLITS: tuple[Split, ...] = get_args(Split)
Mode = Literal["auto", "explicit", "mixed", "manual", "partly manual", "nested manual"]
MODES: tuple[Mode, ...] = get_args(Mode)


COLLECTIVES = (
    "all_gather", "all_reduce", "all_to_all", "collective_permute", "reduce_scatter",
    "collective_broadcast", "ragged_all_to_all",
)  # fmt: skip
MOVES: tuple[str, ...] = get_args(Via)
Feature = tuple[str | int, ...]


class Use(NamedTuple):
    """One op, as one case used it."""

    op: str
    split: Split
    dtype: str
    mode: Mode


def all_op_names() -> list[str]:
    """The name of each op that generated cases can use."""
    names = {*get_args(UnaryKind), *get_args(BinaryKind), "case", "partition_id"}
    renamed = {"unary", "binary", "switch", "axis_index", "arg_reduce", "cumulative", "scan"}
    open_ended = {"library", "call"}  # These take the names of functions.
    tags = {str(op.__struct_config__.tag) for op in get_args(ops.AnyOp)}
    return sorted(names | tags - renamed - {"fold", "sort_by", "constant", "opaque"} - open_ended)


def nameable_ops() -> set[str]:
    """Those, and the functions of JAX that a case can call."""
    return {*all_op_names(), *FUNCTIONS, *get_args(Wrapper)}


def split_of(shape: Ints, sharding: Sharding | None, mesh: Mesh) -> Split:
    if sharding is None:
        return "propagated"
    if sharding.unreduced or sharding.reduced:
        return "unreduced" if sharding.unreduced else "reduced"
    pairs = list(zip(shape, sharding.counts(mesh), strict=True))
    if any(count > max(size, 1) for size, count in pairs):
        return "sparse"
    if any(size % count for size, count in pairs):
        return "uneven"
    return "even" if any(count > 1 for _, count in pairs) else "whole"


def _mode(mesh: Mesh, depth: int) -> Mode:
    kinds = {axis.kind for axis in mesh.axes}
    if "manual" in kinds:
        return "nested manual" if depth > 1 else "partly manual" if len(kinds) > 1 else "manual"
    return "mixed" if len(kinds) > 1 else kinds.pop()


def _uses(
    program: Program, given: Sequence[Sharding], types: Types, mesh: Mesh, depth: int
) -> Iterator[Use]:
    known: dict[int, Sharding | None] = dict(zip(program.params, given, strict=False))
    mode, local = _mode(mesh, depth), len(mesh.named("manual")) == len(mesh.axes)
    for step in program.steps:
        known.update(zip(step.results, step.shardings, strict=False))
        values = step.operands + step.results
        if values and not isinstance(step.op, ops.Constant):
            splits = [split_of(types[v].shape, known.get(v), mesh) for v in values]
            split = "local" if local else max(splits, key=SPLITS.index)
            data = values[isinstance(step.op, ops.Select | ops.Switch)]
            yield Use(step.op.name, split, types[data].dtype, mode)
        manual = step.op.axes if isinstance(step.op, ops.ShardMap) else ()
        for region in step.regions:
            yield from _uses(region, (), types, mesh.with_manual(manual), depth + bool(manual))


def uses(case: Case) -> tuple[Use, ...]:
    found: set[Use] = set()
    for side in case.sides:
        given = [each.sharding for each in side.inputs]
        found.update(_uses(side.program, given, case_types(side), side.mesh, 0))
    return tuple(sorted(found))


def uses_as_run(case: Case, witnesses: Sequence[Witness]) -> tuple[Use, ...]:
    """An op that JAX refused on explicit axes was tested on automatic ones alone."""
    retried = {retry.op for witness in witnesses for retry in witness.retries}

    def as_run(use: Use) -> Use:
        is_retried = use.op in retried and use.mode in ("explicit", "mixed")
        return use._replace(mode="auto") if is_retried else use

    return tuple(sorted(set(map(as_run, uses(case)))))


def features(used: Sequence[Use], witnesses: Sequence[Witness]) -> set[Feature]:
    """The facts that steer generation: pairs of an op and one way in which it was tried."""
    collectives = {(c.op, c.group_size, c.dtype) for w in witnesses for c in w.collectives}
    facts: set[Feature] = set(collectives)
    for use in used:
        facts |= {(use.op, use.split, use.mode), (use.op, use.dtype)}
        facts |= {(use.op, use.split, collective) for collective, _, _ in collectives}
    return facts
