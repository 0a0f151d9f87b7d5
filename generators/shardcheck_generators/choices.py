"""The one source of randomness that generators draw from."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache

from hypothesis import strategies as st

_BLOCK, _UNBIASED = 1 << 1024, 1 << 20


@cache
def _integers_below(count: int) -> st.SearchStrategy[int]:
    return st.integers(0, count - 1)


class Choices:
    """Reduces every decision to "a number below n", of which 0 is the simplest.

    Hypothesis supplies those numbers. A hunt can also replay and mutate a list of them.
    """

    def __init__(self, below: Callable[[int], int]) -> None:
        self._below = below

    @classmethod
    def drawn(cls, draw: st.DrawFn) -> Choices:
        return cls(lambda count: draw(_integers_below(count)))

    @classmethod
    def drawn_in_blocks(cls, draw: st.DrawFn) -> Choices:
        """Takes the choices as digits of long numbers, which is faster, and shrinks badly."""
        digits, span = 0, 1

        def below(count: int) -> int:
            nonlocal digits, span
            if span < count * _UNBIASED:
                digits, span = draw(_integers_below(_BLOCK)), _BLOCK
            digits, choice = divmod(digits, count)
            span //= count
            return choice

        return cls(below)

    def below(self, count: int) -> int:
        return self._below(count) if count > 1 else 0

    def integer(self, low: int, high: int) -> int:
        return low + self.below(high - low + 1)

    def chance(self, probability: float) -> bool:
        return self.below(256) >= 256 * (1 - probability)

    def pick[T](self, options: Sequence[T]) -> T:
        return options[self.below(len(options))]

    def weighted[T](self, options: Sequence[T], weights: Sequence[float]) -> T:
        point = (self.below(4096) + 0.5) / 4096 * sum(weights)
        for option, weight in zip(options, weights, strict=True):
            point -= weight
            if point < 0:
                return option
        return options[-1]

    def subset[T](self, options: Iterable[T], probability: float = 0.5) -> tuple[T, ...]:
        return tuple(option for option in options if self.chance(probability))

    def shuffled[T](self, options: Iterable[T]) -> tuple[T, ...]:
        left = list(options)
        return tuple(left.pop(self.below(count)) for count in range(len(left), 0, -1))

    def some[T](self, options: Iterable[T], at_least: int = 1) -> tuple[T, ...]:
        """At least this many of the options, in any order."""
        order = self.shuffled(options)
        return order[: self.integer(min(at_least, len(order)), len(order))]


def strategy[T](
    build: Callable[[Choices], T], source: Callable[[st.DrawFn], Choices] = Choices.drawn
) -> st.SearchStrategy[T]:
    @st.composite
    def built(draw: st.DrawFn) -> T:
        return build(source(draw))

    return built()
