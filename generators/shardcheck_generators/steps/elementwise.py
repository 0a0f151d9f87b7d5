"""Arithmetic, comparisons and changes of type."""

from dataclasses import replace

from shardcheck_generators import basics
from shardcheck_generators.basics import NUMBERS
from shardcheck_generators.builder import Builder, Node
from shardcheck_generators.steps.recipe import INTEGERS, ORDERED, REAL, Recipe
from shardcheck_oracles import ops
from shardcheck_oracles.data import Scattered
from shardcheck_oracles.ops.elementwise import BinaryKind, Direction, UnaryKind
from shardcheck_oracles.tensor import EXOTIC_DTYPES, Kind, traits

_EXACT_UNARY: dict[Kind, tuple[UnaryKind, ...]] = {
    "float": (
        "negate", "abs", "sign", "is_finite",
        "floor", "ceil", "round_nearest_even", "round_nearest_afz",
    ),
    "signed": ("negate", "abs", "sign", "not", "popcnt", "count_leading_zeros"),
    "unsigned": ("not", "popcnt", "count_leading_zeros"),
    "complex": ("negate", "real", "imag"),
    "bool": ("not",),
}  # fmt: skip
_OF_ANY_NUMBER: tuple[UnaryKind, ...] = (
    "exponential", "exponential_minus_one", "tanh", "logistic", "erf", "sine", "cosine", "cbrt",
)  # fmt: skip
_OF_POSITIVES: tuple[UnaryKind, ...] = ("sqrt", "rsqrt", "log", "log_plus_one")
_DIRECTIONS: tuple[Direction, ...] = ("lt", "le", "gt", "ge", "eq", "ne")
_BITWISE: tuple[BinaryKind, ...] = ("and", "or", "xor")
_BY_SMALL_INTEGERS: tuple[BinaryKind, ...] = (
    "divide", "remainder", "shift_left", "shift_right_logical", "shift_right_arithmetic",
)  # fmt: skip


def _any_bits(node: Node) -> Node:
    """A value that may fill its type, so that no bound on the inputs keeps sums of it exact."""
    return replace(node, scale=node.type.traits.capacity, degree=0)


def unary(b: Builder, x: Node) -> Node:
    kind = "negate" if b.linear else b.choose.pick(_EXACT_UNARY[x.type.traits.kind])
    if b.nonlinear and x.type.traits.kind == "float":
        kind = "abs"
    if kind.startswith(("floor", "ceil", "round")):
        quarters = b.fresh(x.type, Scattered(basics.seed(b.choose), -4, 4, fraction_bits=2))
        x = b.summed(b.plus(x, quarters), 4)
    return b.add(ops.Unary(kind), x)


def function(b: Builder, x: Node) -> Node:
    kind = b.choose.pick(_OF_ANY_NUMBER + _OF_POSITIVES)
    b.draft.bound = min(b.draft.bound, 6)
    if kind in _OF_POSITIVES or (b.nonlinear and kind == "cbrt"):
        x = b.plus(b.add(ops.Unary("abs"), x), b.constant(x.type.dtype, 1, x.shape))
    return b.rounded(b.add(ops.Unary(kind), x))


def add(b: Builder, x: Node) -> Node:
    subtract = x.type.traits.kind != "unsigned" and b.choose.chance(0.3)
    return b.summed(b.add(ops.Binary("subtract" if subtract else "add"), x, b.operand(x.type)), 2)


def multiply(b: Builder, x: Node) -> Node:
    y = b.fresh(x.type) if b.linear else b.operand(x.type)
    return b.multiplied(b.add(ops.Binary("multiply"), x, y), x, y)


def extremum(b: Builder, x: Node) -> Node:
    return b.add(ops.Binary("maximum" if b.choose.chance(0.5) else "minimum"), x, b.operand(x.type))


def bitwise(b: Builder, x: Node) -> Node:
    return b.summed(b.add(ops.Binary(b.choose.pick(_BITWISE)), x, b.operand(x.type)), 2)


def integer_division(b: Builder, x: Node) -> Node:
    kind = b.choose.pick(_BY_SMALL_INTEGERS)
    result = b.add(ops.Binary(kind), x, b.ranged(x.type, 1, 5))
    if kind == "shift_right_logical" and x.type.traits.kind == "signed":
        return _any_bits(result)
    return b.summed(result, 32) if kind == "shift_left" else result


