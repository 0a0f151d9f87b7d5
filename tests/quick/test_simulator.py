import numpy as np
import pytest
from msgspec.structs import replace

from shardcheck.hlo.reader import ModuleReader
from shardcheck.hlo.shardings import replica_groups
from shardcheck.hlo.text import elements
from shardcheck.hunt.packing import Packer
from shardcheck.simulation.limits import is_beyond_simulator
from shardcheck.simulation.machine import SimulatorError, simulate
from shardcheck.triage.catalogue import entries
from shardcheck_generators.steering import Candidate
from shardcheck_oracles.outcome import Outcome
from shardcheck_oracles.run import Finding
from support import ENVIRONMENT, psum_case


@pytest.mark.parametrize(
    "text",
    ["{{0,2},{1,3}}", "[2,2]<=[2,2]T(1,0)", "mesh['x'=2,'y'=2] {'x'}", "mesh['x'=4] {'x':(1)2}"],
)
def test_every_spelling_of_replica_groups(text):
    assert replica_groups(text, 4) == ((0, 2), (1, 3))


def test_nested_tuples_are_flattened():
    shape = "(f32[2]{0}, (s32[], (), f32[1,2]{1,0}), /*index=2*/pred[])"
    assert [(leaves.start, leaves.stop) for _, leaves in elements(shape)] == [
        (0, 1),
        (1, 3),
        (3, 4),
    ]
    assert elements(shape)[2][0] == "pred[]"


def test_a_complex_constant_is_read_whole():
    line = "  ROOT c = c64[2]{0} constant({(3, 7), (5, -4)}), control-predecessors={a}"
    (step,) = ModuleReader(f"ENTRY main {{\n{line}\n}}").program().steps
    assert step.op.reference().tolist() == [3 + 7j, 5 - 4j]


SORT = """
less {
  a = f32[] parameter(0)
  b = f32[] parameter(1)
  bits = s32[] bitcast(a)
  others = s32[] bitcast(b)
  ROOT lt = pred[] compare(bits, others), direction=LT
}
ENTRY main {
  x = f32[3]{0} parameter(0)
  ROOT sorted = f32[3]{0} sort(x), dimensions={0}, to_apply=less
}
"""


def test_a_comparator_may_bitcast():
    ran = simulate(SORT, 2, [[np.array([3, 1, 2], "f")]])
    assert [each.tolist() for each in ran.buffers(*ran.program.returns)] == [[1, 2, 3]] * 2


@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [("sort(x)", "shuffle(x)", "inconclusive"), ("dimensions={0}", "dimensions={4}", "harness")],
)
def test_what_the_simulator_lacks_is_told_from_where_it_goes_wrong(old, new, verdict):
    with pytest.raises(SimulatorError) as raised:
        simulate(SORT.replace(old, new), 2, [[np.zeros(3, "f")]])
    assert raised.value.failure.verdict == verdict
    assert is_beyond_simulator(raised.value.failure.outcome()) == (verdict == "inconclusive")


def test_a_module_with_too_many_buffers_is_beyond_the_simulator():
    steps = "".join(f"  v{n + 1} = f32[] negate(v{n})\n" for n in range(300))
    text = f"ENTRY main {{\n  v0 = f32[] parameter(0)\n{steps}  ROOT r = f32[] negate(v300)\n}}"
    with pytest.raises(SimulatorError, match="so many devices"):
        simulate(text, 4096, [[np.zeros((), "f")]])


def test_cases_near_a_much_repeated_fault_are_thinned_and_packed_apart():
    fault = entries.ENTRIES["dilated-halo-negative-padding"]
    near, packer = entries.reproducer(fault), Packer(0, ENVIRONMENT)
    finding = Finding("crash", fault.id, (), near, Outcome("crash"), ())
    for _ in range(10):
        packer.met(near, [finding], screens=20)
    for _ in range(30):
        packer.spoiled(near, "crash", [finding])
    pairs = [(replace(near, topic=str(n)), replace(psum_case(), topic=str(n))) for n in range(40)]
    packs = packer.packs([Candidate(case, None) for pair in pairs for case in pair])
    risky = [pack for pack in packs if any(c.case.program == near.program for c in pack)]
    assert 0 < len(risky) < 25
    assert {len(pack) for pack in risky} == {1}
    assert sum(map(len, packs)) == 40 + len(risky)
    assert len(packs) <= 3 + len(risky)
