"""`selftest`."""

import click

from shardcheck.cli.running import DEFAULT_CASES
from shardcheck.cli.shared import SUITES, Settings, suite_option, with_settings
from shardcheck.errors import UsageError


@click.command()
@click.option("--fault", "names", multiple=True, help="Plant only this one. May be repeated.")
@click.option(
    "--against",
    type=click.Choice(["run", "qualify"]),
    default="run",
    show_default=True,
    help="Whose cases to use.",
)
@suite_option
@click.option(
    "--cases", type=click.IntRange(1), help="Give up after this many. [default: a whole run]"
)
@click.option("--seed", type=int, default=0, show_default=True)
@with_settings
def selftest(
    settings: Settings,
    names: tuple[str, ...],
    against: str,
    suites: tuple[str, ...],
    cases: int | None,
    seed: int,
) -> int:
    """Plants faults, and shows how soon each is caught. Exits with 1 if any escapes."""
    from concurrent.futures import ThreadPoolExecutor

    from shardcheck.backends.backend import Backend
    from shardcheck.planting import faults
    from shardcheck.platforms.options import available_cores
    from shardcheck.qualification import mustpass
    from shardcheck.selftest import trial
    from shardcheck.storage import formats
    from shardcheck_generators import stream, topics
    from shardcheck_reports import tables, text

    everything = (*faults.FAULTS, *faults.RUNTIME_FAULTS)
    if unknown := set(names) - set(everything):
        raise UsageError(f"there is no fault {min(unknown)!r}; there are: {', '.join(everything)}")
    names, suites = names or everything, suites or SUITES
    with Backend(settings.backend) as stock:
        if stock.exclusive or stock.environment.target:
            raise UsageError("selftest runs two backends side by side, so it needs --platform cpu")
        if against == "run":
            part = slice(0, cases or DEFAULT_CASES, 1)
            listed = list(stream.cases(topics.in_suites(suites), stock.target, seed, part))
        else:
            tier = mustpass.load().for_tier(mustpass.tier_for(stock.environment.devices))
            # The list starts with two devices, where many faults cannot show. Ids mix the tiers.
            mixed = sorted(tier, key=lambda case: case.id)
            listed = [case for case in mixed if case.suite in suites][:cases]
        click.echo(f"shardcheck selftest: {stock.environment}, {len(listed)} cases of {against}")
        pool, rows = ThreadPoolExecutor(settings.workers or available_cores()), []
        try:
            catches = pool.map(
                lambda name: trial.first_catch(settings.backend, name, listed, stock), names
            )
            for name, catch in zip(names, catches, strict=True):
                row: list[object] = [name, *(catch or ("", "ESCAPED", "", ""))]
                rows.append(row)
                click.echo(f"{len(rows)}/{len(names)} {name}: {row[2]} {row[1]}", err=True)
        finally:
            listed.clear()  # This ends the trials that are under way.
            pool.shutdown(cancel_futures=True)
    shown = tables.Table(["planted fault", "after cases", "caught by", "topic", "verdict"], rows)
    caught = sum(row[2] != "ESCAPED" for row in rows)
    click.echo(f"\n{text.table(shown)}\n\nCaught {caught} of {len(rows)}.")
    if settings.out:
        settings.out.mkdir(parents=True, exist_ok=True)
        records = [dict(zip(shown.headers, row, strict=True)) for row in rows]
        formats.write_atomically(settings.out / "selftest.json", formats.pretty(records))
    return int(caught < len(rows))