def float_division(b: Builder, x: Node) -> Node:
    kinds: tuple[BinaryKind, ...] = ("divide", "divide", "power", "atan2")
    kind, y = b.choose.pick(kinds), b.ranged(x.type, 1, 3)
    if b.nonlinear and b.choose.chance(0.5):
        x, y = y, b.plus(b.add(ops.Unary("abs"), x), b.constant(x.type.dtype, 1, x.shape))
    if kind == "power":
        b.draft.bound = min(b.draft.bound, 8)
    return b.rounded(b.add(ops.Binary(kind), x, y))


def make_complex(b: Builder, x: Node) -> Node:
    return b.add(ops.Binary("complex"), x, b.operand(x.type))


def compare(b: Builder, x: Node) -> Node:
    direction = b.choose.pick(_DIRECTIONS[4 * (x.type.traits.kind == "complex") :])
    return replace(b.add(ops.Compare(direction), x, b.operand(x.type)), scale=1, degree=0)


def select(b: Builder, x: Node) -> Node:
    if x.exact and not b.linear and x.type.dtype not in EXOTIC_DTYPES and b.choose.chance(0.4):
        pred = compare(b, x)
    else:
        pred = b.operand(x.type.typed("bool").shaped(() if b.choose.chance(0.15) else x.shape))
    return b.add(ops.Select(), pred, x, b.operand(x.type))


def clamp(b: Builder, x: Node) -> Node:
    limit = x.type.shaped(()) if b.choose.chance(0.4) else x.type
    low = b.operand(limit)
    # JAX defines no derivative by bounds that have crossed.
    high = b.plus(low, b.ranged(limit, 1, 3)) if b.nonlinear else b.operand(limit)
    return b.add(ops.Clamp(), low, x, high)


def convert(b: Builder, x: Node) -> Node:
    source = x.type.traits.kind
    # Negative values have no unsigned form, and only a float keeps a rounded value's error small.
    kinds: list[Kind] = ["complex"] if source == "complex" else ["float", "complex"]
    if x.exact and source != "complex":
        kinds += ["signed", "bool"] if source in ("signed", "float") else [*INTEGERS, "bool"]
    dtype = basics.dtype(b.choose, b.draft.target, kinds)
    return b.summed(b.add(ops.Convert(dtype), x), 1)


def bitcast(b: Builder, x: Node) -> Node:
    bits = x.type.traits.bits
    options = [
        dtype
        for dtype in b.draft.target.dtypes
        if traits(dtype).kind in REAL
        and dtype not in EXOTIC_DTYPES
        and (traits(dtype).bits <= bits or x.shape[-1:] == (traits(dtype).bits // bits,))
        # Small integers are subnormal as floats, which leaves nothing to check.
        and (traits(dtype).integral or x.type.traits.kind == "float")
    ]
    return _any_bits(b.add(ops.BitcastConvert(b.choose.pick(options or [x.type.dtype])), x))


def _has_complex(b: Builder, x: Node) -> bool:
    return {"f32": "c64", "f64": "c128"}.get(x.type.dtype) in b.draft.target.dtypes


RECIPES = (
    Recipe(unary, 1, linear=True, empty=True),
    Recipe(function, 0.6, ("float",), continuous=True, bends=True),
    Recipe(add, 3, NUMBERS, linear=True, continuous=True, empty=True),
    Recipe(multiply, 1, NUMBERS, linear=True, continuous=True, empty=True),
    Recipe(extremum, 0.7, REAL, continuous=True, empty=True, bends=True),
    Recipe(bitwise, 0.7, (*INTEGERS, "bool")),
    Recipe(integer_division, 0.7, INTEGERS),
    Recipe(float_division, 0.3, ("float",), bends=True),
    Recipe(make_complex, 0.2, ("float",), when=_has_complex, bends=True),
    Recipe(compare, 0.5, empty=True),
    Recipe(select, 1, linear=True, continuous=True, empty=True, moves=True),
    Recipe(clamp, 0.5, REAL, continuous=True, bends=True),
    Recipe(convert, 1, (*ORDERED, "complex"), continuous=True, empty=True, moves=True),
    Recipe(bitcast, 0.5, REAL),
)
