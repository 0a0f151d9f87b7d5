"""An endless, repeatable stream of cases for a run."""

import heapq
import itertools
import random
from collections.abc import Callable, Iterator
from functools import partial

from hypothesis import given, settings

from shardcheck_generators import topics
from shardcheck_generators.choices import Choices, strategy
from shardcheck_generators.target import Target
from shardcheck_generators.topics import Topic
from shardcheck_oracles.case import Case

_ENTROPY_BYTES = 1 << 14


def drawer(topic: Topic, target: Target) -> Callable[[str], Case]:
    """Maps a seed to a case.

    Hypothesis' own search spends most examples on small ones and on near copies, which is right
    for cheap tests. A case here costs a compilation, so each is drawn from fresh random bytes.
    """
    drawn: list[Case] = []

    @settings(database=None, deadline=None)
    @given(strategy(partial(_build, topic, target)))
    def keep(case: Case) -> None:
        drawn.append(case)

    def draw(seed: str) -> Case:
        entropy = random.Random(seed)
        while not drawn:
            keep.hypothesis.fuzz_one_input(entropy.randbytes(_ENTROPY_BYTES))  # type: ignore[attr-defined]
        return drawn.pop()

    return draw


def _build(topic: Topic, target: Target, choose: Choices) -> Case:
    return topic.build(choose, target)


def schedule(chosen: list[Topic]) -> Iterator[Topic]:
    """Visits each topic once, taking turns between suites, and then each by its share."""
    by_suite = [list(group) for _, group in itertools.groupby(chosen, lambda topic: topic.suite)]
    yield from filter(None, itertools.chain.from_iterable(itertools.zip_longest(*by_suite)))
    periods = [1 / share for share in topics.shares(chosen)]
    # Topics with equal shares are staggered, or they would all come due together.
    due = [(period * (index * 0.618 % 1), index) for index, period in enumerate(periods)]
    heapq.heapify(due)
    while True:
        time, index = due[0]
        yield chosen[index]
        heapq.heapreplace(due, (time + periods[index], index))


def cases(chosen: list[Topic], target: Target, seed: int, part: slice = slice(0, None)) -> Iterator[Case]:
    """`part` picks cases by position, and draws no others."""
    drawers: dict[Topic, Callable[[str], Case]] = {}
    positions = itertools.islice(enumerate(schedule(chosen)), part.start, part.stop, part.step)
    for position, topic in positions:
        if topic not in drawers:
            drawers[topic] = drawer(topic, target)
        yield drawers[topic](f"{seed} {topic.name} {position}")
