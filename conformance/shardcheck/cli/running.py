"""`run` and `replay`."""

import random
from collections import Counter
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click
from msgspec.structs import replace

from shardcheck.backends.group import new_worker
from shardcheck.cli.shared import (
    SECONDS,
    shard_option,
    suite_option,
    with_settings,
)
from shardcheck.platforms.options import MAX_RUNNABLE_CPU_DEVICES
from shardcheck.running.settings import Settings
from shardcheck_oracles.compiling import is_storable
from shardcheck_oracles.scope import DEFAULT_CASES, SUITES

if TYPE_CHECKING:
    from collections.abc import Sequence

    from shardcheck.backends.checker import Checker
    from shardcheck.running.session import Session

HUNT_SECONDS = 600


@click.command()
@suite_option
@click.option(
    "--cases",
    type=click.IntRange(1),
    help=f"Run this many. [default: {DEFAULT_CASES}]",
)
@click.option("--seconds", type=SECONDS, metavar="T", help="Run for this long.")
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
    from shardcheck.running import plans
    from shardcheck_generators import stream, topics

    is_default = not (cases or seconds or suites) and shard == (1, 1)
    wanted, chosen = cases or (None if seconds else DEFAULT_CASES), suites or SUITES

    def work(session: Session, checkers: Sequence[Checker]) -> None:
        backend, part = session.backend, slice(shard[0] - 1, wanted, shard[1])
        jobs = stream.cases(topics.in_suites(chosen), backend.target, seed, part, backend.allows)
        session.spread(checkers, frame.until(seconds, jobs), session.check)
        if is_default:
            session.look_for_fixes(checkers)

    plan = partial(plans.generated, suites=chosen, cases=wanted, part=shard)
    return frame.execute(settings, "run", plan, work, first=first, seed=seed, seconds=seconds)


@click.command()
@click.option("--seconds", type=SECONDS, metavar="T", default=HUNT_SECONDS, show_default=True)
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
    from shardcheck.running import plans

    chosen_seed = random.randrange(1 << 31) if seed is None else seed

    def work(session: Session, checkers: Sequence[Checker]) -> None:
        if not session.backend.environment.can_screen:
            click.echo(
                "This JAX cannot stop before code generation, so every case is run for real."
            )
        search = hunting.Hunt(session, chosen_seed, devices, corpus or hunting.default_corpus())
        search.run(checkers, settings.workers, lambda jobs: frame.until(seconds, jobs))

    settings = settings._replace(backend=backend)
    plan = partial(plans.generated, suites=(), cases=None, part=(1, 1))
    return frame.execute(
        settings, "hunt", plan, work, first=first, seed=chosen_seed, seconds=seconds
    )


@click.command()
@click.argument("path", type=click.Path(exists=True, path_type=Path))
@with_settings
def replay(settings: Settings, path: Path) -> int:
    """Runs a stored case, or every case of a stored run."""
    from shardcheck.cli import frame
    from shardcheck.storage import formats, store
    from shardcheck_oracles.run import Plan

    if (path / "case.json").is_file():
        path /= "case.json"
    options = dict(settings.backend.compiler_options)
    if path.is_dir():
        earlier = store.read_summary(path).environment.compiler_options
        options = {name: value for name, value in earlier if is_storable(name, value)} | options
        listed = [(r.suite, r.case.devices_needed) for r in store.read_results(path)]
        stored = (
            formats.validated(r.case, f"case {r.id} of {path}") for r in store.read_results(path)
        )
    else:
        case = formats.parse_case(formats.read_text(path), path)
        listed, stored = [(case.suite, case.devices_needed)], (each for each in [case])
    devices = max([*(needed for _, needed in listed), settings.backend.cpu_devices])
    backend = replace(
        settings.backend, cpu_devices=devices, compiler_options=tuple(options.items())
    )
    return frame.execute(
        settings._replace(backend=backend),
        "replay",
        lambda _: Plan(dict(Counter(suite for suite, _ in listed))),
        lambda session, checkers: session.spread(checkers, stored, session.check),
        most_workers=len(listed),
    )
