"""Batches of cases for a hunt, steered toward partitioned programs that it has not seen."""

import random
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from shardcheck_generators import basics, topics, tunings
from shardcheck_generators.choices import Choices
from shardcheck_generators.target import Target
from shardcheck_oracles import coverage
from shardcheck_oracles.case import Case
from shardcheck_oracles.compiling import COLLECTIVE_PASSES, Options
from shardcheck_oracles.mesh import Mesh
from shardcheck_oracles.outcome import Witness
from shardcheck_oracles.tensor import WIDE_DTYPES

# The rest cannot share a compilation, or need a mesh of their own.
_SCREENED = {
    topic.name: topic
    for topic in topics.in_suites(("collectives", "programs", "transforms", "training"))
    if topic.name != "typed_results" and topic.name not in topics.ON_DEVICES
}
_NOT_ON_CPU = ("pbroadcast", "ragged_all_to_all")
_CORPUS_SIZE = 4000
_MUTATING = 0.5
_BATCH, _MUTANT_SHARE = 48, 1 / 6
_ENTRIES_PER_PASS = 2
_TRAINING_ON_A_TARGET = 3
_LARGE_MESH = 64
"""Above this, simulation costs more than a compilation, so variety matters more than packing."""


class Entry(Struct, frozen=True):
    """A case that showed something new, as the choices that made it."""

    topic: str
    mesh: Mesh
    wide: bool
    choices: tuple[int, ...]
    features: tuple[coverage.Feature, ...] = ()
    options: Options = ()


class Candidate(NamedTuple):
    case: Case
    entry: Entry | None
    """None where it was made some other way, and cannot be varied."""
    variants: tuple[Case, ...] = ()
    """The same program under other shardings, which costs no tracing, lowering or oracle."""

    @property
    def cases(self) -> tuple[Case, ...]:
        return (self.case, *self.variants)


class Explorer:
    """Makes its own choices, so that it can record and mutate them."""

    def __init__(self, target: Target, seed: int, corpus: Iterable[Entry] = ()) -> None:
        self.target, self.random = target, random.Random(seed)
        self.corpus = deque(corpus, _CORPUS_SIZE)
        self.seen = {feature for entry in self.corpus for feature in entry.features}
        left_out = () if target.compiles_only else _NOT_ON_CPU
        self._topics = [topic for topic in _SCREENED.values() if topic.name not in left_out]
        # A target's partitioner is CPU's, so its hunt is for what comes after the partitioner.
        favour = _TRAINING_ON_A_TARGET if target.compiles_only else 1
        self._shares = [
            share * (favour if topic.suite == "training" else 1)
            for topic, share in zip(self._topics, topics.shares(self._topics), strict=True)
        ]
        self.changes: Counter[str] = Counter()
        """How many modules each of the GPU compiler's collective passes has changed."""
        self.failures_by_option: Counter[str] = Counter()
        """How many cases have failed for a cause that needs each compiler option."""
        self._reaching: dict[str, list[Entry]] = defaultdict(list)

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

    def lacks_cases_for(self, compiler_pass: str) -> bool:
        return len(self._reaching[compiler_pass]) < _ENTRIES_PER_PASS

    def reached(self, candidate: Candidate, compiler_pass: str) -> None:
        """Notes a case that makes the pass change a module by itself."""
        if candidate.entry:
            self._reaching[compiler_pass].append(candidate.entry)

    def _urgency(self) -> dict[str, float]:
        return {name: 1 / (1 + self.changes[name]) for name in COLLECTIVE_PASSES}

    def _passes_reached_by(self, topic: str) -> int:
        return sum(any(e.topic == topic for e in entries) for entries in self._reaching.values())

    def _parent(self) -> Entry | None:
        urgency = self._urgency()
        reached = [name for name, entries in self._reaching.items() if entries]
        if reached and self.random.random() < _MUTATING / 2:
            (name,) = self.random.choices(reached, [urgency[name] for name in reached])
            return self.random.choice(self._reaching[name])
        if not self.corpus or self.random.random() > _MUTATING:
            return None
        entry = self.random.choice(self.corpus)
        fits = self.target.devices // 8 <= max(entry.mesh.devices) < self.target.devices
        return entry if fits and _SCREENED.get(entry.topic) in self._topics else None

    def batch(self) -> list[Candidate]:
        """Cases with one mesh and one partitioner, some of them variations on a corpus entry."""
        choose, parent = Choices(self.random.randrange), self._parent()
        mesh = (
            parent.mesh if parent else basics.mesh(choose, self.target, basics.axis_kinds(choose))
        )
        wide = parent.wide if parent else choose.chance(0.3)
        dtypes = tuple(dtype for dtype in self.target.dtypes if wide or dtype not in WIDE_DTYPES)
        target = replace(
            self.target,
            screened=True,
            dtypes=dtypes,
            partitioners=(),
            fixed_mesh=mesh,
            compiler_options=(),
        )
        pairs = zip(self._topics, self._shares, strict=True)
        shares = [share * (1 + 2 * self._passes_reached_by(t.name)) for t, share in pairs]
        count = _BATCH if mesh.size <= _LARGE_MESH else _BATCH // 4
        batch = [
            self._build(parent.topic, target, wide, self._mutant(parent.choices))
            if parent and index < count * _MUTANT_SHARE
            else self._build(topic.name, target, wide, ())
            for index, topic in enumerate(self.random.choices(self._topics, shares, k=count))
        ]
        accepted = self.target.compiler_options
        options = tunings.for_pack(choose, accepted, self._urgency(), self.failures_by_option)
        worn = parent and any(self.failures_by_option[name] for name, _ in parent.options)
        if parent and parent.options and not worn and choose.chance(0.5):
            options = tuple(each for each in parent.options if each in accepted)
        batch = [
            Candidate(case.with_options(options), entry and replace(entry, options=options))
            for case, entry, _ in batch
        ]
        if self.target.partitioners and choose.chance(0.2):
            other = choose.pick(self.target.partitioners)
            plain = (c for c in batch if not c.case.has_partial_sums)
            batch = [c._replace(case=replace(c.case, partitioner=other)) for c in plain]
        return batch

    def reward(self, candidate: Candidate, witnesses: Sequence[Witness]) -> None:
        if candidate.entry is None:
            return
        if new := coverage.features(coverage.uses(candidate.case), witnesses) - self.seen:
            self.seen |= new
            self.corpus.append(replace(candidate.entry, features=tuple(new)))
