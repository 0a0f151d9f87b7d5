"""Ops that run programs of their own, which their step holds as regions.

Regions are closed. Operands beyond those that an op names are passed on unchanged, as the last
parameters of each region. The type rules are in `infer`, and the meanings in `evaluate`.
"""

from collections.abc import Sequence
from typing import Literal

from shardcheck_oracles.mesh import Mesh, Sharding
from shardcheck_oracles.ops.base import Op
from shardcheck_oracles.tensor import Ints, require

Wrapper = Literal[
    "jit", "custom_vjp", "saving_vjp", "custom_jvp", "checkify", "auto_axes", "explicit_axes"
]

Style = Literal["direct", "loss", "linearized", "jacobian"]
"""By vjp or jvp; by grad of a weighted sum; by linearize; or by jacrev or jacfwd."""


class RegionOp(Op, frozen=True):
    pass


class ShardMap(RegionOp, frozen=True):
    """Runs the body on each shard, with `axes` manual."""

    axes: tuple[str, ...]
    in_specs: tuple[Sharding, ...]
    out_specs: tuple[Sharding, ...]
    check_vma: bool = True
    closes: bool = False
    """Whether the body closes over the operands that are not split, and is not given them."""


class While(RegionOp, frozen=True):
    """Regions: the condition and the body, which returns the first `carries` operands anew."""

    carries: int


class Scan(RegionOp, frozen=True):
    """The body maps the carries, and a row of each stack, to the carries and any new rows."""

    reverse: bool = False
    unroll: int = 1
    carries: int = 1
    stacks: int = 1

    def parts[T](self, operands: Sequence[T]) -> tuple[tuple[T, ...], tuple[T, ...], tuple[T, ...]]:
        """The carries, the stacks, and what is passed on unchanged."""
        end = self.carries + self.stacks
        require(0 <= self.carries < end <= len(operands), "a scan needs a stack")
        listed = tuple(operands)
        return listed[: self.carries], listed[self.carries : end], listed[end:]

    @property
    def name(self) -> str:
        return "while"


class Switch(RegionOp, frozen=True):
    """Runs the region that the first operand picks, or the last if it is too large."""

    @property
    def name(self) -> str:
        return "case"


class Remat(RegionOp, frozen=True):
    """Runs the body, which a gradient recomputes."""

    saved: Literal["nothing", "dots", "offloaded_dots", "everything"] = "nothing"
    closes: bool = False
    """Whether the body closes over all operands but the first."""


class Call(RegionOp, frozen=True):
    """Runs the body through a wrapper of JAX's that must change no value and no derivative."""

    how: Wrapper
    closes: bool = False

    @property
    def name(self) -> str:
        return self.how

    def mesh_within(self, mesh: Mesh) -> Mesh:
        if self.how == "explicit_axes":
            return mesh.with_kind("explicit")
        return mesh.with_kind("auto") if self.how == "auto_axes" else mesh


class Vmap(RegionOp, frozen=True):
    in_dims: tuple[int | None, ...]
    out_dim: int
    spmd_axes: tuple[str, ...] = ()
    closes: bool = False
    """Whether the body closes over the operands that are not mapped."""


class Derivative(RegionOp, frozen=True):
    """Differentiates the body's one result by parameter `wrt`. A seed precedes the operands.

    In a `shard_map`, each device's parameter, seed and result count as values of their own.
    """

    wrt: int
    quadratic: bool = False
    nonlinear: bool = False
    """With neither, the body must be affine in that parameter. Only this one rounds."""
    style: Style = "direct"


class Jvp(Derivative, frozen=True):
    """The seed is a tangent of the parameter, and the result is the tangent of the body's."""


class Grad(Derivative, frozen=True):
    """The seed is a cotangent of the body's result, and the result is the parameter's."""


class Fold(RegionOp, frozen=True):
    """A reduction by any elementwise body. Operands: the inputs, then their initial values."""

    dims: Ints

    @property
    def name(self) -> str:
        return "reduce"


class SortBy(RegionOp, frozen=True):
    """A stable sort by any elementwise comparator, which takes two elements of each operand."""

    dim: int

    @property
    def name(self) -> str:
        return "sort"
