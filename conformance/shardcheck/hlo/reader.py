"""Reads an HLO module into the program form, with tuples flattened and calls inlined."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from shardcheck.hlo import attributes, collectives, libraries
from shardcheck.hlo.text import Instruction, UnreadableError, computations, elements
from shardcheck_oracles import ops
from shardcheck_oracles.bounds import Combiner
from shardcheck_oracles.ops.base import others, sizes
from shardcheck_oracles.program import Program, Step
from shardcheck_oracles.tensor import Ints, TensorType

PARTITIONS = ("partition",)
"""The one manual axis of a partitioned module."""


class Held(NamedTuple):
    """An instruction's value: the leaves of its shape."""

    numbers: Ints
    types: tuple[TensorType, ...]
    origin: Instruction | None = None

    def element(self, index: int) -> Held:
        assert self.origin
        shape, leaves = elements(self.origin.shape)[index]
        origin = self.origin._replace(shape=shape, opcode="get-tuple-element")
        return Held(self.numbers[leaves], self.types[leaves], origin)


def _named(scope: dict[str, Held], name: str) -> Held:
    """Recent dumps write `tuple#1` in place of an instruction that takes an element."""
    if name in scope:
        return scope[name]
    whole, _, index = name.rpartition("#")
    return _named(scope, whole).element(int(index)) if whole else scope[name]


class ModuleReader:
    def __init__(self, text: str, devices: int = 1) -> None:
        self.computations, self.entry = computations(text)
        self.devices = devices
        self.numbers = itertools.count()

    def program(self) -> Program:
        return self.region(self.entry)

    def parameters(self, name: str) -> list[Held]:
        found = {int(i.operands): i for i in self.computations[name] if i.opcode == "parameter"}
        return [self.fresh(found[index].types) for index in range(len(found))]

    def fresh(self, types: Sequence[TensorType]) -> Held:
        return Held(tuple(itertools.islice(self.numbers, len(types))), tuple(types))

    def region(self, name: str) -> Program:
        params, body = self.parameters(name), self.body()
        returns = body.inline(name, params).numbers
        return Program(flat(params), tuple(body.steps), returns)

    def body(self) -> Body:
        return Body(self)

    def reducer(self, instruction: Instruction, key: str = "to_apply") -> Instruction | None:
        """The one op of a reducer, apart from annotations and conversions to a wider type."""
        listed = self.computations[instruction.get(key).lstrip("%")]
        idle = ("parameter", "convert", "copy")
        working = [
            each
            for each in listed
            if each.opcode not in idle and each.get("custom_call_target") != '"Sharding"'
        ]
        if not working:
            return next(
                (each for each in listed if each.opcode == "parameter" and each.operands == "1"),
                None,
            )
        simple = len(working) == 1 and len(set(working[0].operand_names())) == 2
        return working[0] if simple else None

    def combiner(self, instruction: Instruction, key: str = "to_apply") -> Combiner | None:
        op = self.reducer(instruction, key)
        return attributes.COMBINERS.get(op.opcode) if op else None


def flat(values: Sequence[Held]) -> Ints:
    return tuple(number for value in values for number in value.numbers)


