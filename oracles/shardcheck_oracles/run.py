"""The records that a run stores."""

from typing import Literal, NamedTuple

from msgspec import Struct

from shardcheck_oracles.case import Case, Partitioner
from shardcheck_oracles.compiling import Options
from shardcheck_oracles.coverage import Use
from shardcheck_oracles.outcome import Outcome, Verdict
from shardcheck_oracles.scope import Suite
from shardcheck_oracles.tensor import DType

FORMAT = 1
NOT_CLAIMED = "not claimed"

Level = Literal["placement", "collectives", "programs", "transforms"]
LEVELS: dict[Level, tuple[Suite, ...]] = {
    "placement": ("placement",),
    "collectives": ("collectives", "identities"),
    "programs": ("programs", "propagation"),
    "transforms": ("transforms", "training"),
}
"""The steps that a young backend climbs, in order."""


class Environment(Struct, frozen=True, omit_defaults=True):
    """A backend, as a worker found it."""

    jax: str
    jaxlib: str
    platform: str
    partitioner: Partitioner
    devices: int
    device_kind: str = ""
    platform_version: str = ""
    partitioners: tuple[Partitioner, ...] = ()
    dtypes: tuple[DType, ...] = ()
    shardy_ops: tuple[str, ...] = ()
    """The Shardy collectives that this jaxlib can lower."""
    can_screen: bool = False
    builtin_cpu: bool = False
    processes: int = 1
    plugin_sha256: str | None = None
    flags: dict[str, str] = {}
    target: str | None = None
    """The GPU that was compiled for, where none was there and the simulator ran the result."""
    nearest_target: str | None = None
    """For real NVIDIA GPUs, the target that is most like them."""
    compiler_options: Options = ()
    """Those that were given to every compilation."""

    @property
    def name(self) -> str:
        return f"target {self.target}" if self.target else self.platform

    @property
    def caveat(self) -> str:
        """What every report of a target must say."""
        if not self.target:
            return ""
        return f"XLA's compiler for {self.target} was tested, in simulation. No hardware was."

    def __str__(self) -> str:
        return f"jax {self.jax}, {self.name}, {self.partitioner}"


Change = Literal["worse", "no worse"]


class Result(Struct, frozen=True, omit_defaults=True):
    """A line of `results.jsonl`."""

    id: str
    suite: str
    topic: str
    verdict: Verdict
    seconds: float
    mesh: str
    uses: tuple[Use, ...]
    outcome: Outcome
    case: Case
    route: str | None = None
    change: Change | None = None
    """Against the run's baseline, if that has the case."""


Blame = Literal["op", "sharding", "backend", "unknown"]
"""Wrong unsharded too; a sharding fault that built-in CPU has; or this backend's own."""

Trial = Literal["right", "wrong", "not run"]


Stage = Literal["tracing", "shardy", "xla", "runtime"]


class Origin(Struct, frozen=True, omit_defaults=True):
    """Where a failure begins."""

    stage: Stage
    place: str = ""
    """The function of JAX's, or the pass."""
    opcode: str = ""
    instruction: str = ""
    """The first that goes wrong, with its operands' types."""


