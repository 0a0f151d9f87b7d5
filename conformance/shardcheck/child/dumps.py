"""Has XLA's GPU compiler write down what it does, and reads that."""

import re
from pathlib import Path
from typing import NamedTuple

from shardcheck_oracles.compiling import COLLECTIVE_PASSES, PARTITIONER, OptionValue

_CHANGED = re.compile(r'pass_name: "([^"]*)"[^}]*?module_changed: true')
_STAGE = re.compile(r"\.(\d{4,})\.([^.]*)\.after_([^.]*)\.before_[^.]*\.txt")
_PARTITIONING = (PARTITIONER, "sharding-remover")
"""For one device, the second takes the place of the first."""


class Stage(NamedTuple):
    """A module as one pass left it."""

    compiler_pass: str
    text: str


class Dump:
    def __init__(self, folder: str) -> None:
        self.folder = Path(folder)

    def options(self, *, each_pass: bool = False) -> dict[str, OptionValue]:
        options: dict[str, OptionValue] = {
            "xla_dump_to": str(self.folder),
            "xla_dump_hlo_as_text": True,
            "xla_dump_module_metadata": True,
            "xla_dump_large_constants": True,
            "xla_dump_disable_metadata": True,
            "xla_dump_buffer_assignment_analysis": False,
        }
        # With this very pattern, XLA leaves out the passes that changed nothing.
        return options | {"xla_dump_hlo_pass_re": ".*"} if each_pass else options

    def stopping_early(self) -> dict[str, OptionValue]:
        """XLA reads its cache of kernels between the last dump and code generation."""
        damaged = self.folder / "kernels"
        damaged.write_text("not a cache")
        return {"xla_gpu_kernel_cache_file": str(damaged)}

    def _final_path(self) -> Path | None:
        # Modules that the compiler makes for itself have later numbers.
        return min(self.folder.glob("*_gpu_after_optimizations.txt"), default=None)

    def final(self) -> str | None:
        """The scheduled module that code is generated from, if the compiler got so far."""
        path = self._final_path()
        return path.read_text() if path else None

    def changing_passes(self) -> tuple[str, ...]:
        records = self.folder.glob("*metadata.textproto")
        changed = {name for path in records for name in _CHANGED.findall(path.read_text())}
        return tuple(name for name in COLLECTIVE_PASSES if name in changed)

    def partitioned(self) -> list[Stage]:
        """The partitioner's output, which is always dumped where there was something to do."""
        path = min(self.folder.glob("*.after_spmd_partitioner.txt"), default=None)
        return [Stage(PARTITIONER, path.read_text())] if path else []

    def stages(self) -> list[Stage]:
        """Each form that the program for one device took, from the partitioner's to the last."""
        final = self._final_path()
        assert final
        found: dict[int, Stage] = {}
        for path in self.folder.glob(f"{final.name.partition('.')[0]}.*"):
            if named := _STAGE.search(path.name):
                number, pipeline, after = named.groups()
                name = f"the start of {pipeline}" if after == "pipeline-start" else after
                found[int(number)] = Stage(name, path.read_text())
        stages = [found[number] for number in sorted(found)]
        first = next((n for n, each in enumerate(stages) if each.compiler_pass in _PARTITIONING), 0)
        return [*stages[first:], Stage("buffer-assignment", final.read_text())]
