import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument

from shardcheck import strategies
from shardcheck_oracles import layout
from shardcheck_oracles.data import Scattered
from shardcheck_oracles.mesh import SubAxis
from shardcheck_oracles.tensor import InvalidCaseError, TensorType, cut
from support import mesh, spec


def held(shape, sharding, on):
    whole = np.arange(np.prod(shape)).reshape(shape)
    return [cut(whole, window).tolist() for window in layout.windows(shape, sharding, on)]


def test_the_first_axis_of_a_dimension_is_major():
    assert held((6,), spec("xy"), mesh(x=2, y=3)) == [[0], [1], [2], [3], [4], [5]]
    assert held((6,), spec("yx"), mesh(x=2, y=3)) == [[0], [2], [4], [1], [3], [5]]


def test_sub_axes_are_factors_of_their_axis():
    assert held((2,), spec([SubAxis("x", 1, 2)]), mesh(x=4)) == [[0], [0], [1], [1]]
    assert held((2,), spec([SubAxis("x", 2, 2)]), mesh(x=4)) == [[0], [1], [0], [1]]


def test_groups_follow_the_order_of_the_axes():
    assert layout.groups(mesh(x=2, y=2, z=2), ("z", "x")) == ((0, 4, 1, 5), (2, 6, 3, 7))


@pytest.mark.parametrize(
    ("sharding", "cause"),
    [
        (spec("x", "x"), "twice"),
        (spec("q", ""), "'q' is not in the mesh"),
        (spec("x"), "not of rank 2"),
        (spec([SubAxis("x", 1, 3)], ""), "not a factor"),
        (spec("x", [SubAxis("x", 2, 2)]), "twice"),
    ],
)
def test_invalid_shardings_name_their_fault(sharding, cause):
    with pytest.raises(InvalidCaseError, match=cause):
        sharding.validate(2, mesh(x=4))


@given(st.data())
def test_every_element_is_held_equally_often(data):
    on = data.draw(strategies.meshes())
    shape = data.draw(strategies.shapes(on))
    sharding = data.draw(strategies.shardings(on, shape))
    copies = np.zeros(shape, int)
    for window in layout.windows(shape, sharding, on):
        copies[window] += 1
    assert (copies == on.size // on.extent(sharding.splitting)).all()


@given(strategies.arrays((16,), "bf16", terms=16))
def test_public_arrays_add_up_exactly_in_any_order(array):
    exact = array.astype(float).sum()
    assert float(np.cumsum(array)[-1]) == float(np.cumsum(array[::-1])[-1]) == exact


def test_strategies_validate_early():
    with pytest.raises(InvalidArgument, match="max_devices"):
        strategies.meshes(max_devices=0)


def test_stored_recipes_keep_their_values():
    # Stored cases depend on these very numbers.
    assert Scattered(7, -9, 9).array(TensorType("s32", (5,))).tolist() == [4, -2, 1, -8, 8]
    assert Scattered(7, 0, 10**9).array(TensorType("s32", (2,))).tolist() == [14436030, 511902357]
