"""The CPU time in which `run` covers as much as a plain loop's first cases.

python benchmarks/steering.py [CASES]
"""

import itertools
import sys

from common import Backend, BackendOptions, cpu_seconds, fresh_seed, new_session, plain_loop
from shardcheck_generators import stream, topics
from shardcheck_oracles import coverage
from shardcheck_oracles.scope import SUITES


def main(count=2000):
    seed, chosen, covered = fresh_seed(), topics.in_suites(SUITES), set()

    def unsteered(target):
        return (d(0) for d in itertools.islice(stream.plain_cases(chosen, target, seed), count))

    plain, wanted = plain_loop(unsteered)
    started = cpu_seconds()
    with Backend(BackendOptions("cpu")) as backend:
        session = new_session(backend, "run")
        for case in stream.cases(chosen, backend.target, seed):
            result, _ = session.check(backend.first, case)
            covered |= coverage.features(result.uses, result.outcome.witnesses)
            if len(covered) >= len(wanted):
                break
        report = session.finish(complete=True)
    steered = cpu_seconds() - started
    print(f"{backend.environment}, seed {seed}: {len(wanted)} features, results in {report.folder}")
    print(f"plain loop: {count} cases, {plain:.0f} CPU s")
    print(f"run, with triage: {report.counts.total()} cases, {steered:.0f} CPU s")
    print(f"run takes {steered / plain:.2f} of the plain loop's time")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
