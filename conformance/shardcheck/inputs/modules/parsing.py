"""Cuts a module out of whatever was pasted around it, and has XLA parse and print it."""

import contextlib
import re
from pathlib import Path
from typing import Literal

from shardcheck.backends.checker import Checker
from shardcheck.backends.worker import Worker, WorkerLostError
from shardcheck.errors import UsageError
from shardcheck.hlo.shardings import invalid_device_lists
from shardcheck.platforms.options import BackendOptions
from shardcheck.protocol import calls
from shardcheck.protocol.calls import Parsed

Kind = Literal["hlo", "mlir"]
MAX_NESTING = 200
PARSING_SECONDS = 600
_STARTS = {
    "hlo": re.compile(r"HloModule\s"),
    "mlir": re.compile(
        r"^\s*(module\b.*\{|func\.func\b|sdy\.mesh\b|\"builtin\.module\"|[#!]\w+ = )", re.M
    ),
}
_ENDS = {
    "hlo": re.compile(r"^\s*\}.*$", re.M),
    "mlir": re.compile(r"^\s*(\}|#loc\w* = |#-\}).*$", re.M),
}


def _module_alone(text: str, kind: Kind) -> str:
    """Keeps the line numbers, for the parser's messages."""
    start = _STARTS[kind].search(text)
    first = start.start() if start else 0
    ends = [match.end() for match in _ENDS[kind].finditer(text, first)]
    # An unfinished computation after the last brace means that the file was cut short.
    unfinished = not ends or re.search(
        r"^ENTRY |^\s*%\S+ = |^\s*func\.func ", text[ends[-1] :], re.M
    )
    return "\n" * text.count("\n", 0, first) + text[first : None if unfinished else ends[-1]]


def _check_nesting(text: str, origin: object) -> None:
    depth = 0
    for bracket in re.finditer(r"[({]|[)}]", re.sub(r'"(?:\\.|[^"\\\n])*"', "", text)):
        depth += 1 if bracket[0] in "({" else -1
        if depth > MAX_NESTING:
            raise UsageError(f"{origin} nests brackets deeper than the limit of {MAX_NESTING}")


def _with_header(text: str) -> str:
    """People often paste the computations alone. The header takes no line of its own."""
    first = re.search(r"^[ \t]*(ENTRY\s+)?%?[\w.-]+\s*(\(.*\)\s*->.*)?\{\s*$", text, re.M)
    if _STARTS["hlo"].search(text) or not first:
        return text
    return f"{text[: first.start()]}HloModule pasted {text[first.start() :]}"


def _hlo_modules(text: str) -> list[str]:
    starts = [match.start() for match in re.finditer(r"HloModule\s+\S+", text)] or [0]
    return [
        "\n" * text.count("\n", 0, start) + text[start:end]
        for start, end in zip(starts, [*starts[1:], None], strict=True)
    ]


def _checked(text: str, kind: Kind, origin: Path | str) -> str:
    text = _module_alone(text, kind)
    _check_nesting(text, origin)
    if problems := invalid_device_lists(text):
        raise UsageError("\n  ".join([f"{origin} has invalid shardings:", *problems[:20]]))
    return text


def _parsed(
    source: str | bytes, kind: Kind, origin: Path | str, parser: Checker | Worker
) -> list[Parsed]:
    try:
        found, complaint = parser.call(calls.parsed(source, kind), PARSING_SECONDS)
    except WorkerLostError as lost:
        found, complaint = [], f"the parser aborted: {lost}"
    if not found:
        complaint = re.sub(
            r'"?-"?:(\d+):\d+|(?<![\w.])(\d+):\d+(?=: error)', r"line \1\2", complaint
        )
        lines = [line[:300] for line in complaint.strip().splitlines()[:4]]
        lines = lines or ["it has no public function"]
        raise UsageError("\n  ".join([f"{origin} is not a valid module:", *lines]))
    return found


def new_parser() -> contextlib.closing[Worker]:
    return contextlib.closing(Worker(BackendOptions("cpu")))


def parse(
    source: str | bytes, kind: Kind, origin: Path | str, parser: Checker | Worker
) -> list[Parsed]:
    """Bytes are MLIR's bytecode."""
    if isinstance(source, bytes):
        return _parsed(source, kind, origin, parser)
    parts = _hlo_modules(_with_header(source)) if kind == "hlo" else [source]
    texts = [_checked(part, kind, origin) for part in parts]
    return [each for text in texts for each in _parsed(text, kind, origin, parser)]
