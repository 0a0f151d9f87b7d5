"""Batches of cases for a hunt, steered toward partitioned programs that it has not seen."""

import random
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from shardcheck_generators import basics, topics
from shardcheck_generators.choices import Choices
from shardcheck_generators.target import Target
from shardcheck_oracles import coverage
from shardcheck_oracles.case import Case
from shardcheck_oracles.mesh import Mesh
from shardcheck_oracles.outcome import Witness
from shardcheck_oracles.tensor import WIDE_DTYPES

# The rest cannot share a compilation, or need a mesh of their own.
_SCREENED = {
    topic.name: topic
    for topic in topics.in_suites(("collectives", "programs", "transforms"))
    if topic.name not in ("typed_results", "pbroadcast", "ragged_all_to_all")
}
_CORPUS_SIZE = 4000
_MUTATING = 0.5
_BATCH, _MUTANT_SHARE = 48, 1 / 6
_LARGE_MESH = 64
"""Above this, simulation costs more than a compilation, so variety matters more than packing."""


class Entry(Struct, frozen=True):
    """A case that showed something new, as the choices that made it."""

    topic: str
    mesh: Mesh
    wide: bool
    choices: tuple[int, ...]
    features: tuple[coverage.Feature, ...] = ()


class Candidate(NamedTuple):
    case: Case
    entry: Entry | None
    """None where it was made some other way, and cannot be varied."""


class Explorer:
    """Makes its own choices, so that it can record and mutate them."""

    def __init__(self, target: Target, seed: int, corpus: Iterable[Entry] = ()) -> None:
        self.target, self.random = target, random.Random(seed)
        self.corpus = deque(corpus, _CORPUS_SIZE)
        self.seen = {feature for entry in self.corpus for feature in entry.features}
        self._topics = list(_SCREENED.values())
        self._shares = topics.shares(self._topics)

    def _build(self, topic: str, target: Target, wide: bool, recorded: Sequence[int]) -> Candidate:
        made: list[int] = []
        uniform = self.random.random

        def below(count: int) -> int:
            replayed = len(made) < len(recorded) and 0 <= recorded[len(made)] < count
            made.append(recorded[len(made)] if replayed else int(uniform() * count))
            return made[-1]

        case = _SCREENED[topic].case(Choices(below), target)
        return Candidate(case, Entry(topic, case.mesh, wide, tuple(made)))

    def _mutant(self, choices: Sequence[int]) -> list[int]:
        """Keeps a beginning, or all but a few of the choices; -1 is drawn again."""
        if self.random.random() < 0.5:
            return list(choices[: self.random.randrange(len(choices) + 1)])
        return [-1 if self.random.random() < 0.12 else choice for choice in choices]

    def _parent(self) -> Entry | None:
        if not self.corpus or self.random.random() > _MUTATING:
            return None
        entry = self.random.choice(self.corpus)
        fits = self.target.devices // 8 <= max(entry.mesh.devices) < self.target.devices
        return entry if fits and entry.topic in _SCREENED else None

    def batch(self) -> list[Candidate]:
        """Cases with one mesh and one partitioner, some of them variations on a corpus entry."""
        choose, parent = Choices(self.random.randrange), self._parent()
        mesh = (
            parent.mesh if parent else basics.mesh(choose, self.target, basics.axis_kinds(choose))
        )
        wide = parent.wide if parent else choose.chance(0.3)
        dtypes = tuple(dtype for dtype in self.target.dtypes if wide or dtype not in WIDE_DTYPES)
        target = replace(self.target, dtypes=dtypes, partitioners=(), fixed_mesh=mesh)
        # Only on such meshes can model blocks have `reduced` weights, so they get more turns there.
        typed = len(mesh.named("explicit")) == len(mesh.axes) > 1
        pairs = zip(self._topics, self._shares, strict=True)
        shares = [share * (10 if typed and "blocks" in t.name else 1) for t, share in pairs]
        count = _BATCH if mesh.size <= _LARGE_MESH else _BATCH // 4
        batch = [
            self._build(parent.topic, target, wide, self._mutant(parent.choices))
            if parent and index < count * _MUTANT_SHARE
            else self._build(topic.name, target, wide, ())
            for index, topic in enumerate(self.random.choices(self._topics, shares, k=count))
        ]
        if self.target.partitioners and choose.chance(0.2):
            other = choose.pick(self.target.partitioners)
            plain = (c for c in batch if not c.case.has_partial_sums)
            batch = [c._replace(case=replace(c.case, partitioner=other)) for c in plain]
        return batch

    def reward(self, candidate: Candidate, witnesses: Sequence[Witness]) -> None:
        new = coverage.features(coverage.uses(candidate.case), witnesses) - self.seen
        if new and candidate.entry:
            self.seen |= new
            self.corpus.append(replace(candidate.entry, features=tuple(new)))
