"""Calls of `jax.numpy` and `jax.nn`, with arguments that suit the value."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from shardcheck_generators import basics
from shardcheck_generators.builder import Builder, Node
from shardcheck_generators.steps.recipe import Draw, Recipe, new_size
from shardcheck_oracles import ops
from shardcheck_oracles.data import Scattered, Stored
from shardcheck_oracles.library import FUNCTIONS, elements, networks
from shardcheck_oracles.tensor import Ints, Kind, TensorType

Keyword = bool | int | str | Ints
_MOST_ELEMENTS, _MOST_RANK, _LARGEST_CONSTANT = 600, 4, 64
_TAME = 6
"""A bound on the inputs under which no exponential overflows, and sums of products are exact."""


def called(b: Builder, function: str, *operands: Node, **keywords: Keyword) -> list[Node]:
    kind = FUNCTIONS[function].kind
    op = ops.Library(function, tuple(keywords.items()))
    # On explicit axes, many functions refuse split operands unless they get an `out_sharding`.
    first, *others = op.infer(*(each.type for each in operands))
    is_annotated = b.explicit and not others and b.choose.chance(0.4)
    sharding = b.even_sharding(first.shape) if is_annotated else True
    results = b.add_many(op, *operands, sharding=sharding)
    if kind == "moves":
        return results
    b.draft.specials, b.draft.bound = False, min(b.draft.bound, _TAME)
    if kind == "polynomial":
        lhs, rhs = operands[0], operands[-1]
        return [b.multiplied(each, lhs, rhs, lhs.type.size) for each in results]
    return results if kind == "exact" else list(map(b.rounded, results))


def _axis(b: Builder, x: Node, added: int = 0) -> int:
    """Counted from either end."""
    return b.choose.integer(-x.rank - added, x.rank + added - 1)


def _indices(b: Builder, shape: Ints, size: int) -> Node:
    return b.ranged(TensorType("s32", shape), -size * b.choose.chance(0.3), size - 1)


def given(b: Builder, values: list[int]) -> Node:
    return b.fresh(TensorType("s32", (len(values),)), Stored.of(np.array(values, np.int32)))


def _constant(b: Builder, type_: TensorType) -> Node:
    """A NumPy array that the function closes over. It is on no mesh, and varies along no axis."""
    data = Stored.of(Scattered(basics.seed(b.choose), -2, 2).array(type_))
    return replace(b.add(ops.Constant(type_, data), sharding=False), scale=2, degree=0)


def second_operand(b: Builder, type_: TensorType) -> Node:
    if type_.size <= _LARGEST_CONSTANT and b.choose.chance(0.15):
        return _constant(b, type_)
    return b.operand(type_)


def _another(b: Builder, type_: TensorType) -> Node:
    return b.fresh(type_) if b.linear else second_operand(b, type_)


def _span(b: Builder, size: int) -> Ints:
    """Start, stop and step, as Python takes them."""
    first = b.choose.below(size)
    step, count = b.choose.pick((1, -1, 2, -2, 3)), b.choose.integer(1, size)
    stop = first + step * count
    return first - size * b.choose.chance(0.3), stop if stop >= 0 else -size - 1, step


def rearrange(b: Builder, x: Node) -> list[Node]:
    choose, axis = b.choose, _axis(b, x)
    size = x.shape[axis]
    options: dict[str, Callable[[], dict[str, Keyword]]] = {
        "jnp.flip": lambda: {"axis": axis},
        "jnp.expand_dims": lambda: {"axis": _axis(b, x, 1)},
        "jnp.ravel": dict,
        "jnp.roll": lambda: {"shift": choose.integer(-size - 1, size + 1), "axis": axis},
        "jnp.repeat": lambda: {"repeats": choose.integer(1, 3), "axis": axis},
        "jnp.tile": lambda: {"reps": tuple(choose.integer(1, 2) for _ in x.shape)},
        "jnp.pad": lambda: {
            "pad_width": (choose.below(3), choose.below(3)),
            "mode": choose.pick(("constant", "edge", "reflect", "symmetric", "wrap")),
        },
        "jnp.moveaxis": lambda: {"source": axis, "destination": _axis(b, x)},
        "jnp.array_split": lambda: {
            "indices_or_sections": choose.integer(1, min(size, 3)),
            "axis": axis,
        },
        "jnp.broadcast_to": lambda: {"shape": (new_size(b, 1, 4), *x.shape)},
        "jnp.fft.fftshift": lambda: {"axes": axis},
        "jnp.reshape": dict,
        "jnp.atleast_3d": dict,
        "jnp.zeros_like": dict,
        "jnp.resize": lambda: {"new_shape": (new_size(b, 1, 4), new_size(b, 1, 8))},
        "jnp.vectorize": dict,
        "jnp.apply_along_axis": lambda: {"axis": axis},
        "lax.map": lambda: {"batch_size": choose.below(x.shape[0] + 1)},
        "lax.fori_loop": dict,
        "x[None, ..., i]": lambda: {"i": choose.integer(-x.shape[-1], x.shape[-1] - 1)},
        "x[a:b:c]": lambda: {"axis": axis % x.rank, "span": _span(b, size)},
    }
    if size == 1:
        options["jnp.squeeze"] = lambda: {"axis": axis}
    else:
        options["jnp.delete"] = lambda: {"obj": choose.below(size), "axis": axis}
    if size <= _MOST_RANK:
        options["jnp.unstack"] = lambda: {"axis": axis}
    if x.rank == 2 or x.shape == (min(size, 16),):
        options["jnp.diag"] = dict
    if x.type.size <= 16:
        options["jnp.diagflat"] = dict
    if x.rank == 2 and x.exact:
        options["jax.scipy.linalg.block_diag"] = dict
    if x.type.dtype == "f32":
        options["jax.image.resize"] = lambda: {"axis": axis}
    name = choose.pick(list(options))
    return called(b, name, x, **options[name]())


def of_matrices(b: Builder, x: Node) -> list[Node]:
    choose = b.choose
    first, second = choose.shuffled(range(x.rank))[:2]
    name = choose.pick(("tril", "triu", "fliplr", "rot90", "diagonal", "trace", "matrix_transpose"))
    offset = choose.integer(1 - x.shape[first], x.shape[second] - 1)
    diagonal: dict[str, Keyword] = {"offset": offset, "axis1": first, "axis2": second}
    keywords: dict[str, dict[str, Keyword]] = {
        "fliplr": {},
        "matrix_transpose": {},
        "rot90": {"k": choose.integer(1, 3), "axes": (first, second)},
        "diagonal": diagonal,
        "trace": diagonal,
    }
    return called(b, f"jnp.{name}", x, **keywords.get(name, {"k": choose.integer(-1, 1)}))


def _broadcastable(b: Builder, x: Node) -> Node:
    kept = x.shape[b.choose.below(x.rank + 1) :]
    return second_operand(b, x.type.shaped(1 if b.choose.chance(0.3) else size for size in kept))


def join(b: Builder, x: Node) -> list[Node]:
    choose = b.choose
    names = ["stack", "concatenate", "append", "hstack", "vstack", "dstack", "insert"]
    names += ["where", "where", "select", "add"]
    name = choose.pick([*names, "meshgrid"] if x.rank == 1 and x.type.size <= 32 else names)
    if name in ("stack", "concatenate", "append"):
        axis = _axis(b, x, name == "stack")
        return called(b, f"jnp.{name}", x, second_operand(b, x.type), axis=axis)
    if name == "insert":
        axis = choose.below(x.rank)
        row = second_operand(b, x.type.resized(axis, 1))
        return called(b, "jnp.insert", x, row, obj=choose.below(x.shape[axis]), axis=axis)
    if name.endswith(("stack", "meshgrid")):
        return called(b, f"jnp.{name}", x, second_operand(b, x.type))
    mask = [] if name == "add" else [b.fresh(x.type.typed("bool"))]
    return called(b, f"jnp.{name}", x, _broadcastable(b, x), *mask)


def index(b: Builder, x: Node) -> list[Node]:
    choose, axis = b.choose, b.choose.below(x.rank)
    size, count = x.shape[axis], new_size(b, 1, 8)
    name = choose.pick(("jnp.take", "x[i]", "jnp.take_along_axis", "x[i, j]")[: 3 + (x.rank > 1)])
    if name == "x[i, j]":
        return called(b, name, x, *(_indices(b, (count,), n) for n in x.shape[:2]))
    shape = choose.pick(((count,), (count, new_size(b, 1, 4)), ()))
    if name == "jnp.take_along_axis":
        shape = x.type.resized(axis, count).shape
    return called(b, name, x, _indices(b, shape, size), axis=axis)


def update(b: Builder, x: Node) -> list[Node]:
    choose, axis = b.choose, b.choose.below(x.rank)
    size = x.shape[axis]
    names = ["x.at[a:b:c].set", "x.at[i].set", "x.at[i].add"]
    names += ["jax.ops.segment_sum", "jnp.put_along_axis"]
    name = choose.pick(names if b.linear else [*names, "x.at[i].max"])
    if name == "jnp.put_along_axis":
        row = x.type.resized(axis, 1)
        return called(b, name, x, second_operand(b, row), _indices(b, row.shape, size), axis=axis)
    if name == "jax.ops.segment_sum":
        count = new_size(b, 1, 8)
        segments = b.ranged(TensorType("s32", x.shape[:1]), 0, count - 1)
        return called(b, name, x, segments, num_segments=count)
    if name == "x.at[a:b:c].set":
        span = _span(b, size)
        new = second_operand(b, x.type.resized(axis, len(range(size)[slice(*span)])))
        return called(b, name, x, new, axis=axis, span=span)
    if name == "x.at[i].set":
        places = given(b, list(choose.some(range(size))))
    else:
        places = _indices(b, (new_size(b, 1, 8),), size)
    return called(
        b, name, x, second_operand(b, x.type.resized(axis, places.shape[0])), places, axis=axis
    )


def _along_an_axis(*names: str) -> Draw:
    def along_an_axis(b: Builder, x: Node) -> list[Node]:
        name, axis = b.choose.pick(names), _axis(b, x)
        wanted = FUNCTIONS[name].keywords.split()
        # These need two elements, or an even number of them.
        if name in ("jnp.diff", "jnp.gradient", "jax.nn.glu") and x.shape[axis] % 2:
            x = b.add(ops.Concatenate(axis % x.rank), x, second_operand(b, x.type), sharding=False)
        axis = axis % x.rank if name.startswith("lax") else axis
        offered = {"axis": axis, "keepdims": b.choose.chance(0.3), "stable": True}
        return called(b, name, x, **{key: offered[key] for key in wanted})

    return along_an_axis


def product(b: Builder, x: Node) -> list[Node]:
    choose, width = b.choose, new_size(b, 1, 4)
    names = ["matmul", "einsum", "einsum", "tensordot", "vdot", "dot", "inner", "vecdot"]
    names += ["cross"] * 4 * (x.shape[-1] == 3)
    names += ["outer", "kron"] * (x.type.size <= 32)
    name = choose.pick(
        names + ["convolve", "correlate"] * 2 * (x.rank == 1 and x.type.traits.rounds)
    )
    keywords: dict[str, Keyword] = {}
    shape: Ints = (*x.shape[:-2], x.shape[-1], width)
    if name == "einsum":
        own = "abcd"[: x.rank]
        sizes = dict(zip(own, x.shape, strict=True), z=width)
        other = "".join(choose.shuffled([*choose.some(own), "z"]))
        kept = "".join(choose.shuffled(choose.subset(sizes, 0.6)))
        shape, keywords = (
            tuple(map(sizes.__getitem__, other)),
            {"subscripts": f"{own},{other}->{kept}"},
        )
    elif name == "tensordot":
        count = choose.integer(1, x.rank)
        shape, keywords = (*x.shape[-count:], width), {"axes": count}
    elif name in ("convolve", "correlate"):
        shape = (min(width, x.shape[0]),)
        keywords = {"mode": choose.pick(("full", "same", "valid"))}
    elif name in ("dot", "inner"):
        shape = (x.shape[-1], width) if name == "dot" else (width, x.shape[-1])
    elif name != "matmul":
        shape = x.shape if name in ("vdot", "vecdot", "cross") else (width,)
    return called(b, f"jnp.{name}", x, _another(b, x.type.shaped(shape)), **keywords)


def ragged_dot(b: Builder, x: Node) -> list[Node]:
    rows = b.add(ops.Reshape((x.type.size // x.shape[-1], x.shape[-1])), x) if x.rank != 2 else x
    groups = new_size(b, 1, 4)
    ends = sorted(b.choose.integer(0, rows.shape[0]) for _ in range(groups))
    experts = _another(b, x.type.shaped((groups, x.shape[-1], new_size(b, 1, 4))))
    return called(b, "lax.ragged_dot", rows, experts, given(b, np.diff([0, *ends]).tolist()))


def activation(b: Builder, x: Node) -> list[Node]:
    return called(b, f"jax.nn.{b.choose.pick(list(networks.ACTIVATIONS))}", x)


def of_elements(b: Builder, x: Node) -> list[Node]:
    names = [*elements.GENTLE, "jnp.logaddexp"]
    name = b.choose.pick([*names, *elements.STEEP, *elements.OF_TWO] if x.exact else names)
    others = [_broadcastable(b, x)] if name in elements.OF_TWO else []
    return called(b, name, x, *others)


def stepwise(b: Builder, x: Node) -> list[Node]:
    return called(b, b.choose.pick(list(elements.STEPWISE)), x)


def masked_softmax(b: Builder, x: Node) -> list[Node]:
    return called(b, "masked softmax", x, b.fresh(x.type.typed("bool")), axis=_axis(b, x))


def attention(b: Builder, x: Node) -> list[Node]:
    shape = (*[1] * (4 - x.rank), *x.shape)
    queries = b.add(ops.Reshape((shape[1], shape[2], shape[0], shape[3])), x)
    others = (second_operand(b, queries.type) for _ in "kv")
    name = "jax.nn.dot_product_attention"
    return called(b, name, queries, *others, is_causal=b.choose.chance(0.5))


def search(b: Builder, x: Node) -> list[Node]:
    choose, count = b.choose, new_size(b, 1, 8)
    names = ("isin", "searchsorted", "flatnonzero", "unique", "bincount", "one_hot")
    name = choose.pick((*names, "argwhere", "histogram", "lexsort"))
    if name == "histogram":
        return called(b, "jnp.histogram", x)
    if name == "lexsort":
        return called(b, "jnp.lexsort", x, second_operand(b, x.type))
    if name == "one_hot":
        labels = b.ranged(x.type.typed("s32"), 0, count)
        return called(b, "jax.nn.one_hot", labels, num_classes=count, axis=_axis(b, x, 1))
    if name == "bincount":
        counted = b.ranged(TensorType("s32", (x.type.size,)), 0, count)
        return called(b, "jnp.bincount", counted, length=count)
    if name in ("flatnonzero", "unique", "argwhere"):
        return called(b, f"jnp.{name}", x, size=count)
    few = second_operand(b, x.type.shaped((count,)))
    if name == "isin":
        return called(b, "jnp.isin", x, few)
    return called(b, "jnp.searchsorted", few, x, side=choose.pick(("left", "right")))


def callback(b: Builder, x: Node) -> Node:
    result = b.add(ops.Callback(b.choose.chance(0.3) and not b.depth), x)
    return replace(result, varying=frozenset(b.mesh.named("manual")))


def debug_callback(b: Builder, x: Node) -> list[Node]:
    return called(b, "jax.debug.callback", x)


def suits(b: Builder, x: Node) -> bool:
    """JAX and NumPy promote other types in different ways."""
    is_small = x.type.size <= _MOST_ELEMENTS and x.rank <= _MOST_RANK
    return is_small and x.type.dtype in ("f32", "s32")


def runs_python(b: Builder, x: Node) -> bool:
    is_partly_manual = b.mesh.named("manual") and len(b.mesh.named("manual")) < len(b.mesh.axes)
    return suits(b, x) and b.draft.target.runs_code and not is_partly_manual


_NUMBERS: tuple[Kind, ...] = ("float", "signed")
_SUMS = _along_an_axis("jnp.sum", "jnp.nansum", "jnp.cumsum", "jnp.diff", "lax.associative_scan")
_GENTLE = _along_an_axis(
    "jnp.max", "jnp.min", "jnp.sort", "jnp.mean", "jnp.gradient",
    "jnp.nanmax", "jnp.nanmean", "jnp.average",
    "jax.nn.softmax", "jax.nn.log_softmax", "jax.nn.logsumexp", "lax.cumlogsumexp",
)  # fmt: skip
_STEEP = _along_an_axis(
    "jnp.var", "jnp.ptp", "jax.nn.glu", "jnp.prod", "jnp.cumprod", "jnp.trapezoid",
    "jnp.fft.rfft", "jnp.fft.ifft",
)  # fmt: skip
# JAX's derivative of a root of zero is NaN, and a median has ties that a difference cannot see.
_SINGULAR = _along_an_axis("jnp.std", "jnp.linalg.norm", "jnp.median", "jnp.quantile")
_COUNTS = _along_an_axis(
    "jnp.argmax", "jnp.argmin", "jnp.argsort", "jnp.count_nonzero", "jnp.any", "jnp.all",
    "jnp.nanargmin", "jnp.packbits",
)  # fmt: skip
COUNTS = Recipe(_COUNTS, 1.2, _NUMBERS, 1, when=suits)
SEARCH = Recipe(search, 1.2, _NUMBERS, 1, when=suits)
RECIPES = (
    Recipe(rearrange, 5, _NUMBERS, 1, linear=True, continuous=True, when=suits),
    Recipe(of_matrices, 1.5, _NUMBERS, 2, linear=True, when=suits),
    Recipe(join, 2, _NUMBERS, 1, linear=True, when=suits),
    Recipe(index, 2.5, _NUMBERS, 1, linear=True, continuous=True, when=suits),
    Recipe(update, 2.5, _NUMBERS, 1, linear=True, when=suits),
    Recipe(_SUMS, 1.5, _NUMBERS, 1, linear=True, when=suits),
    Recipe(_GENTLE, 2.5, ("float",), 1, continuous=True, when=suits, bends=True),
    Recipe(_STEEP, 1.5, ("float",), 1, when=suits, bends=True),
    Recipe(_SINGULAR, 0.8, ("float",), 1, when=suits),
    COUNTS,
    Recipe(product, 2.5, _NUMBERS, 1, linear=True, when=suits),
    Recipe(ragged_dot, 0.8, ("float",), 1, linear=True, when=suits),
    Recipe(activation, 1.2, ("float",), continuous=True, when=suits, bends=True),
    Recipe(of_elements, 2.5, ("float",), continuous=True, when=suits, bends=True),
    Recipe(stepwise, 0.6, _NUMBERS, when=suits),
    Recipe(masked_softmax, 0.2, ("float",), 1, continuous=True, when=suits, bends=True),
    Recipe(attention, 0.4, ("float",), 1, when=suits, bends=True),
    SEARCH,
)
CALLBACKS = (
    Recipe(callback, 1, _NUMBERS, 1, continuous=True, when=runs_python),
    Recipe(debug_callback, 0.5, _NUMBERS, 1, linear=True, continuous=True, when=runs_python),
)
