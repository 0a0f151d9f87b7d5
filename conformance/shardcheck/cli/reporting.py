"""`report` and `diff`, which read stored runs and start no backend."""

from pathlib import Path

import click

from shardcheck.cli.shared import FOLDER


@click.command()
@click.argument("runs", metavar="RUN...", type=FOLDER, nargs=-1, required=True)
@click.option(
    "--format",
    "kind",
    type=click.Choice(["text", "markdown", "junit", "json", "html"], case_sensitive=False),
    default="text",
    show_default=True,
)
@click.option("--out", type=click.Path(path_type=Path), help="Merge the runs into this folder.")
def report(runs: tuple[Path, ...], kind: str, out: Path | None) -> int:
    """Prints the report of a run, or of the parts of one. Exits with the run's status."""
    from shardcheck.running import merging, verdict
    from shardcheck.storage import store
    from shardcheck_reports import documents

    if len(runs) > 1 or out:
        found = merging.merge_jobs(runs, out or store.default_folder())
    else:
        found = verdict.read_run(runs[0])
    click.echo(documents.FORMATS[kind].render(found).encode())
    return found.status


@click.command()
@click.argument("before", metavar="RUN_A", type=FOLDER)
@click.argument("after", metavar="RUN_B", type=FOLDER)
def diff(before: Path, after: Path) -> int:
    """Compares two runs of the same cases. Exits with 1 if any got worse."""
    from shardcheck.errors import UsageError
    from shardcheck.running import verdict
    from shardcheck.storage import store
    from shardcheck_reports.diff import Diff

    comparison = Diff(*(store.read_run_lazily(folder) for folder in (before, after)))
    if not comparison.shared and comparison.is_finished:
        raise UsageError(
            f"the runs share no case; make the second with: shardcheck replay {before}"
        )
    conclusion = verdict.of_diff(comparison)
    click.echo(comparison.text(conclusion))
    return conclusion.status
