"""`check`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click
from msgspec.structs import replace

from shardcheck.cli.shared import Settings, with_settings
from shardcheck.platforms.options import MAX_RUNNABLE_CPU_DEVICES, MAX_TARGET_DEVICES

if TYPE_CHECKING:
    from collections.abc import Sequence

    from shardcheck.backends.checker import Checker
    from shardcheck.running.session import Session


@click.command()
@click.argument("path", type=click.Path(exists=True, path_type=Path))
@click.option(
    "--memory",
    type=click.FloatRange(min=0.25),
    default=4,
    show_default=True,
    help="Inputs are scaled to fit this many GB.",
)
@with_settings
def check(settings: Settings, path: Path, memory: float) -> int:
    """Checks an HLO or MLIR module, an MPI trace, or an Orbax checkpoint or _sharding file."""
    from shardcheck.cli import frame
    from shardcheck.inputs.recognise import read_input
    from shardcheck.inputs.workload import Context
    from shardcheck.storage import store

    folder = settings.out or store.default_folder()
    checkpoint = path.parent if path.name == "_sharding" else path
    if checkpoint.is_dir() and folder.resolve().is_relative_to(checkpoint.resolve()):
        raise click.UsageError(
            f"results would be written into {checkpoint}; give an --out elsewhere"
        )
    store.require_unused(folder)
    workload = read_input(path)

    def work(session: "Session", checkers: "Sequence[Checker]") -> None:
        notes = session.writer.report.summary.notes

        def note(text: str) -> None:
            notes.extend({text} - set(notes))

        context = Context(checkers[0], int(memory * 2**30), note)
        session.spread(checkers, workload.cases(context), session.check)

    devices = min(
        workload.devices,
        MAX_TARGET_DEVICES if settings.backend.target else MAX_RUNNABLE_CPU_DEVICES,
    )
    backend = replace(settings.backend, cpu_devices=devices)
    # The budget is for all processes together, and an idle worker takes a part of it.
    workers = max(1, int(memory // 2))
    return frame.conduct(
        settings._replace(backend=backend, out=folder), "check", work, most_workers=workers
    )
