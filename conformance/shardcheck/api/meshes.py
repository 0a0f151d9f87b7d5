"""The meshes that hand-sharded code is tried on, smallest first."""

import heapq
import math
from collections.abc import Collection, Iterator, Sequence

_PLAIN_SIZES = (2, 3, 4, 5, 6, 7, 8, 12, 16)
_LONGEST_AXIS, _MOST_DEVICES = 64, 128
_MOST_DIVISORS, _MOST_JOINT = 3, 6


class MeshSearch:
    """Each axis by itself at many sizes, and several at once at the sizes that they accept."""

    def __init__(self, axes: Sequence[str], dimensions: Collection[int]) -> None:
        self._axes = axes
        divisors = [
            size
            for size in range(2, _LONGEST_AXIS + 1)
            if size not in _PLAIN_SIZES and any(n and n % size == 0 for n in dimensions)
        ]
        self._ones = (1,) * len(axes)
        alone = [
            (*self._ones[:place], size, *self._ones[place + 1 :])
            for place in range(len(axes))
            for size in (*_PLAIN_SIZES, *divisors[:_MOST_DIVISORS])
        ]
        self._waiting = [(math.prod(sizes), sizes) for sizes in (self._ones, *alone)]
        heapq.heapify(self._waiting)
        self._seen = {sizes for _, sizes in self._waiting}
        self.accepted: list[tuple[int, ...]] = []
        self._joint_given = 0

    def __iter__(self) -> Iterator[dict[str, int]]:
        while self._waiting:
            _, sizes = heapq.heappop(self._waiting)
            is_joint = sum(size > 1 for size in sizes) > 1
            self._joint_given += is_joint
            if not is_joint or self._joint_given <= _MOST_JOINT * (len(sizes) - 1):
                yield dict(zip(self._axes, sizes, strict=True))

    def accept(self, mesh: dict[str, int]) -> None:
        """The function can be traced on this mesh."""
        sizes = tuple(mesh.values())
        for other in self.accepted:
            if all(min(pair) == 1 for pair in zip(sizes, other, strict=True)):
                joint = tuple(map(max, sizes, other, strict=True))
                if joint not in self._seen and math.prod(joint) <= _MOST_DEVICES:
                    self._seen.add(joint)
                    heapq.heappush(self._waiting, (math.prod(joint), joint))
        self.accepted.append(sizes)
