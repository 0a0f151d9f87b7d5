"""The file in which hunts keep their most novel cases. It is a cache: losing it loses no result."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

import msgspec
from filelock import FileLock

from shardcheck.errors import UsageError
from shardcheck.storage import formats
from shardcheck_generators.steering import Entry


class Corpus:
    def __init__(self, path: Path) -> None:
        self.path = path

    def entries(self) -> list[Entry]:
        if not self.path.exists():
            return []
        lines = formats.read_text(self.path).splitlines()
        try:
            return [msgspec.json.decode(line, type=Entry) for line in lines if line.strip()]
        except msgspec.DecodeError:
            raise UsageError(
                f"{self.path} is not a hunt's corpus; name another, or delete it"
            ) from None

    def save(self, entries: Iterable[Entry]) -> None:
        text = "".join(msgspec.json.encode(entry).decode() + "\n" for entry in entries)
        with contextlib.suppress(OSError):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{self.path}.lock"):
                formats.write_atomically(self.path, text)
