"""`reach`."""

from pathlib import Path

import click

from shardcheck.cli.shared import FOLDER


@click.command()
@click.argument("run", metavar="RUN", type=FOLDER)
def reach(run: Path) -> int:
    """Lists the primitives of JAX, and the partitioner's handlers, that no judged case reached."""
    import textwrap
    from concurrent.futures import ThreadPoolExecutor

    from shardcheck.backends.backend import Backend
    from shardcheck.platforms.options import BackendOptions
    from shardcheck.protocol import calls
    from shardcheck.running.reach import HANDLERS, reached
    from shardcheck.storage import store

    summary, results, _ = store.read_run_lazily(run)
    cases = [each.case for each in results if each.verdict == "pass" or each.outcome.failed]
    options = BackendOptions("cpu", devices=summary.environment.devices)
    with Backend(options) as backend, ThreadPoolExecutor() as pool:
        checkers = backend.checkers(None)
        shares = [cases[first :: len(checkers)] for first in range(len(checkers))]
        parts = list(pool.map(reached, shares, checkers))
        primitives, version = backend.first.call(calls.all_primitives()), backend.environment.jax
    for title, everything, seen in (
        (f"primitives of JAX {version}", primitives, [part.primitives for part in parts]),
        ("handlers of the partitioner", HANDLERS, [part.handlers for part in parts]),
    ):
        missing = [name for name in everything if not any(name in each for each in seen)]
        click.echo(
            f"{len(everything) - len(missing)} of {len(everything)} {title} were reached. Not:"
        )
        click.echo(
            textwrap.indent(textwrap.fill(" ".join(missing), 98, break_on_hyphens=False), "  ")
        )
    return 0
