"""`check`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click
from msgspec.structs import replace

from shardcheck.cli.shared import with_settings
from shardcheck.platforms.options import MAX_RUNNABLE_CPU_DEVICES, MAX_TARGET_DEVICES
from shardcheck.running.settings import Settings

if TYPE_CHECKING:
    from collections.abc import Sequence

    from shardcheck.backends.checker import Checker
    from shardcheck.running.session import Session


_LEAST_GB, _MOST_GB = 0.25, 1 << 20


def _gigabytes(text: str) -> float:
    if not _LEAST_GB <= float(text) <= _MOST_GB:
        raise ValueError(f"it must be from {_LEAST_GB} to {_MOST_GB}")
    return float(text)


@click.command()
@click.argument("path", type=click.Path(exists=True, path_type=Path))
@click.option(
    "--memory",
    type=_gigabytes,
    metavar="GB",
    default=4,
    show_default=True,
    help="Inputs are scaled to fit this many GB.",
)
@with_settings
def check(settings: Settings, path: Path, memory: float) -> int:
    """Checks an HLO or MLIR module, a dump folder, an MPI trace or an Orbax checkpoint."""
    from shardcheck.cli import frame
    from shardcheck.inputs.recognise import read_input
    from shardcheck.inputs.workload import Context
    from shardcheck.storage import store
    from shardcheck_oracles.run import Plan

    folder = settings.out or store.default_folder()
    checkpoint = path.parent if path.name == "_sharding" else path
    if checkpoint.is_dir() and folder.resolve().is_relative_to(checkpoint.resolve()):
        raise click.UsageError(
            f"results would be written into {checkpoint}; give an --out elsewhere"
        )
    store.require_unused(folder)
    workload = read_input(path)

    def work(session: Session, checkers: Sequence[Checker]) -> None:
        writer = session.writer
        context = Context(
            checkers[0],
            int(memory * 2**30),
            writer.add_note,
            writer.add_gap,
            session.record_simulated,
        )
        session.spread(checkers, workload.cases(context), session.check)

    devices = min(
        workload.devices,
        MAX_TARGET_DEVICES if settings.backend.target else MAX_RUNNABLE_CPU_DEVICES,
    )
    backend = replace(settings.backend, cpu_devices=devices)
    # The budget is for all processes together, and an idle worker takes a part of it.
    workers = max(1, int(memory // 2))
    return frame.execute(
        settings._replace(backend=backend, out=folder),
        "check",
        lambda _: Plan(),
        work,
        most_workers=workers,
    )
