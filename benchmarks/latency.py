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
from shardcheck import store


def timed(act, repeats=1):
    def once():
        started = time.monotonic()
        act()
        return time.monotonic() - started

    return statistics.median(once() for _ in range(repeats))


def command(*args):
    return [sys.executable, "-m", "shardcheck", *map(str, args)]


def shardcheck(*args):
    return lambda: subprocess.run(command(*args), capture_output=True, check=True)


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
    return writer.finish(complete=True).folder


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
        print(f"{cases} cases: report {report:.1f}, diff {diff:.1f}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
