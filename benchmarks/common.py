"""What the benchmarks share: CPU time over all processes, and the plain loop."""

import argparse
import os
import random
import resource
import tempfile
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

from shardcheck.backends.backend import Backend
from shardcheck.backends.checker import Checker
from shardcheck.platforms.options import BackendOptions
from shardcheck.running.session import Session, new_summary
from shardcheck.storage import store
from shardcheck_oracles import coverage
from shardcheck_oracles.run import Plan


def cpu_seconds():
    """Workers count once they have ended."""
    whose = (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    return sum(usage.ru_utime + usage.ru_stime for usage in map(resource.getrusage, whose))


def arguments():
    """The backend's options, and then the numbers on the command line."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--target")
    parser.add_argument("numbers", type=int, nargs="*")
    given = parser.parse_args()
    return BackendOptions(None if given.target else "cpu", target=given.target), *given.numbers


def fresh_seed():
    return random.SystemRandom().randrange(1 << 30)


def scratch():
    return Path(tempfile.mkdtemp(prefix="shardcheck-benchmark-"))


def new_session(backend, command):
    summary = new_summary(backend, command, Plan())
    return Session(backend, store.RunWriter(scratch(), summary))


def plain_loop(cases, options=None):
    """Compiles, runs and compares one case at a time, with no triage.

    It gets our quick restarts after an abort for free. Gives its CPU time and its coverage.
    """
    started, features = cpu_seconds(), set()
    with Backend(options or BackendOptions("cpu")) as backend:
        for case in cases(backend.target):
            # On a target, `judged` would go on to find the pass behind a wrong value.
            outcome = Checker.judged(backend.first, case)
            features |= coverage.features(coverage.uses(case), outcome.witnesses)
    return cpu_seconds() - started, features
