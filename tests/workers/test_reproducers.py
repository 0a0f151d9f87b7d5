"""The catalogue tells the truth about this JAX. `tox` runs this on an older one too."""

import pytest

from shardcheck.backends.backend import DEVICES_FOR_REPRODUCERS, Backend
from shardcheck.platforms.options import BackendOptions
from shardcheck.triage.catalogue import entries
from shardcheck.triage.excuses import Excuses
from support import session_in

ON_CPU = {name: entry for name, entry in entries.ENTRIES.items() if "cpu" in entry.compilers}


@pytest.fixture(scope="module")
def cpu():
    with Backend(BackendOptions("cpu", devices=DEVICES_FOR_REPRODUCERS)) as started:
        yield started


@pytest.mark.parametrize("name", ON_CPU)
def test_a_reproducer_fails_as_recorded_in_just_its_versions(name, cpu, tmp_path):
    entry, case = ON_CPU[name], entries.reproducer(ON_CPU[name])
    is_expected = entry.was_seen_in(cpu.environment.jax)
    if entry.erratic and is_expected:
        pytest.skip("what a stray read or write does is down to chance")
    session = session_in(tmp_path, cpu)
    standing = session.ledger.standings.of(entry, cpu.first)
    if standing == "not run":
        pytest.skip("this JAX refuses the reproducer")
    if is_expected:
        bench = session.investigation(cpu.first).bench
        assert Excuses(bench, session.ledger.standings).met_by(case, [entry])
    if standing != "absent":
        # Entries overlap, and once a fault is fixed its reproducer may get as far as another.
        known = {each.known for each in session.check(cpu.first, case)[1]}
        assert known
        assert None not in known
        assert is_expected or name not in known
