"""Records what this JAX does with the reproducers, in a checkout.

python -m shardcheck.triage.catalogue.recording [--target NAME] [ID...]

An entry with no record gets near misses. Later runs, on other versions and on a target, add their
release and the wrong values that they see, and drop the near misses that fail there. Where no edit
gives a near miss, write one into the record by hand.
"""

import argparse
import itertools
from collections.abc import Iterator
from pathlib import Path

import msgspec
from packaging.version import Version

from shardcheck.backends.backend import DEVICES_FOR_REPRODUCERS, Backend
from shardcheck.backends.checker import Checker
from shardcheck.platforms.options import BackendOptions
from shardcheck.triage.catalogue import cures, entries, matching
from shardcheck.triage.catalogue.entries import Entry, Record
from shardcheck.triage.catalogue.sites import sites
from shardcheck.triage.catalogue.standing import reproduced
from shardcheck.triage.shrinking import simplify
from shardcheck.triage.shrinking.cuts import Cuts
from shardcheck.triage.shrinking.shrink import is_valid
from shardcheck_oracles.case import Case
from shardcheck_oracles.rewrite import pruned, renumbered

_MOST_TRIED = 6
_FOLDER = Path(__file__).parents[1] / "records"


def _neighbours(entry: Entry, case: Case) -> list[Iterator[Case]]:
    """For each kind of edit, what it makes of the reproducer."""
    cuts = itertools.chain(Cuts(case).fewer_outputs(), Cuts(case).endings())
    return [
        iter(cures.cured(case, entry, matching.culprits(entry, sites(case)))),
        *(edit(case) for edit in simplify.EDITS),
        map(pruned, cuts),
        map(pruned, itertools.chain(Cuts(case).unwrappings(), Cuts(case).bypasses())),
    ]


def _near_misses(entry: Entry, checker: Checker) -> list[Case]:
    case = entries.reproducer(entry)
    found: list[Case] = []
    for edited in _neighbours(entry, case):
        valid = (renumbered(each) for each in edited if each != case and is_valid(each))
        tried = ((each, checker.judged(each)) for each in itertools.islice(valid, _MOST_TRIED))
        passing = (each for each, outcome in tried if outcome.verdict == "pass")
        found += itertools.islice(passing, 1)
    # One that still splits something says more than one that does not.
    found.sort(key=lambda each: not any(s.splitting for s in each.shardings()))
    return list(dict.fromkeys(found))[: 2 if entry.distinctive else 4]


def _record(entry: Entry, checker: Checker) -> str:
    outcome, old = reproduced(entry, checker), entries.record(entry)
    expected = entry.was_seen_in(checker.environment.jax)
    is_present = outcome.failed and entry.shows_as(outcome)
    if not expected:
        return "FAILS OUTSIDE ITS VERSIONS" if is_present else ""
    values, near_misses = set(old.wrong_values), list(old.near_misses)
    if is_present and outcome.verdict == "mismatch" and not entry.erratic:
        values.add(entries.wrong_values(outcome))
    if near_misses:
        near_misses = [case for case in near_misses if not checker.judged(case).failed]
    elif is_present:
        near_misses = _near_misses(entry, checker)
    releases = {*old.releases, *[checker.environment.jax] * is_present}
    record = Record(tuple(sorted(values)), tuple(near_misses), tuple(sorted(releases, key=Version)))
    (_FOLDER / f"{entry.id}.json").write_bytes(msgspec.json.encode(record) + b"\n")
    if not is_present:
        return f"NOT REPRODUCED: {outcome.verdict} {outcome.symptom.gist}"
    return "" if near_misses else "NO NEAR MISS"


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--target")
    parser.add_argument("ids", nargs="*")
    given = parser.parse_args()
    options = BackendOptions(
        None if given.target else "cpu", devices=DEVICES_FOR_REPRODUCERS, target=given.target
    )
    with Backend(options) as backend:
        for entry in matching.in_compiler_of(backend.environment):
            if entry.id in (given.ids or entries.ENTRIES):
                if remark := _record(entry, backend.first):
                    print(f"{entry.id}: {remark}")
                if entry.corrupts:
                    backend.first.restart()


if __name__ == "__main__":
    main()
