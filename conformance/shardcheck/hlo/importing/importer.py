"""Reads a module that has not been partitioned, with its annotations and its manual regions."""

import re
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from shardcheck.errors import UsageError
from shardcheck.hlo import attributes
from shardcheck.hlo.importing import sorting
from shardcheck.hlo.reader import Body, Held, ModuleReader
from shardcheck.hlo.shardings import (
    MANUAL,
    hlo_shardings,
    named_axes,
    shardy_meshes,
    shardy_shardings,
)
from shardcheck.hlo.text import Instruction, UnreadableError
from shardcheck_oracles import bounds, ops
from shardcheck_oracles.data import Scattered
from shardcheck_oracles.infer import MAX_NESTING
from shardcheck_oracles.mesh import Sharding
from shardcheck_oracles.program import Step
from shardcheck_oracles.tensor import Ints, InvalidCaseError, TensorType, narrow, require, widen

MAX_INSTRUCTIONS = 2_000_000
_PASSED_THROUGH = (
    "Sharding", "xla.sdy.FuncResultSharding", "xla.sdy.PropagationBarrier", "identity",
    "pipeline_marker", "annotate_device_placement", "LayoutConstraint",
    "MoveToHost", "MoveToDevice",
)  # fmt: skip
_TO_LOCAL = ("SPMDFullToShardShape", "xla.sdy.GlobalToLocalShape")
_TO_GLOBAL = ("SPMDShardToFullShape", "xla.sdy.LocalToGlobalShape")


class Lacking(NamedTuple):
    """An instruction that the oracle has no reference for."""

    reason: str
    instruction: Instruction
    operands: tuple[Held, ...]
    shardings: list[Sharding | None]


def _frames(text: str) -> dict[str, str]:
    """The file and line of each stack frame in the tables above a module."""
    names = re.search(r"^FileNames\n((?:.+\n)*)", text, re.M)
    files = dict(re.findall(r'(\d+) "(.{2,})"', names[1] if names else ""))
    located = re.findall(r"^(\d+) \{file_name_id=(\d+) \S+ line=(\d+)", text, re.M)
    places = {place: f"{files[file]}:{line}" for place, file, line in located if file in files}
    frames = re.findall(r"^(\d+) \{file_location_id=(\d+)", text, re.M)
    return {frame: places[place] for frame, place in frames if place in places}


class Importer(ModuleReader):
    """Shardings come out on meshes of their own, and collectives over device ids."""

    def __init__(self, text: str, origin: str) -> None:
        super().__init__(text)
        self.origin, self.frames = origin, _frames(text)
        self.meshes = shardy_meshes(text.partition("\n")[0])
        self.shardings: dict[int, Sharding] = {}
        """Those of parameters too."""
        self.manual: dict[int, Sharding | None] = {}
        """By a `shard_map`'s first result: its manual axes as one dimension, or None for all."""
        self.lacking: list[Lacking] = []
        self.problems: list[str] = []
        self.remarks: dict[str, None] = {}
        self.instructions = self.depth = 0

    def body(self) -> _AnnotatedBody:
        return _AnnotatedBody(self)

    def annotated(self, i: Instruction, key: str = "xla.sdy.sharding") -> list[Sharding | None]:
        ranks = [type_.rank for type_ in i.types]
        try:
            shardy = _frontend(i, key)
            if shardy and not (i.get("sharding") and key == "xla.sdy.sharding"):
                found = shardy_shardings(shardy, self.meshes)
            else:
                found = hlo_shardings(i.get("sharding"), ranks)
            for sharding, rank in zip(found, ranks, strict=False):
                if sharding and sharding.mesh:
                    sharding.validate(rank, sharding.mesh)
        except InvalidCaseError as error:
            self.problems.append(f"{i.name}: {error}")
            found = []
        return found + [None] * (len(ranks) - len(found))


def _frontend(i: Instruction, key: str) -> str:
    found = re.search(rf'{re.escape(key)}="((?:\\.|[^"\\])*)"', i.attributes)
    return found[1] if found else ""


