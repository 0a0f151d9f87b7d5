"""Cases per CPU-second: `hunt` against a plain loop on the same cases.

python benchmarks/throughput.py [CASES [SAMPLE]]: the plain loop runs every SAMPLE-th case.
"""

import sys

from common import (
    Backend,
    BackendOptions,
    cpu_seconds,
    fresh_seed,
    new_session,
    plain_loop,
    scratch,
)
from shardcheck.hunting import Hunt
from shardcheck_oracles.case import Case


def main(count=10_000, sample=5):
    drawn, started, seed = [], cpu_seconds(), fresh_seed()

    def limited(jobs):
        for job in jobs:
            drawn.extend([job] if isinstance(job, Case) else [each.case for each in job])
            yield job
            if len(drawn) >= count:
                return

    with Backend(BackendOptions("cpu")) as backend:
        session = new_session(backend, "hunt")
        Hunt(session, seed, None, scratch() / "corpus").run(backend.checkers(1), 1, limited)
        report = session.writer.finish(complete=True)
    hunted = (cpu_seconds() - started) / len(drawn)
    plain = plain_loop(lambda target: drawn[::sample])[0] / len(drawn[::sample])
    print(f"{backend.environment}, seed {seed}: {len(drawn)} cases, results in {report.folder}")
    print(f"screened {report.summary.screened}, run {dict(report.counts)}")
    print(f"CPU ms a case: hunt {hunted * 1e3:.1f}, plain loop {plain * 1e3:.1f}")
    print(f"hunt is {plain / hunted:.1f} times the plain loop")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
