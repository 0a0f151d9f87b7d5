"""Tells the kinds of input apart by their content."""

import re
from pathlib import Path

from shardcheck.errors import UsageError
from shardcheck.inputs import orbax
from shardcheck.inputs.modules import files
from shardcheck.inputs.mpi import replay, trace
from shardcheck.inputs.workload import MAX_FILE_BYTES, Workload
from shardcheck.storage import formats

_KINDS = "an HLO or StableHLO module, an MPI trace, or an Orbax checkpoint or _sharding file"


def _read_folder(folder: Path) -> Workload:
    if sharding := orbax.find_sharding_file(folder):
        return orbax.workload(formats.read_text(sharding), sharding)
    if dumped := files.dump_workload(folder):
        return dumped
    listed = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    plain = [path for path in listed if path.is_file()]
    if sum(path.stat().st_size for path in plain) > MAX_FILE_BYTES:
        raise UsageError(f"{folder} is over the limit of {MAX_FILE_BYTES >> 20} MB")
    texts = {path: formats.read_text(path, MAX_FILE_BYTES) for path in plain}
    traces = {path: text for path, text in texts.items() if trace.looks_like_trace(text)}
    if not traces:
        raise UsageError(
            f"{folder} holds no dump of XLA, no Orbax _sharding file and no MPI traces"
        )
    others = [path for path in listed if path not in traces]
    patterns = {re.sub(r"\d+", "0", path.name) for path in traces}
    for path in others:
        if re.sub(r"\d+", "0", path.name) in patterns:
            raise UsageError(f"{path} is named like a rank's file, but holds no MPI trace")
    read = trace.read(traces)
    if others and len(traces) > 1 and len(read.calls) < read.ranks:
        rank = min(set(range(read.ranks)) - set(read.calls))
        raise UsageError(f"{folder} has no trace of rank {rank}, and {others[0].name} holds none")
    return replay.workload(read)


def read_input(path: Path) -> Workload:
    if path.is_dir():
        return _read_folder(path)
    data = formats.read_bytes(path, MAX_FILE_BYTES)
    if bytecode := files.bytecode_in(data):
        return files.file_workload(bytecode, "mlir", path)
    # A copy from a web page has no-break spaces.
    text = formats.as_text(data, path).replace("\N{NO-BREAK SPACE}", " ")
    if not text.strip():
        raise UsageError(f"{path} is empty")
    if "\0" in text:
        raise UsageError(f"{path} is binary, and not {_KINDS}")
    if re.search(r"^\W*HloModule\s|^\s*ENTRY\s.*\{", text, re.M):
        return files.file_workload(text, "hlo", path)
    if re.search(r"^\s*(module\b.*\{|func\.func\b|\"builtin\.module\")", text, re.M):
        return files.file_workload(text, "mlir", path)
    if "sharding_type" in text or path.name == "_sharding":
        return orbax.workload(text, path)
    if trace.looks_like_trace(text):
        return replay.workload(trace.read({path: text}))
    hint = "; run it with shardcheck replay" if '"program"' in text else ""
    raise UsageError(f"{path} is not {_KINDS}{hint}")
