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

MAX_NESTING = 200
_PARSING_SECONDS = 600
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


def _module_alone(text: str, kind: Literal["hlo", "mlir"]) -> str:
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


def parse(
    text: str, kind: Literal["hlo", "mlir"], origin: Path | str, checker: Checker | None = None
) -> str:
    text = _module_alone(text, kind)
    _check_nesting(text, origin)
    if problems := invalid_device_lists(text):
        raise UsageError("\n  ".join([f"{origin} has invalid shardings:", *problems[:20]]))
    with contextlib.ExitStack() as stack:
        parser = checker or stack.enter_context(contextlib.closing(Worker(BackendOptions("cpu"))))
        try:
            printed, complaint = parser.call(calls.normalised(text, kind), _PARSING_SECONDS)
        except WorkerLostError as lost:
            printed, complaint = "", f"the parser aborted: {lost}"
    if not printed:
        complaint = re.sub(
            r'"?-"?:(\d+):\d+|(?<![\w.])(\d+):\d+(?=: error)', r"line \1\2", complaint
        )
        lines = [line[:300] for line in complaint.strip().splitlines()[:4]]
        raise UsageError("\n  ".join([f"{origin} is not a valid module:", *lines]))
    return printed
