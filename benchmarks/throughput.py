"""Cases per CPU-second: `hunt` against a plain loop on the same cases.

python benchmarks/throughput.py [CASES [SAMPLE]]: the plain loop runs every SAMPLE-th case.
"""

import contextlib
import sys

import psutil

from common import (
    Backend,
    BackendOptions,
    cpu_seconds,
    fresh_seed,
    new_session,
    plain_loop,
    scratch,
)
from shardcheck import formats
from shardcheck.hunting import Hunt
from shardcheck_oracles.case import Case


def megabytes():
    """Of this process, and of its largest worker."""
    own = psutil.Process()
    workers = [0]
    for child in own.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            workers.append(child.memory_info().rss)
    return own.memory_info().rss >> 20, max(workers) >> 20


def main(count=10_000, sample=5):
    kept, memory, drawn, started, seed = [], {}, 0, cpu_seconds(), fresh_seed()

    def limited(jobs):
        nonlocal drawn
        for job in jobs:
            for case in [job] if isinstance(job, Case) else [each.case for each in job]:
                if drawn % sample == 0:
                    kept.append(formats.case_text(case))
                if (drawn := drawn + 1) % (count // 5) == 0:
                    memory[drawn] = megabytes()
            yield job
            if drawn >= count:
                return

    with Backend(BackendOptions("cpu")) as backend:
        session = new_session(backend, "hunt")
        Hunt(session, seed, None, scratch() / "corpus").run(backend.checkers(1), 1, limited)
        report = session.writer.finish(complete=True)
    hunted = (cpu_seconds() - started) / drawn
    cases = [formats.parse_case(text, "the sample") for text in kept]
    plain = plain_loop(lambda _: cases)[0] / len(cases)
    print(f"{backend.environment}, seed {seed}: {drawn} cases, results in {report.folder}")
    print(f"screened {report.summary.screened}, run {dict(report.counts)}")
    print(f"MB in the parent and the largest worker, by cases drawn: {memory}")
    print(f"CPU ms a case: hunt {hunted * 1e3:.1f}, plain loop {plain * 1e3:.1f}")
    print(f"hunt is {plain / hunted:.1f} times the plain loop")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
