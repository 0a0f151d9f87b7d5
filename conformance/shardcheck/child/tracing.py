"""Lowers a user's function in the user's own process. Nothing is compiled or run here."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util
from jax.sharding import AbstractMesh, AxisType, NamedSharding

from shardcheck.child import compat
from shardcheck_oracles.slopes import cotangent_weights
from shardcheck_oracles.tensor import Array, require

# Where the function is a bare shard_map, its place is then the user's call and not ours.
source_info_util.register_exclusion(str(Path(__file__).parents[1] / "child"))
source_info_util.register_exclusion(str(Path(__file__).parents[1] / "api"))

_HARMLESS_STOPS = ("jax/_src/nn/", "jax/_src/ops/special.py", "jax/_src/scipy/special.py")
"""JAX's own softmax and logsumexp stop the gradient of a shift, which changes nothing."""


class Traced(NamedTuple):
    text: str
    outputs: list[str]
    """The names of the arrays that it gives."""
    stops_gradients: bool
    outline: Any
    """The result's tree, with True for each array and False for anything else."""


def _is_array(leaf: Any) -> bool:
    kinds = (jax.Array, jax.ShapeDtypeStruct, np.ndarray, np.generic, int, float, complex)
    return isinstance(leaf, kinds)


def _is_float(leaf: Any) -> bool:
    return bool(jnp.issubdtype(jax.typeof(leaf).dtype, jnp.floating))


def _content(leaf: Any) -> Array | None:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return None
    dtype = jax.typeof(leaf).dtype
    is_key = jnp.issubdtype(dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(leaf)) if is_key else np.asarray(leaf, dtype)


def _stops_gradients(jaxpr: Any) -> bool:
    for equation in jaxpr.eqns:
        if equation.primitive.name == "stop_gradient":
            frames = getattr(equation.source_info.traceback, "frames", ())
            if not any(path in frame.file_name for frame in frames for path in _HARMLESS_STOPS):
                return True
    return any(map(_stops_gradients, compat.inner_jaxprs(jaxpr)))


def _text(traced: Any) -> str:
    """A platform without libraries of its own gets an LU factorization as plain instructions."""
    for platform in ("interpreter", "cpu"):
        with contextlib.suppress(NotImplementedError, ValueError):
            return str(traced.lower(lowering_platforms=(platform,)).as_text(debug_info=True))
    return str(traced.lower(lowering_platforms=("cuda",)).as_text(debug_info=True))


