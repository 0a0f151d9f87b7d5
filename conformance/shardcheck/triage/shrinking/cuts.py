"""Edits that take steps out of a case. Any of them may give an invalid case, which is skipped."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property, partial

import numpy as np
from msgspec.structs import replace

from shardcheck_oracles import ops
from shardcheck_oracles.bounds import Value
from shardcheck_oracles.case import Case, Input
from shardcheck_oracles.data import Stored, filler
from shardcheck_oracles.expected import case_values
from shardcheck_oracles.guessing import Guesser
from shardcheck_oracles.infer import case_types
from shardcheck_oracles.layout import evened
from shardcheck_oracles.mesh import Sharding
from shardcheck_oracles.program import Program, Step
from shardcheck_oracles.rewrite import map_steps, picked, pruned, variants, with_item
from shardcheck_oracles.tensor import Ints, TensorType


def _splits(sharding: Sharding) -> Sharding:
    """How it splits the dimensions, without its partial sums."""
    return Sharding(sharding.dims, mesh=sharding.mesh)


class Cuts:
    def __init__(self, case: Case) -> None:
        self.case, self.program = case, case.program
        self.types = case_types(case)
        self.fresh = itertools.count(max(self.types, default=0) + 1)
        self.producers = {value: step for step in self.program.steps for value in step.results}

    @cached_property
    def values(self) -> dict[int, Value]:
        return case_values(self.case)

    @cached_property
    def guesses(self) -> list[dict[int, Sharding]]:
        """Where propagation may have put each value: like its operands, or like its users."""
        guesser = Guesser(self.case, self.types, only_even=False)
        forward, backward = guesser.from_operands(), guesser.from_users()
        return [backward | forward, forward | backward]

    def _returning(self, case: Case, values: Sequence[int], guess: dict[int, Sharding]) -> Case:
        guess = guess | dict(zip(self.program.returns, self.case.outputs, strict=True))
        outputs = tuple(evened(guess.get(v), self.types[v].shape, case.mesh) for v in values)
        return replace(case, program=replace(case.program, returns=tuple(values)), outputs=outputs)

    def _as_inputs(self, case: Case, steps: Collection[Step], guess: dict[int, Sharding]) -> Case:
        """Replaces these steps by inputs that hold their right results."""
        params, inputs, kept = list(case.program.params), list(case.inputs), []
        for step in case.program.steps:
            if step not in steps:
                kept.append(step)
                continue
            for value in step.results:
                type_, wanted = self.types[value], guess.get(value)
                sharding = evened(wanted and _splits(wanted), type_.shape, case.mesh)
                params.append(value)
                if wanted and wanted != sharding:
                    params[-1] = next(self.fresh)
                    kept.append(Step((value,), ops.Reshard(), (params[-1],), (wanted,)))
                inputs.append(Input(type_, Stored.of(self.values[value].array), sharding))
        program = Program(tuple(params), tuple(kept), case.program.returns)
        return replace(case, inputs=tuple(inputs), program=program)

    def _suppliers(self, step: Step) -> list[Step]:
        steps = (self.producers.get(operand) for operand in step.operands)
        return [each for each in steps if each and not isinstance(each.op, ops.Constant)]

    def isolated(self, step: Step) -> Iterator[Case]:
        """One top-level step by itself."""
        used = {*self.program.returns, *(x for s in self.program.steps for x in s.operands)}
        for guess in self.guesses:
            alone = self._as_inputs(self.case, self._suppliers(step), guess)
            yield self._returning(alone, [value for value in step.results if value in used], guess)

    def without(self, culprits: Collection[int]) -> Case:
        """All but the steps that give these values. What fed them is still judged."""

        def filled(step: Step) -> Step:
            if (
                step in self.program.steps
                or len(step.results) > 1
                or step.results[0] not in culprits
            ):
                return step
            type_ = self.types[step.results[0]]
            return Step(step.results, ops.Constant(type_, filler(type_)))

        nested = {v for s in self.program.walk() if len(s.results) > 1 for v in s.results}
        steps = [
            step
            for step in self.program.steps
            if set(step.results) & set(culprits)
            or any(set(s.results) & set(culprits) & nested for r in step.regions for s in r.walk())
        ]
        fed = [x for step in steps for x in step.operands if x in self.producers]
        rest = self._as_inputs(self.case, steps, self.guesses[0])
        rest = self._returning(
            rest, [*dict.fromkeys((*self.program.returns, *fed))], self.guesses[0]
        )
        inner = map_steps(rest, lambda s: s if s.results[0] in self.producers else filled(s))
        return pruned(inner)

    def fewer_outputs(self) -> Iterator[Case]:
        count = len(self.case.outputs)
        for size in sorted({1, count - 1} - {0, count}):
            for kept in itertools.combinations(range(count), size):
                program = replace(self.program, returns=picked(self.program.returns, kept))
                yield replace(self.case, program=program, outputs=picked(self.case.outputs, kept))

    def endings(self) -> Iterator[Case]:
        """The program up to an earlier value."""
        for value, step in self.producers.items():
            if value not in self.program.returns and not isinstance(step.op, ops.Constant):
                for guess in (*self.guesses, {}):
                    yield self._returning(self.case, [value], guess)

    def beginnings(self) -> Iterator[Case]:
        """The program from a later value on."""
        for step in reversed(self.program.steps):
            if not isinstance(step.op, ops.Constant):
                for guess in self.guesses:
                    cut = self._as_inputs(self.case, [step], guess)
                    if len(pruned(cut).program.op_names()) or not step.operands:
                        yield cut

    def bypasses(self) -> Iterator[Case]:
        def vary(program: Program) -> Iterator[Program]:
            for index, step in enumerate(program.steps):
                for result, operand in itertools.product(step.results, step.operands):
                    if self.types[result] == self.types[operand]:
                        yield _substituted(program, result, operand)
                        if step.sharding() and len(step.results) == 1:
                            move = Step(step.results, ops.Reshard(), (operand,), step.shardings)
                            yield replace(program, steps=with_item(program.steps, index, move))
                if program is not self.program and step.operands and len(step.results) == 1:
                    type_ = self.types[step.results[0]]
                    constant = Step(step.results, ops.Constant(type_, filler(type_)))
                    yield replace(program, steps=with_item(program.steps, index, constant))

        return (replace(self.case, program=each) for each in variants(self.program, vary))

    def unwrappings(self) -> Iterator[Case]:
        """A region as a program of its own."""
        for step in self.program.steps:
            for region in step.regions if not isinstance(step.op, ops.Fold | ops.SortBy) else ():
                operands = step.operands[len(step.operands) - len(region.params) :]
                inputs = tuple(map(self._input_like, region.params, operands, strict=True))
                outputs = tuple(
                    evened(self.guesses[1].get(result), self.types[value].shape, self.case.mesh)
                    for value, result in itertools.zip_longest(region.returns, step.results)
                    if value is not None
                )
                yield replace(self.case, inputs=inputs, program=region, outputs=outputs)

    def _input_like(self, param: int, operand: int) -> Input:
        type_, guess = self.types[param], self.guesses[0].get(operand)
        content = np.resize(self.values[operand].array, type_.shape)
        sharding = evened(guess and _splits(guess), type_.shape, self.case.mesh)
        return Input(type_, Stored.of(content), sharding)

    def region_cuts(self) -> Iterator[Case]:
        """The endings and beginnings of the last step's body."""
        step = self.program.steps[-1] if self.program.steps else None
        if not step or not isinstance(
            step.op, ops.ShardMap | ops.Vmap | ops.Derivative | ops.Remat | ops.Call
        ):
            return
        (body,) = step.regions
        working = [inner for inner in body.steps if not isinstance(inner.op, ops.Constant)]
        for value in (value for inner in working for value in inner.results):
            if (value,) != body.returns:
                yield from self._region_ending(step, value)
        for inner in reversed(working):
            if len(inner.results) == 1 and inner.results[0] not in body.returns:
                yield from self._region_beginning(step, inner)

    def _stacking(self, op: ops.ShardMap, type_: TensorType) -> Sharding:
        replicated = Sharding.replicated(type_.rank)
        return replicated.with_dim(0, op.axes) if type_.rank else replicated

    def _with_last(self, step: Step, new_inputs: dict[int, Input], rank: int) -> Iterator[Case]:
        """The case with a new last step, whose one result has this rank."""
        params = self.program.params + tuple(new_inputs)
        step = replace(step, results=step.results[:1], shardings=())
        program = Program(params, (*self.program.steps[:-1], step), step.results)
        case = replace(
            self.case, inputs=self.case.inputs + tuple(new_inputs.values()), program=program
        )
        specs = step.op.out_specs if isinstance(step.op, ops.ShardMap) else ()
        for output in (*specs, self.case.outputs[-1], Sharding.replicated(rank)):
            yield replace(case, outputs=(output,))

    def _new_input(self, type_: TensorType, sharding: Sharding | None = None) -> dict[int, Input]:
        even = evened(sharding and _splits(sharding), type_.shape, self.case.mesh)
        return {next(self.fresh): Input(type_, filler(type_), even)}

    def _region_ending(self, step: Step, value: int) -> Iterator[Case]:
        op, type_ = step.op, self.types[value]
        step = replace(step, regions=(replace(step.regions[0], returns=(value,)),))
        seed, rank = {}, type_.rank
        if isinstance(op, ops.ShardMap):
            step = replace(step, op=replace(op, out_specs=(self._stacking(op, type_),)))
        elif isinstance(op, ops.Vmap):
            step, rank = replace(step, op=replace(op, out_dim=0)), rank + 1
        elif isinstance(op, ops.Grad):
            seed, rank = self._new_input(type_), self.types[step.results[0]].rank
            step = replace(step, operands=(*seed, *step.operands[1:]))
        return self._with_last(step, seed, rank)

    def _region_beginning(self, step: Step, inner: Step) -> Iterator[Case]:
        op, (body,), (value,) = step.op, step.regions, inner.results
        type_, rank = self.types[value], self.types[step.results[0]].rank
        steps = tuple(each for each in body.steps if each is not inner)
        body = Program((*body.params, value), steps, body.returns[:1])
        new, changed = (
            self._new_input(type_, inner.sharding()),
            partial(replace, step, regions=(body,)),
        )
        if isinstance(op, ops.ShardMap):
            spec = self._stacking(op, type_)
            whole = type_.shaped(np.multiply(type_.shape, spec.counts(self.case.mesh)).tolist())
            new = self._new_input(whole, spec)
            op = replace(op, in_specs=(*op.in_specs, spec), out_specs=op.out_specs[:1])
        elif isinstance(op, ops.Vmap):
            batch = self.types[step.results[0]].shape[op.out_dim]
            new = self._new_input(type_.shaped((batch, *type_.shape)))
            op = replace(op, in_dims=(*op.in_dims, 0))
        yield from self._with_last(changed(op=op, operands=(*step.operands, *new)), new, rank)
        if isinstance(op, ops.Jvp | ops.Grad):
            op, is_jvp = replace(op, wrt=len(body.params) - 1), isinstance(op, ops.Jvp)
            operands = (*(new if is_jvp else step.operands[:1]), *step.operands[1:], *new)
            moved = changed(op=op, operands=operands)
            yield from self._with_last(moved, new, rank if is_jvp else type_.rank)


def _substituted(program: Program, old: int, new: int) -> Program:
    def swap(values: Ints) -> Ints:
        return tuple(new if value == old else value for value in values)

    steps = tuple(replace(step, operands=swap(step.operands)) for step in program.steps)
    return Program(program.params, steps, swap(program.returns))
