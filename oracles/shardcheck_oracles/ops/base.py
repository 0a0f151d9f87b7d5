"""What every op provides: a type rule, a NumPy reference, and the slack of its results."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from msgspec import Struct

from shardcheck_oracles.bounds import Slack, Value, all_exact, total
from shardcheck_oracles.tensor import Array, Ints, TensorType, require


def _snake_case(name: str) -> str:
    return re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower()


class Op(Struct, frozen=True, omit_defaults=True, tag_field="op", tag=_snake_case):
    """`infer` and `reference` take one argument an operand, and give a tuple for many results."""

    @property
    def name(self) -> str:
        """StableHLO's name for the op, where it has one."""
        return str(self.__struct_config__.tag)

    def infer(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def reference(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def computed(self, *operands: Array) -> Any:
        """As a backend would, which takes operands that a case may not have, such as padding."""
        return self.reference(*operands)

    def slack(self, operands: Sequence[Value], result: Any) -> Slack | tuple[Slack, ...]:
        """One slack for all results, or one each. By default, any doubt spoils everything."""
        return None if all_exact(operands) else np.array(np.inf)


class Movement(Op, frozen=True):
    """Copies elements without computing on them, so slack moves as they do."""

    @property
    def carried(self) -> int | None:
        """How many operands are data; the rest are indices. None for all."""
        return None

    def slack(self, operands: Sequence[Value], result: Any) -> Slack | tuple[Slack, ...]:
        if all_exact(operands):
            return None
        data = operands[: self.carried]
        indices = operands[len(data) :]
        moved: Slack = self.reference(*(v.spread for v in data), *(v.array for v in indices))
        return moved if all_exact(indices) else total(moved, np.array(np.inf))


def several(result: Any) -> tuple[Any, ...]:
    return result if type(result) is tuple else (result,)


def require_dims(dims: Sequence[int], rank: int) -> None:
    require(
        len(set(dims)) == len(dims) and all(0 <= dim < rank for dim in dims),
        f"{list(dims)} are not distinct dimensions of a rank-{rank} tensor",
    )


def require_per_dim(operand: TensorType, *fields: Sequence[object]) -> None:
    require(all(len(f) == operand.rank for f in fields), f"{operand} needs one entry a dimension")


def require_alike(*operands: TensorType) -> None:
    require(len(set(operands)) == 1, f"types differ: {', '.join(map(str, operands))}")


def others(rank: int, dims: Iterable[int]) -> Ints:
    """The dimensions that are not in `dims`."""
    excluded = set(dims)
    return tuple(dim for dim in range(rank) if dim not in excluded)


def sizes(of: TensorType | Array, dims: Iterable[int]) -> Ints:
    return tuple(of.shape[dim] for dim in dims)
