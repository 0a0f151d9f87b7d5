"""Reads a compiled module, which has much that no user's module has, as one device runs it."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import cast

import numpy as np

from shardcheck.hlo import attributes, collectives, routines, witness
from shardcheck.hlo.reader import PARTITIONS, Body, Held, ModuleReader, flat
from shardcheck.hlo.text import Instruction, UnreadableError
from shardcheck_oracles import ops
from shardcheck_oracles.data import Stored
from shardcheck_oracles.ops.base import others
from shardcheck_oracles.ops.reduction import slide
from shardcheck_oracles.outcome import Communication
from shardcheck_oracles.program import Program
from shardcheck_oracles.tensor import Ints, TensorType

_COUNTER = TensorType("s32", ())


class CompiledReader(ModuleReader):
    def __init__(self, text: str, devices: int) -> None:
        super().__init__(text, devices)
        self.communications: dict[int, Communication] = {}
        """By the number of a result."""

    def body(self) -> _CompiledBody:
        return _CompiledBody(self)


class _CompiledBody(Body):
    module: CompiledReader

    def __init__(self, module: CompiledReader) -> None:
        super().__init__(module)
        self._sent: dict[str, Ints] = {}
        self._senders: dict[str, str] = {}

    def instructions(self, name: str) -> Sequence[Instruction]:
        listed = super().instructions(name)
        if not any(i.opcode == "recv-done" for i in listed):
            return listed
        self._senders |= _senders(listed)
        return _sends_first(listed, self._senders)

    def read(self, i: Instruction, operands: Sequence[Held]) -> Ints:
        args = flat(operands)
        match i.opcode:
            case "send":
                self._sent[i.name] = operands[0].numbers
                return self._placeholders(i.types)
            case "after-all" | "recv" | "send-done":
                return self._placeholders(i.types)
            case "recv-done":
                return self._received(i, operands[0])
            case "add-dependency":
                return operands[0].numbers
            case "async-update":
                return args
            case opcode if opcode.endswith("-start"):
                return self._started(i, operands)
            case opcode if opcode.endswith("-done"):
                return self._done(i, operands[0])
            case "while" if (trips := attributes.known_trip_count(i)) is not None:
                return self._counted_loop(i, operands[0], trips)
            case "reduce-window" if not self.module.combiner(i):
                return self._folded_windows(i, operands)
            case "map":  # The references of its scalar ops take any shape.
                return self.inline(i.get("to_apply"), operands).numbers
            case "scan":
                return self._scan(i, operands)
        if op := routines.op_of(i):
            return self.add_many(cast(ops.AnyOp, op), args, len(i.types))
        return super().read(i, operands)

    def _placeholders(self, types: Sequence[TensorType]) -> Ints:
        """For tokens and contexts, which nothing computes with."""
        return (self.add(attributes.zeros(_COUNTER)),) * len(types)

    def _started(self, i: Instruction, operands: Sequence[Held]) -> Ints:
        """Values do not change once they are made, so the work can be done at its start."""
        numbers = list(self._placeholders(i.types))
        numbers[collectives.result_of(i)[1]] = self.read(collectives.as_synchronous(i), operands)
        return tuple(numbers)

    def _done(self, i: Instruction, start: Held) -> Ints:
        if not start.origin or not start.origin.opcode.endswith("-start"):
            raise UnreadableError(f"{i.opcode} that is apart from its start")
        return start.numbers[collectives.result_of(start.origin)[1]]

    def _received(self, i: Instruction, receive: Held) -> Ints:
        """A device that nothing is sent to gets zeros, as in a permute."""
        if not receive.origin or receive.origin.name not in self._senders:
            raise UnreadableError("a receive whose send is in another computation")
        data = self._sent[self._senders[receive.origin.name]]
        op = ops.CollectivePermute(PARTITIONS, None, collectives.pairs(receive.origin))
        results = tuple(self.add(op, each) for each in data)
        self._note(receive.origin, results)
        return (*results, *self._placeholders(i.types[len(data) :]))

    def _counted_loop(self, i: Instruction, start: Held, trips: int) -> Ints:
        left, carries, condition = (
            self.module.fresh([_COUNTER]),
            self.module.fresh(i.types),
            self.module.body(),
        )
        going = condition.add(
            ops.Compare("gt"), *left.numbers, condition.add(attributes.zeros(_COUNTER))
        )
        test = Program(flat([left, carries]), tuple(condition.steps), (going,))
        left, carries, body = (
            self.module.fresh([_COUNTER]),
            self.module.fresh(i.types),
            self.module.body(),
        )
        after = body.inline(i.get("body"), [carries]).numbers
        fewer = body.add(ops.Binary("subtract"), *left.numbers, body.add(_count(1)))
        work = Program(flat([left, carries]), tuple(body.steps), (fewer, *after))
        operands = (self.add(_count(trips)), *start.numbers)
        return self.add_many(ops.While(len(operands)), operands, len(operands), test, work)[1:]

    def _folded_windows(self, i: Instruction, operands: Sequence[Held]) -> Ints:
        """Gathers every window, with the initial value for its padding, and then reduces it."""
        count, shape = len(i.types), operands[0].types[0].shape
        size, (window, _) = math.prod(shape), attributes.window(i)
        places = slide(np.arange(size, dtype=np.int32).reshape(shape), size, window)[..., None]
        indices = self.add(ops.Constant(TensorType.of(places), Stored.of(places)))
        args, windows = flat(operands), []
        for x, initial in zip(args[:count], args[count:], strict=True):
            parts = self.add(ops.Reshape((size,)), x), self.add(ops.Reshape((1,)), initial)
            rows = ops.Gather((), (0,), (0,), (), (), "clip", (1,))
            windows.append(self.add(rows, self.add(ops.Concatenate(0), *parts), indices))
        reducer = self.module.region(i.get("to_apply").lstrip("%"))
        within = tuple(range(len(shape), 2 * len(shape)))
        return self.add_many(ops.Fold(within), (*windows, *args[count:]), count, reducer)

    def _scan(self, i: Instruction, operands: Sequence[Held]) -> Ints:
        """XLA's puts the carries last, and may run along any dimension."""
        (dim,), carries = i.ints("dimensions"), int(i.get("num_carries"))
        args, inputs = flat(operands), len(operands) - carries
        body = self.module.region(i.get("to_apply").lstrip("%"))
        outputs = len(body.returns) - carries
        body = Program(
            body.params[inputs:] + body.params[:inputs],
            body.steps,
            body.returns[outputs:] + body.returns[:outputs],
        )
        stacks = [
            self.add(ops.Transpose((dim, *others(held.types[0].rank, [dim]))), *held.numbers)
            for held in operands[:inputs]
        ]
        op = ops.Scan(i.get("is_reverse") == "true", 1, carries, inputs)
        results = self.add_many(op, (*args[inputs:], *stacks), len(i.types), body)
        written = (
            self.add(ops.Transpose((*range(1, dim + 1), 0, *range(dim + 1, type_.rank))), rows)
            for rows, type_ in zip(results[carries:], i.types, strict=False)
        )
        return (*written, *results[:carries])

    def bitcast(self, i: Instruction, source: Instruction, x: int) -> int:
        old, new = source.types[0], i.types[0]
        if old.dtype == new.dtype or min(old.traits.bits, new.traits.bits) != 4:
            return super().bitcast(i, source, x)
        if _is_packed(source) or _is_packed(i) or old.traits.bits == new.traits.bits:
            flattened = self.add(
                ops.Reshape((old.size,)), self.add(ops.Transpose(source.major_to_minor), x)
            )
            return self.in_layout(i, self._from_nibbles(self._nibbles(flattened, old), new))
        raise UnreadableError("a bitcast of 4-bit elements that are not packed")

    def _bytes(self, value: int, count: int) -> int:
        return self.add(ops.Constant(TensorType("u8", (count,)), Stored(bytes([value]))))

    def _nibbles(self, x: int, type_: TensorType) -> int:
        """The halves of each byte as u8, the low one first."""
        if type_.traits.bits == 4:
            unsigned = self.add(ops.Convert("u8"), self.add(ops.Convert("s8"), x))
            return self.add(ops.Binary("and"), unsigned, self._bytes(15, type_.size))
        count = type_.nbytes
        x = self.add(ops.Reshape((count,)), self.add(ops.BitcastConvert("u8"), x))
        low = self.add(ops.Binary("and"), x, self._bytes(15, count))
        high = self.add(ops.Binary("shift_right_logical"), x, self._bytes(4, count))
        columns = (self.add(ops.Reshape((count, 1)), half) for half in (low, high))
        return self.add(ops.Reshape((2 * count,)), self.add(ops.Concatenate(1), *columns))

    def _from_nibbles(self, x: int, type_: TensorType) -> int:
        if type_.traits.bits == 4:
            return self.add(
                ops.Convert(type_.dtype), self.add(ops.Slice((0,), (type_.size,), (1,)), x)
            )
        count = type_.nbytes
        low, high = (self.add(ops.Slice((first,), (2 * count,), (2,)), x) for first in (0, 1))
        high = self.add(ops.Binary("shift_left"), high, self._bytes(4, count))
        joined = self.add(ops.Reshape((type_.size, -1)), self.add(ops.Binary("or"), low, high))
        return self.add(ops.BitcastConvert(type_.dtype), joined)

    def collective(self, i: Instruction, args: Ints) -> Ints:
        if i.opcode not in collectives.OPCODES:
            return super().collective(i, args)
        if i.opcode in ("ragged-all-to-all", "collective-broadcast"):
            grouped = sum(map(len, collectives.groups(i, self.module.devices)))
            if grouped != self.module.devices:
                raise UnreadableError(f"{i.opcode} that leaves devices out")
        results = super().collective(i, args)
        self._note(i, results)
        return results

    def _note(self, i: Instruction, results: Ints) -> None:
        found = witness.communications(i, self.module.devices)
        for result, communication in zip(results, found, strict=False):
            self.module.communications[result] = communication


