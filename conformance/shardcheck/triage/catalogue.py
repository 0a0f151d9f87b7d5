"""Matches shrunk cases against the known faults of JAX and XLA."""

import re
from collections.abc import Iterator
from functools import cache
from importlib import resources

from packaging.specifiers import SpecifierSet

from shardcheck.platforms import kinds
from shardcheck.storage import formats
from shardcheck.triage.fault import KnownFault
from shardcheck.triage.known_faults import KNOWN_FAULTS
from shardcheck.triage.sites import sites
from shardcheck_oracles.case import Case
from shardcheck_oracles.outcome import Outcome
from shardcheck_oracles.run import Environment, Finding


@cache
def affects(fault: KnownFault, version: str) -> bool:
    return SpecifierSet(fault.versions).contains(version, prereleases=True)


def is_in_compiler(fault: KnownFault, environment: Environment) -> bool:
    compiler = kinds.platform_of(environment).compiler
    return ("cpu" if compiler == "other" else compiler) in fault.compilers


def matches(
    case: Case, outcome: Outcome, environment: Environment
) -> Iterator[tuple[KnownFault, set[int]]]:
    """The known faults that fit, each with the values of the steps that it would be in."""
    described = descriptions(case, outcome, environment)
    return (each for each in described if is_in_compiler(each[0], environment))


def descriptions(
    case: Case, outcome: Outcome, environment: Environment
) -> Iterator[tuple[KnownFault, set[int]]]:
    """The same, whichever compilers have them."""
    symptom, places = f"{outcome.verdict}: {outcome.detail}", sites(case)
    partitioner = case.partitioner or environment.partitioner
    for fault in KNOWN_FAULTS:
        if (
            re.match(fault.symptom, symptom, re.DOTALL)
            and outcome.compiler_pass in ("", *fault.passes)
            and (not fault.option or fault.option in dict(case.compiler_options))
            and fault.partitioner in (None, partitioner)
            and affects(fault, environment.jax)
            and (values := {v for site in places if fault.site(site) for v in site.step.results})
        ):
            yield fault, values


def needed_options(finding: Finding) -> list[str]:
    if finding.known:
        return [
            fault.option for fault in KNOWN_FAULTS if fault.id == finding.known and fault.option
        ]
    return [name for name, _ in finding.case.compiler_options]


def reproducer(fault: KnownFault) -> Case:
    source = resources.files(__package__).joinpath("reproducers", f"{fault.id}.json")
    return formats.parse_case(source.read_bytes(), source)


def may_corrupt_memory(case: Case, environment: Environment) -> bool:
    faults = [each for each in KNOWN_FAULTS if each.corrupts and affects(each, environment.jax)]
    return any(fault.site(site) for fault in faults for site in sites(case))
