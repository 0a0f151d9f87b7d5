"""A case: everything needed to run one check again, as plain data."""

import hashlib
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from shardcheck_oracles.compiling import Options
from shardcheck_oracles.data import Data
from shardcheck_oracles.mesh import Mesh, Sharding
from shardcheck_oracles.ops import ShardMap
from shardcheck_oracles.program import Program
from shardcheck_oracles.tensor import Array, TensorType

Partitioner = Literal["shardy", "gspmd"]

Execution = Literal["jit", "eager", "stepwise", "shardy_ops", "shardy_propagation"]
"""One `jit`; none; one for each step; Shardy's collectives; or a module for it to propagate."""

Placement = Literal["device_put", "callback", "shards"]

IF = ", if "
"""In a topic, this comes before what the case's data does that its user's may never do."""


class Input(Struct, frozen=True, omit_defaults=True):
    type: TensorType
    data: Data
    sharding: Sharding
    placement: Placement = "device_put"
    donated: bool = False

    def content(self, mesh: Mesh) -> Array:
        """The value; for an unreduced input, its addends stacked along a new first dimension."""
        if not self.sharding.unreduced:
            return self.data.array(self.type)
        count = mesh.extent(self.sharding.unreduced)
        return self.data.array(self.type.shaped((count, *self.type.shape)))


class Law(Struct, frozen=True, omit_defaults=True):
    """The claim that a case's last output equals the last output of `other`."""

    name: str
    route: str
    other: Case
    witness: str | None = None
    """A collective that `other` must compile to, or the law has not been tested."""


class Original(Struct, frozen=True):
    """A user's own StableHLO, which says more than the program form can."""

    text: str
    meaning: str
    """A digest of the case that it was read into."""


class Case(Struct, frozen=True, omit_defaults=True):
    suite: str
    topic: str
    mesh: Mesh
    inputs: tuple[Input, ...]
    program: Program
    outputs: tuple[Sharding, ...]
    execution: Execution = "jit"
    partitioner: Partitioner | None = None
    """None for the run's."""
    law: Law | None = None
    repeats: int = 1
    """How often the compiled program is run."""
    compiler_options: Options = ()
    measured: bool = False
    """Whether its tolerance is measured. On a real model, worst-case bounds allow anything."""
    original: Original | None = None

    def compiled_from(self, text: str) -> Case:
        return replace(self, original=Original(text, self._meaning))

    @property
    def _meaning(self) -> str:
        # An unpickled default is no longer left out, unless the case is decoded anew.
        c = msgspec.json.decode(msgspec.json.encode(replace(self, original=None)), type=Case)
        ends = [(given.type, given.sharding) for given in c.inputs]
        parts = (c.mesh, ends, c.program, c.outputs, c.execution, c.partitioner)
        return hashlib.blake2b(msgspec.json.encode(parts), digest_size=8).hexdigest()

    @property
    def text_as_given(self) -> str | None:
        """What to compile in place of the program, unless the case has been edited since."""
        original = self.original
        return original.text if original and original.meaning == self._meaning else None

    @property
    def id(self) -> str:
        return hashlib.blake2b(msgspec.json.encode(self), digest_size=8).hexdigest()

    @property
    def sides(self) -> tuple[Case, ...]:
        return (self, self.law.other) if self.law else (self,)

    def with_options(self, options: Options) -> Case:
        """Adds these to both sides, in place of any of the same names."""
        law = self.law and replace(self.law, other=self.law.other.with_options(options))
        merged = dict(self.compiler_options) | dict(options)
        return replace(self, compiler_options=tuple(sorted(merged.items())), law=law)

    def shardings(self) -> list[Sharding]:
        annotations = [s for step in self.program.walk() for s in step.shardings if s]
        return [*(given.sharding for given in self.inputs), *annotations, *self.outputs]

    @property
    def has_partial_sums(self) -> bool:
        """Only Shardy knows `reduced` and `unreduced`."""
        maps = [step.op for step in self.program.walk() if isinstance(step.op, ShardMap)]
        specs = [spec for op in maps for spec in op.in_specs + op.out_specs]
        return any(each.reduced or each.unreduced for each in (*self.shardings(), *specs))

    @property
    def devices_needed(self) -> int:
        return 1 + max(
            max((sharding.mesh or side.mesh).devices)
            for side in self.sides
            for sharding in (Sharding(()), *side.shardings())
        )
