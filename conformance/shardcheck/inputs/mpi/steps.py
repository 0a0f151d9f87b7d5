"""Joins the ranks' calls into whole communication steps, and finds ranks that disagree."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardcheck.errors import UsageError
from shardcheck.inputs.mpi.trace import DERIVED, Call, Trace
from shardcheck_oracles.tensor import NUMPY, Array, DType, Ints

_C_TYPES: tuple[DType, ...] = (
    "f64", "s32", "s8", "s16", "s64", "f32", "u8", "s64", "s8", "u8", "u16", "u32", "u64", "u64",
    "f64", "s32", "u8", "s8", "s16", "s32", "s64", "u8", "u16", "u32", "u64", "c64", "c128",
    "c128", "s64", "s64",
)  # fmt: skip
_FORTRAN_TYPES: tuple[DType, ...] = (
    "f32", "f32", "f64", "f64", "c64", "c128", "c128", "s8", "s16", "s32", "s64", "s64",
)  # fmt: skip
_DTYPES: dict[int, DType] = {
    **dict(enumerate(_C_TYPES)), **dict(enumerate(_FORTRAN_TYPES, 38)), 53: "u8", 55: "s64",
}  # fmt: skip
"""By SimGrid's code. It writes a count in bytes for the others: pairs and derived types."""
_NARROWED = (14, 27, 41, 44, 49)
"""These have 128 bits a part, and stand as the widest type that XLA has."""
REDUCTIONS = ("reduce", "allreduce", "scan", "exscan", "reducescatter", "barrier")


class Counts(NamedTuple):
    """Elements that go from each rank to each, or into its sum, in the room that a trace takes."""

    by_source: Ints = ()
    by_target: Ints = ()
    rows: tuple[Ints, ...] = ()
    pairs: tuple[tuple[int, int], ...] = ()
    """Where these are given, the other pairs exchange nothing."""
    least_distance: int | None = None
    """For a scan, how far above its source a target must be."""

    def among(self, members: Array) -> Array:
        """By source and target. The first two fields are multiplied."""
        if self.rows:
            return np.array([self.rows[i] for i in members], np.int64)[:, members]
        counts = np.outer(np.take(self.by_source, members), np.take(self.by_target, members))
        if self.pairs:
            listed = set(self.pairs)
            counts *= [[(i, j) in listed for j in members.tolist()] for i in members.tolist()]
        if self.least_distance is not None:
            counts *= members - members[:, None] >= self.least_distance
        return counts


class Exchange(NamedTuple):
    action: str
    counts: Counts
    dtype: DType
    root: int = 0
    guess: str = ""
    """What the trace did not say."""


def _dtype(code: int) -> DType:
    return _DTYPES.get(code, "u8")


def _guess_of_type(code: int) -> str:
    if code in _NARROWED:
        return f"datatype {code} is replayed as {_dtype(code)}"
    name = "a derived datatype" if code == DERIVED else f"datatype {code}"
    return "" if code in _DTYPES else f"{name} is replayed as bytes"


def _received(call: Call) -> Array:
    """The receive counts, in elements of the type that is sent."""
    sizes = [NUMPY[_dtype(code)].itemsize for code in (call.received_type, call.type)]
    return np.array(call.received, np.int64) * sizes[0] // sizes[1]


_EVERY = slice(None)


def _claims(call: Call, rank: int) -> Iterator[tuple[Any, Any]]:
    """What one rank's call says of the step's unknowns: their places, and their values.

    An alltoallv has one for each pair, the other uneven steps one for each rank, the rest one.
    """
    action, is_root = call.action, rank == call.root
    if action == "alltoallv":
        yield (_EVERY, rank), _received(call)
        yield rank, call.sent
    elif action == "gatherv":
        yield (_EVERY, _received(call)) if is_root else (rank, call.sent[0])
    elif action == "scatterv":
        yield (_EVERY, call.sent) if is_root else (rank, _received(call)[0])
    elif action == "allgatherv":
        yield _EVERY, _received(call)
    elif action == "reducescatter":
        yield _EVERY, call.received
    elif action == "scatter" and not is_root:
        yield 0, _received(call)[0]
    else:
        yield 0, call.sent[0] if call.sent else 1


def _counts(action: str, known: Array, root: int, ranks: int) -> Counts:
    if action == "alltoallv":
        return Counts(rows=tuple(map(tuple, known.tolist())))
    listed, everyone = tuple(np.broadcast_to(known, ranks).tolist()), (1,) * ranks
    the_root = tuple(int(rank == root) for rank in range(ranks))
    if action in ("scatter", "scatterv", "bcast"):
        return Counts(the_root, listed)
    if action == "reducescatter":
        return Counts(everyone, listed)
    targets = the_root if action in ("gather", "gatherv", "reduce") else everyone
    return Counts(listed, targets, least_distance={"scan": 0, "exscan": 1}.get(action))


def _disagreement(one: tuple[int, str], other: tuple[int, str], what: str) -> UsageError:
    return UsageError(f"ranks {one[0]} and {other[0]} disagree on {what}: {one[1]} and {other[1]}")


