"""Backends that are right but different get no finding. `tox -e selftest` runs more cases."""

import os

import pytest
from msgspec.structs import replace

from shardcheck.backends.backend import Backend
from shardcheck.planting.faults import QUIRKS
from shardcheck.platforms.options import BackendOptions
from shardcheck_oracles import ops
from shardcheck_oracles.program import Program, Step
from support import case_of, generated, given, mesh, session_in, spec

CASES = int(os.environ.get("SHARDCHECK_QUIRK_CASES", "30"))


@pytest.mark.parametrize("quirk", QUIRKS)
def test_a_right_backend_gets_no_finding_of_its_own(quirk, tmp_path, needs_hook):
    with Backend(BackendOptions("cpu", planted=quirk)) as backend:
        session = session_in(tmp_path, backend)
        for case in generated(CASES, seed=QUIRKS.index(quirk), target=backend.target):
            session.check(backend.first, case)
    report = session.finish(complete=True)
    assert [each.outcome.detail for each in report.findings if each.builtin_cpu != "wrong"] == []
    assert report.counts["pass"] >= 0.8 * CASES
    assert ("f64" in backend.environment.dtypes) == (quirk != "no-64-bit")


def test_editing_a_module_keeps_the_order_of_writes_to_a_buffer(needs_hook):
    """The loop's counter is overwritten in place, so the row must be read first."""
    body = Program((4, 5), (Step((6,), ops.Binary("add"), (4, 5)),), (6, 6))
    inputs = [given([1, 2], spec(""), "f32"), given([[3, 4], [5, 6]], spec("", ""), "f32")]
    case = case_of(mesh(x=2), inputs, [Step((2, 3), ops.Scan(), (0, 1), regions=(body,))], spec(""))
    case = replace(case, program=replace(case.program, returns=(2,)))
    with Backend(BackendOptions("cpu", planted="flushed-subnormals")) as backend:
        assert backend.first.judged(case).verdict == "pass"
