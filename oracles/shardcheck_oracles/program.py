"""The one program form: SSA steps over numbered values."""

from collections.abc import Iterator

from msgspec import Struct

from shardcheck_oracles.mesh import Sharding
from shardcheck_oracles.ops import AnyOp
from shardcheck_oracles.tensor import Ints

_SCAFFOLDING = ("constant", "shard_map", "reshard")


class Step(Struct, frozen=True, omit_defaults=True):
    results: Ints
    op: AnyOp
    operands: Ints = ()
    shardings: tuple[Sharding | None, ...] = ()
    """One for each result, or none. What has no sharding is left to propagation."""
    regions: tuple[Program, ...] = ()
    source: str = ""
    """Where an imported step came from."""

    def sharding(self, result: int = 0) -> Sharding | None:
        return self.shardings[result] if self.shardings else None


class Program(Struct, frozen=True):
    """Value numbers are unique in a whole case, regions included."""

    params: Ints
    steps: tuple[Step, ...]
    returns: Ints

    def walk(self) -> Iterator[Step]:
        """Every step, nested ones after their parent."""
        for step in self.steps:
            yield step
            for region in step.regions:
                yield from region.walk()

    def op_names(self) -> list[str]:
        """The ops that do the work, or the scaffolding where there is nothing else."""
        names = [step.op.name for step in self.walk()]
        return [name for name in names if name not in _SCAFFOLDING] or names
