"""CPU ms a case through the command line, pytest and Python, at a size and at ten times it.

python benchmarks/interfaces.py [CASES]
"""

import subprocess
import sys

from common import cpu_seconds, fresh_seed, scratch
from shardcheck.storage import store

LAYER = """
import sys, jax, numpy as np, shardcheck
x, w = np.arange(256, dtype="f").reshape(16, 16) % 7, np.ones((16, 24), "f")
cases, seed, out = sys.argv[1:]
layer = lambda x, w: jax.nn.relu(x @ w - 40).sum(0)
shardcheck.assert_conforms(layer, x, w, cases=int(cases), seed=int(seed), out=out)
"""


def cases_in(folder):
    summary = store.read_summary(folder)
    return sum(summary.counts.values()) + summary.screened


def measure(name, *args):
    """The folder for the results is the last argument."""
    folder, started = scratch() / "out", cpu_seconds()
    command = [sys.executable, *map(str, args), folder]
    subprocess.run(command, capture_output=True, check=False, cwd=folder.parent)
    spent, cases = cpu_seconds() - started, cases_in(folder)
    print(f"{name}: {cases} cases, {spent / cases * 1e3:.0f} CPU ms a case", flush=True)
    return folder


def main(count=300):
    for cases in (count, 10 * count):
        size, one = ("--cases", cases, "--seed", fresh_seed()), ("--workers", 1, "--out")
        stored = measure("run", "-m", "shardcheck", "run", *size, *one)
        measure("replay", "-m", "shardcheck", "replay", stored, *one)
        measure("pytest", "-m", "pytest", "--pyargs", "shardcheck.suite", *size, "--out")
        measure("assert_conforms", "-c", LAYER, cases // 5, fresh_seed())


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
