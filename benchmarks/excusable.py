"""How many passing cases meet the condition of an entry for wrong values.

python benchmarks/excusable.py [--target NAME] RUN: it takes the passes of a run on this JAX.
"""

import argparse
from collections import Counter
from pathlib import Path

from tabulate import tabulate

from common import Backend, BackendOptions, new_session
from shardcheck.backends.backend import DEVICES_FOR_REPRODUCERS
from shardcheck.storage import store
from shardcheck.triage.catalogue import matching
from shardcheck.triage.excuses import Excuses


def main(folder, target):
    passed = [result.case for result in store.read_results(folder) if result.verdict == "pass"]
    options = BackendOptions(
        None if target else "cpu", devices=DEVICES_FOR_REPRODUCERS, target=target
    )
    with Backend(options) as backend:
        session = new_session(backend, "run")
        excuses = Excuses(session.investigation(backend.first).bench, session.ledger.standings)
        wrong = [e for e in matching.in_compiler_of(backend.environment) if e.gives_wrong_values]
        met = [(case, excuses.met_by(case, wrong)) for case in passed]
    by_entry = Counter(each.entry.id for _, found in met for each in found)
    print(tabulate(by_entry.most_common(), ["entry", "cases"]))
    for name, suites in (("cases", {case.suite for case in passed}), ("programs", {"programs"})):
        chosen = [bool(found) for case, found in met if case.suite in suites]
        print(f"{sum(chosen)} of {len(chosen)} passing {name}: {sum(chosen) / len(chosen):.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--target")
    parser.add_argument("folder", type=Path)
    main(**vars(parser.parse_args()))
