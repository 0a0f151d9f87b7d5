"""Joins the ranks' calls into whole communication steps, and finds ranks that disagree."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from shardcheck.errors import UsageError
from shardcheck.inputs.mpi.trace import Call, Trace
from shardcheck_oracles.tensor import NUMPY, Array, DType, Ints

_DTYPES: tuple[DType, ...] = (
    "f64", "s32", "s8", "s16", "s64", "f32", "u8", "s64", "s8", "u8", "u16", "u32", "u64", "u64",
    "f64", "s32", "u8", "s8", "s16", "s32", "s64", "u8", "u16", "u32", "u64", "c64", "c128",
)  # fmt: skip
"""By SimGrid's code. A long double stands as a double."""
REDUCTIONS = ("reduce", "allreduce", "scan", "exscan", "reducescatter", "barrier")


class Exchange(NamedTuple):
    action: str
    counts: tuple[Ints, ...]
    """`counts[i][j]` elements go from rank `i` to rank `j`, or into its sum."""
    dtype: DType
    root: int = 0
    guess: str = ""
    """What the trace did not say."""


def _dtype(code: int) -> DType:
    return _DTYPES[code] if code < len(_DTYPES) else "u8"


def _received(call: Call) -> Array:
    """The receive counts, in elements of the type that is sent."""
    sizes = [NUMPY[_dtype(code)].itemsize for code in (call.received_type, call.type)]
    return np.array(call.received, np.int64) * sizes[0] // sizes[1]


def _claims(call: Call, rank: int, ranks: int) -> Array:
    """What one rank's call says of the step's counts; -1 where it says nothing."""
    counts = np.full((ranks, ranks), -1, np.int64)
    action, root = call.action, call.root
    if action in ("gather", "gatherv", "reduce"):
        counts[:] = 0
        counts[:, root] = (
            call.sent[0] if action != "gatherv" else _received(call) if rank == root else -1
        )
        counts[rank, root] = (
            call.sent[0] if rank != root or action != "gatherv" else counts[rank, root]
        )
    elif action in ("scatter", "scatterv", "bcast"):
        counts[:] = 0
        if rank == root or action == "bcast":
            counts[root] = call.sent
        else:
            counts[root] = _received(call)[0] if action == "scatter" else -1
            counts[root, rank] = _received(call)[0]
    elif action == "allgatherv":
        counts[:] = _received(call)[:, None]
    elif action == "reducescatter":
        counts[:] = call.received
    elif action == "alltoallv":
        counts[:, rank], counts[rank] = _received(call), call.sent
    else:
        counts[:] = call.sent[0] if call.sent else 1
    return np.triu(counts, action == "exscan") if action in ("scan", "exscan") else counts


def _disagreement(one: tuple[int, str], other: tuple[int, str], what: str) -> UsageError:
    return UsageError(f"ranks {one[0]} and {other[0]} disagree on {what}: {one[1]} and {other[1]}")


def _joined(calls: Mapping[int, tuple[str, Call]], ranks: int) -> Exchange:
    counts, authors = np.full((ranks, ranks), -1, np.int64), np.zeros((ranks, ranks), int)
    first, (first_place, lead) = next(iter(calls.items()))
    for rank, (place, call) in calls.items():
        if (call.action, call.root) != (lead.action, lead.root):
            what = f"a step, {lead.action} (root {lead.root}) or {call.action} (root {call.root})"
            raise _disagreement((first, first_place), (rank, place), what)
        claimed = _claims(call, rank, ranks)
        for source, target in np.argwhere((claimed >= 0) & (counts >= 0) & (claimed != counts))[:1]:
            author = int(authors[source, target])
            both = f"{counts[source, target]} or {claimed[source, target]}"
            what = f"what {call.action} sends from {source} to {target}, {both}"
            raise _disagreement((author, calls[author][0]), (rank, place), what)
        authors[claimed >= 0], counts[claimed >= 0] = rank, claimed[claimed >= 0]
    guess = "" if lead.type < len(_DTYPES) else f"datatype {lead.type} is replayed as bytes"
    if (counts < 0).any():
        guess = "the counts of the missing ranks are a guess"
        scale = counts[first, first] if lead.action == "alltoallv" else 0
        estimate = (
            np.outer(counts[:, first] / max(scale, 1), counts[first]) if scale else counts.max()
        )
        counts = np.where(counts < 0, np.rint(estimate), counts).astype(np.int64)
    return Exchange(
        lead.action, tuple(map(tuple, counts.tolist())), _dtype(lead.type), lead.root, guess
    )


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
    pairs: dict[tuple[int, DType], dict[tuple[int, int], None]] = defaultdict(dict)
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
                    pairs[call.sent[0], _dtype(call.type)][pair] = None
    for (source, target), excess in balance.items():
        if excess:
            more = "more" if excess > 0 else "fewer"
            raise UsageError(
                f"ranks {source} and {target} disagree: "
                f"{source} sends {abs(excess)} {more} messages than {target} receives"
            )
    for (count, dtype), waiting in pairs.items():
        while waiting:
            counts = np.zeros((trace.ranks, trace.ranks), np.int64)
            sources, targets = set[int](), set[int]()
            for source, target in list(waiting):
                if source not in sources and target not in targets:
                    sources.add(source)
                    targets.add(target)
                    counts[source, target] = count
                    del waiting[source, target]
            yield Exchange("send", tuple(map(tuple, counts.tolist())), dtype)


def exchanges(trace: Trace) -> list[Exchange]:
    return list(dict.fromkeys([*_collectives(trace), *_messages(trace)]))