class Finding(Struct, frozen=True):
    """One cause of failures, with its smallest case."""

    verdict: Verdict
    known: str | None
    ops: tuple[str, ...]
    case: Case
    outcome: Outcome
    case_ids: tuple[str, ...]
    unsharded: Trial = "not run"
    builtin_cpu: Trial = "not run"
    partitioned: Trial = "not run"
    """What the partitioned program gives in simulation."""
    recurs: bool = True
    shrunk: bool = True
    """False where the run was stopped first."""
    simulated: bool = False
    """Seen in simulation alone, on a mesh too large to run."""
    explanation: str = ""
    """The catalogue's title for a known fault."""
    shrink_seconds: float = 0.0
    waiver: str | None = None
    stock_gpu: Trial = "not run"
    """On real GPUs, what the case gives on the nearest target."""
    workaround: str = ""
    versions: str = ""
    """The JAX releases in which a known fault was seen."""
    exposure: str = ""
    """What a user's own data would have to be like, where only generated data showed the fault."""
    in_baseline: bool = False
    origin: Origin | None = None
    seen_on: tuple[str, ...] = ()
    """The releases on which a known fault's reproducer was run and failed."""
    has_returned: bool = False
    """Whether this JAX is outside a known fault's `versions`."""

    @property
    def blame(self) -> Blame:
        if not self.recurs:
            return "unknown"
        if self.builtin_cpu == "right":
            return "backend"
        if self.unsharded == "wrong":
            return "op"
        return "sharding" if self.builtin_cpu == "wrong" or self.simulated else "unknown"

    @property
    def cause(self) -> tuple[object, ...]:
        """Findings with equal causes are merged. A message that names its check needs no opcode."""
        if self.known or not self.origin:
            return self.likeness
        symptom, origin = self.outcome.symptom, self.origin
        is_telling = self.verdict != "mismatch" and not symptom.gist.startswith("killed by")
        opcode = "" if is_telling and origin.stage != "runtime" else origin.opcode
        return (symptom, origin.stage, origin.place, opcode, self.waiver, self.in_baseline)

    @property
    def likeness(self) -> tuple[object, ...]:
        """What can be compared before a finding's origin is known."""
        if self.known:
            return (self.known, self.verdict, self.exposure, self.in_baseline)
        culprits = frozenset(self.ops) if self.recurs and self.shrunk else None
        return (self.outcome.symptom, culprits, self.waiver, self.in_baseline)

    @property
    def is_new(self) -> bool:
        return not (self.known or self.waiver)


class Waiver(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A vendor's admission of a fault. It covers findings that shrink to all of `ops`."""

    id: str
    ops: tuple[str, ...]
    verdict: Literal["mismatch", "error", "crash", "timeout"]
    reason: str
    bug: str
    dtypes: tuple[DType, ...] = ()
    message: str = ""
    """Text that the finding's message must contain."""


class FindingEntry(Struct, frozen=True):
    """A finding, as `summary.json` lists it. Paths are relative to the run's folder."""

    verdict: Verdict
    known: str | None
    cases: int
    ops: tuple[str, ...]
    case: str
    script: str
    blame: Blame
    simulated: bool
    waiver: str | None
    compiler_pass: str | None = None


class Plan(Struct, frozen=True, omit_defaults=True):
    """What a run set out to test. Its verdict compares this with what was judged."""

    cases: dict[str, int] = {}
    """How many at least, for each suite."""
    part: tuple[int, int] = (1, 1)
    whole: int | None = None
    """The number of cases in all the parts."""
    level: Level | None = None
    """The one that a qualification must reach."""
    gaps: tuple[str, ...] = ()
    """What could not even be tried."""


class LevelResult(NamedTuple):
    level: Level
    state: str
    passed: int
    new: int
    known: int
    waived: int
    unclaimed: int
    unjudged: int


class Refusals(NamedTuple):
    """Cases that were refused for one reason."""

    listed_as: str | None
    """None where this backend is not expected to refuse them."""
    message: str
    cases: int
    retried: bool
    """Whether it was an op on explicit axes, which then ran on automatic ones."""


class Conclusion(NamedTuple):
    status: int
    reason: str
    failing: frozenset[int] = frozenset()
    """The places of the findings that fail the run."""
    levels: tuple[LevelResult, ...] = ()
    refusals: tuple[Refusals, ...] = ()


class Summary(Struct, kw_only=True):
    format: int = FORMAT
    command: str
    environment: Environment
    seed: int | None = None
    strict: bool = False
    plan: Plan | None = None
    """The first release stored none."""
    complete: bool = False
    """False while a run is going, and if it was stopped."""
    status: int | None = None
    seconds: float = 0.0
    counts: dict[Verdict, int] = {}
    screened: int = 0
    traced: int = 0
    """Cases of a hunt that JAX only traced."""
    drifted: int = 0
    """Cases that failed in simulation, and passed on the built-in CPU backend that it imitates."""
    screened_passes: dict[str, int] = {}
    """How many screened modules each collective pass changed."""
    findings: list[FindingEntry] = []
    fixed: list[str] = []
    """The known faults that this JAX was expected to have, and whose reproducers pass."""
    waivers: tuple[Waiver, ...] = ()
    notes: list[str] = []
    """What was scaled, emulated, inferred or left out of a checked file."""