def _subject(action: str, place: Sequence[int], size: int) -> str:
    if len(place) == 2:
        return f"what {action} sends from {place[0]} to {place[1]}"
    return f"what {action} sends" + (f" for rank {place[0]}" if size > 1 else "")


def _joined(calls: Mapping[int, tuple[str, Call]], ranks: int) -> Exchange:
    first, (first_place, lead) = next(iter(calls.items()))
    is_uneven = lead.action.endswith("v") or lead.action == "reducescatter"
    shape = (ranks, ranks) if lead.action == "alltoallv" else (ranks if is_uneven else 1,)
    known, authors = np.full(shape, -1, np.int64), np.zeros(shape, int)
    for rank, (place, call) in calls.items():
        if (call.action, call.root) != (lead.action, lead.root):
            what = f"a step, {lead.action} (root {lead.root}) or {call.action} (root {call.root})"
            raise _disagreement((first, first_place), (rank, place), what)
        for where, claimed in _claims(call, rank):
            # Only the last of a rank's two claims on itself counts.
            clashes = (known[where] >= 0) & (known[where] != claimed) & (authors[where] != rank)
            if clashes.any():
                after = known.copy()
                after[where] = claimed
                at = tuple(np.argwhere((known >= 0) & (known != after))[0].tolist())
                what = f"{_subject(call.action, at, known.size)}, {known[at]} or {after[at]}"
                raise _disagreement((int(authors[at]), calls[authors[at]][0]), (rank, place), what)
            known[where], authors[where] = claimed, rank
    guess = _guess_of_type(lead.type)
    if (known < 0).any():
        guess = "the counts of the missing ranks are a guess"
        scale = known[first, first] if lead.action == "alltoallv" else 0
        estimate = np.outer(known[:, first] / scale, known[first]) if scale else known.max()
        known = np.where(known < 0, np.rint(estimate), known).astype(np.int64)
    counts = _counts(lead.action, known, lead.root, ranks)
    return Exchange(lead.action, counts, _dtype(lead.type), lead.root, guess)


def _collectives(trace: Trace) -> Iterator[Exchange]:
    listed = {
        rank: [each for each in calls if each[1].action not in ("send", "recv")]
        for rank, calls in sorted(trace.calls.items())
    }
    shortest, longest = (pick(listed, key=lambda rank: len(listed[rank])) for pick in (min, max))
    seen = set()
    for step in zip(*listed.values(), strict=False):
        if (key := tuple(call for _, call in step)) not in seen:
            seen.add(key)
            yield _joined(dict(zip(listed, step, strict=True)), trace.ranks)
    if extra := listed[longest][len(listed[shortest]) :]:
        raise UsageError(
            f"ranks {shortest} and {longest} disagree: "
            f"only {longest} calls the {extra[0][1].action} at {extra[0][0]}"
        )


def _messages(trace: Trace) -> Iterator[Exchange]:
    """Distinct messages of one size, in rounds where a rank sends and receives at most one."""
    pairs: dict[tuple[int, int], dict[tuple[int, int], None]] = defaultdict(dict)
    balance: Counter[tuple[int, int]] = Counter()
    open_ended = {
        rank
        for rank, calls in trace.calls.items()
        for _, c in calls
        if c.action == "recv" and c.root < 0
    }
    for rank, calls in trace.calls.items():
        for _, call in calls:
            sending = call.action == "send"
            if call.action in ("send", "recv") and call.root >= 0:
                pair = (rank, call.root) if sending else (call.root, rank)
                if call.root in trace.calls and pair[1] not in open_ended:
                    balance[pair] += 1 if sending else -1
                if sending or call.root not in trace.calls:
                    pairs[call.sent[0], call.type][pair] = None
    for (source, target), excess in balance.items():
        if excess:
            more = "more" if excess > 0 else "fewer"
            raise UsageError(
                f"ranks {source} and {target} disagree: "
                f"{source} sends {abs(excess)} {more} messages than {target} receives"
            )
    everyone = (1,) * trace.ranks
    for (count, code), waiting in pairs.items():
        each = (count,) * trace.ranks
        for listed in _rounds(waiting):
            counts = Counts(each, everyone, pairs=listed)
            yield Exchange("send", counts, _dtype(code), guess=_guess_of_type(code))


def _rounds(pairs: Iterable[tuple[int, int]]) -> list[tuple[tuple[int, int], ...]]:
    """Each pair goes into the first round in which both of its ranks are free."""
    rounds: dict[int, list[tuple[int, int]]] = defaultdict(list)
    sending: Counter[int] = Counter()
    receiving: Counter[int] = Counter()
    for source, target in pairs:
        busy = sending[source] | receiving[target]  # A bit for each round.
        first_free = ~busy & (busy + 1)
        sending[source] |= first_free
        receiving[target] |= first_free
        rounds[first_free].append((source, target))
    return list(map(tuple, rounds.values()))


def exchanges(trace: Trace) -> list[Exchange]:
    return list(dict.fromkeys([*_collectives(trace), *_messages(trace)]))
