"""Plants a regression beside each entry for wrong values, which triage must not excuse."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from shardcheck.backends.backend import Backend
from shardcheck.planting.regressions import regressed, strikes
from shardcheck.platforms.options import Regression
from shardcheck.selftest.trial import Catch
from shardcheck.triage.bench import Bench
from shardcheck.triage.catalogue import entries, matching
from shardcheck.triage.catalogue.entries import Entry
from shardcheck.triage.catalogue.sites import sites
from shardcheck.triage.investigation import Investigation
from shardcheck.triage.ledger import Ledger
from shardcheck_oracles.case import Case
from shardcheck_oracles.infer import case_types
from shardcheck_oracles.run import Environment

CONFINEMENTS = ("", "/one-type", "/one-rank")
_MOST_TRIED = 40


class Planting(NamedTuple):
    regression: Regression
    cases: list[Case]
    """Those that it changes, with the ones that the entry might take for its own first."""


def names(environment: Environment) -> list[str]:
    beside = [e for e in matching.in_compiler_of(environment) if e.gives_wrong_values]
    return [f"beside-{entry.id}{confinement}" for entry in beside for confinement in CONFINEMENTS]


def _regressions(entry: Entry, confinement: str, cases: Sequence[Case]) -> Iterator[Regression]:
    """A confined one spares the reproducer and its near misses, so the entry stays in force."""
    own = [entries.reproducer(entry), *entries.record(entry).near_misses]
    everywhere = Regression(entry.ops or ("AllGather", "CollectivePermute"))
    if not confinement:
        yield everywhere
        return
    counts: Counter[Regression] = Counter()
    for site in (site for case in cases for site in sites(case) if not site.leaving):
        if strikes(everywhere, site.step, case_types(site.case)):
            result = site.results[-1]
            confined = everywhere._replace(rank=result.rank)
            if confinement == "/one-type":
                confined = everywhere._replace(dtype=result.dtype)
            counts[confined] += 1 + 100 * matching.is_such_a_step(site, entry.ops, entry.step)
    common = [regression for regression, _ in counts.most_common()]
    yield from (each for each in common if all(regressed(case, each) == case for case in own))
    yield from common


def planting(name: str, cases: Sequence[Case]) -> Planting | None:
    id_, slash, confinement = name.removeprefix("beside-").partition("/")
    entry = entries.ENTRIES[id_]
    regression = next(_regressions(entry, slash + confinement, cases), None)
    if regression is None:
        return None
    changed = [case for case in cases if not case.law and regressed(case, regression) != case]
    changed.sort(key=lambda case: not matching.culprits(entry, sites(case)))
    return Planting(regression, changed)


def first_catch(planted: Planting, stock: Backend) -> Catch | None:
    """The first case that only the regression fails must give a finding that is new."""
    with Backend(replace(stock.options, regression=planted.regression)) as backend:
        checker = backend.first
        bench = Bench(backend, checker, backend.own_screener(checker), hunting=False)
        investigation = Investigation(bench, Ledger(), "nothing")
        for count, case in enumerate(itertools.islice(planted.cases, _MOST_TRIED), 1):
            outcome = checker.judged(case)
            if outcome.verdict == "mismatch" and stock.first.judged(case).verdict == "pass":
                is_new = any(each.is_new for each in investigation.findings(case, outcome))
                return Catch(count, case.suite, case.topic, outcome.verdict) if is_new else None
    return None
