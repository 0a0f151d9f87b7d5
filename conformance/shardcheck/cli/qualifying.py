"""`qualify`, `verify` and `profile`."""

from pathlib import Path

import click

from shardcheck.cli.shared import FOLDER, Settings, with_settings
from shardcheck.errors import UsageError


@click.command()
@click.option("--resume", is_flag=True, help="Continue the bundle in --out.")
@with_settings
def qualify(settings: Settings, resume: bool) -> int:
    """Runs the versioned must-pass list, into a bundle."""
    from msgspec.structs import replace

    from shardcheck.backends.backend import Backend
    from shardcheck.cli import frame
    from shardcheck.qualification import bundle, mustpass
    from shardcheck.running.session import Session
    from shardcheck.storage import store

    if settings.backend.target:
        raise UsageError(
            "a target has no hardware, so it cannot be qualified; use: shardcheck run --target"
        )
    if resume and not settings.out:
        raise UsageError("--resume needs the bundle's folder as --out")
    folder, vendor = settings.out or store.default_folder(), settings.profile
    earlier = bundle.read_manifest(folder) if resume else None
    if not resume:
        store.require_unused(folder)
    with Backend(settings.backend, None, vendor) as backend:
        summary = backend.summary("qualify", None, strict=settings.strict)
        manifest = bundle.Manifest(
            list_version=mustpass.LATEST,
            list_sha256=mustpass.load().sha256,
            tier=mustpass.tier_for(backend.environment.devices),
            profile=vendor.name if vendor else None,
            claims=vendor.claims if vendor else None,
        )
        if earlier and replace(earlier, files={}) != manifest:
            raise UsageError(
                f"cannot resume {folder}: the list, the tier or the claims have changed"
            )
        checkers = backend.checkers(settings.workers)
        writer = store.reopen(folder, summary) if resume else store.RunWriter(folder, summary)
        bundle.write_manifest(folder, manifest)
        done = {result.id for result in store.read_results(folder)}
        cases = bundle.required_cases(manifest, backend.environment)
        session = Session(backend, writer)

        def work(*_: object) -> None:
            session.spread(checkers, list(writer.report.unexplained()), session.explain)
            session.spread(checkers, (case for case in cases if case.id not in done), session.check)

        status = frame.attend(session, checkers, work, len(cases), None)
    if writer.report.summary.complete:
        bundle.seal(writer.report, manifest)
    return status


@click.command()
@click.argument("folder", metavar="BUNDLE", type=FOLDER)
def verify(folder: Path) -> int:
    """Checks that a bundle is complete, consistent and unaltered."""
    from shardcheck.qualification import bundle
    from shardcheck.storage import store
    from shardcheck_reports import tables, text

    manifest = bundle.read_manifest(folder)
    problems = bundle.altered_files(folder, manifest)
    try:
        report = store.read_run(folder)
        problems += bundle.inconsistencies(folder, manifest, report)
    except UsageError as error:
        if not problems:
            raise
        problems.append(str(error))
    if problems:
        click.echo("\n  ".join([f"REJECTED: {folder}", *problems]))
        return 1
    scope = f"list {manifest.list_version}, tier {manifest.tier}, {report.summary.environment}"
    click.echo(f"VERIFIED: {folder} is complete, consistent and unaltered ({scope}).\n")
    click.echo(f"{text.table(tables.levels(report))}\n\nIts verdict is {text.verdict(report)}")
    return 0


@click.command()
@with_settings
def profile(settings: Settings) -> int:
    """Probes a backend, and prints a draft of its profile."""
    from shardcheck.backends.backend import Backend
    from shardcheck.qualification.drafting import draft

    with Backend(settings.backend) as backend:
        click.echo(draft(backend))
    return 0
