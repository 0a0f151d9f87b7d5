"""Finds the cases that spoil a pack."""

from collections.abc import Callable, Sequence


class Bisection[Item, Spoilage]:
    """Each item ends up in a pack that holds together, or is handed to `blame` by itself.

    `screen` gives None for a pack that holds. `suspects` names the likely culprits of a failure.
    With `may_infer`, an item is blamed when all others are clear, and need not fail alone.
    """

    def __init__(
        self,
        screen: Callable[[list[Item]], Spoilage | None],
        suspects: Callable[[list[Item], Spoilage], list[Item]],
        blame: Callable[[Item, Spoilage], None],
        *,
        may_infer: bool,
    ) -> None:
        self._screen, self._suspects, self._blame = screen, suspects, blame
        self._may_infer = may_infer

    def holds(self, pack: list[Item]) -> bool:
        failure = self._screen(pack)
        if failure is not None:
            self._split(pack, failure)
        return failure is None

    def _split(self, pack: list[Item], failure: Spoilage) -> None:
        if len(pack) == 1:
            self._blame(pack[0], failure)
            return
        suspects = self._suspects(pack, failure) or pack
        likely = suspects[len(suspects) // 2 :]
        rest = [each for each in pack if all(each is not suspect for suspect in likely)]
        if self._may_infer and len(suspects) == 1:
            self._split(likely, failure)
            self.holds(rest)
        elif self.holds(likely) and self._may_infer:
            self._split(rest, failure)
        else:
            self.holds(rest)


def first_culprit[Item](items: list[Item], has_one: Callable[[list[Item]], bool]) -> Item:
    """Of items among which there is known to be one."""
    while len(items) > 1:
        half = items[: len(items) // 2]
        items = half if has_one(half) else items[len(half) :]
    return items[0]


def fewest[Item](items: Sequence[Item], fails: Callable[[list[Item]], bool]) -> list[Item]:
    """Of items that fail together, some that still do, and of which none can be spared."""
    kept, size = list(items), len(items) // 2
    while size:
        fewer = (kept[:start] + kept[start + size :] for start in range(0, len(kept), size))
        smaller = next((some for some in fewer if some and fails(some)), None)
        kept, size = (smaller, size) if smaller else (kept, size // 2)
    return kept
