"""Says how two results differ: where, and by what plain relation."""

import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from shardcheck_oracles import layout, ops
from shardcheck_oracles.bounds import Value, magnitude
from shardcheck_oracles.case import Case
from shardcheck_oracles.measuring import Disagreement
from shardcheck_oracles.mesh import Mesh, Sharding
from shardcheck_oracles.rounding import distance
from shardcheck_oracles.tensor import Array, cut, widen

_FLOOR = 2.0**-36
"""Of the largest element: what is left where exact terms cancel in another order."""
_DEVICES_NAMED = 4
_PLAIN = 1e-2
"""A relation must hold to this share of the largest element, which bfloat16 constants allow."""


class Difference(NamedTuple):
    found: Array
    wanted: Value
    """With the tolerance of both sides. What the reference leaves as NaN is not judged."""

    @classmethod
    def between(cls, found: Value, wanted: Value) -> Difference:
        right = widen(wanted.array)
        floor = _FLOOR * magnitude(right).max(initial=0) if right.dtype.kind in "fc" else 0
        slack = np.where(right != right, np.inf, found.spread + wanted.spread + floor)
        return cls(widen(found.array), Value(right, slack))

    @property
    def wrong(self) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(distance(self.found, self.wanted.array) > self.wanted.spread)


def _listed(mesh: Mesh, positions: list[int]) -> str:
    named = [f"({layout.describe_position(mesh, each)})" for each in positions[:_DEVICES_NAMED]]
    more = len(positions) - len(named)
    return " ".join(named) + (f" and {more} more" if more else "")


def _first(wrong: Array) -> tuple[int, ...]:
    return tuple(map(int, np.argwhere(wrong)[0]))


def placement(case: Case, output: int) -> Sharding:
    """As the `shard_map` that makes it says, or else as the annotations do."""
    value = case.program.returns[output]
    for step in reversed(case.program.steps):
        if value in step.results and isinstance(step.op, ops.ShardMap):
            return step.op.out_specs[step.results.index(value)]
        if value in step.results and isinstance(step.op, ops.Reshard):
            value = step.operands[0]
    return case.outputs[output]


def places(difference: Difference, sharding: Sharding, mesh: Mesh) -> str:
    wrong, index = difference.wrong, _first(difference.wrong)
    windows = layout.windows(wrong.shape, sharding, mesh)
    holders = [position for position, window in enumerate(windows) if cut(wrong, window).any()]
    devices = "every device" if len(holders) == mesh.size else f"devices {_listed(mesh, holders)}"
    return (
        f"{int(wrong.sum())} of {wrong.size} elements differ, on {devices}. At {list(index)} it is "
        f"{difference.found[index]:.7g}, and the reference is {difference.wanted.array[index]:.7g}"
    )


def _is_near(left: Array, right: Array) -> bool:
    largest = magnitude(right).max(initial=0)
    return bool(largest and (distance(left * 1.0, right) <= _PLAIN * largest).all())


def _factors(sizes: Mapping[str, int]) -> Iterator[tuple[int, str]]:
    for count in range(1, len(sizes) + 1):
        for names in itertools.combinations(sizes, count):
            listed = " and ".join(f"`{name}`" for name in names)
            size = int(np.prod([sizes[name] for name in names]))
            if all(sizes[name] > 1 for name in names):
                yield size, f"the size of {'axis' if count == 1 else 'the axes'} {listed}"


def _scalings(found: Array, wanted: Array, sizes: Mapping[str, int]) -> Iterator[str]:
    for size, what in _factors(sizes):
        if _is_near(found, wanted * 1.0 * size):
            yield f"it is {size} times the reference, {what}"
        if _is_near(found * 1.0 * size, wanted):
            yield f"it is the reference divided by {size}, {what}"
    factor = np.vdot(wanted * 1.0, found) / np.vdot(wanted * 1.0, wanted)
    if abs(factor - 1) > _PLAIN and _is_near(found, factor * wanted):
        yield f"it is {factor:.4g} times the reference"


def _reorderings(found: Array, wanted: Array, sizes: Mapping[str, int]) -> Iterator[str]:
    for dim, length in enumerate(found.shape):
        for count in dict.fromkeys(size for size, _ in _factors(sizes) if length % size == 0):
            shards, right = (np.stack(np.split(x, count, dim)) for x in (found, wanted))
            subject = f"its {count} shards along dimension {dim} are"
            for by in range(1, count):
                if _is_near(shards, np.roll(right, by, 0)):
                    yield f"{subject} rotated by {by if 2 * by <= count else by - count}"
            if _is_near(shards, right[::-1]):
                yield f"{subject} in reverse order"
            if _is_near(shards, np.broadcast_to(right[0], right.shape)):
                yield f"{subject} all the reference's first"
    if found.size > 1 and _is_near(np.sort(found, None), np.sort(wanted, None)):
        yield "it has the reference's elements in another order"


def relation(difference: Difference, sizes: Mapping[str, int]) -> str | None:
    found, wanted = difference.found, difference.wanted.array
    with np.errstate(all="ignore"):
        if not found[difference.wrong].any():
            return "the elements that differ are all zero"
        if _is_near(found, wanted):
            return None
        relations = (each(found, wanted, sizes) for each in (_scalings, _reorderings))
        return next(itertools.chain(*relations), None)


def replicas(disagreement: Disagreement) -> list[str]:
    (step, spec, mesh, shards), wrong = disagreement
    position, *index = _first(wrong)
    twin = layout.first_replicas(spec, mesh)[position]
    along = [
        f"`{name}`"
        for name in mesh.names
        if len({layout.indices(mesh, (name,))[each] for each in (position, twin)}) > 1
    ]
    last = (step, *step.regions[0].steps)[-1]
    unlike = np.flatnonzero(wrong.reshape(len(wrong), -1).any(1)).tolist()
    return [
        f"the shard_map that ends at {last.source} calls a result replicated along "
        f"{' and '.join(along)}, but its devices disagree",
        f"devices {_listed(mesh, unlike)} differ from their first replicas. At {index}, "
        f"{_listed(mesh, [position])} has {shards[position, *index]:.7g}, and "
        f"{_listed(mesh, [twin])} has {shards[twin, *index]:.7g}",
    ]
