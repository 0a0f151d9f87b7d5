"""How soon generation alone finds published faults, with `run` and with `hunt`.

python benchmarks/discovery.py [SEEDS [SECONDS [WORKERS]]]. JAX 0.10.2 has all seven.
"""

import math
import statistics
import sys
import time
from importlib.metadata import version

from tabulate import tabulate

from common import Backend, BackendOptions, fresh_seed, new_session, scratch
from shardcheck.hunt.hunting import Hunt
from shardcheck.triage.catalogue import entries
from shardcheck_generators import stream, topics
from shardcheck_oracles.scope import SUITES

PUBLISHED = {
    "strided-slice-wrong-start": ["mismatch"],
    "interior-pad-misplaced": ["mismatch"],
    "dynamic-slice-not-clamped": ["mismatch"],
    "rotation-reshapes-shared-value": ["error"],
    "all-to-all-negative-axis": ["crash", "error"],  # It reads out of bounds, so either can happen.
    "unreduced-scatter-sliced-early": ["mismatch"],
    "partly-manual-narrow-all-reduce": ["crash"],
}
FAULTS = {
    fault.id: PUBLISHED[fault.id]
    for fault in entries.ENTRIES.values()
    if fault.id in PUBLISHED and fault.was_seen_in(version("jax"))
}


def search(command, seed, seconds, workers):
    """The seconds until each fault's finding was stored."""
    started, found = time.monotonic(), dict.fromkeys(FAULTS, math.inf)
    with Backend(BackendOptions("cpu")) as backend:
        session = new_session(backend, command)

        def until_all_are_found(jobs):
            for job in jobs:
                now = time.monotonic() - started
                for finding in session.ledger.findings():
                    if finding.verdict in FAULTS.get(finding.known, ()):
                        found[finding.known] = min(found[finding.known], now)
                if now > seconds or max(found.values()) < math.inf:
                    return
                yield job

        checkers = backend.checkers(workers)
        if command == "hunt":
            Hunt(session, seed, None, scratch() / "corpus").run(
                checkers, workers, until_all_are_found
            )
        else:
            cases = stream.cases(topics.in_suites(SUITES), backend.target, seed)
            session.spread(checkers, until_all_are_found(cases), session.check)
        report = session.finish(complete=True)
    times = " ".join(f"{each:.0f}" for each in found.values())
    print(
        f"{command} seed {seed}: {times}; {report.counts.total()} run, {report.folder}", flush=True
    )
    return found


def main(seeds=5, seconds=600, workers=None):
    results = {"run": [], "hunt": []}
    for seed in (fresh_seed() for _ in range(seeds)):
        for command, listed in results.items():
            listed.append(search(command, seed, seconds, workers))
    rows = []
    for fault in FAULTS:
        run, hunt = ([found[fault] for found in listed] for listed in results.values())
        medians = statistics.median(run), statistics.median(hunt)
        rows.append([fault, *medians, min(medians[0], seconds) / medians[1]])
    print(tabulate(rows, ["fault", "run, s", "hunt, s", "ratio"], floatfmt=".1f"))
    run, hunt = (statistics.median(max(f.values()) for f in listed) for listed in results.values())
    print(f"all of them: run {run:.0f} s, hunt {hunt:.0f} s, ratio {min(run, seconds) / hunt:.1f}")
    print(f"A search that took over {seconds} s counts as that long in a ratio.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
