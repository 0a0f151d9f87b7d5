"""Guesses, without a compiler, which shardings propagation gives to values that have none."""

from collections.abc import Iterator, Mapping, Sequence

from shardcheck_oracles import ops
from shardcheck_oracles.case import Case
from shardcheck_oracles.dimensions import Dim, Product, relations
from shardcheck_oracles.infer import Types
from shardcheck_oracles.mesh import Axes, Sharding
from shardcheck_oracles.program import Program, Step


class Guesser:
    """A dimension takes the axes of one that its step ties it to."""

    def __init__(self, case: Case, types: Types, *, only_even: bool) -> None:
        self._case, self._types, self._only_even = case, types, only_even
        inputs = (given.sharding for given in case.inputs)
        self._given = dict(zip(case.program.params, inputs, strict=True))
        for step in case.program.walk():
            if isinstance(step.op, ops.ShardMap):
                self._given |= zip(step.results, step.op.out_specs, strict=True)
            else:
                self._given |= {
                    v: s for v, s in zip(step.results, step.shardings, strict=False) if s
                }

    def from_operands(self, assumed: Mapping[int, Sharding] | None = None) -> dict[int, Sharding]:
        known = {**(assumed or {}), **self._given}
        self._forward(self._case.program, known)
        return known

    def from_users(self) -> dict[int, Sharding]:
        """For the top level alone."""
        program = self._case.program
        known = dict(zip(program.returns, self._case.outputs, strict=True)) | self._given
        for step in reversed(program.steps):
            if isinstance(step.op, ops.ShardMap):
                known = dict(zip(step.operands, step.op.in_specs, strict=True)) | known
            elif any(result in known for result in step.results):
                self._spread(step, step.operands, known)
        return known

    def _forward(self, program: Program, known: dict[int, Sharding]) -> None:
        for step in program.steps:
            if isinstance(step.op, ops.ShardMap):
                continue
            for region in step.regions if isinstance(step.op, ops.While | ops.Switch) else ():
                passed = zip(reversed(region.params), reversed(step.operands), strict=False)
                known.update({param: known[operand] for param, operand in passed})
                self._forward(region, known)
            self._spread(step, step.results, known)

    def _ties(self, step: Step) -> Iterator[Sequence[Dim]]:
        """Where sizes are not tied, as through a short slice, like dimensions still are."""
        tied: set[Dim] = set()
        for relation in relations(step, self._types, self._case.mesh):
            if isinstance(relation, Product):
                dims: Sequence[Dim] = [relation.before[0], relation.after[0]]
            else:
                dims = relation.dims
            if sum(value in step.operands + step.results for value, _ in dims) > 1:
                tied.update(dims)
            yield dims
        for result in step.results:
            rank = self._types[result].rank
            alike = [operand for operand in step.operands if self._types[operand].rank == rank]
            for dim in range(rank):
                if (result, dim) not in tied:
                    yield [(value, dim) for value in (result, *alike)]

    def _spread(self, step: Step, values: Sequence[int], known: dict[int, Sharding]) -> None:
        unknown = (value for value in values if value not in known)
        found: dict[int, list[Axes]] = {value: [()] * self._types[value].rank for value in unknown}
        for dims in self._ties(step) if found else ():
            offers = (known[value].dims[dim] for value, dim in dims if value in known)
            axes = next(filter(None, offers), ())
            for value, dim in dims:
                if value in found and self._fits(axes, value, dim, found[value]):
                    found[value][dim] = axes
        known.update({value: Sharding(tuple(dims)) for value, dims in found.items()})

    def _fits(self, axes: Axes, value: int, dim: int, so_far: Sequence[Axes]) -> bool:
        is_free = not so_far[dim] and all(set(axes).isdisjoint(each) for each in so_far)
        if not (is_free and self._only_even):
            return is_free
        return self._types[value].shape[dim] % self._case.mesh.extent(axes) == 0
