"""Backends that are right but different get no finding. `tox -e selftest` runs more cases."""

import os

import pytest

from shardcheck.backends import Backend
from shardcheck.options import BackendOptions
from shardcheck.planting.faults import QUIRKS
from support import generated, session_in

CASES = int(os.environ.get("SHARDCHECK_QUIRK_CASES", "30"))


@pytest.mark.parametrize("quirk", QUIRKS)
def test_a_right_backend_gets_no_finding_of_its_own(quirk, tmp_path, needs_hook):
    with Backend(BackendOptions("cpu", planted=quirk)) as backend:
        session = session_in(tmp_path, backend)
        for case in generated(CASES, seed=QUIRKS.index(quirk), target=backend.target):
            session.check(backend.first, case)
    report = session.writer.finish(complete=True)
    assert [each.outcome.detail for each in report.findings if each.builtin_cpu != "wrong"] == []
    assert report.counts["pass"] >= 0.8 * CASES
    assert ("f64" in backend.environment.dtypes) == (quirk != "no-64-bit")
