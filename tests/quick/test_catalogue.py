"""The catalogue is whole, as data."""

import pytest

from shardcheck.platforms.refusals import LISTED
from shardcheck.triage.catalogue import conditions, cures, entries, matching, steps
from shardcheck.triage.catalogue.sites import sites
from shardcheck.triage.shrinking.shrink import is_valid
from shardcheck_oracles import ops
from shardcheck_oracles.coverage import nameable_ops


@pytest.mark.parametrize("name", entries.ENTRIES)
def test_an_entry_fits_its_reproducer_and_has_what_an_excuse_needs(name):
    entry = entries.ENTRIES[name]
    case, record = entries.reproducer(entry), entries.record(entry)
    culprits = matching.culprits(entry, sites(case))
    assert culprits
    assert entry.cause == name or entry.cause in entries.SHARED_CAUSES
    assert not entry.condition or callable(getattr(conditions, entry.condition))
    assert all(is_valid(each) and each != case for each in cures.cured(case, entry, culprits))
    assert record.near_misses or entry.erratic
    assert entry.cures or not entry.gives_wrong_values
    assert entry.check or entry.gives_wrong_values or "cpu" in entry.compilers


def test_no_other_call_stands_for_a_function_that_an_entry_names():
    entry = entries.ENTRIES["binomial-loses-its-mesh"]
    other = entries.reproducer(entries.ENTRIES["lexsort-on-explicit-axes"])
    assert not matching.culprits(entry, sites(other), widely=True)


def test_every_listed_refusal_names_what_there_is():
    for listed in LISTED.values():
        assert all(hasattr(ops, name) or name in nameable_ops() for name in listed.ops)
        assert all(hasattr(steps, name) for name in listed.step)
