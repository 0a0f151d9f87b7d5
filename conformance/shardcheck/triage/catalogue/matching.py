"""Compares a case with what the catalogue says of each fault. Nothing is run here."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from shardcheck.platforms import kinds
from shardcheck.triage.catalogue import conditions, cures, steps
from shardcheck.triage.catalogue.entries import ENTRIES, Entry
from shardcheck.triage.catalogue.nodes import Node
from shardcheck.triage.catalogue.sites import Site, sites
from shardcheck.triage.shrinking.cuts import Cuts
from shardcheck.triage.shrinking.shrink import is_valid
from shardcheck_oracles import ops
from shardcheck_oracles.case import Case
from shardcheck_oracles.outcome import Outcome
from shardcheck_oracles.program import Step
from shardcheck_oracles.run import Environment, Finding

_WHOLE_CASE_CURES = ("drop_option", "skip_pass", "off_coprime_axes", "no_partial_sums")


class Suspicion(NamedTuple):
    entry: Entry
    culprits: frozenset[int]
    """The results of the steps that the fault would be in."""


def _is_of_kind(op: ops.Op, kind: str) -> bool:
    return isinstance(op, getattr(ops, kind)) if hasattr(ops, kind) else op.name == kind


def is_such_a_step(site: Site, op_kinds: Sequence[str], tests: Sequence[str]) -> bool:
    """A kind is a class of ops, or the name of one library function or wrapper."""
    if op_kinds and not any(_is_of_kind(site.op, kind) for kind in op_kinds):
        return False
    return all(getattr(steps, name)(site) for name in tests)


def _may_hold_such_a_step(site: Site, entry: Entry) -> bool:
    """JAX makes other ops of a library call, and of a step under a transform.

    The entry's message or its condition on the partitioner's input must then tell it apart.
    """
    if not all(hasattr(ops, kind) for kind in entry.ops):
        return False  # Nothing stands for a function that is named.
    expands = isinstance(site.op, ops.Library) or site.batched or steps.differentiated(site)
    is_told_apart = entry.distinctive or (entry.condition and entry.cures == ("replicate",))
    surroundings = [name for name in entry.step if name in steps.OF_SURROUNDINGS]
    return expands and bool(is_told_apart) and is_such_a_step(site, (), surroundings)


def culprits(entry: Entry, places: Iterable[Site], *, widely: bool = False) -> frozenset[int]:
    return frozenset(
        value
        for site in places
        if is_such_a_step(site, entry.ops, entry.step)
        or (widely and _may_hold_such_a_step(site, entry))
        for value in site.step.results
    )


def culprit_steps(entry: Entry, case: Case) -> list[Step]:
    values = culprits(entry, sites(case))
    return [step for step in case.program.walk() if not values.isdisjoint(step.results)]


def meets_condition(entry: Entry, nodes: Iterable[Node]) -> bool:
    return any(map(getattr(conditions, entry.condition), nodes))


def in_compiler_of(environment: Environment) -> list[Entry]:
    compiler = kinds.platform_of(environment).compiler
    inherited = "cpu" if compiler == "other" else compiler
    return [entry for entry in ENTRIES.values() if inherited in entry.compilers]


def expected_of(environment: Environment) -> list[Entry]:
    """The entries whose reproducers were seen to fail, every time, on such a compiler."""
    is_gpu = kinds.platform_of(environment).compiler == "gpu"
    return [
        entry
        for entry in in_compiler_of(environment)
        if entry.was_seen_in(environment.jax)
        and not entry.erratic
        and not (is_gpu and "cpu" in entry.compilers)
    ]


def suspicions(
    entries: Iterable[Entry], case: Case, environment: Environment, *, widely: bool = False
) -> Iterator[Suspicion]:
    """The entries whose kind of step the case has, under settings that let them happen."""
    places, partitioner = sites(case), case.partitioner or environment.partitioner
    for entry in entries:
        has_option = not entry.option or entry.option in dict(case.compiler_options)
        may_happen = has_option and entry.partitioner in (None, partitioner)
        if may_happen and (values := culprits(entry, places, widely=widely)):
            yield Suspicion(entry, values)


def showing_as(outcome: Outcome, entries: Iterable[Entry]) -> list[Entry]:
    return [
        entry
        for entry in entries
        if entry.shows_as(outcome) and outcome.compiler_pass in ("", *entry.passes)
    ]


def remains(case: Case, suspicion: Suspicion) -> Case | None:
    """The case without what sets a fault off, if anything of it is left."""
    if case.law:
        return None
    entry, values = suspicion
    if entry.cures and entry.cures[0] in _WHOLE_CASE_CURES:
        rest = cures.cured(case, entry, values)[0]
    else:
        rest = Cuts(case).without(values)
    return rest if rest.program.steps and rest != case and is_valid(rest) else None


def needed_options(finding: Finding) -> list[str]:
    if finding.known:
        option = ENTRIES[finding.known].option
        return [option] if option else []
    return [name for name, _ in finding.case.compiler_options]


def may_corrupt_memory(case: Case, environment: Environment) -> bool:
    """A precaution, which excuses nothing. So here the versions may decide."""
    risky = [e for e in ENTRIES.values() if e.corrupts and e.was_seen_in(environment.jax)]
    return bool(risky) and any(suspicions(risky, case, environment))


def has_returned(finding: Finding, environment: Environment) -> bool:
    return bool(finding.known and not ENTRIES[finding.known].was_seen_in(environment.jax))
