"""How often the simulator and built-in CPU give a case the same verdict.

python benchmarks/agreement.py [CASES]
"""

import itertools
import sys
from collections import Counter

from tabulate import tabulate

from common import Backend, BackendOptions, fresh_seed, new_session
from shardcheck.simulation.limits import can_screen, is_beyond_simulator
from shardcheck_generators import stream, topics
from shardcheck_oracles.scope import SUITES


def main(count=5000):
    seed, pairs, left_out = fresh_seed(), Counter(), 0
    with Backend(BackendOptions("cpu")) as backend:
        session, screener = new_session(backend, "run"), backend.own_screener(backend.first)
        print(f"{backend.environment}, seed {seed}, results in {session.writer.folder}", flush=True)
        investigation = session.investigation(backend.first)
        draws = stream.plain_cases(topics.in_suites(SUITES), backend.target, seed)
        for case in (draw(0) for draw in itertools.islice(draws, count)):
            # A law whose sides collapse is run again in another form, which is the one to screen.
            result, ran = session.run(backend.first, case)
            findings = []
            if result.outcome.failed:
                findings = session.triage(investigation, ran, result.outcome, result.id)
            if not can_screen(case):
                left_out += 1
                continue
            simulated = screener.screen_alone(ran)
            verdict = simulated.verdict
            if is_beyond_simulator(simulated):
                verdict = "cannot be simulated"
            cause = ""
            if verdict != result.verdict and findings:
                cause = findings[0].known or "new"
            elif verdict != result.verdict and result.verdict != "unsupported":
                cause = f"case {case.id}"
            pairs[verdict, result.verdict, cause] += 1
        session.finish(complete=True)
    rows = [[*pair, cases] for pair, cases in pairs.most_common()]
    print(tabulate(rows, ["simulated", "run", "cause of the difference", "cases"]))
    beyond = sum(cases for pair, cases in pairs.items() if pair[0] == "cannot be simulated")
    print(f"{left_out} of {count} cases are plain transfers, which compile nothing")
    print(f"the simulator evaluates {1 - (left_out + beyond) / count:.1%} of all cases")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
