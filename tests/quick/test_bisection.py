import math

from hypothesis import given
from hypothesis import strategies as st

from shardcheck.hunt.bisection import Bisection, fewest

PACKS = st.integers(1, 40).flatmap(
    lambda size: st.tuples(
        st.just(list(range(size))), st.sets(st.integers(0, size - 1), max_size=4)
    )
)


def bisected(pack, bad, suspects, *, may_infer):
    screens, blamed = [], []

    def screen(some):
        screens.append(some)
        return min(bad.intersection(some), default=None)

    Bisection(screen, suspects, lambda item, _: blamed.append(item), may_infer=may_infer).holds(
        pack
    )
    cleared = [item for some in screens if bad.isdisjoint(some) for item in some]
    return screens, cleared, blamed


@given(PACKS, st.booleans())
def test_each_item_is_cleared_or_blamed_once(drawn, may_infer):
    pack, bad = drawn
    _, cleared, blamed = bisected(pack, bad, lambda *_: [], may_infer=may_infer)
    assert (sorted(cleared + blamed), set(blamed)) == (pack, bad)


@given(PACKS, st.booleans())
def test_a_wrong_hint_loses_no_item_and_no_culprit(drawn, may_infer):
    pack, bad = drawn
    _, cleared, blamed = bisected(pack, bad, lambda some, _: some[:1], may_infer=may_infer)
    assert sorted(cleared + blamed) == pack
    assert set(blamed) >= bad


def test_one_culprit_costs_a_logarithm_and_a_named_one_two_screens():
    pack = list(range(64))
    for culprit in pack:
        blind, _, _ = bisected(pack, {culprit}, lambda *_: [], may_infer=True)
        named, _, _ = bisected(pack, {culprit}, lambda _, item: [item], may_infer=True)
        assert len(blind) <= 1 + 2 * math.log2(len(pack))
        assert len(named) == 2


@given(PACKS)
def test_fewest_finds_the_items_that_fail_only_together(drawn):
    pack, together = drawn
    together = together or {0}
    assert set(fewest(pack, together.issubset)) == together
