"""Reads the lines of a trace into each rank's calls, whichever dialect they are in."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from shardcheck.errors import UsageError
from shardcheck_oracles.scope import MAX_DEVICES
from shardcheck_oracles.tensor import Ints

BYTE, DOUBLE, LAST_TYPE_CODE = 6, 0, 59
DERIVED = -1
"""The code of any type that a program made itself, and of MPI_DATATYPE_NULL."""
_MOST_ELEMENTS = 1 << 48

# The fields of each action, in each of its forms. Plural fields have one value for each rank.
_TYPES = ("", " type rtype")
_ROOTED = ("", " root", " root type rtype")
_FORMS: dict[str, list[str]] = {
    "bcast": ["count", "count root", "count root type"],
    "reduce": ["count flops", "count flops root", "count flops root type"],
    **{name: ["count flops", "count flops type"] for name in ("allreduce", "scan", "exscan")},
    **{name: [f"count rcount{end}" for end in _TYPES] for name in ("alltoall", "allgather")},
    **{name: [f"count rcount{end}" for end in _ROOTED] for name in ("gather", "scatter")},
    "gatherv": [f"count rcounts{d} root{end}" for d in ("", " offsets") for end in _TYPES],
    "scatterv": [f"counts{d} rcount root{end}" for d in ("", " offsets") for end in _TYPES],
    "allgatherv": [f"count rcounts{d}{end}" for d in ("", " offsets") for end in _TYPES],
    "alltoallv": [
        f"size counts{d} size rcounts{d}{end}" for d in ("", " offsets") for end in _TYPES
    ],
    "reducescatter": ["rcounts flops", "rcounts flops type"],
    "sendrecv": ["count peer rcount source", "count peer rcount source type rtype"],
    "barrier": [""],
}
_NONBLOCKING = {f"i{name}": name for name in _FORMS if name != "sendrecv"}
"""MPI matches these in the order in which they start, as it does the blocking ones."""
_POINT_TO_POINT = ("send", "isend", "ssend", "issend", "bsend", "ibsend", "recv", "irecv")
_LOCAL = (
    "init", "finalize", "comm_size", "comm_split", "comm_dup", "compute", "sleep", "location",
    "wait", "waitall", "waitany", "test", "testall", "testany", "testsome",
)  # fmt: skip
_ACTIONS = {*_FORMS, *_NONBLOCKING, *_POINT_TO_POINT, *_LOCAL}
_CAMEL_CASE = re.compile(r"Isend|Irecv|[a-z]+[A-Z]\w*")
_START = re.compile(rf"(?<!\S)\d+\s+(?:{'|'.join(sorted(_ACTIONS))})(?!\S)", re.I)


class Line(NamedTuple):
    where: str
    rank: int
    action: str
    """As it was spelled, but without the `i` of a nonblocking collective."""
    words: Sequence[str]


class Call(NamedTuple):
    """One rank's part in a step. Counts are elements."""

    action: str
    sent: Ints
    received: Ints
    root: int
    """Or the peer, for point-to-point."""
    type: int
    received_type: int


class Trace(NamedTuple):
    ranks: int
    calls: dict[int, list[tuple[str, Call]]]
    """Each call, with where it stands."""


def looks_like_trace(text: str) -> bool:
    return any(_START.match(line.lstrip()) for line in text[:1_000_000].splitlines())


def _lines(path: Path, text: str) -> Iterator[Line]:
    """Finds actions by their names, so that a paste that lost its line ends reads the same."""
    started = False
    finished: dict[int, bool] = {}
    for number, line in enumerate(text.splitlines(), 1):
        content, where = line.partition("#")[0].strip(), f"{path}, line {number}"
        starts = [match.start() for match in _START.finditer(content)]
        if not starts or starts[0]:
            # Prose may stand above a trace, and below it once every rank has finished.
            within = started and not (finished and all(finished.values()))
            if content and (within or (started and re.match(r"\d+\s", content))):
                raise UsageError(f"{where}: {content[:60]!r} is not a rank and an MPI action")
            continue
        started = True
        for start, end in zip(starts, [*starts[1:], None], strict=True):
            rank, action, *words = content[start:end].split()
            if len(rank) > 9 or int(rank) >= MAX_DEVICES:
                raise UsageError(f"{where}: rank {rank} is over the limit of {MAX_DEVICES} ranks")
            if action.lower() in ("init", "finalize"):
                finished[int(rank)] = action.lower() == "finalize"
            is_nonblocking = action.lower() in _NONBLOCKING
            yield Line(where, int(rank), action[1:] if is_nonblocking else action, words)
    if unfinished := [rank for rank, done in finished.items() if not done]:
        raise UsageError(f"{path} is cut short: rank {unfinished[0]} never gets to finalize")


def _numbers(line: Line) -> list[int]:
    try:
        return list(map(int, map(float, line.words)))
    except ValueError, OverflowError:
        raise UsageError(
            f"{line.where}: {line.action} takes numbers, not {' '.join(line.words)[:60]!r}"
        ) from None


