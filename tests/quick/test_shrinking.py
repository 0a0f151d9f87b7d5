import pytest

from shardcheck.triage.shrinking import simplify
from shardcheck.triage.shrinking.cuts import Cuts
from shardcheck.triage.shrinking.shrink import is_valid
from shardcheck_oracles.rewrite import pruned
from support import generated


@pytest.mark.long
def test_edits_never_raise_and_mostly_give_valid_cases():
    edits = [*simplify.EDITS]
    for name in (
        "fewer_outputs",
        "endings",
        "beginnings",
        "unwrappings",
        "region_cuts",
        "bypasses",
    ):
        edits.append(lambda case, name=name: map(pruned, getattr(Cuts(case), name)()))
    cases = generated(16, ["programs", "transforms", "collectives", "training"], seed=5)
    cases += generated(16, ["placement"], seed=5)
    valid = [is_valid(each) for case in cases for edit in edits for each in edit(case)]
    assert sum(valid) > len(valid) / 2
