"""`run` and `replay`."""

from pathlib import Path

import click

from shardcheck.cli.shared import SECONDS, SUITES, Settings, shard_option, suite_option, with_settings
from shardcheck.worker import Worker

DEFAULT_CASES, DEFAULT_SECONDS = 1000, 75


@click.command()
@suite_option
@click.option(
    "--cases",
    type=click.IntRange(1),
    help=f"Run this many. [default: {DEFAULT_CASES}, or what fits in {DEFAULT_SECONDS} s]",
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
    first = Worker(settings.backend)  # It imports JAX while this process imports the rest.
    from shardcheck.cli import frame
    from shardcheck_generators import stream, topics

    if not (cases or seconds):
        cases, seconds = DEFAULT_CASES, DEFAULT_SECONDS
    index, count = shard

    def work(session, checkers) -> None:
        chosen, part = topics.in_suites(suites or SUITES), slice(index, cases, count)
        jobs = stream.cases(chosen, session.backend.target, seed, part)
        session.spread(checkers, frame.until(seconds, jobs), session.check)

    share = cases and len(range(index, cases, count))
    return frame.conduct(settings, "run", work, first=first, seed=seed, cases=share, seconds=seconds)


@click.command()
@click.argument("path", type=click.Path(exists=True, path_type=Path))
@with_settings
def replay(settings: Settings, path: Path) -> int:
    """Runs a stored case, or every case of a stored run."""
    from msgspec.structs import replace

    from shardcheck import formats, store
    from shardcheck.cli import frame

    if (path / "case.json").is_file():
        path /= "case.json"
    if path.is_dir():
        store.read_summary(path)
        sizes = [result.case.devices_needed for result in store.read_results(path)]
        stored = (formats.validated(r.case, f"case {r.id} of {path}") for r in store.read_results(path))
    else:
        case = formats.parse_case(formats.read_text(path), path)
        sizes, stored = [case.devices_needed], (each for each in [case])
    backend = replace(settings.backend, cpu_devices=max(sizes, default=1))
    workers = settings.workers or (1 if len(sizes) == 1 else None)
    return frame.conduct(
        settings._replace(backend=backend, workers=workers),
        "replay",
        lambda session, checkers: session.spread(checkers, stored, session.check),
        cases=len(sizes),
    )