def _count(value: int) -> ops.Constant:
    return ops.Constant(_COUNTER, Stored.of(np.array(value, np.int32)))


def _is_packed(i: Instruction) -> bool:
    return "E(4)" in i.shape


def _senders(listed: Sequence[Instruction]) -> dict[str, str]:
    """The send that each receive gets its data from. A channel delivers in order."""
    channels: dict[object, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for i in listed:
        if i.opcode in ("send", "recv"):
            channels[i.get("channel_id"), collectives.pairs(i)][i.opcode].append(i.name)
    even = (ends for ends in channels.values() if len(ends["recv"]) == len(ends["send"]))
    return dict(pair for ends in even for pair in zip(ends["recv"], ends["send"], strict=True))


def _sends_first(listed: Sequence[Instruction], senders: dict[str, str]) -> list[Instruction]:
    """Puts off the end of each receive, and all that needs it, until its data has been sent."""
    ordered: dict[str, Instruction] = {}
    waiting: list[Instruction] = []

    def is_ready(i: Instruction) -> bool:
        needs = [] if i.opcode in ("constant", "parameter") else i.operand_names()
        if i.opcode == "recv-done" and needs[0] in senders:
            needs.append(senders[needs[0]])
        return all(name.partition("#")[0] in ordered for name in needs)

    for i in listed:
        waiting.append(i)
        while ready := next(filter(is_ready, waiting), None):
            waiting.remove(ready)
            ordered[ready.name] = ready
    if waiting:
        raise UnreadableError("a send that waits for its own receive")
    return list(ordered.values())
