"""`faults`."""

import click

from shardcheck.cli.shared import with_settings
from shardcheck.running.settings import Settings


@click.command()
@with_settings
def faults(settings: Settings) -> int:
    """Tries each known fault, and lists those that this installation has, with workarounds."""
    from concurrent.futures import ThreadPoolExecutor

    from msgspec.structs import replace

    from shardcheck.backends.backend import DEVICES_FOR_REPRODUCERS, Backend
    from shardcheck.triage.catalogue import cures, matching
    from shardcheck.triage.catalogue.standing import Standings
    from shardcheck_reports import tables, text
    from shardcheck_reports.report import plural

    options = replace(settings.backend, cpu_devices=DEVICES_FOR_REPRODUCERS)
    with Backend(options, None, settings.profile) as backend, ThreadPoolExecutor() as pool:
        environment, checkers = backend.environment, backend.checkers(settings.workers)
        entries, standings = matching.in_compiler_of(environment), Standings()
        shares = [entries[first :: len(checkers)] for first in range(len(checkers))]
        tried = pool.map(lambda c, share: {e: standings.of(e, c) for e in share}, checkers, shares)
        found = {entry: standing for share in tried for entry, standing in share.items()}
    present = [entry for entry in entries if found[entry] == "present"]
    rows: list[list[object]] = [
        [e.id, e.title + (f", if {e.only_if}" if e.only_if else ""), cures.workaround(e)]
        for e in present
    ]
    click.echo(text.table(tables.Table(["known fault", "what happens", "workaround"], rows)))
    expected = matching.expected_of(environment)
    for label, standing in (("Fixed", "absent"), ("Fails in another way", "different")):
        if names := [entry.id for entry in expected if found[entry] == standing]:
            click.echo(f"\n{label}: {', '.join(names)}")
    causes = plural(len({entry.cause for entry in present}), "cause")
    click.echo(f"\n{environment}: {len(present)} entries reproduce, from {causes}.")
    if environment.caveat:
        click.echo(environment.caveat)
    return 0