class Arguments:
    """A call's arguments, as `jax.jit` takes them. What is no array is static."""

    def __init__(self, args: Sequence[Any], static: Sequence[int] | int = ()) -> None:
        self._args, static = args, [static] if isinstance(static, int) else static
        places = {place % len(args) for place in static}
        self._static = {place: args[place] for place in places}
        traced = tuple(None if place in places else arg for place, arg in enumerate(args))
        listed, self._tree = jax.tree.flatten_with_path(traced)
        self._leaves = [leaf for _, leaf in listed]
        # Python numbers inside a module are its settings, such as a rate of dropout.
        self._places = [
            place
            for place, (path, leaf) in enumerate(listed)
            if _is_array(leaf) and not (type(leaf) in (bool, int, float) and _is_field(path))
        ]
        self._arrays = [self._leaves[place] for place in self._places]
        require(self._arrays, "the function needs an array among its arguments")
        self._axis_type: Any = None
        self.names = [f"args{jax.tree_util.keystr(listed[place][0])}" for place in self._places]
        own = [getattr(leaf, "sharding", None) for leaf in self._arrays]
        self.shardings = [
            s if isinstance(s, NamedSharding) and s.mesh.size > 1 else None for s in own
        ]
        self.contents = list(map(_content, self._arrays))
        self.floats = [place for place, leaf in enumerate(self._arrays) if _is_float(leaf)]
        self.dimensions = {size for leaf in self._arrays for size in jax.typeof(leaf).shape}

    def per_array(self, prefix: Any, is_leaf: Callable[[Any], bool]) -> list[Any]:
        """Spreads a prefix of the arguments over their arrays."""
        args = tuple(None if n in self._static else arg for n, arg in enumerate(self._args))
        if isinstance(prefix, list | tuple) and not is_leaf(prefix):
            given = iter(prefix)
            if len(prefix) == len(args) - len(self._static):
                prefix = [None if n in self._static else next(given) for n in range(len(args))]
            prefix = tuple(prefix)
        spread = spread_over(prefix, args, is_leaf)
        return [spread[place] for place in self._places]

    @staticmethod
    def mesh_in_context[T](convert: Callable[[Any], T]) -> T | None:
        mesh = jax.sharding.get_abstract_mesh()
        return convert(mesh) if mesh.size > 1 else None

    def _call(self, function: Callable[..., Any], arrays: Sequence[Any]) -> Any:
        leaves = list(self._leaves)
        for place, array in zip(self._places, arrays, strict=True):
            leaves[place] = array
        args = jax.tree.unflatten(self._tree, leaves)
        return function(*(self._static.get(place, arg) for place, arg in enumerate(args)))

    def _abstract(self, sharding_of: Callable[[NamedSharding], Any]) -> list[Any]:
        abstract = []
        for leaf in self._arrays:
            type_, own = jax.typeof(leaf), getattr(leaf, "sharding", None)
            sharding = sharding_of(own) if isinstance(own, NamedSharding) else None
            abstract.append(
                jax.ShapeDtypeStruct(
                    type_.shape, type_.dtype, sharding=sharding, weak_type=type_.weak_type
                )
            )
        return abstract

    def _traced(
        self, function: Callable[..., Any], abstract: Sequence[Any], gradient: bool
    ) -> Traced:
        found: dict[str, Any] = {}

        def flat(*arrays: Any) -> list[Any]:
            found["result"] = result = self._call(function, arrays)
            listed = [pair for pair in jax.tree.leaves_with_path(result) if _is_array(pair[1])]
            found["names"] = [f"result{jax.tree_util.keystr(path)}" for path, _ in listed]
            return [leaf for _, leaf in listed]

        def weighted_sum(*arrays: Any) -> Any:
            results = [jnp.asarray(x) for x in flat(*arrays) if _is_float(x)]
            if not (results and self.floats):
                raise ValueError("gradients need a floating-point argument and result")
            return sum(jnp.sum(x * cotangent_weights(x.shape, jnp)) for x in results)

        wanted = jax.grad(weighted_sum, self.floats) if gradient else flat
        with compat.embedding_constants(), compat.plain_locations():
            traced = jax.jit(wanted, keep_unused=True).trace(*abstract)
            text = _text(traced)
        names = [f"the gradient by {self.names[place]}" for place in self.floats]
        outline = jax.tree.map(_is_array, found["result"])
        stops = _stops_gradients(traced.jaxpr)
        return Traced(text, names if gradient else found["names"], stops, outline)

    def trace(self, function: Callable[..., Any], *, gradient: bool = False) -> Traced:
        """With their own shardings, under the mesh in context."""
        return self._traced(function, self._abstract(lambda own: own), gradient)

    def trace_unsharded(self, function: Callable[..., Any], *, gradient: bool = False) -> Traced:
        with compat.under_abstract_mesh(None):
            return self._traced(function, self._abstract(lambda own: None), gradient)

    def trace_on(
        self, function: Callable[..., Any], sizes: Mapping[str, int], *, gradient: bool = False
    ) -> Traced:
        """Under a mesh that needs no devices: on automatic axes, or else on explicit ones."""
        errors = []
        for kind in self._axis_types():
            kinds = (kind,) * len(sizes)
            mesh = AbstractMesh(tuple(sizes.values()), tuple(sizes), axis_types=kinds)

            def moved(own: NamedSharding, mesh: AbstractMesh = mesh) -> NamedSharding | None:
                has_axes = set(own.mesh.axis_names) <= set(sizes)
                return NamedSharding(mesh, own.spec) if has_axes else None

            try:
                with compat.under_abstract_mesh(mesh):
                    traced = self._traced(function, self._abstract(moved), gradient)
            except Exception as error:
                errors.append(error)
            else:
                self._axis_type = kind
                return traced
        raise errors[0]

    def _axis_types(self) -> Iterator[Any]:
        if self._axis_type:
            yield self._axis_type
            return
        own = [getattr(getattr(leaf, "sharding", None), "mesh", None) for leaf in self._arrays]
        meshes = [mesh for mesh in (*own, jax.sharding.get_abstract_mesh()) if mesh is not None]
        is_explicit = any(AxisType.Explicit in (mesh.axis_types or ()) for mesh in meshes)
        kinds = [AxisType.Auto, AxisType.Explicit]
        yield from reversed(kinds) if is_explicit else kinds


def _is_field(path: Sequence[Any]) -> bool:
    return isinstance(path[-1], jax.tree_util.GetAttrKey)


def spread_over(prefix: Any, tree: Any, is_leaf: Callable[[Any], bool]) -> list[Any]:
    """One entry of the prefix for each leaf of the tree."""
    spread: list[Any] = []

    def add(entry: Any, subtree: Any) -> None:
        spread.extend([entry] * len(jax.tree.leaves(subtree)))

    jax.tree.map(add, prefix, tree, is_leaf=is_leaf)
    return spread


def is_placement(entry: Any) -> bool:
    return entry is None or isinstance(entry, jax.sharding.PartitionSpec | NamedSharding)


def per_result(traced: Traced, prefix: Any, is_leaf: Callable[[Any], bool]) -> list[Any]:
    """Spreads a prefix of the result over its arrays."""
    if prefix is None:
        return [None] * len(traced.outputs)
    pairs = zip(
        spread_over(prefix, traced.outline, is_leaf), jax.tree.leaves(traced.outline), strict=True
    )
    return [entry for entry, is_array in pairs if is_array]


def devices_named(*trees: Any) -> int:
    """The size of the largest mesh among these arrays and shardings, or in context."""
    shardings = (getattr(leaf, "sharding", leaf) for leaf in jax.tree.leaves(trees))
    meshes = [each.mesh for each in shardings if isinstance(each, NamedSharding)]
    return int(max(mesh.size for mesh in (*meshes, jax.sharding.get_abstract_mesh())))
