"""Reads and writes the JSON files that users keep."""

import gzip
import io
import json
import os
import zlib
from pathlib import Path

import msgspec
from msgspec import Struct

from shardcheck.errors import UsageError
from shardcheck_oracles import effort, ops
from shardcheck_oracles.case import Case
from shardcheck_oracles.expected import expected_outputs
from shardcheck_oracles.infer import case_types
from shardcheck_oracles.run import FORMAT
from shardcheck_oracles.tensor import InvalidCaseError, require

MAX_FILE_BYTES = 256 << 20
_MOST_REFERENCES = 10_000_000


class _Versioned(Struct):
    format: int


class _CaseFile(Struct):
    format: int
    case: Case


def read_bytes(path: Path, limit: int = MAX_FILE_BYTES) -> bytes:
    """A name that ends in `.gz` is unpacked, and the limit holds for what it unpacks to."""
    try:
        if path.stat().st_size <= limit:
            with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
                data = file.read(limit + 1) if path.suffix == ".gz" else file.read()
            if len(data) <= limit:
                return data
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(
            f"cannot read {path}: {getattr(error, 'strerror', None) or error}"
        ) from None
    raise UsageError(f"{path} is over the limit of {limit >> 20} MB")


def as_text(data: bytes, origin: object) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise UsageError(f"{origin} is not UTF-8 text (byte {error.start})") from None


def read_text(path: Path, limit: int = MAX_FILE_BYTES) -> str:
    return as_text(read_bytes(path, limit), path)


def decoded[T](text: str | bytes, type_: type[T], origin: object) -> T:
    try:
        return msgspec.json.decode(text, type=type_)
    except (msgspec.DecodeError, RecursionError) as error:
        raise UsageError(f"{origin} is damaged, or is not shardcheck's: {error}") from None


def versioned[T](text: str | bytes, type_: type[T], origin: object) -> T:
    version = decoded(text, _Versioned, origin).format
    if version != FORMAT:
        raise UsageError(
            f"{origin} has format {version}; this shardcheck reads {FORMAT}: upgrade it"
        )
    return decoded(text, type_, origin)


def validated(case: Case, origin: object) -> Case:
    try:
        case_types(case)
        for side in case.sides:
            if any(isinstance(step.op, ops.Derivative) for step in side.program.walk()):
                affordable = effort.references(side) <= _MOST_REFERENCES
                require(
                    affordable, f"its derivatives take over {_MOST_REFERENCES:,} steps to judge"
                )
            expected_outputs(side)
    except InvalidCaseError as error:
        raise UsageError(f"{origin} is not a valid case: {error}") from None
    return case


def parse_case(text: str | bytes, origin: object) -> Case:
    return validated(versioned(text, _CaseFile, origin).case, origin)


def case_text(case: Case) -> str:
    return json.dumps(msgspec.to_builtins(_CaseFile(FORMAT, case))) + "\n"


def pretty(record: object) -> str:
    return msgspec.json.format(msgspec.json.encode(record), indent=2).decode() + "\n"


def write_atomically(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.draft")
    with draft.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())  # Or a reboot could leave the new name on an empty file.
    draft.replace(path)