def _source(i: Instruction, frames: dict[str, str]) -> str:
    if place := re.search(r'source_file="(.{2,}?)" source_line=(\d+)', i.attributes):
        return f"{place[1]}:{place[2]}"
    if move := re.search(r'op_name="(sdy\.\w+)"', i.attributes):
        return f"{move[1]} {i.name}"
    frame = re.search(r"stack_frame_id=(\d+)", i.attributes)
    return frames.get(frame[1], i.name) if frame else i.name


class _AnnotatedBody(Body):
    module: Importer

    def __init__(self, module: Importer) -> None:
        super().__init__(module)
        self.constants: dict[int, ops.Constant] = {}
        self.entering: dict[int, tuple[int, Sharding, Sharding | None]] = {}
        self.leaving: dict[int, tuple[int, int]] = {}
        """For a result of a manual body: the place of its step, and its index."""

    def inline(self, name: str, params: Sequence[Held]) -> Held:
        self.module.depth += 1
        if self.module.depth > 4 * MAX_NESTING:
            raise UsageError(f"{self.module.origin} nests calls deeper than {4 * MAX_NESTING}")
        result = super().inline(name, params)
        self.module.depth -= 1
        return result

    def value(self, i: Instruction, operands: Sequence[Held]) -> Ints:
        module, first = self.module, len(self.steps)
        module.instructions += 1
        if module.instructions > MAX_INSTRUCTIONS:
            raise UsageError(
                f"{module.origin} is over the limit of {MAX_INSTRUCTIONS} instructions"
            )
        shardings = module.annotated(i) if "sharding" in i.attributes else []
        try:
            numbers = super().value(i, operands)
        except UnreadableError as error:
            module.lacking.append(Lacking(str(error), i, tuple(operands), shardings))
            numbers = tuple(self.add(ops.Constant(t, Scattered(0, 0, 1))) for t in i.types)
        if i.opcode not in ("call", "fusion"):
            self.steps[first:] = [
                replace(step, source=_source(i, self.module.frames)) for step in self.steps[first:]
            ]
        if i.opcode == "constant" and isinstance(op := self.steps[-1].op, ops.Constant):
            self.constants[numbers[0]] = op
        pairs = zip(numbers, shardings, strict=False)
        return tuple(self._sharded(i, first, *pair) for pair in pairs) or numbers

    def _sharded(self, i: Instruction, first: int, number: int, sharding: Sharding | None) -> int:
        local = number in self.entering or number in self.leaving
        if sharding is None or local or self.module.shardings.get(number) == sharding:
            return number
        if i.opcode == "parameter" and self.module.depth == 1:
            self.module.shardings[number] = sharding
            return number
        step = self.steps[-1] if len(self.steps) > first else None
        if not step or number not in step.results:
            number = self.add(ops.Reshard(), number)
            step = replace(self.steps[-1], source=_source(i, self.module.frames))
        shardings = [
            sharding if v == number else step.sharding(n) for n, v in enumerate(step.results)
        ]
        self.steps[-1] = replace(step, shardings=tuple(shardings))
        self.module.shardings[number] = sharding
        return number

    def read(self, i: Instruction, operands: Sequence[Held]) -> Ints:
        args = tuple(number for operand in operands for number in operand.numbers)
        is_manual = "manual_computation_body" in i.get("to_apply")
        if i.opcode == "call" and (is_manual or any(arg in self.entering for arg in args)):
            return self._manual(i, operands, args)
        if i.opcode == "sort":
            return self._sort(i, args)
        if i.opcode == "broadcast" and list(dims := i.ints("dimensions")) != sorted(dims):
            order = tuple(sorted(range(len(dims)), key=dims.__getitem__))
            op = ops.BroadcastInDim(i.types[0].shape, tuple(sorted(dims)))
            return (self.add(op, self.add(ops.Transpose(order), *args)),)
        if i.opcode == "compare":
            return (self.add(ops.Compare(attributes.direction(i)), *args),)
        return super().read(i, operands)

    def _sort(self, i: Instruction, args: Ints) -> Ints:
        (dim,), comparator = i.ints("dimensions"), self.module.region(i.get("to_apply").lstrip("%"))
        keys, is_descending = sorting.order_of(comparator, i.types)
        if not is_descending:
            return self.add_many(ops.Sort(dim, keys), args, len(args))
        # Reversing twice keeps ties in their order.
        reverse = partial(self.add, ops.Reverse((dim,)))
        ascending = self.add_many(ops.Sort(dim, keys), tuple(map(reverse, args)), len(args))
        return tuple(map(reverse, ascending))

    def starts_empty(self, kind: bounds.Combiner, initial: int) -> bool:
        if initial not in self.constants:
            return False
        value = self.constants[initial].reference()
        return bool(widen(value) == widen(narrow(bounds.identity(kind, value), value.dtype)))

    def custom_call(self, i: Instruction, operands: Sequence[Held]) -> Ints:
        target = i.get("custom_call_target").strip('"')
        args = tuple(number for operand in operands for number in operand.numbers)
        if target in _PASSED_THROUGH or target == "xla.sdy.ShardingGroup":
            return args[: len(i.types)]
        if target in _TO_LOCAL:
            specs = self.module.annotated(i, "xla.sdy.in_shardings")
            local = self.module.fresh(i.types).numbers
            for number, arg, type_, spec in zip(local, args, i.types, specs, strict=True):
                # Without Shardy's own attributes, it is the operand that says how it is split.
                is_listed = _frontend(i, "xla.sdy.in_shardings")
                whole = spec if is_listed else self.module.shardings.get(arg)
                given = whole or Sharding.replicated(type_.rank)
                self.entering[number] = (arg, given, _manual_axes(i, spec, self.module))
            return local
        if target in _TO_GLOBAL:
            specs = self.module.annotated(i, "xla.sdy.out_shardings")
            if (
                args[0] in self.leaving
                and not (step := self.steps[self.leaving[args[0]][0]]).operands
            ):
                self.module.manual[step.results[0]] = _manual_axes(i, specs[0], self.module)
            return tuple(map(self._left, args, i.types, specs, strict=True))
        return super().custom_call(i, operands)

    def _manual(self, i: Instruction, operands: Sequence[Held], args: Ints) -> Ints:
        require(
            all(arg in self.entering for arg in args), f"{i.name} mixes local and global values"
        )
        entering = [self.entering[arg] for arg in args]
        wholes, specs = tuple(each[0] for each in entering), tuple(each[1] for each in entering)
        region = self.module.region(i.get("to_apply").lstrip("%"))
        out_specs = tuple(Sharding.replicated(type_.rank) for type_ in i.types)
        results = self.add_many(
            ops.ShardMap((), specs, out_specs, False), wholes, len(i.types), region
        )
        self.steps[-1] = replace(self.steps[-1], source=_source(i, self.module.frames))
        self.module.manual[results[0]] = entering[0][2] if entering else None
        local = self.module.fresh(i.types).numbers
        self.leaving |= {number: (len(self.steps) - 1, index) for index, number in enumerate(local)}
        return local

    def _left(self, local: int, type_: TensorType, spec: Sharding | None) -> int:
        if local in self.entering:
            raise InvalidCaseError("a manual region is not a call, so its body cannot be found")
        require(local in self.leaving, "a manual region is not a call with arguments")
        place, index = self.leaving[local]
        step = self.steps[place]
        assert isinstance(step.op, ops.ShardMap)
        specs = list(step.op.out_specs)
        specs[index] = spec or specs[index]
        self.steps[place] = replace(step, op=replace(step.op, out_specs=tuple(specs)))
        return step.results[index]


def _manual_axes(i: Instruction, spec: Sharding | None, module: Importer) -> Sharding | None:
    if spec is None or spec.mesh is None:
        return None
    own = re.search(r", manual=(\{.*?\})", i.attributes)
    listed = own[1] if own else _frontend(i, "xla.sdy.manual_axes")
    axes = named_axes(listed) if listed else (MANUAL,)
    return Sharding((spec.mesh.ordered(axes),), mesh=spec.mesh)


def has_global_collectives(steps: Sequence[Step]) -> bool:
    return any(
        isinstance(step.op, ops.Collective)
        or (
            not isinstance(step.op, ops.ShardMap)
            and any(has_global_collectives(r.steps) for r in step.regions)
        )
        for step in steps
    )
