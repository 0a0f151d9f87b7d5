"""Hypothesis strategies for meshes, shardings, shapes, exact data and whole cases."""

import math
from collections.abc import Sequence

from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument

from shardcheck_generators import basics, topics
from shardcheck_generators.choices import Choices, strategy
from shardcheck_generators.target import Target
from shardcheck_oracles.case import Case
from shardcheck_oracles.mesh import AxisKind, Mesh, Sharding
from shardcheck_oracles.scope import MAX_DEVICES, SUITES
from shardcheck_oracles.tensor import DTYPES, Array, DType, Ints, TensorType

__all__ = ["arrays", "cases", "dtypes", "meshes", "shapes", "shardings"]


def _check(condition: object, message: str) -> None:
    if not condition:
        raise InvalidArgument(message)


def _target(max_devices: int) -> Target:
    _check(1 <= max_devices <= MAX_DEVICES, f"max_devices={max_devices} is not 1 to {MAX_DEVICES}")
    return Target(max_devices)


def meshes(
    *, max_devices: int = 8, kinds: Sequence[AxisKind] = ("auto",)
) -> st.SearchStrategy[Mesh]:
    """Meshes of 1 to 4 axes, on any subset of the devices, in any order."""
    target = _target(max_devices)
    _check(
        kinds and set(kinds) <= {"auto", "explicit", "manual"}, f"kinds={kinds} are not axis types"
    )
    return strategy(lambda choose: basics.mesh(choose, target, kinds))


def shapes(mesh: Mesh, *, min_rank: int = 0, max_rank: int = 5) -> st.SearchStrategy[Ints]:
    """Shapes that some sharding on the mesh divides, now and then empty or around a tile's size."""
    _check(0 <= min_rank <= max_rank <= 5, "ranks must be in order, and from 0 to 5")

    def build(choose: Choices) -> Ints:
        rank = basics.rank(choose, least=min_rank, most=max_rank)
        return basics.shape(choose, basics.sharding(choose, rank, mesh.names).counts(mesh))

    return strategy(build)


def shardings(
    mesh: Mesh, shape: Sequence[int], *, uneven: bool = False
) -> st.SearchStrategy[Sharding]:
    """Shardings that divide the shape, or with `uneven`, any."""
    loose = mesh.names if uneven else ()
    return strategy(
        lambda c: basics.fitting_sharding(c, tuple(shape), mesh, mesh.names, uneven=loose)
    )


def dtypes() -> st.SearchStrategy[DType]:
    """Names as XLA spells them: `f32`, `s8`, `bf16`."""
    return st.sampled_from(DTYPES)


def arrays(
    shape: Sequence[int], dtype: DType = "f32", *, terms: int = 1
) -> st.SearchStrategy[Array]:
    """Arrays of mostly distinct integers, of which any `terms` add up exactly in any order."""
    _check(dtype in DTYPES, f"dtype={dtype!r} is not one of {DTYPES}")
    type_ = TensorType(dtype, tuple(shape))
    _check(1 <= terms <= type_.traits.capacity, f"{dtype} cannot hold a sum of {terms} terms")
    bound = math.floor(min(type_.traits.capacity, 2**60) / terms)
    return strategy(lambda choose: basics.data(basics.seed(choose), dtype, bound).array(type_))


def cases(*, suites: Sequence[str] = SUITES, max_devices: int = 8) -> st.SearchStrategy[Case]:
    """The cases that `shardcheck run` draws."""
    _check(suites and set(suites) <= set(SUITES), f"suites={suites} are not among {SUITES}")
    target, chosen = _target(max_devices), topics.in_suites(suites)
    shares = topics.shares(chosen)
    return strategy(lambda choose: choose.weighted(chosen, shares).case(choose, target))
