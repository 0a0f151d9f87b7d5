"""Ops that call a function of JAX's libraries, or back into Python."""

import math
import warnings
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from shardcheck_oracles import bounds
from shardcheck_oracles.bounds import Slack, Value, all_exact, magnitude, total
from shardcheck_oracles.library import FUNCTIONS
from shardcheck_oracles.ops.base import Movement, Op, several
from shardcheck_oracles.tensor import (
    NUMPY,
    Array,
    Ints,
    InvalidCaseError,
    TensorType,
    narrow,
    require,
    traits,
    traits_of,
    widen,
)

Keywords = tuple[tuple[str, bool | int | str | Ints], ...]
_MOST_ELEMENTS = 1 << 30
"""Of the operands' sizes and the keywords' numbers, all multiplied: a bound on any result."""
_ULPS = 1024
"""As for the elementary functions, whose accuracy is not specified either."""
_WORST_CONDITION = 100


class Library(Op, frozen=True):
    """One of `library.FUNCTIONS`, called as a user would."""

    function: str
    keywords: Keywords = ()

    @property
    def name(self) -> str:
        return self.function

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return _result_types(self, operands)

    def _called(self, *operands: Array) -> tuple[Array, ...]:
        try:
            found = FUNCTIONS[self.function].reference(*operands, **dict(self.keywords))
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise InvalidCaseError(f"{self.function}: {error}") from None
        return tuple(map(np.asarray, tuple(found) if isinstance(found, list) else several(found)))

    def reference(self, *operands: Array) -> tuple[Array, ...]:
        own = FUNCTIONS[self.function].dtype
        dtype = NUMPY[own] if own else operands[0].dtype
        return tuple(narrow(each, dtype) for each in self._called(*map(widen, operands)))

    def slack(self, operands: Sequence[Value], result: Any) -> Slack | tuple[Slack, ...]:
        function = FUNCTIONS[self.function]
        data = operands[: len(operands) - function.indices]
        indices = operands[len(data) :]
        if function.kind == "moves" and all_exact(indices):
            if all_exact(data):
                return None
            return self._called(*(v.spread for v in data), *(v.array for v in indices))
        is_finite = all(np.isfinite(widen(value.array)).all() for value in data)
        if not (is_finite and all_exact(indices) and (function.is_gentle or all_exact(data))):
            return np.array(np.inf)
        carried = 2 * np.array(max(value.spread.max(initial=0) for value in data))
        return total(carried, self._own_slack([value.array for value in data], result))

    def _own_slack(self, data: Sequence[Array], results: Sequence[Array]) -> Slack:
        function, kind = FUNCTIONS[self.function], traits_of(results[0])
        if function.kind == "exact":
            return None
        if function.kind == "polynomial":
            size = np.array(2 * math.prod(1 + magnitude(x).sum() for x in data))
            step = math.prod(map(bounds.grid, data))
            return bounds.rounding(size, step, kind, sum(x.size for x in data))
        # A difference, such as a variance or a small eigenvalue, is only as good as its terms.
        sizes = [*results, *(x for x in data if traits_of(x).rounds and function.kind == "rounds")]
        scale = max(magnitude(x).max(initial=0) for x in sizes) + (function.kind == "rounds")
        if function.kind == "factorizes":
            condition = np.linalg.cond(widen(data[0])).max()
            scale *= condition if condition < _WORST_CONDITION else np.inf
        is_finite = all(np.isfinite(widen(x)).all() for x in results)
        ulp = max(kind.ulp, traits("f32").ulp / 2**20)
        return np.array(_ULPS * ulp * scale if is_finite else np.inf)


def _stand_in(type_: TensorType, *, is_matrix: bool) -> Array:
    array = np.zeros(type_.shape, NUMPY[type_.dtype])
    if is_matrix:
        require(type_.rank > 1 and type_.shape[-1] == type_.shape[-2] > 0, "it must be square")
        array += np.diag(np.arange(type_.shape[-1]) + 1).astype(array.dtype)
    return array


@lru_cache(maxsize=1024)
def _result_types(op: Library, operands: tuple[TensorType, ...]) -> tuple[TensorType, ...]:
    require(op.function in FUNCTIONS and operands, "there is no function {!r}", op.function)
    function = FUNCTIONS[op.function]
    names = sorted(name for name, _ in op.keywords)
    require(names == sorted(function.keywords.split()), "it takes: {}", function.keywords)
    numbers = [n for _, value in op.keywords for n in several(value) if isinstance(n, int)]
    sizes = [*sorted(x.size for x in operands)[-2:], *map(abs, numbers)]
    require(math.prod(max(n, 1) for n in sizes) <= _MOST_ELEMENTS, "its result may be too large")
    given = [
        _stand_in(type_, is_matrix=function.kind == "factorizes" and place == 0)
        for place, type_ in enumerate(operands)
    ]
    if op.function == "x.at[i].set":
        given[-1] += np.arange(given[-1].size, dtype=given[-1].dtype).reshape(given[-1].shape)
    with warnings.catch_warnings(action="ignore"):
        return tuple(map(TensorType.of, op.reference(*given)))


class Callback(Movement, frozen=True):
    """Has Python reverse every dimension, which shows whether it was given the whole value."""

    has_effects: bool = False

    def infer(self, operand: TensorType) -> TensorType:
        return operand

    def reference(self, operand: Array) -> Array:
        return np.asarray(np.flip(operand))