def _has_tags(lines: Sequence[Line]) -> bool:
    """Whether `send 1 2 3` has a tag and a count, or a count and a type."""
    messages = [line for line in lines if line.action.lower() in _POINT_TO_POINT]
    unclear = [line for line in messages if len(line.words) == 3]
    if not unclear or any(len(line.words) != 3 for line in messages):
        return any(len(line.words) == 4 for line in messages)
    waits = any(line.action.lower() == "wait" and line.words for line in lines)
    if waits or any(_numbers(line)[2] > LAST_TYPE_CODE for line in unclear):
        return True
    if any(_CAMEL_CASE.fullmatch(line.action) for line in lines):
        return False
    if any(
        line.action in ("isend", "irecv", "waitall") or line.action.startswith("all")
        for line in lines
    ):
        return True
    raise UsageError(
        f"{unclear[0].where}: this could be peer, tag and count, "
        "or the older peer, count and type; add the type as a fourth number"
    )


def _fields(line: Line, forms: Sequence[str], ranks: int) -> dict[str, Ints] | None:
    numbers = _numbers(line)
    for form in forms:
        widths = [
            (name, ranks if name in ("counts", "rcounts", "offsets") else 1)
            for name in form.split()
        ]
        if sum(width for _, width in widths) == len(numbers):
            values = iter(numbers)
            fields = {name: tuple(itertools.islice(values, width)) for name, width in widths}
            if "offsets" in fields and "type" in fields and line.action.lower() == "allgatherv":
                types = numbers[1 + ranks : 3 + ranks]
                # Displacements moved behind the types in September 2013.
                if max(numbers[-2:]) > LAST_TYPE_CODE or (
                    line.action.islower() and max(types) <= LAST_TYPE_CODE
                ):
                    fields |= {"type": (types[0],), "rtype": (types[1],)}
            return fields
    return None


def _rank_count(lines: Sequence[Line]) -> int:
    stated = {_numbers(x)[0] for x in lines if x.action.lower() == "comm_size" and x.words}
    present = {line.rank for line in lines}
    peers = {_numbers(x)[0] for x in lines if x.action.lower() in _POINT_TO_POINT and x.words}
    if len(stated) > 1:
        raise UsageError(f"the trace gives several values for comm_size: {sorted(stated)}")
    if stated or len(present) > 1:
        return max(stated or {max(present | peers) + 1})
    least = max(*present, *peers, 1) + 1
    listing = {
        (x.action, len(x.words)): x
        for x in lines
        if "counts" in _FORMS.get(x.action.lower(), [""])[0]
    }
    fitting = [
        count
        for count in range(least, max((len(x.words) for x in listing.values()), default=least) + 1)
        if all(_fields(line, _FORMS[line.action.lower()], count) for line in listing.values())
    ]
    if len(fitting) != 1:
        raise UsageError(
            f"{lines[0].where}: the number of ranks is unclear; add '{lines[0].rank} comm_size N'"
        )
    return fitting[0]


def _calls(line: Line, ranks: int, tagged: bool, default_type: int) -> Iterator[Call]:
    action = line.action.lower()
    tag = " tag" * tagged
    forms = _FORMS.get(action) or [f"peer{tag} count", f"peer{tag} count type"]
    fields = _fields(line, forms, ranks)
    if fields is None:
        raise UsageError(
            f"{line.where}: {line.action} cannot have {len(line.words)} arguments on {ranks} ranks"
        )
    sent, received = (fields.get(f"{p}counts") or fields.get(f"{p}count", ()) for p in ("", "r"))
    (type_,) = fields.get("type", (default_type,))
    (received_type,) = fields.get("rtype", (type_,))
    (root,) = fields.get("root") or fields.get("peer", (0,))
    if (
        min(sent + received, default=0) < 0
        or not DERIVED <= min(type_, received_type) <= max(type_, received_type) <= LAST_TYPE_CODE
    ):
        raise UsageError(
            f"{line.where}: a count is negative, or a datatype code is not -1 to {LAST_TYPE_CODE}"
        )
    if max(sent + received, default=0) > _MOST_ELEMENTS:
        raise UsageError(f"{line.where}: a count is over the limit of {_MOST_ELEMENTS}")
    # A negative peer is MPI_ANY_SOURCE or MPI_PROC_NULL.
    if root >= ranks or (root < 0 and "peer" not in fields):
        raise UsageError(f"{line.where}: there is no rank {root} among {ranks}")
    if "peer" not in fields:
        yield Call(action, sent, received, root, type_, received_type)
    elif action == "sendrecv":
        yield Call("send", sent, (), root, type_, type_)
        yield Call("recv", received, (), fields["source"][0], received_type, received_type)
    else:
        yield Call(action[-4:], sent, (), root, type_, type_)


def read(texts: Mapping[Path, str]) -> Trace:
    lines = [line for path, text in texts.items() for line in _lines(path, text)]
    ranks, tagged = _rank_count(lines), _has_tags(lines)
    if not max(line.rank for line in lines) < ranks <= MAX_DEVICES:
        raise UsageError(
            f"{ranks} ranks are over the limit of {MAX_DEVICES}, or fewer than the trace has"
        )
    calls: dict[int, list[tuple[str, Call]]] = {line.rank: [] for line in lines}
    default_types: dict[int, int] = defaultdict(lambda: BYTE)
    for line in lines:
        if line.action.lower() == "init" and line.words:
            default_types[line.rank] = DOUBLE
        elif line.action.lower() not in _LOCAL:
            found = _calls(line, ranks, tagged, default_types[line.rank])
            calls[line.rank] += ((line.where, call) for call in found)
    return Trace(ranks, calls)
