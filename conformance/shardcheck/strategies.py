"""Hypothesis strategies: for JAX's meshes, shardings and arrays, and for the harness's own."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument

from shardcheck_generators import basics, topics
from shardcheck_generators.choices import Choices, strategy
from shardcheck_generators.target import Target
from shardcheck_oracles.case import Case
from shardcheck_oracles.mesh import Axis, AxisKind, Mesh, Sharding
from shardcheck_oracles.scope import MAX_DEVICES, SUITES
from shardcheck_oracles.tensor import DTYPES, NAMES, NUMPY, Array, DType, Ints, TensorType

__all__ = [
    "arrays", "cases", "dtypes", "jax_meshes", "meshes", "named_shardings", "placed_arrays",
    "shapes", "shardings",
]  # fmt: skip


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
        least = min_rank if choose.chance(1 / 16) else max(min_rank, min(1, max_rank))
        rank = basics.rank(choose, least=least, most=max_rank)
        split = _splitting(choose, (mesh.size,) * rank, mesh, uneven=False)
        return basics.shape(choose, split.counts(mesh))

    return strategy(build)


def _splitting(choose: Choices, shape: Ints, mesh: Mesh, *, uneven: bool) -> Sharding:
    """Most draws split something, where anything can be. It shrinks to one split."""
    splits = [
        Sharding.replicated(len(shape)).with_dim(dim, [axis.name])
        for axis in mesh.axes
        for dim, size in enumerate(shape)
        if axis.size > 1 and (uneven or size % axis.size == 0)
    ]
    if not splits:
        return Sharding.replicated(len(shape))
    # The shortest draw is then as long on every mesh, so that it never keeps a mesh from shrinking.
    single = splits[choose.below(256) % len(splits)]
    if not choose.chance(3 / 4):
        return single
    loose = mesh.names if uneven else ()
    drawn = basics.fitting_sharding(choose, shape, mesh, mesh.names, uneven=loose)
    return drawn if mesh.extent(drawn.splitting) > 1 or choose.chance(1 / 3) else single


def shardings(
    mesh: Mesh, shape: Sequence[int], *, uneven: bool = False
) -> st.SearchStrategy[Sharding]:
    """Shardings that divide the shape, or with `uneven`, any."""
    return strategy(lambda choose: _splitting(choose, tuple(shape), mesh, uneven=uneven))


def dtypes() -> st.SearchStrategy[DType]:
    """Names as XLA spells them: `f32`, `s8`, `bf16`."""
    return st.sampled_from(DTYPES)


def _named(dtype: Any) -> DType:
    """Takes XLA's names, and NumPy's or JAX's types. So `f16` and `u8` count bits, not bytes."""
    name = next((each for each in DTYPES if isinstance(dtype, str) and each == dtype), None)
    with contextlib.suppress(TypeError):
        name = name or NAMES.get(np.dtype(dtype))
    _check(name, f"dtype={dtype!r} is not one of {DTYPES}, or NumPy's type for one")
    assert name
    return name


def arrays(shape: Sequence[int], dtype: Any = "f32", *, terms: int = 1) -> st.SearchStrategy[Array]:
    """Arrays of mostly distinct integers, of which any `terms` add up exactly in any order."""
    dtype = _named(dtype)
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


def jax_meshes(
    axis_names: Sequence[str] = ("x", "y"),
    *,
    devices: Sequence[Any] | None = None,
    shape: Sequence[int] | None = None,
    explicit: bool = False,
) -> st.SearchStrategy[Any]:
    """`jax.sharding.Mesh`es of two devices or more, out of `devices` or else all of JAX's.

    With the `shape` of an array, each of them can split it, if any mesh can.
    """
    from shardcheck.child import placing

    names = (axis_names,) if isinstance(axis_names, str) else tuple(axis_names)
    _check(names and len(set(names)) == len(names), f"axis_names={names} must be distinct")
    found = placing.all_devices() if devices is None else list(devices)
    _check(
        len(found) > 1,
        "a mesh needs two devices; on CPU, set JAX_NUM_CPU_DEVICES=8 before JAX starts",
    )
    listed: list[Ints] = [()]
    for _ in names:
        listed = [(*s, n) for s in listed for n in range(1, len(found) // math.prod(s) + 1)]
    several = sorted((sizes for sizes in listed if math.prod(sizes) > 1), key=math.prod)
    fitting = [
        s for s in several if any(n > 1 and size % n == 0 for n in s for size in shape or ())
    ]

    def build(sizes: Ints, order: Sequence[Any]) -> Any:
        return placing.jax_mesh(dict(zip(names, sizes, strict=True)), order, explicit=explicit)

    return st.builds(
        build, st.sampled_from(fitting or several), st.just(found) | st.permutations(found)
    )


def named_shardings(mesh: Any, shape: Sequence[int]) -> st.SearchStrategy[Any]:
    """`NamedSharding`s on a JAX mesh that divide the shape."""
    from shardcheck.child import placing

    own = Mesh.over(Axis(*pair) for pair in mesh.shape.items())
    return shardings(own, shape).map(lambda each: placing.named_sharding(mesh, each))


def placed_arrays(
    shape: Sequence[int], dtype: Any = "f32", *, mesh: Any = None, terms: int = 1
) -> st.SearchStrategy[Any]:
    """`arrays`, as `jax.Array`s with one of `named_shardings`, on `mesh` or one of `jax_meshes`."""
    from shardcheck.child import placing

    _check(placing.keeps(NUMPY[_named(dtype)]), f"dtype={dtype!r} needs jax_enable_x64")
    on = jax_meshes(shape=shape) if mesh is None else st.just(mesh)
    layouts = on.flatmap(lambda each: named_shardings(each, shape))
    return st.builds(placing.placed, arrays(shape, dtype, terms=terms), layouts)
