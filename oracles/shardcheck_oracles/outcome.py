"""What a backend did with a case, and what the judge made of it."""

import re
from typing import Literal, NamedTuple, get_args

from msgspec import Struct

from shardcheck_oracles.case import Partitioner
from shardcheck_oracles.mesh import Sharding
from shardcheck_oracles.tensor import Array, Ints

Verdict = Literal["pass", "mismatch", "error", "crash", "timeout", "unsupported", "inconclusive"]
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)
FAILURES: tuple[Verdict, ...] = ("mismatch", "error", "crash", "timeout")

RAISED_IN = re.compile(r"\w+ in (\S+?)(?:, under (.+))?$", re.M)
"""How the detail of an error in JAX's Python begins: its function, and the rule that called it."""
Buffers = dict[int, Array]
"""One output's contents, by device."""


class Communication(Struct, frozen=True, array_like=True):
    """One collective in a compiled program."""

    op: str
    group_size: int
    dtype: str
    nbytes: int
    """The size of its result on each device."""


class Retry(Struct, frozen=True, array_like=True):
    """An op that JAX refused on explicit axes, and that then ran on automatic ones."""

    op: str
    refusal: str


class Witness(Struct, frozen=True, omit_defaults=True):
    """What really ran."""

    partitioner: Partitioner | None = None
    """None where nothing was compiled."""
    collectives: tuple[Communication, ...] = ()
    executables: int = 0
    memory: int = 0
    """The bytes that the compiler planned for each device."""
    passes: tuple[str, ...] = ()
    """The GPU compiler's collective passes that changed a module."""
    retries: tuple[Retry, ...] = ()

    @property
    def ops(self) -> list[str]:
        return sorted({collective.op for collective in self.collectives})


class Failure(Struct, frozen=True):
    verdict: Literal["error", "crash", "timeout", "unsupported", "inconclusive", "harness"]
    message: str

    def outcome(self) -> Outcome:
        message = without_folders(self.message)
        if self.verdict == "harness":
            return Outcome("inconclusive", message, harness_failed=True)
        return Outcome(self.verdict, message)


class Observation(Struct, frozen=True):
    runs: tuple[tuple[Buffers, ...], ...] = ()
    """The outputs of the first run, and of the first repeat that gave something else."""
    witness: Witness = Witness()
    failure: Failure | None = None
    propagated: dict[int, Sharding] = {}
    """The shardings that Shardy's propagation gave to values."""
    note: str = ""
    texts: dict[str, str] = {}
    """The compiler's input and output by file name, where they were asked for."""
    device_lists: frozenset[Ints] = frozenset()
    """The ordered lists of devices that communicated."""


class Mismatch(Struct, frozen=True):
    """Where one output is wrong."""

    output: int
    shape: Ints
    sharding: Sharding
    wrong: dict[int, Ints]
    """For each device at fault, the first wrong places, as flat indices into its buffer."""


class Outcome(Struct, frozen=True, omit_defaults=True):
    verdict: Verdict
    detail: str = ""
    witnesses: tuple[Witness, ...] = ()
    """One for each side."""
    sharded: bool = False
    """Whether the case spread data over several devices."""
    mismatch: Mismatch | None = None
    harness_failed: bool = False
    note: str = ""
    compiler_pass: str = ""
    """For a wrong value on a target, the pass whose output is the first to give it."""

    @property
    def failed(self) -> bool:
        return self.verdict in FAILURES

    @property
    def symptom(self) -> Symptom:
        if self.verdict in ("error", "crash"):
            return Symptom(self.verdict, gist(self.detail))
        if self.compiler_pass:
            return Symptom(self.verdict, self.compiler_pass)
        by_rule = self.verdict == "mismatch" and self.mismatch is None
        return Symptom(self.verdict, gist(self.detail.partition(":")[0]) if by_rule else "")


class Symptom(NamedTuple):
    """What must stay the same while a failure is shrunk."""

    verdict: Verdict
    gist: str


_PARTICULARS = re.compile(
    r"\b(?:pred|[a-z]+\d+\w*)\[[^\]]*\](?:\{[\d,]*\})?"  # HLO shapes
    r"|tensor<[^>]*>+|%[\w.-]+|\([^()]*\d[^()]*\)|\{[^{}]*\}|\[[^\]]*\d[^\]]*\]|0x\w+|-?\d+"
)


def gist(message: str) -> str:
    """A message's first line, without the shapes, names and numbers of one particular case."""
    line = message.strip().partition("\n")[0]
    if check := re.search(r"Check failed: (?:[^(]|\([^\d-])*?(?= \(-?\d|$| [A-Z%{])", line):
        return check[0].strip()[:120]
    line = re.split(r"[:,;]? %[\w.-]+ = ", line)[0]
    return " ".join(_PARTICULARS.sub("", line).split())[:120]


_FOLDERS = re.compile(r"""(?<=["'])/[^"'\n]*/|(?<![^\s=,;(\[@])/(?:[^\s/"',;]+/)+""")


def without_folders(text: str) -> str:
    """Results go to other people, so an absolute path keeps only its file's name."""
    return _FOLDERS.sub(".../", text)


def is_worse(before: Verdict, after: Verdict) -> bool:
    """A pass that is lost in any way, or a failure where there was none."""
    if before == "pass":
        return after != "pass"
    return after in FAILURES and before not in FAILURES
