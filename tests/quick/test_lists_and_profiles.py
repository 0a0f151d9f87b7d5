import pytest

from samples import PROFILE, WAIVER, profile_of
from shardcheck.errors import UsageError
from shardcheck.qualification import mustpass
from shardcheck.triage.catalogue import entries
from shardcheck_oracles import coverage
from shardcheck_oracles.laws import LAWS


def test_the_list_covers_every_op_law_and_known_fault():
    listed = mustpass.load()
    # A released list never changes: a new one gets a new version.
    assert listed.sha256 == "ea988560411a3d3117d2613ae3dcfd3bde550236a68885853fa3c0c7715cba7e"
    ops = {use.op for case in listed.cases for use in coverage.uses(case)}
    newer_than_the_list = {"offload", "callback", "far_slice"}
    assert set(coverage.all_op_names()) - ops == newer_than_the_list
    for tier in mustpass.TIERS:
        laws = {case.law.name for case in listed.for_tier(tier) if case.law}
        assert laws >= {law.name for law in LAWS.values() if 2**law.parts <= tier}
    # The list holds the reproducers that there were when it was made, of which two have changed.
    reproducers = {entries.reproducer(fault).id for fault in entries.ENTRIES.values()}
    assert len(reproducers & {case.id for case in listed.cases}) == 87
    sizes = {
        case.inputs[0].type.nbytes // case.mesh.size
        for case in listed.cases
        if "sweep" in case.topic
    }
    assert min(sizes) <= 4 < 64 << 20 <= max(sizes)


@pytest.mark.parametrize(
    ("text", "key"),
    [
        (PROFILE.replace("devices", "devises"), "devises"),
        (PROFILE + 'dtypes = ["f33"]', "claims.dtypes"),
        (PROFILE + 'ops = ["dynamic_slise"]', "dynamic_slise"),
        (PROFILE + WAIVER.format(id="a", op="add").replace("https://bugs.example/1", ""), "bug"),
        (PROFILE + "ops = add\n", "line"),
    ],
)
def test_a_typo_in_a_profile_names_the_key(text, key, tmp_path):
    with pytest.raises(UsageError, match=key):
        profile_of(tmp_path, text)
