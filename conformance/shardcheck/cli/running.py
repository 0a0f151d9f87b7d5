"""`run` and `replay`."""

import random
from pathlib import Path
from typing import TYPE_CHECKING

import click
from msgspec.structs import replace

from shardcheck.backends.group import new_worker
from shardcheck.cli.shared import (
    SECONDS,
    SUITES,
    Settings,
    shard_option,
    suite_option,
    with_settings,
)
from shardcheck.platforms.options import MAX_RUNNABLE_CPU_DEVICES
from shardcheck_oracles.compiling import is_storable

if TYPE_CHECKING:
    from collections.abc import Sequence

    from shardcheck.backends.checker import Checker
    from shardcheck.running.session import Session

DEFAULT_CASES, DEFAULT_SECONDS = 1000, 75
TARGET_SECONDS = 240
"""The GPU compiler takes longer over a case."""
HUNT_SECONDS = 600


@click.command()
@suite_option
@click.option(
    "--cases",
    type=click.IntRange(1),
    help=f"Run this many. [default: {DEFAULT_CASES}, or what fits in {DEFAULT_SECONDS} s "
    f"({TARGET_SECONDS} s on a target)]",
)
@click.option("--seconds", type=SECONDS, help="Run for this long.")
@click.option("--seed", type=int, default=0, show_default=True, help="Another gives other cases.")
@shard_option
@with_settings
def run(
    settings: Settings,
    suites: tuple[str, ...],
    cases: int | None,
    seconds: float | None,
    seed: int,
    shard: tuple[int, int],
) -> int:
    """Runs generated cases on the real backend."""
    first = new_worker(settings.backend)  # It imports JAX while this process imports the rest.
    from shardcheck.cli import frame
    from shardcheck_generators import stream, topics

    if not (cases or seconds):
        cases, seconds = (
            DEFAULT_CASES,
            TARGET_SECONDS if settings.backend.target else DEFAULT_SECONDS,
        )
    index, count = shard

    def work(session: "Session", checkers: "Sequence[Checker]") -> None:
        chosen, part = topics.in_suites(suites or SUITES), slice(index, cases, count)
        jobs = stream.cases(chosen, session.backend.target, seed, part, session.backend.allows)
        session.spread(checkers, frame.until(seconds, jobs), session.check)

    share = cases and len(range(index, cases, count))
    return frame.conduct(
        settings, "run", work, first=first, seed=seed, cases=share, seconds=seconds
    )


@click.command()
@click.option("--seconds", type=SECONDS, default=HUNT_SECONDS, show_default=True)
@click.option("--seed", type=int, help="[default: a new one]")
@click.option(
    "--corpus",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Where hunts keep the cases that found something new. [default: in the user's cache]",
)
@with_settings
def hunt(settings: Settings, seconds: float, seed: int | None, corpus: Path | None) -> int:
    """Searches for faults: screens in simulation, and confirms on the backend."""
    backend, devices = settings.backend, settings.backend.devices
    if devices and devices > MAX_RUNNABLE_CPU_DEVICES and not backend.target:
        # An accelerator need not have so many.
        backend = replace(backend, devices=None, cpu_devices=devices)
    first = new_worker(backend)
    from shardcheck.cli import frame
    from shardcheck.hunt import hunting

    chosen_seed = random.randrange(1 << 31) if seed is None else seed

    def work(session: "Session", checkers: "Sequence[Checker]") -> None:
        if not session.backend.environment.can_screen:
            click.echo(
                "This JAX cannot stop before code generation, so every case is run for real."
            )
        search = hunting.Hunt(session, chosen_seed, devices, corpus or hunting.default_corpus())
        search.run(checkers, settings.workers, lambda jobs: frame.until(seconds, jobs))

    settings = settings._replace(backend=backend)
    return frame.conduct(settings, "hunt", work, first=first, seed=chosen_seed, seconds=seconds)


@click.command()
@click.argument("path", type=click.Path(exists=True, path_type=Path))
@with_settings
def replay(settings: Settings, path: Path) -> int:
    """Runs a stored case, or every case of a stored run."""
    from shardcheck.cli import frame
    from shardcheck.storage import formats, store

    if (path / "case.json").is_file():
        path /= "case.json"
    options = dict(settings.backend.compiler_options)
    if path.is_dir():
        earlier = store.read_summary(path).environment.compiler_options
        options = {name: value for name, value in earlier if is_storable(name, value)} | options
        sizes = [result.case.devices_needed for result in store.read_results(path)]
        stored = (
            formats.validated(r.case, f"case {r.id} of {path}") for r in store.read_results(path)
        )
    else:
        case = formats.parse_case(formats.read_text(path), path)
        sizes, stored = [case.devices_needed], (each for each in [case])
    devices = max([*sizes, settings.backend.cpu_devices])
    backend = replace(
        settings.backend, cpu_devices=devices, compiler_options=tuple(options.items())
    )
    return frame.conduct(
        settings._replace(backend=backend),
        "replay",
        lambda session, checkers: session.spread(checkers, stored, session.check),
        cases=len(sizes),
        most_workers=len(sizes),
    )
