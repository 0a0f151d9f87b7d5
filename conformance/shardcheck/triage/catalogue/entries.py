"""Reads the catalogue: its entries, their reproducers, and what was recorded of each."""

import re
from functools import cache
from importlib import resources

import msgspec
from msgspec import Struct
from packaging.specifiers import SpecifierSet

from shardcheck.storage import formats
from shardcheck_oracles.case import Case, Partitioner
from shardcheck_oracles.compiling import PARTITIONER, Compiler, Options
from shardcheck_oracles.outcome import Outcome

_SYMPTOMS = {
    "{wrong_value}": r"mismatch: (output \d+, )?(device|the sum)",
    "{wrong_shape}": (
        r"mismatch: wrong type"
        r"|error: INTERNAL: Shape mismatch during ToLiteral"
        r"|error: \w+: during context \[hlo verifier\]: (?!.*(Inconsistent conditional|precisions))"
    ),
    "{incompatible_shard}": r"crash: Check failed: ShapeUtil::Compatible\(shard_shape, sharded_",
    "{reshaped_operand}": (
        r"error: INVALID_ARGUMENT: (?!during)"
        r"|crash: Check failed: operand->shape\(\)\.is_unbounded"
    ),
}
_FOLDER = resources.files("shardcheck.triage")


class Entry(Struct, frozen=True, forbid_unknown_fields=True):
    """One way in which a known cause shows."""

    id: str
    title: str
    symptom: str
    """A pattern for the start of `verdict: detail`."""
    cause: str
    """One of `causes.toml`, or else the entry's own id."""
    versions: str = ""
    """Where its reproducer was seen to fail. This only describes, and never excuses."""
    report: str = ""
    check: str = ""
    """Where the GPU compiler fails, for a fault of its own that is no wrong value."""
    compilers: tuple[Compiler, ...] = ("cpu", "gpu")
    """Those that have it. A vendor's own is taken to be able to inherit CPU's."""
    partitioner: Partitioner | None = None
    option: str = ""
    """A compiler option without which it cannot happen."""
    older_options: Options = ()
    """For a compiler that has other names for the reproducer's options."""
    passes: tuple[str, ...] = (PARTITIONER,)
    """On a target, a wrong value must come from one of these."""
    ops: tuple[str, ...] = ()
    """One step of the case must be of one of these classes or functions, if any are given."""
    step: tuple[str, ...] = ()
    """Functions of `steps.py`, all of which must hold for that step."""
    condition: str = ""
    """A function of `conditions.py`, which must hold for something that the partitioner gets."""
    cures: tuple[str, ...] = ()
    """Names in `cures.CURES`. The shrunk case must pass with each of them."""
    only_if: str = ""
    """What the data must be like, for a fault that depends on it."""
    distinctive: bool = False
    """Whether its message names the check that failed, so that shrinking would tell no more."""
    certain: bool = False
    """Whether each such step fails, so that a hunt learns nothing from trying another."""
    erratic: bool = False
    """Whether it reads or writes stray memory, so that what happens is down to chance."""
    corrupts: bool = False
    """Whether a later case could crash in its place."""

    @property
    def gives_wrong_values(self) -> bool:
        return "{wrong_value}" in self.symptom or self.symptom.startswith("mismatch")

    @property
    def gives_wrong_shapes(self) -> bool:
        return "{wrong_shape}" in self.symptom

    def shows_as(self, outcome: Outcome) -> bool:
        pattern = self.symptom
        for name, text in _SYMPTOMS.items():
            pattern = pattern.replace(name, text)
        return bool(re.match(pattern, f"{outcome.verdict}: {outcome.detail}", re.DOTALL))

    def was_seen_in(self, version: str) -> bool:
        return _is_within(version, self.versions)


class Record(Struct, frozen=True, omit_defaults=True):
    """What `recording.py` measured for an entry."""

    wrong_values: tuple[str, ...] = ()
    """Each way in which a compiler was seen to get the reproducer's values wrong."""
    near_misses: tuple[Case, ...] = ()
    """Cases one edit away from the reproducer, which pass where it fails."""
    releases: tuple[str, ...] = ()
    """Those of JAX on which the reproducer was seen to fail."""


def wrong_values(outcome: Outcome) -> str:
    return f"{outcome.detail} {outcome.mismatch.wrong}" if outcome.mismatch else outcome.detail


@cache
def _is_within(version: str, versions: str) -> bool:
    return SpecifierSet(versions).contains(version, prereleases=True)


def _read(name: str, **shared: object) -> dict[str, Entry]:
    tables = msgspec.toml.decode((_FOLDER / "catalogue" / name).read_bytes())
    return {
        id_: msgspec.convert({"id": id_, "cause": id_, **shared, **table}, Entry)
        for id_, table in tables.items()
    }


ENTRIES = (
    _read("faults.toml") | _read("rule_faults.toml") | _read("gpu_faults.toml", compilers=["gpu"])
)
SHARED_CAUSES: dict[str, str] = msgspec.toml.decode(
    (_FOLDER / "catalogue/causes.toml").read_bytes()
)


def reproducer(entry: Entry) -> Case:
    source = _FOLDER / "reproducers" / f"{entry.id}.json"
    return formats.parse_case(source.read_bytes(), source)


@cache
def record(entry: Entry) -> Record:
    source = _FOLDER / "records" / f"{entry.id}.json"
    return formats.decoded(source.read_bytes(), Record, source) if source.is_file() else Record()
