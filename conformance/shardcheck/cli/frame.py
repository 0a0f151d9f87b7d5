"""Starts a backend and a run's folder, shows progress, and reports however the run ends."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import click
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from shardcheck.backends.backend import Backend
from shardcheck.backends.checker import Checker
from shardcheck.backends.worker import Channel
from shardcheck.cli.shared import Settings
from shardcheck.running.session import Session
from shardcheck.storage import store
from shardcheck_reports import text
from shardcheck_reports.report import Report

INTERRUPTED = 130
Job = TypeVar("Job")
Work = Callable[[Session, Sequence[Checker]], None]


def until(seconds: float | None, jobs: Iterable[Job]) -> Iterator[Job]:
    deadline = time.monotonic() + (seconds or float("inf"))
    for job in jobs:
        yield job
        if time.monotonic() > deadline:
            return


@contextlib.contextmanager
def _progress(report: Report, cases: int | None, seconds: float | None) -> Iterator[None]:
    console, started, done = Console(stderr=True), time.monotonic(), threading.Event()
    columns = (BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}"))
    bar = Progress(*columns, console=console, transient=True, auto_refresh=False)
    task = bar.add_task("", total=1)

    def show() -> None:
        # A CI log gets a line now and then, in place of a bar.
        while not done.wait(0.25 if console.is_terminal else 30):
            by_time = (time.monotonic() - started) / seconds if seconds else 0
            share = max(by_time, report.counts.total() / cases if cases else 0)
            bar.update(task, completed=share, description=text.progress(report), refresh=True)
            if not console.is_terminal:
                click.echo(text.progress(report), err=True)

    with bar if console.is_terminal else contextlib.nullcontext():
        thread = threading.Thread(target=show, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()


def conduct(
    settings: Settings,
    command: str,
    work: Work,
    *,
    first: Channel | None = None,
    seed: int | None = None,
    cases: int | None = None,
    seconds: float | None = None,
    most_workers: int | None = None,
) -> int:
    """Gives the exit status. `cases` and `seconds` only size the progress bar."""
    folder = settings.out or store.default_folder()
    store.require_unused(folder)
    with Backend(settings.backend, first, settings.profile) as backend:
        checkers = backend.checkers(settings.workers, most_workers)
        writer = store.RunWriter(folder, backend.summary(command, seed, strict=settings.strict))
        return attend(Session(backend, writer), checkers, work, cases, seconds)


def attend(
    session: Session,
    checkers: Sequence[Checker],
    work: Work,
    cases: int | None,
    seconds: float | None,
) -> int:
    writer = session.writer
    click.echo(text.header(writer.report))
    try:
        with _progress(writer.report, cases, seconds):
            work(session, checkers)
    except KeyboardInterrupt:
        click.echo(text.body(writer.finish(complete=False)))
        return INTERRUPTED
    except BaseException:
        with contextlib.suppress(OSError):
            writer.finish(complete=False)
        raise
    report = writer.finish(complete=True)
    click.echo(text.body(report))
    return report.status
