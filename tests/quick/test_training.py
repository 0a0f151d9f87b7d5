"""The training suite has the shapes that the passes over loops and collectives look for."""

import itertools
from collections import Counter

import numpy as np
from msgspec.structs import replace

from shardcheck_generators.target import Target
from shardcheck_oracles import ops
from shardcheck_oracles.expected import expected_outputs
from shardcheck_oracles.program import Program
from shardcheck_oracles.rewrite import joined, pruned
from support import generated, mesh

CASES = generated(400, ["training"], seed=1)
LOOPS = ops.While | ops.Scan


def inside(step):
    return [inner for region in step.regions for inner in region.walk()]


def traits(case):
    steps = list(case.program.walk())
    yield from (step.op.name for step in steps)
    yield "manual" if isinstance(case.program.steps[-1].op, ops.ShardMap) else "automatic"
    for step in steps:
        kinds = {type(inner.op) for inner in inside(step)}
        if isinstance(step.op, LOOPS):
            yield from (f"{kind.__name__} in {type(step.op).__name__}" for kind in kinds)
        if isinstance(step.op, ops.Grad) and kinds >= {ops.Scan, ops.Remat}:
            yield "grad of scan of remat"
        if isinstance(step.op, ops.While):
            yield step.regions[0].steps[-1].op.direction
    if sum(isinstance(step.op, ops.AllReduce) for step in steps) > 1:
        yield "several sums"
    if any(given.type.traits.bits <= 8 for given in case.inputs):
        yield "quantized"


def test_every_kind_of_piece_is_common():
    counts = Counter(trait for case in CASES for trait in set(traits(case)))
    within = (
        "AllReduce",
        "AllGather",
        "ReduceScatter",
        "CollectivePermute",
        "Scatter",
        "Scan",
        "While",
    )
    wanted = [f"{kind} in {loop}" for kind in within for loop in ("Scan", "While")]
    wanted += ["DynamicSlice in While", "DynamicUpdateSlice in While", "Grad in Scan"]
    wanted += ["manual", "automatic", "offload", "remat", "grad of scan of remat", "several sums"]
    wanted += ["quantized", "lt", "le", "gt", "ne"]
    assert {trait for trait in wanted if counts[trait] < 4} == set()


def test_nearly_all_steps_are_exact():
    exact = [all(value.slack is None for value in expected_outputs(case)) for case in CASES]
    assert sum(exact) > 0.9 * len(exact)


def same_values(one, other):
    pairs = zip(one, other, strict=True)
    return all(np.array_equal(a.array, b.array) for a, b in pairs)


def loop_results(case):
    return sum(len(step.results) for step in case.program.walk() if isinstance(step.op, LOOPS))


def test_dropping_an_output_drops_its_carries_and_keeps_the_others_values():
    lighter = []
    for case in [case for case in CASES if len(case.outputs) > 1 and loop_results(case)][:40]:
        program = Program(case.program.params, case.program.steps, case.program.returns[:1])
        first = pruned(replace(case, program=program, outputs=case.outputs[:1]))
        assert same_values(expected_outputs(first), expected_outputs(case)[:1])
        lighter.append(0 < loop_results(first) < loop_results(case))
    assert sum(lighter) >= 10  # In the others the whole loop goes, or the output feeds the first.


def test_joined_cases_keep_their_values():
    cases = generated(8, ["training"], target=Target(fixed_mesh=mesh(x=2, y=2)))
    apart = list(itertools.chain(*map(expected_outputs, cases)))
    assert same_values(expected_outputs(joined(cases)), apart)
