"""Starts a backend and a run's folder, shows progress, and reports however the run ends."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

import click
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from shardcheck.backends.backend import Backend
from shardcheck.backends.checker import Checker
from shardcheck.backends.worker import Channel
from shardcheck.running.baseline import Baseline
from shardcheck.running.session import Session, new_summary
from shardcheck.running.settings import Settings
from shardcheck.storage import store
from shardcheck_oracles.run import Plan
from shardcheck_reports import text
from shardcheck_reports.report import Report

INTERRUPTED = 130
Work = Callable[[Session, Sequence[Checker]], None]


def until[Job](seconds: float | None, jobs: Iterable[Job]) -> Iterator[Job]:
    deadline = time.monotonic() + (seconds or float("inf"))
    for job in jobs:
        yield job
        if time.monotonic() > deadline:
            return


@contextlib.contextmanager
def _progress(report: Report, seconds: float | None) -> Iterator[None]:
    plan = report.summary.plan or Plan()
    cases = 0 if seconds and not plan.whole else sum(plan.cases.values())
    console, started, done = Console(stderr=True), time.monotonic(), threading.Event()
    columns = (BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}"))
    bar = Progress(*columns, console=console, transient=True, auto_refresh=False)
    task = bar.add_task("", total=1)

    def update() -> None:
        # A CI log gets a line now and then, in place of a bar.
        while not done.wait(0.25 if console.is_terminal else 30):
            by_time = (time.monotonic() - started) / seconds if seconds else 0
            share = max(by_time, report.counts.total() / cases if cases else 0)
            bar.update(task, completed=share, description=text.progress(report), refresh=True)
            if not console.is_terminal:
                click.echo(text.progress(report), err=True)

    with bar if console.is_terminal else contextlib.nullcontext():
        thread = threading.Thread(target=update, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()


def execute(
    settings: Settings,
    command: str,
    plan: Callable[[Backend], Plan],
    work: Work,
    *,
    first: Channel | None = None,
    seed: int | None = None,
    seconds: float | None = None,
    most_workers: int | None = None,
) -> int:
    """Gives the exit status. `seconds` only sizes the progress bar."""
    folder = settings.out or store.default_folder()
    store.require_unused(folder)
    baseline = Baseline(settings.baseline) if settings.baseline else None
    with Backend(settings.backend, first, settings.profile) as backend:
        checkers = backend.checkers(settings.workers, most_workers)
        summary = new_summary(backend, command, plan(backend), seed, strict=settings.strict)
        session = Session(backend, store.RunWriter(folder, summary), baseline)
        return show(session, checkers, work, seconds)


def show(session: Session, checkers: Sequence[Checker], work: Work, seconds: float | None) -> int:
    writer = session.writer
    click.echo(text.header(writer.report))
    try:
        with _progress(writer.report, seconds):
            work(session, checkers)
    except KeyboardInterrupt:
        click.echo(text.body(session.finish(complete=False)))
        return INTERRUPTED
    except BaseException:
        with contextlib.suppress(OSError):
            session.finish(complete=False)
        raise
    report = session.finish(complete=True)
    click.echo(text.body(report))
    return report.status
