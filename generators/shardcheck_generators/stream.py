"""An endless, repeatable stream of cases for a run."""

import heapq
import itertools
import random
from collections.abc import Callable, Iterator
from functools import cache, partial

from hypothesis import given, settings
from hypothesis.strategies import SearchStrategy

from shardcheck_generators import topics
from shardcheck_generators.choices import Choices, strategy
from shardcheck_generators.forecast import Forecast, Uncovered, forecast
from shardcheck_generators.target import Target
from shardcheck_generators.topics import Topic
from shardcheck_oracles.case import Case

_ENTROPY_BYTES = 1 << 14
_STEERED_CASES = 2000
_CANDIDATES = {"programs": 20, "transforms": 8, "collectives": 8, "training": 1}
_FEW_CANDIDATES = 4
"""For the suites that soon have little left to add.

A forecast favours short cases of rare ops, and not the patterns that training steps are drawn for.
"""
_RUNNERS_UP = 12
"""How many of a topic's candidates stand again at its next turn."""
_MOST_TRIES = 20
_EVERY = slice(0, None, 1)


def drawer(cases_: SearchStrategy[Case]) -> Callable[[str], Case]:
    """Maps a seed to a case.

    Hypothesis' own search spends most examples on small ones and on near copies, which is right
    for cheap tests. A case here costs a compilation, so each is drawn from fresh random bytes.
    """
    drawn: list[Case] = []

    @settings(database=None, deadline=None)
    @given(cases_)
    def keep(case: Case) -> None:
        drawn.append(case)

    def draw(seed: str) -> Case:
        entropy = random.Random(seed)
        while not drawn:
            keep.hypothesis.fuzz_one_input(entropy.randbytes(_ENTROPY_BYTES))  # type: ignore[attr-defined]
        return drawn.pop()

    return draw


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

    @cache
    def drawers(topic: Topic) -> Callable[[str], Case]:
        return drawer(strategy(lambda choose: topic.case(choose, target), Choices.drawn_in_blocks))

    for position, topic in enumerate(schedule(chosen)):
        yield partial(
            lambda t, p, attempt: drawers(t)(f"{seed} {t.name} {p} {attempt}"), topic, position
        )


def cases(
    chosen: list[Topic],
    target: Target,
    seed: int,
    part: slice = _EVERY,
    allowed: Callable[[Case], bool] = bool,
) -> Iterator[Case]:
    """`part` picks cases by position. A case that is not `allowed` is drawn again, a few times.

    Device time is scarce, so early in a stream each case is the one of many that promises most.
    """
    uncovered = Uncovered()
    runners_up: dict[Topic, list[Forecast]] = {}
    draws = zip(schedule(chosen), plain_cases(chosen, target, seed), strict=True)
    for position, (topic, draw) in enumerate(itertools.islice(draws, part.stop)):
        wanted, steered = position % part.step == part.start, position < _STEERED_CASES
        if not (wanted or steered):
            continue
        tries = filter(allowed, map(draw, range(_MOST_TRIES)))
        if steered:
            fresh = itertools.islice(tries, _CANDIDATES.get(topic.suite, _FEW_CANDIDATES))
            offers = [*map(forecast, fresh), *runners_up.get(topic, ())] or [forecast(draw(0))]
            best, *rest = sorted(offers, key=uncovered.worth, reverse=True)
            uncovered.cover(best)
            runners_up[topic] = rest[:_RUNNERS_UP]
        if wanted:
            yield best.case if steered else next(tries, None) or draw(0)
