import subprocess
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from published import STRIDED_SLICE
from shardcheck.backends.backend import Backend
from shardcheck.platforms.options import BackendOptions
from shardcheck_oracles import ops
from shardcheck_oracles.case import Case
from shardcheck_oracles.program import Program, Step
from support import given, mapped, mesh, psum_case, session_in, spec

pytestmark = pytest.mark.usefixtures("needs_hook")


def planted(name, **options):
    return Backend(BackendOptions("cpu", planted=name, **options))


def busy_case():
    """A sum over a split dimension, among steps that have nothing to do with it."""
    steps = (
        Step((1,), ops.Reverse((1,)), (0,)),
        Step((2,), ops.Binary("add"), (1, 0)),
        Step((3,), ops.Reduce(("add",), (0,)), (2,)),
        Step((4,), ops.Unary("negate"), (3,)),
        Step((5,), ops.Transpose((1, 0)), (1,)),
    )
    source = given([[1, 2], [3, 4], [5, 6]], spec("x", ""))
    program = Program((0,), steps, (4, 5))
    return Case("programs", "test", mesh(x=3), (source,), program, (spec(""), spec("", "x")))


def test_a_failure_is_shrunk_blamed_merged_and_written(tmp_path):
    with planted("all-reduce-doubled") as backend:
        session = session_in(tmp_path, backend)
        _, (finding,) = session.check(backend.first, busy_case())
        session.check(backend.first, replace(busy_case(), topic="again"))
    assert (finding.ops, finding.known, finding.case.mesh.size) == (("reduce",), None, 2)
    assert (finding.unsharded, finding.partitioned, finding.blame) == ("right", "wrong", "backend")
    report = session.finish(complete=True)
    assert (report.status, [len(each.case_ids) for each in report.findings]) == (1, [2])
    names = {path.name for path in (tmp_path / "findings" / "1").iterdir()}
    assert names >= {"case.json", "repro.py", "stablehlo.mlir", "partitioned.hlo", "report.md"}
    # The script knows nothing of the planted fault, so for it the fault is gone.
    assert run_script(tmp_path).returncode == 0


def run_script(folder):
    script = Path(folder, "findings", "1", "repro.py")
    assert "shardcheck" not in script.read_text()
    return subprocess.run([sys.executable, script], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("name", "op", "devices", "verdict", "message"),
    [
        ("abort-in-compiler", ops.AllToAll(("x",), None, 0, 0, True), 4, "crash", "chunk_count"),
        ("hang-in-compiler", ops.ReduceScatter(("x",), None, 0, True), 3, "timeout", "no answer"),
    ],
)
def test_aborts_and_hangs_become_verdicts(name, op, devices, verdict, message, tmp_path):
    case = mapped(op, mesh(x=devices), given(range(devices**2), spec("x")))
    with planted(name, timeout=2) as backend:
        session = session_in(tmp_path, backend)
        result, (finding,) = session.check(backend.first, case)
        assert session.check(backend.first, psum_case())[0].verdict == "pass"
    assert (result.verdict, finding.verdict, finding.ops) == (verdict, verdict, (op.name,))
    assert message in result.outcome.detail
    assert (tmp_path / "findings" / "1" / "stablehlo.mlir").exists()


def test_a_known_fault_is_shown_fails_its_script_and_fails_only_strict_runs(backend, tmp_path):
    for strict in (False, True):
        session = session_in(tmp_path / str(strict), backend, strict)
        _, (finding,) = session.check(backend.first, STRIDED_SLICE)
        assert (finding.known, finding.blame) == ("strided-slice-wrong-start", "sharding")
        assert session.finish(complete=True).status == strict
    assert "wanted array([3]" in run_script(tmp_path / "False").stderr


def test_a_known_fault_does_not_hide_a_new_one(tmp_path):
    known, other = STRIDED_SLICE.program.steps[0], Step((3,), ops.Reduce(("add",), (0,)), (2,))
    both = replace(
        STRIDED_SLICE,
        inputs=(*STRIDED_SLICE.inputs, given([1, 2, 3], spec("x"), "f16")),
        program=Program((0, 2), (known, other), (1, 3)),
        outputs=(spec(""), spec()),
    )
    with planted("all-reduce-f16-only") as backend:
        _, findings = session_in(tmp_path, backend).check(backend.first, both)
    assert [(f.known, f.ops) for f in findings] == [
        ("strided-slice-wrong-start", ("slice",)),
        (None, ("reduce",)),
    ]


def test_a_backends_own_fault_is_not_excused_by_a_known_one_that_looks_like_it(tmp_path):
    step = Step((1,), ops.Slice((1,), (8,), (2,)), (0,))
    case = replace(STRIDED_SLICE, mesh=mesh(x=2), inputs=(given(range(8), spec("x")),))
    case = replace(case, program=Program((0,), (step,), (1,)))
    with planted("halo-off-by-one") as backend:
        _, (finding,) = session_in(tmp_path, backend).check(backend.first, case)
    assert (finding.known, finding.blame) == (None, "backend")
