"""What runs of generated cases set out to test."""

import itertools
from collections import Counter
from collections.abc import Iterable

from shardcheck.backends.backend import Backend
from shardcheck_generators import stream, topics
from shardcheck_oracles.run import Plan
from shardcheck_oracles.scope import SUITES
from shardcheck_oracles.tensor import DTYPES, WIDE_DTYPES


def missing_types(backend: Backend) -> tuple[str, ...]:
    """Generators keep to the types that a backend holds, so no case would show this."""
    claimed = backend.profile.claims.dtypes if backend.profile else None
    optional = () if backend.environment.builtin_cpu else WIDE_DTYPES
    wanted = [dtype for dtype in DTYPES if dtype not in optional] if claimed is None else claimed
    lacking = [dtype for dtype in wanted if dtype not in backend.environment.dtypes]
    return (f"the backend has no {', '.join(lacking)}, and no profile says so",) if lacking else ()


def generated(
    backend: Backend, suites: Iterable[str], cases: int | None, part: tuple[int, int]
) -> Plan:
    """A run that is limited by time alone must at least get to each suite."""
    chosen = [suite for suite in SUITES if suite in suites]
    counts = Counter(chosen)
    if cases:
        schedule = stream.schedule(topics.in_suites(chosen))
        index, count = part
        counts = Counter(t.suite for t in itertools.islice(schedule, index - 1, cases, count))
    return Plan(
        {suite: counts[suite] for suite in chosen}, part, cases, gaps=missing_types(backend)
    )