class Body:
    """The steps of one region."""

    def __init__(self, module: ModuleReader) -> None:
        self.module = module
        self.steps: list[Step] = []

    def inline(self, name: str, params: Sequence[Held]) -> Held:
        scope: dict[str, Held] = {}
        root = None
        for i in self.instructions(name.lstrip("%")):
            if i.opcode == "parameter":
                operands = [params[int(i.operands)]]
            elif i.opcode == "constant":
                operands = []
            else:
                operands = [_named(scope, name) for name in i.operand_names()]
            scope[i.name] = Held(self.value(i, operands), i.types, i)
            root = scope[i.name] if i.is_root else root
        assert root is not None
        return root

    def instructions(self, name: str) -> Sequence[Instruction]:
        return self.module.computations[name]

    def value(self, i: Instruction, operands: Sequence[Held]) -> Ints:
        if i.opcode == "parameter":
            return operands[0].numbers
        if i.opcode == "constant":
            return (self.add(attributes.constant(i)),)
        if i.opcode == "bitcast" and (source := operands[0].origin):
            return (self.bitcast(i, source, *operands[0].numbers),)
        return self.read(i, operands)

    def starts_empty(self, kind: Combiner, initial: int) -> bool:
        """Whether a reduction's initial value is known to change nothing."""
        return False

    def add(self, op: ops.AnyOp, *operands: int) -> int:
        number = next(self.module.numbers)
        self.steps.append(Step((number,), op, operands))
        return number

    def add_many(self, op: ops.AnyOp, operands: Ints, count: int, *regions: Program) -> Ints:
        results = tuple(itertools.islice(self.module.numbers, count))
        self.steps.append(Step(results, op, operands, regions=regions))
        return results

    def read(self, i: Instruction, operands: Sequence[Held]) -> Ints:
        args, module = flat(operands), self.module
        if op := attributes.plain_op(i):
            return self.add_many(op, args, len(i.types))
        match i.opcode:
            case "tuple" | "copy" | "opt-barrier":
                return args
            case "get-tuple-element":
                return operands[0].element(int(i.get("index"))).numbers
            case "call" | "fusion":
                return self.inline(i.get("to_apply") or i.get("calls"), operands).numbers
            case "while":
                regions = (module.region(i.get(key).lstrip("%")) for key in ("condition", "body"))
                return self.add_many(ops.While(len(args)), args, len(args), *regions)
            case "conditional":
                return self._conditional(i, operands)
            case "sort":
                comparator = module.region(i.get("to_apply").lstrip("%"))
                return self.add_many(ops.SortBy(*i.ints("dimensions")), args, len(args), comparator)
            case "reduce" if not module.combiner(i):
                reducer = module.region(i.get("to_apply").lstrip("%"))
                return self.add_many(ops.Fold(i.ints("dimensions")), args, len(i.types), reducer)
            case "reduce" | "reduce-window" | "select-and-scatter":
                return (self._reduction(i, args),)
            case "gather" | "scatter":
                return (self._access(i, operands),)
            case "convolution":
                op, reversed_dims = attributes.convolution(i)
                kernel = self.add(ops.Reverse(reversed_dims), args[1]) if reversed_dims else args[1]
                return (self.add(op, args[0], kernel),)
            case "fma":
                product = self.add(ops.Binary("multiply"), *args[:2])
                return (self.add(ops.Binary("add"), product, args[2]),)
            case "reduce-precision":
                own = i.types[0].dtype
                less = self.add(ops.Convert(attributes.reduced_type(i)), *args)
                return (self.add(ops.Convert(own), less),)
            case "triangular-solve":
                left, lower, unit = (
                    i.get(k) == "true" for k in ("left_side", "lower", "unit_diagonal")
                )
                transpose, matrix = i.get("transpose_a"), operands[0].types[0]
                return (libraries.solved(self, left, lower, unit, transpose, args, matrix),)
            case "cholesky" if i.get("lower") == "true":
                return (self.add(ops.Cholesky(), *args),)
            case "custom-call":
                return self.custom_call(i, operands)
        return self.collective(i, args)

    def custom_call(self, i: Instruction, operands: Sequence[Held]) -> Ints:
        types = tuple(type_ for operand in operands for type_ in operand.types)
        return libraries.call(self, i, flat(operands), types)

    def bitcast(self, i: Instruction, source: Instruction, x: int) -> int:
        """Keeps the bytes in memory, and so depends on both layouts."""
        (type_,) = i.types
        if not (type_.rank or source.types[0].rank):  # A comparator's scalars come in batches.
            return self.add(ops.BitcastConvert(type_.dtype), x)
        x = self.add(ops.Transpose(source.major_to_minor), x)
        if source.types[0].dtype != type_.dtype:
            x = self.add(ops.BitcastConvert(type_.dtype), x)
        return self.in_layout(i, x)

    def in_layout(self, i: Instruction, x: int) -> int:
        """Gives the instruction's shape to elements that come in the order of its memory."""
        (type_,), order = i.types, i.major_to_minor
        x = self.add(ops.Reshape(sizes(type_, order)), x)
        return self.add(ops.Transpose(tuple(map(order.index, range(type_.rank)))), x)

    def _conditional(self, i: Instruction, operands: Sequence[Held]) -> Ints:
        (index,), arguments = operands[0].numbers, operands[1:]
        names = i.get("branch_computations").strip("{}").split(", ")
        if not names[0]:
            names = [i.get("true_computation"), i.get("false_computation")]
        if operands[0].types[0].dtype == "bool":
            index = self.add(ops.Convert("s32"), self.add(ops.Unary("not"), index))
        regions = []
        for place, name in enumerate(names):
            params, body = [self.module.fresh(each.types) for each in arguments], self.module.body()
            returns = body.inline(name, [params[place]]).numbers
            regions.append(Program(flat(params), tuple(body.steps), returns))
        return self.add_many(ops.Switch(), (index, *flat(arguments)), len(i.types), *regions)

    def _required_combiner(self, i: Instruction, key: str = "to_apply") -> Combiner:
        if kind := self.module.combiner(i, key):
            return kind
        raise UnreadableError(f"{i.opcode} with a compound reducer")

    def _reduction(self, i: Instruction, args: Ints) -> int:
        op: ops.AnyOp
        if i.opcode == "select-and-scatter":
            kind = self._required_combiner(i, "scatter")
            select = self.module.reducer(i, "select")
            direction = select and select.get("direction")
            if kind != "add" or direction not in ("GE", "LE"):
                raise UnreadableError("select-and-scatter that is not a pooling gradient")
            op = ops.SelectAndScatter(attributes.window(i)[0], direction == "GE")
        elif i.opcode == "reduce":
            op = ops.Reduce((kind := self._required_combiner(i),), i.ints("dimensions"))
        else:
            op = ops.ReduceWindow(kind := self._required_combiner(i), attributes.window(i)[0])
        if self.starts_empty(kind, args[-1]):
            return self.add(op, *args[:-1])
        initial = self.add(ops.BroadcastInDim(i.types[0].shape, ()), args[-1])
        return self.add(ops.Binary(kind), self.add(op, *args[:-1]), initial)

    def _access(self, i: Instruction, operands: Sequence[Held]) -> int:
        if len(operands) > 3:
            raise UnreadableError("variadic scatter")
        operand, indices, *updates = flat(operands)
        shape, vector_dim = operands[1].types[0].shape, int(i.get("index_vector_dim"))
        if vector_dim == len(shape):
            indices = self.add(ops.Reshape((*shape, 1)), indices)
        elif vector_dim < len(shape) - 1:
            order = (*others(len(shape), [vector_dim]), vector_dim)
            indices = self.add(ops.Transpose(order), indices)
        numbers = attributes.access_numbers(i)
        if i.opcode == "gather":
            return self.add(ops.Gather(*numbers, "clip", i.ints("slice_sizes")), operand, indices)
        reducer = self.module.reducer(i)
        overwrites = reducer and reducer.opcode == "parameter"
        op = ops.Scatter(*numbers, "fill", None if overwrites else self._required_combiner(i))
        return self.add(op, operand, indices, *updates)

    def _groups(self, i: Instruction) -> tuple[Ints, ...]:
        return collectives.groups(i, self.module.devices)

    def collective(self, i: Instruction, args: Ints) -> Ints:
        op: ops.AnyCollective
        match i.opcode:
            case "partition-id":
                return (self.add(ops.Convert("u32"), self.add(ops.AxisIndex(PARTITIONS, None))),)
            case "replica-id":
                return (self.add(attributes.zeros(i.types[0])),)
            case "collective-permute" if len(args) == len(i.types):
                op = ops.CollectivePermute(PARTITIONS, None, collectives.pairs(i))
            case "ragged-all-to-all":
                return (self.add(ops.RaggedAllToAll(PARTITIONS, self._groups(i)), *args),)
            case "collective-broadcast" if len(args) == len(i.types):
                op = ops.CollectiveBroadcast(PARTITIONS, self._groups(i), 0)
            case "all-reduce":
                op = ops.AllReduce(PARTITIONS, self._groups(i), self._required_combiner(i))
            case "all-gather":
                op = ops.AllGather(PARTITIONS, self._groups(i), i.ints("dimensions")[0], True)
            case "reduce-scatter":
                dim, kind = i.ints("dimensions")[0], self._required_combiner(i)
                op = ops.ReduceScatter(PARTITIONS, self._groups(i), dim, True, kind)
            case "all-to-all" if not i.get("dimensions") or len(args) > 1:
                return self._tuple_all_to_all(i, args)
            case "all-to-all":
                (dim,) = i.ints("dimensions")
                op = ops.AllToAll(PARTITIONS, self._groups(i), dim, dim, True)
            case _:
                raise UnreadableError(i.opcode)
        return tuple(self.add(op, arg) for arg in args)

    def _tuple_all_to_all(self, i: Instruction, args: Ints) -> Ints:
        shape, size = i.types[0].shape, i.types[0].size
        joined = self.add(ops.Concatenate(0), *(self.add(ops.Reshape((size,)), x) for x in args))
        received = self.add(ops.AllToAll(PARTITIONS, self._groups(i), 0, 0, True), joined)
        parts = (ops.Slice((n * size,), ((n + 1) * size,), (1,)) for n in range(len(args)))
        return tuple(self.add(ops.Reshape(shape), self.add(part, received)) for part in parts)
