"""A must-pass case that stock JAX passes is never excused.

`python -m shardcheck.qualification.stock BUNDLE...` records, in a checkout, which cases failed in
qualifications of built-in CPU.
"""

import sys
from collections.abc import Callable
from pathlib import Path

import msgspec
from packaging.version import Version

from shardcheck.backends.backend import Backend
from shardcheck.qualification import mustpass
from shardcheck.storage import formats, store
from shardcheck.triage.catalogue import matching
from shardcheck.triage.catalogue.entries import ENTRIES
from shardcheck_oracles.case import Case
from shardcheck_oracles.run import Environment

_RECORD = Path(__file__).with_name(f"stock-failures-{mustpass.LATEST}.json")


def _recorded() -> dict[str, list[str]]:
    """By JAX's version, the ids of the cases that built-in CPU fails."""
    return msgspec.json.decode(_RECORD.read_bytes(), type=dict[str, list[str]])


def _failures_expected(environment: Environment) -> set[str] | None:
    """A later JAX is held to the newest record. Other settings compile other programs."""
    recorded = _recorded()
    newest = max(recorded, key=Version, default="")
    is_later = bool(newest) and Version(environment.jax) > Version(newest)
    failures = recorded.get(newest if is_later else environment.jax)
    is_plain = environment.partitioner == "shardy" and not environment.compiler_options
    return set(failures) if failures is not None and is_plain and environment.devices > 1 else None


def excusable_cases(backend: Backend) -> Callable[[Case], bool]:
    environment, expected = backend.environment, _failures_expected(backend.environment)
    erratic = [
        entry for entry in ENTRIES.values() if entry.erratic and entry.was_seen_in(environment.jax)
    ]

    def fails_on_stock(case: Case) -> bool:
        if environment.builtin_cpu:
            by_chance = any(matching.suspicions(erratic, case, environment))
            return expected is None or case.id in expected or by_chance
        stock = filter(None, (backend.builtin_cpu(), backend.stock_gpu()))
        return any(checker.check(case)[1].failed for checker in stock)

    return fails_on_stock


def main() -> None:
    recorded = _recorded()
    for report in map(store.read_run, map(Path, sys.argv[1:])):
        recorded[report.summary.environment.jax] = sorted(report.failures)
    _RECORD.write_text(formats.pretty(recorded))


if __name__ == "__main__":
    main()
