"""Where the time goes in a screen of packs that hold together.

python benchmarks/stages.py [--target NAME] [CASES]
"""

import os
import time
from collections import Counter

from common import Backend, arguments, fresh_seed
from shardcheck_generators.steering import Explorer

PACK = 12


def sound_packs(options, count):
    packs = []
    with Backend(options) as backend:
        explorer = Explorer(backend.target, fresh_seed())
        while len(packs) * PACK < count:
            cases = [each.case for each in explorer.batch()[:PACK] if not each.case.partitioner]
            if len(cases) == PACK and isinstance(backend.first.screen(cases), list):
                packs.append(cases)
    return packs, backend.environment


def main(options, count=600):
    (packs, environment), seconds = sound_packs(options, count), Counter()
    os.environ.update(options.process_environment(), TF_CPP_MIN_LOG_LEVEL="3")
    import jax

    from shardcheck.child import screen
    from shardcheck.simulation import machine

    def time_calls(owner, name, stage):
        function = getattr(owner, name)

        def timed(*args):
            started = time.process_time()
            try:
                return function(*args)
            finally:
                seconds[stage] += time.process_time() - started

        setattr(owner, name, timed)

    screen.screen(packs[0], environment)  # This one loads the compiler.
    time_calls(jax.stages.Traced, "lower", "lowering")
    time_calls(jax.stages.Lowered, "compile", "XLA's passes")
    time_calls(machine, "judged", "simulating and judging")
    started = time.process_time()
    for pack in packs:
        screen.screen(pack, environment)
    seconds["writing and tracing"] = time.process_time() - started - seconds.total()
    for stage, spent in seconds.most_common():
        print(f"{spent / len(packs) / PACK * 1e3:.1f} CPU ms a case: {stage}")


if __name__ == "__main__":
    main(*arguments())
