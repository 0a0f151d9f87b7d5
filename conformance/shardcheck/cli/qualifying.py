"""`qualify`, `verify` and `profile`."""

from pathlib import Path

import click

from shardcheck.cli.shared import FOLDER, with_settings
from shardcheck.errors import UsageError
from shardcheck.running.settings import Settings


@click.command()
@click.option("--resume", is_flag=True, help="Continue the bundle in --out.")
@with_settings
def qualify(settings: Settings, resume: bool) -> int:
    """Runs the versioned must-pass list, into a bundle."""
    from msgspec.structs import replace

    from shardcheck.backends.backend import Backend
    from shardcheck.cli import frame
    from shardcheck.qualification import bundle, mustpass, stock
    from shardcheck.running.baseline import Baseline
    from shardcheck.running.session import Session, new_summary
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
    baseline = Baseline(settings.baseline) if settings.baseline else None
    with Backend(settings.backend, None, vendor) as backend:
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
        cases = bundle.required_cases(manifest, backend.environment)
        summary = new_summary(
            backend, "qualify", bundle.plan(manifest, cases), strict=settings.strict
        )
        writer = store.reopen(folder, summary) if resume else store.RunWriter(folder, summary)
        bundle.write_manifest(folder, manifest)
        done = {result.id for result in store.read_results(folder)}
        session = Session(backend, writer, baseline, stock.excusable_cases(backend))

        def work(*_: object) -> None:
            session.spread(checkers, list(writer.report.unexplained()), session.explain)
            session.spread(checkers, (case for case in cases if case.id not in done), session.check)
            session.look_for_fixes(checkers)

        status = frame.show(session, checkers, work, None)
    if writer.report.summary.complete:
        bundle.seal(writer.report, manifest)
    return status


@click.command()
@click.argument("folder", metavar="BUNDLE", type=FOLDER)
@click.option("--integrity-only", is_flag=True, help="Exit with 0 whatever its verdict is.")
def verify(folder: Path, integrity_only: bool) -> int:
    """Checks that a bundle is complete, consistent and unaltered. Exits with its verdict."""
    from shardcheck.qualification import bundle
    from shardcheck.running import verdict
    from shardcheck_reports import tables, text

    manifest = bundle.read_manifest(folder)
    problems = bundle.altered_files(folder, manifest)
    try:
        report = verdict.read_run(folder)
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
    # Whoever verifies a bundle has not agreed to its maker's baseline.
    report.summary.plan = bundle.plan(
        manifest, bundle.required_cases(manifest, report.summary.environment)
    )
    report.conclusion = verdict.conclusion(report, with_baseline=False)
    click.echo(f"{text.table(tables.levels(report))}\n\nIts verdict is {text.verdict(report)}")
    return 0 if integrity_only else report.status


@click.command()
@with_settings
def profile(settings: Settings) -> int:
    """Probes a backend, and prints a draft of its profile."""
    from shardcheck.backends.backend import Backend
    from shardcheck.qualification.drafting import draft

    with Backend(settings.backend) as backend:
        click.echo(draft(backend))
    return 0
