"""Cases per CPU-second: `hunt` against a plain loop on the same cases.

python benchmarks/throughput.py [--target NAME] [CASES [SAMPLE [SECONDS]]]

The plain loop runs every SAMPLE-th case. With SECONDS, the hunt stops that soon after its start.
"""

import contextlib
import math
import resource
import time
import traceback
from collections import Counter

import psutil

from common import (
    Backend,
    arguments,
    cpu_seconds,
    fresh_seed,
    new_session,
    plain_loop,
    scratch,
)
from shardcheck.backends.worker import Worker
from shardcheck.hunt.hunting import Hunt
from shardcheck.storage import formats
from shardcheck_oracles.case import Case


def megabytes():
    """Of this process, and of its largest worker."""
    own = psutil.Process()
    workers = [0]
    for child in own.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            workers.append(child.memory_info().rss)
    return own.memory_info().rss >> 20, max(workers) >> 20


PURPOSES = {
    "_is_attested": "trying reproducers",
    "triage": "triage",
    "repeated_faults": "triage",
    "_failing_traces": "tracing alone",
    "_confirm": "real runs",
    "_note_passes": "finding the cases behind passes",
    "_check_together": "packs that fail only as a whole",
    "_split": "splitting spoiled packs",
    "screen": "first screens",
}


@contextlib.contextmanager
def timing_workers():
    """Gives the seconds that workers were busy, by purpose."""
    seconds, call = Counter(), Worker.call

    def timed(*args, **options):
        callers = {frame.f_code.co_name for frame, _ in traceback.walk_stack(None)}
        purpose = next((PURPOSES[name] for name in PURPOSES if name in callers), "starting")
        started = time.monotonic()
        try:
            return call(*args, **options)
        finally:
            seconds[purpose] += time.monotonic() - started

    Worker.call = timed
    yield seconds
    Worker.call = call


def judged_in(job):
    """Cases that are only traced cost time, and count for nothing."""
    if isinstance(job, list):
        return [case for each in job for case in each.cases]
    return [job] if isinstance(job, Case) else []


def main(options, count=50_000, sample=50, most_seconds=math.inf):
    kept, memory, drawn, started, seed = [], {}, 0, cpu_seconds(), fresh_seed()

    deadline = time.monotonic() + most_seconds

    def limited(jobs):
        nonlocal drawn
        for job in jobs:
            for case in judged_in(job):
                if drawn % sample == 0:
                    kept.append(formats.case_text(case))
                if (drawn := drawn + 1) % (count // 5) == 0:
                    memory[drawn] = megabytes()
            yield job
            if drawn >= count or time.monotonic() > deadline:
                return

    with timing_workers() as seconds, Backend(options) as backend:
        session = new_session(backend, "hunt")
        Hunt(session, seed, None, scratch() / "corpus").run(backend.checkers(1), 1, limited)
        report = session.finish(complete=True)
    # A variant that comes after one which spoils a pack is drawn, and never tried.
    hunted = (cpu_seconds() - started) / (report.summary.screened + report.counts.total())
    seconds["the parent"] = time.process_time()
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss >> 10
    cases = [formats.parse_case(text, "the sample") for text in kept]
    plain = plain_loop(lambda _: cases, options)[0] / len(cases)
    print(f"{backend.environment}, seed {seed}: {drawn} cases, results in {report.folder}")
    summary = report.summary
    print(f"screened {summary.screened}, traced {summary.traced}, run {dict(report.counts)}")
    print(f"MB in the parent and the largest worker, by cases drawn: {memory}")
    print(f"peak MB of any worker: {peak}")
    print("ms a case:", *(f"{s / drawn * 1e3:.1f} {what};" for what, s in seconds.most_common()))
    print(f"CPU ms a case: hunt {hunted * 1e3:.1f}, plain loop {plain * 1e3:.1f}")
    print(f"hunt is {plain / hunted:.1f} times the plain loop")


if __name__ == "__main__":
    main(*arguments())
