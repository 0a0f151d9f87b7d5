"""Files and dump folders that hold any number of modules."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from shardcheck.errors import UsageError
from shardcheck.inputs.modules import parsing
from shardcheck.inputs.modules.cases import module_workload
from shardcheck.inputs.modules.partitioned import devices_of
from shardcheck.inputs.workload import MAX_FILE_BYTES, Context, Workload
from shardcheck.storage import formats
from shardcheck_oracles.case import Case

BYTECODE = b"ML\xefR"
_DUMP = re.compile(r"(module_\d+\..+?)\.(?:[\w.]*_)?(before|after)_optimizations\.txt(?:\.gz)?")


def _in_turn(named: Sequence[tuple[str, Workload]], context: Context) -> Iterator[Case]:
    for name, workload in named:

        def note(text: str, name: str = name) -> None:
            context.note(f"{name}: {text}")

        yield from workload.cases(context._replace(note=note))


def _joined(named: Sequence[tuple[str, Workload]]) -> Workload:
    if len(named) == 1:
        return named[0][1]
    return Workload(max(each.devices for _, each in named), partial(_in_turn, named))


def file_workload(source: str | bytes, kind: parsing.Kind, path: Path) -> Workload:
    with parsing.new_parser() as parser:
        functions = parsing.parse(source, kind, path, parser)
    return _joined(
        [
            (f"{place}. {parsed.name}", module_workload(parsed, path.name))
            for place, parsed in enumerate(functions, 1)
        ]
    )


def bytecode_in(data: bytes) -> bytes | None:
    """A file of `jax.export` is a FlatBuffer, where the module follows its length."""
    start = data.find(BYTECODE)
    if start <= 0:
        return None if start else data
    length = int.from_bytes(data[max(start - 4, 0) : start], "little")
    return data[start : start + length] if 0 < length <= len(data) - start else None


def dump_workload(folder: Path) -> Workload | None:
    """For a folder that `--xla_dump_to` wrote. Modules on one device are left out."""
    stages: dict[str, dict[str, Path]] = {}
    for path in sorted(folder.iterdir()):
        if match := _DUMP.fullmatch(path.name):
            stages.setdefault(match[1], {})[match[2]] = path
    if not stages:
        return None
    named, seen = [], set()
    with parsing.new_parser() as parser:
        for name, paths in stages.items():
            texts = {
                stage: formats.read_text(path, MAX_FILE_BYTES) for stage, path in paths.items()
            }
            first = "before" if "before" in paths else "after"
            if devices_of(texts[first].lstrip()) == 1 or texts[first] in seen:
                continue
            seen.add(texts[first])
            parsed = {s: parsing.parse(texts[s], "hlo", paths[s], parser)[0] for s in paths}
            optimized = parsed["after"].hlo if len(parsed) == 2 else ""
            named.append((name, module_workload(parsed[first], paths[first].name, optimized)))
    if not named:
        raise UsageError(f"none of the {len(stages)} modules in {folder} is on several devices")
    return _joined(named)
