"""The calls that a worker answers. The parent cannot import the functions, which import JAX."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from shardcheck.platforms.options import BackendOptions, Membership
from shardcheck_oracles.compiling import Option

if TYPE_CHECKING:  # The first worker starts before the parent has imported NumPy.
    from shardcheck_oracles.case import Case
    from shardcheck_oracles.outcome import Failure, Observation, Outcome
    from shardcheck_oracles.run import Environment


class Parsed(NamedTuple):
    """One public function of a user's module."""

    name: str
    hlo: str
    """As XLA prints it."""
    stablehlo: str = ""
    """What to compile, if it can be compiled as given."""
    input_shardings: Sequence[str] = ()
    output_shardings: Sequence[str] = ()


@dataclass(frozen=True)
class Request[Answer]:
    name: str
    arguments: tuple[object, ...]


@dataclass(frozen=True)
class Call[**Arguments, Answer]:
    name: str

    def __call__(self, *arguments: Arguments.args, **named: Arguments.kwargs) -> Request[Answer]:
        return Request(self.name, arguments)

    def answered_by(
        self, function: Callable[Arguments, Answer]
    ) -> tuple[str, Callable[..., object]]:
        """Lets mypy compare the function with what the parent expects of it."""
        return self.name, function


start: Call[[BackendOptions, Membership | None], bool] = Call("start")
leave: Call[[], None] = Call("leave")

describe: Call[[BackendOptions], Environment] = Call("describe")
local_devices: Call[[], tuple[str, int]] = Call("local_devices")
refused_options: Call[[Sequence[Option], str | None], dict[Option, str]] = Call("refused_options")

observe: Call[[Case, Environment, bool], Observation] = Call("observe")
observe_on_target: Call[[Case, Environment, bool], Observation] = Call("observe_on_target")
plan: Call[[Case, Environment], Observation] = Call("plan")
plan_on_target: Call[[Case, Environment], Observation] = Call("plan_on_target")
lowered_texts: Call[[Case, Environment], dict[str, str]] = Call("lowered_texts")
partitioner_inputs: Call[[Case, Environment], list[str]] = Call("partitioner_inputs")

dump_each_pass: Call[[Case, Environment, str], None] = Call("dump_each_pass")
primitives: Call[[Case, Environment], list[str]] = Call("primitives")
all_primitives: Call[[], list[str]] = Call("all_primitives")
screen: Call[[Sequence[Case], Environment], list[Outcome] | Failure] = Call("screen")
trace: Call[[Sequence[Case], Environment], list[Failure | None]] = Call("trace")
first_wrong_pass: Call[[Case, Environment, str], str | None] = Call("first_wrong_pass")

parsed: Call[[str | bytes, str], tuple[list[Parsed], str]] = Call("parsed")
as_hlo: Call[[str], str] = Call("as_hlo")
as_stablehlo: Call[[str], str] = Call("as_stablehlo")
