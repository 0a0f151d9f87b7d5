"""Seconds until help, a first verdict, and a worker's return; and to read a very large run.

python benchmarks/latency.py [CASES]
"""

import itertools
import statistics
import subprocess
import sys
import time

from msgspec.structs import replace

from common import Backend, BackendOptions, scratch
from shardcheck.qualification import bundle, mustpass
from shardcheck.running import verdict
from shardcheck.storage import store


def timed(act, repeats=1):
    def once():
        started = time.monotonic()
        act()
        return time.monotonic() - started

    return statistics.median(once() for _ in range(repeats))


def command(*args):
    return [sys.executable, "-m", "shardcheck", *map(str, args)]


def shardcheck(*args, status=0):
    def run():
        ran = subprocess.run(command(*args), capture_output=True, check=False)
        assert ran.returncode == status, ran.stderr

    return run


def first_verdict(folder):
    started, results = time.monotonic(), folder / store.RESULTS
    with subprocess.Popen(command("run", "--cases", 60, "--out", folder), stdout=subprocess.PIPE):
        while not (results.exists() and results.stat().st_size):
            time.sleep(0.01)
        return time.monotonic() - started


def enlarged(folder, count):
    passed = [result for result in store.read_results(folder) if result.verdict == "pass"]
    writer = store.RunWriter(scratch(), store.read_summary(folder))
    for number, result in zip(range(count), itertools.cycle(passed)):
        writer.add_result(replace(result, id=f"{number:x}"))
    report = verdict.conclude(writer, complete=True)
    manifest = bundle.Manifest(
        list_version=mustpass.LATEST, list_sha256="", tier=8, profile=None, claims=None
    )
    bundle.seal(report, manifest)
    return report.folder


def main(count=100_000):
    print(f"--help: {timed(shardcheck('--help'), 5):.2f}")
    print(f"first verdict: {first_verdict(small := scratch()):.2f}")
    case = next(store.read_results(small)).case
    with Backend(BackendOptions("cpu")) as backend:

        def come_back():
            backend.first.restart()
            backend.first.judged(case)

        print(f"a new worker and its first verdict: {timed(come_back, 5):.2f}")
    for cases in (count // 10, count):
        large = enlarged(small, cases)
        report = timed(shardcheck("report", large, "--format", "html"))
        diff = timed(shardcheck("diff", large, large))
        # No list is this long, so `verify` checks every result and then rejects the bundle.
        verify = timed(shardcheck("verify", large, status=1))
        print(f"{cases} cases: report {report:.1f}, diff {diff:.1f}, verify {verify:.1f}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
