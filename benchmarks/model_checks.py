"""What checking a real model costs, and how near real rounding comes to its measured tolerance.

python benchmarks/model_checks.py [SEEDS]. It needs the `models` extra.
"""

import os
import subprocess
import sys
from pathlib import Path

from tabulate import tabulate

from common import cpu_seconds

TESTS = str(Path(__file__).parents[1] / "tests")
sys.path.append(TESTS)
os.environ["JAX_NUM_CPU_DEVICES"] = "8"
PLACEMENTS = 5
CONFORMS = "from models import MODELS; shardcheck.assert_conforms(*MODELS[{name!r}]())"
EQUIVALENT = """
from mistakes import MISTAKES
make, reference, args, _, options = MISTAKES[{name!r}]
shardcheck.assert_equivalent(make(False), reference, *args, **options)
"""


def cost(code):
    """In a process of its own, so with every import and the worker's start."""
    started, script = cpu_seconds(), f"import shardcheck\n{code}"
    subprocess.run([sys.executable, "-Wignore", "-c", script], cwd=TESTS, check=True)
    return cpu_seconds() - started


def compiled_placements(function, args):
    import jax

    for place in range(PLACEMENTS):
        sizes = ((2, 4), (4, 2), (8, 1), (2, 2), (2, 1))[place]
        mesh = jax.make_mesh(sizes, ("x", "y"), axis_types=(jax.sharding.AxisType.Auto,) * 2)

        def sharding(leaf, mesh=mesh, place=place):
            shape, dims = jax.typeof(leaf).shape, [None] * jax.typeof(leaf).ndim
            for turn, (name, size) in enumerate(mesh.shape.items()):
                dim = (place + turn) % len(shape) if shape else None
                if dim is not None and dims[dim] is None and shape[dim] % size == 0:
                    dims[dim] = name
            return jax.NamedSharding(mesh, jax.P(*dims))

        yield jax.jit(function, in_shardings=jax.tree.map(sharding, tuple(args)))


def closeness(make, seeds):
    """The model itself is compiled five ways, and each seed has its own weights and data."""
    import jax
    import numpy as np

    from shardcheck.api.examples import with_own
    from shardcheck.child import parsers, tracing
    from shardcheck.hlo.importing.module import read_module
    from shardcheck_oracles import measuring, rounding
    from shardcheck_oracles.expected import expected_outputs
    from shardcheck_oracles.tensor import widen

    function, *args = make()
    case = read_module(parsers.as_hlo(tracing.Arguments(args).trace(function).text), "model").case
    compiled = list(compiled_placements(function, args))
    second_looks, alarms, judged = 0, 0, []
    for seed in range(seeds):
        args = make(seed)[1:]
        own = with_own(case, tracing.Arguments(args).contents)
        found = [widen(np.asarray(x)) for x in jax.tree.leaves(compiled[seed % PLACEMENTS](*args))]
        for samples in (measuring.FEW_SAMPLES, measuring.MANY_SAMPLES):
            wanted = expected_outputs(own, samples=samples)
            is_wrong = any(
                (rounding.distance(x, widen(value.array)) > value.spread).any()
                for x, value in zip(found, wanted, strict=True)
            )
            if not is_wrong:
                break
        second_looks += samples == measuring.MANY_SAMPLES
        alarms += is_wrong
        judged.append(np.concatenate([measuring.is_judged(v).ravel() for v in wanted]).mean())
    return [f"{np.median(judged):.1%}", f"{min(judged):.1%}", second_looks, alarms]


def main(seeds=200):
    from mistakes import MISTAKES
    from models import MODELS

    rows = [
        [name, cost(CONFORMS.format(name=name)), *closeness(make, seeds)]
        for name, make in MODELS.items()
    ]
    heads = ["model", "CPU s", "judged, median", "least", "second looks", f"alarms in {seeds}"]
    print(tabulate(rows, heads, floatfmt=".1f"), flush=True)
    costs = sorted(cost(EQUIVALENT.format(name=name)) for name in MISTAKES)
    print(
        f"assert_equivalent on {len(costs)} right versions: {costs[0]:.1f} to {costs[-1]:.1f} CPU s"
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
