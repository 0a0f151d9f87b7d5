"""Finds the pass of a target's compiler that first makes a case's values wrong."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from shardcheck.child.compilers import (
    Compile,
    Module,
    Settings,
    TargetCompiler,
    screening,
)
from shardcheck.child.imitation import Imitation
from shardcheck_oracles.case import Case
from shardcheck_oracles.compiling import PARTITIONER, without_passes
from shardcheck_oracles.judge import judge
from shardcheck_oracles.outcome import Verdict
from shardcheck_oracles.run import Environment


class _Rewound:
    """Gives the modules of a side's calls as they were when compiling had got to `position`.

    Positions count through the stages of the first call, and then through those of the next.
    """

    def __init__(self, devices: Sequence[Any], modules: Sequence[Module], position: int) -> None:
        self.devices, self._modules, self._position = devices, iter(modules), position

    def module(self, compile_: Compile, options: Settings) -> Module:
        stages = next(self._modules).stages
        stage = stages[max(0, min(self._position, len(stages) - 1))]
        self._position -= len(stages)
        return Module(stage.text)


def _is_wrong_once_partitioned(side: Case, environment: Environment) -> bool:
    """Most wrong values are, and this needs no dump of each pass."""
    compiler = screening(environment)
    recorded = Imitation(compiler)
    recorded.observe(side, environment)
    if not recorded.modules or not all(module.stages for module in recorded.modules):
        return False
    rewound = Imitation(_Rewound(compiler.devices, recorded.modules, 0))
    return judge(side, [rewound.observe(side, environment)]).verdict == "mismatch"


def _is_right_without(compiler_pass: str, side: Case, environment: Environment) -> bool:
    options = tuple(without_passes(dict(side.compiler_options), [compiler_pass]).items())
    seen = Imitation(screening(environment)).observe(side.with_options(options), environment)
    return judge(side, [seen]).verdict == "pass"


def _search(side: Case, environment: Environment, likely: str) -> str | None:
    assert environment.target
    if _is_wrong_once_partitioned(side, environment):
        return PARTITIONER
    if likely not in ("", PARTITIONER) and _is_right_without(likely, side, environment):
        return likely
    compiler = TargetCompiler(environment.target, each_pass=True)
    recorded = Imitation(compiler)
    if judge(side, [recorded.observe(side, environment)]).verdict != "mismatch":
        return None
    names = [stage.compiler_pass for module in recorded.modules for stage in module.stages]

    def verdict_at(position: int) -> Verdict:
        rewound = _Rewound(compiler.devices, recorded.modules, position)
        return judge(side, [Imitation(rewound).observe(side, environment)]).verdict

    first = verdict_at(0)
    if first == "mismatch":
        return PARTITIONER
    # The last of these is wrong, and the first is right if the simulator can read it.
    suspects = list(range(len(names)))
    while len(suspects) > 2:
        middle = len(suspects) // 2
        match verdict_at(suspects[middle]):
            case "pass":
                suspects, first = suspects[middle:], "pass"
            case "mismatch":
                suspects = suspects[: middle + 1]
            case _:
                del suspects[middle]
    right, wrong = suspects[0], suspects[-1]
    if first == "pass" and wrong == right + 1:
        return names[wrong]
    between = dict.fromkeys(name for name in names[right + 1 : wrong + 1] if " " not in name)
    return next((name for name in between if _is_right_without(name, side, environment)), None)


def first_wrong_pass(case: Case, environment: Environment, likely: str) -> str | None:
    """The pass that turns a right program into a wrong one, or else whose removal cures it."""
    found = (_search(replace(side, law=None), environment, likely) for side in case.sides)
    return next(filter(None, found), None)
