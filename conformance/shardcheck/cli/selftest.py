"""`selftest`."""

from fnmatch import fnmatch

import click

from shardcheck.cli.shared import suite_option, with_settings
from shardcheck.errors import UsageError
from shardcheck.running.settings import Settings
from shardcheck_oracles.scope import DEFAULT_CASES, SUITES


@click.command()
@click.option(
    "--fault", "names", multiple=True, help="Plant only these; * matches any text. May be repeated."
)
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
    from shardcheck.selftest import regressions, trial
    from shardcheck.storage import formats
    from shardcheck_generators import stream, topics
    from shardcheck_reports import tables, text

    suites = suites or SUITES
    with Backend(settings.backend) as stock:
        if stock.exclusive:
            raise UsageError("selftest runs two backends side by side, so it needs --platform cpu")
        planted = () if stock.environment.target else (*faults.FAULTS, *faults.RUNTIME_FAULTS)
        everything = (*planted, *regressions.names(stock.environment))
        chosen = [name for name in everything if any(fnmatch(name, each) for each in names or "*")]
        for name in names:
            if not any(fnmatch(each, name) for each in everything):
                raise UsageError(f"there is no fault {name!r}; there are: {', '.join(everything)}")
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

        def first_catch(name: str) -> trial.Catch | None:
            if name in planted:
                return trial.first_catch(settings.backend, name, listed, stock)
            planting = regressions.planting(name, list(listed))
            return planting and regressions.first_catch(planting, stock)

        try:
            for name, catch in zip(chosen, pool.map(first_catch, chosen), strict=True):
                row: list[object] = [name, *(catch or ("", "ESCAPED", "", ""))]
                rows.append(row)
                click.echo(f"{len(rows)}/{len(chosen)} {name}: {row[2]} {row[1]}", err=True)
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
