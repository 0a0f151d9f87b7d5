"""Has XLA write down what it does, and reads that."""

import re
from pathlib import Path
from typing import NamedTuple

from shardcheck_oracles.compiling import COLLECTIVE_PASSES, PARTITIONER, OptionValue

LOWERED = "lowered"
"""A file that says that JAX has done its part."""
_CHANGED = re.compile(r'pass_name: "([^"]*)"[^}]*?module_changed: true')
_STAGE = re.compile(r"\.(\d{4,})\.([^.]*)\.after_([^.]*)\.before_([^.]*)\.txt")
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
        return min(self.folder.glob("*pu_after_optimizations.txt"), default=None)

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

    def _files_by_pass(self) -> list[tuple[Path, re.Match[str]]]:
        """Those of the first module, in order."""
        first = self._first_path()
        paths = self.folder.glob(f"{first.name.partition('.')[0]}.*") if first else ()
        named = ((path, found) for path in paths if (found := _STAGE.search(path.name)))
        return sorted(named, key=lambda pair: int(pair[1][1]))

    def _first_path(self) -> Path | None:
        return min(self.folder.glob("*.before_optimizations.txt"), default=None)

    def first(self) -> str | None:
        """The module as XLA got it, if it did."""
        path = self._first_path()
        return path.read_text() if path else None

    def last_passes(self) -> tuple[str, str] | None:
        """The last pass that ended, and the one that came next."""
        files = self._files_by_pass()
        return (files[-1][1][3], files[-1][1][4]) if files else None

    def both_halves(self) -> tuple[list[Stage], list[Stage]]:
        """Each form of the whole program, and then each form of one device's."""
        stages = []
        for path, named in self._files_by_pass():
            _, pipeline, after, _ = named.groups()
            name = f"the start of {pipeline}" if after == "pipeline-start" else after
            stages.append(Stage(name, path.read_text()))
        first = next((n for n, each in enumerate(stages) if each.compiler_pass in _PARTITIONING), 0)
        final = self.final()
        # The partitioner's own last passes are dumped before it is.
        whole = [
            each for each in stages[:first] if not re.search(r"^ENTRY \S*_spmd", each.text, re.M)
        ]
        return whole, stages[first:] + ([Stage("buffer-assignment", final)] if final else [])

    def stages(self) -> list[Stage]:
        """Each form that the program for one device took, from the partitioner's to the last."""
        return self.both_halves()[1]
