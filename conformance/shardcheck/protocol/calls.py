"""The calls that a worker answers. The parent cannot import the functions, which import JAX."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, ParamSpec, TypeVar

from shardcheck.platforms.options import BackendOptions, Membership
from shardcheck_oracles.case import Case
from shardcheck_oracles.compiling import Option
from shardcheck_oracles.outcome import Failure, Observation, Outcome
from shardcheck_oracles.run import Environment

Arguments = ParamSpec("Arguments")
Answer = TypeVar("Answer")


@dataclass(frozen=True)
class Request(Generic[Answer]):
    name: str
    arguments: tuple[object, ...]


@dataclass(frozen=True)
class Call(Generic[Arguments, Answer]):
    name: str

    def __call__(self, *arguments: Arguments.args, **named: Arguments.kwargs) -> Request[Answer]:
        return Request(self.name, arguments)

    def answered_by(
        self, function: Callable[Arguments, Answer]
    ) -> tuple[str, Callable[..., object]]:
        """Lets mypy compare the function with what the parent expects of it."""
        return self.name, function


start = Call[[BackendOptions, Membership | None], bool]("start")
leave = Call[[], None]("leave")

describe = Call[[BackendOptions], Environment]("describe")
local_devices = Call[[], tuple[str, int]]("local_devices")
refused_options = Call[[Sequence[Option], str | None], dict[Option, str]]("refused_options")

observe = Call[[Case, Environment, bool], Observation]("observe")
observe_on_target = Call[[Case, Environment, bool], Observation]("observe_on_target")
plan = Call[[Case, Environment], Observation]("plan")
plan_on_target = Call[[Case, Environment], Observation]("plan_on_target")
lowered_texts = Call[[Case, Environment], dict[str, str]]("lowered_texts")
partitioner_inputs = Call[[Case, Environment], list[str]]("partitioner_inputs")

screen = Call[[Sequence[Case], Environment], list[Outcome] | Failure]("screen")
first_wrong_pass = Call[[Case, Environment, str], str | None]("first_wrong_pass")

normalised = Call[[str, str], tuple[str, str]]("normalised")
as_stablehlo = Call[[str], str]("as_stablehlo")
