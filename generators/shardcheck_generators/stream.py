"""An endless, repeatable stream of cases for a run."""

import heapq
import itertools
import random
from collections.abc import Callable, Iterator
from functools import cache, partial

from hypothesis import given, settings

from shardcheck_generators import topics
from shardcheck_generators.choices import Choices, strategy
from shardcheck_generators.target import Target
from shardcheck_generators.topics import Topic
from shardcheck_oracles import coverage
from shardcheck_oracles.case import Case

_ENTROPY_BYTES = 1 << 14
_STEERED_CASES = 2000
_CANDIDATES = 4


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


def plain_cases(chosen: list[Topic], target: Target, seed: int) -> Iterator[Callable[[int], Case]]:
    """For each position in the stream, a function that draws its first, second or later try."""
    drawers = cache(partial(drawer, target=target))
    for position, topic in enumerate(schedule(chosen)):
        yield partial(lambda t, p, attempt: drawers(t)(f"{seed} {t.name} {p} {attempt}"), topic, position)


def _novelty(case: Case, seen: set[coverage.Feature]) -> tuple[float, set[coverage.Feature]]:
    """New features for each unit of compile time, which follows the number of steps."""
    new = coverage.features(coverage.uses(case), ()) - seen
    return len(new) / (4 + sum(1 for _ in case.program.walk())), new


def cases(chosen: list[Topic], target: Target, seed: int, part: slice = slice(0, None, 1)) -> Iterator[Case]:
    """`part` picks cases by position.

    Device time is scarce, so early in a stream each case is the one of several that adds most.
    """
    seen: set[coverage.Feature] = set()
    for position, draw in enumerate(itertools.islice(plain_cases(chosen, target, seed), part.stop)):
        wanted = position % part.step == part.start
        if position < _STEERED_CASES:
            scored = ((_novelty(case, seen), case) for case in map(draw, range(_CANDIDATES)))
            (_, new), case = max(scored, key=lambda pair: pair[0][0])
            seen |= new
            yield from [case] * wanted
        elif wanted:
            yield draw(0)
