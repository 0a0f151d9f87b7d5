"""Names the stage at which a shrunk failure begins, and its first wrong instruction."""

import bisect
import contextlib
import tempfile
from collections.abc import Callable, Sequence

import numpy as np
from msgspec.structs import replace

from shardcheck.errors import UsageError
from shardcheck.hlo.dumps import LOWERED, Dump, Stage
from shardcheck.hlo.importing.module import read_module, with_even_ends
from shardcheck.simulation import limits, machine
from shardcheck.triage.bench import Bench
from shardcheck.triage.catalogue.sites import sites
from shardcheck.triage.shrinking.cuts import Cuts
from shardcheck.triage.shrinking.shrink import is_valid
from shardcheck_oracles import judge, ops
from shardcheck_oracles.case import Case
from shardcheck_oracles.expected import expected_outputs
from shardcheck_oracles.infer import case_types
from shardcheck_oracles.outcome import RAISED_IN, Outcome, Witness
from shardcheck_oracles.program import Step
from shardcheck_oracles.rewrite import pruned
from shardcheck_oracles.run import Finding, Origin
from shardcheck_oracles.tensor import InvalidCaseError, widen

_SHARDY = "shardy-xla"
_MOST_ENDINGS = 40
_PLUMBING = (ops.Reshard, ops.Reshape)


def _in_pass(name: str) -> Origin:
    return Origin("shardy") if name == _SHARDY else Origin("xla", name)


def _imported(text: str | None, case: Case) -> Case | None:
    """A module that has not been partitioned, on the case's own data."""
    if any(each.unreduced for each in (*case.outputs, *(i.sharding for i in case.inputs))):
        return None  # JAX gives such a value more dimensions.
    with contextlib.suppress(UsageError, InvalidCaseError):
        read = read_module(text, "the dump").case if text else None
        if read and [each.type for each in read.inputs] == [each.type for each in case.inputs]:
            pairs = zip(read.inputs, case.inputs, strict=True)
            inputs = tuple(replace(new, data=old.data) for new, old in pairs)
            whole = with_even_ends(replace(read, inputs=inputs))
            return whole.with_options(case.compiler_options) if is_valid(whole) else None
    return None


def _means_something_else(text: str | None, case: Case) -> bool:
    """By the oracle's reading of the module, in which no sharding can change a value."""
    imported = _imported(text, case)
    if imported is None or len(imported.outputs) != len(case.outputs):
        return False
    pairs = zip(expected_outputs(imported), expected_outputs(case), strict=True)
    return any(
        found.array.shape != wanted.array.shape
        or judge.differs(
            widen(found.array), widen(wanted.array), found.spread + wanted.spread
        ).any()
        for found, wanted in pairs
    )


def _first_wrong(stages: Sequence[Stage], is_wrong: Callable[[str], bool]) -> Stage | None:
    if not stages or not is_wrong(stages[-1].text):
        return None
    return stages[bisect.bisect_left(stages, True, key=lambda stage: is_wrong(stage.text))]


def _of_wrong_value(finding: Finding, dump: Dump) -> Origin | None:
    case, (whole, local) = finding.case, dump.both_halves()
    if finding.partitioned == "right" or judge.is_bitwise(case):
        return Origin("runtime")
    if _means_something_else(dump.first(), case):
        return Origin("tracing")
    if early := _first_wrong(whole, lambda text: _means_something_else(text, case)):
        return _in_pass(early.compiler_pass)
    if name := finding.outcome.compiler_pass:
        return _in_pass(name)
    if not (limits.can_pack(case) and limits.can_screen(case)):
        return None

    def is_wrong(text: str) -> bool:
        return machine.judged([case], text, Witness())[0].verdict == "mismatch"

    # A module of the wrong shape may never get to the last pass.
    stage = _first_wrong(local[:1], is_wrong) or _first_wrong(local, is_wrong)
    if stage is None or (stage is local[0] and _imported(dump.first(), case) is None):
        return None  # Without a right program before it, nothing is shown of the partitioner.
    return _in_pass(stage.compiler_pass)


def _of_an_error(outcome: Outcome, dump: Dump, case: Case) -> Origin | None:
    raised = RAISED_IN.match(outcome.detail)
    if not (dump.folder / LOWERED).exists():
        if case.execution == "shardy_ops":
            return Origin("shardy")
        if judge.is_bitwise(case):
            return Origin("runtime")
        is_python = raised or outcome.detail.startswith(("MLIRError", "ValueError"))
        place = (raised[2] or raised[1]) if raised else ""
        return Origin("tracing", place) if is_python or case.execution != "eager" else None
    if dump.final():
        return Origin("runtime")
    if not (passes := dump.last_passes()):
        return Origin("shardy")
    ended, next_ = passes
    return _in_pass(ended if "hlo verifier" in outcome.detail else next_)


def _last_working_step(case: Case) -> Step | None:
    """The innermost, where there are regions."""
    working = [s for s in sites(case) if not (s.leaving or isinstance(s.op, ops.Constant))]
    ranked = sorted(working, key=lambda s: (not isinstance(s.op, _PLUMBING), len(s.within)))
    return ranked[-1].step if ranked else None


def _up_to_the_first_failure(bench: Bench, finding: Finding, text: str | None) -> Case:
    """Shrinking has done this for the case's own steps, but JAX makes many instructions of some."""
    case, symptom = finding.case, finding.outcome.symptom
    expands = any(
        isinstance(s.op, ops.Library | ops.Derivative | ops.Vmap) for s in case.program.walk()
    )
    imported = _imported(text, case) if expands else None
    if imported is None or bench.simulate(imported).symptom != symptom:
        return case
    endings = list(dict.fromkeys(map(pruned, Cuts(imported).endings())))[:_MOST_ENDINGS]
    failing = (
        each for each in endings if is_valid(each) and bench.simulate(each).symptom == symptom
    )
    return next(failing, imported)


def origin_of(finding: Finding, bench: Bench) -> Origin | None:
    """Only XLA as it is released is asked for its dumps."""
    case, checker = finding.case, bench.judge_of(finding.case)
    is_readable = checker.platform.compiler != "other" and checker.environment.processes == 1
    if finding.verdict == "timeout" or case.law or not is_readable:
        return None
    with tempfile.TemporaryDirectory() as folder:
        checker.dump_each_pass(case, folder)
        dump = Dump(folder)
        if finding.verdict != "mismatch":
            origin = _of_an_error(finding.outcome, dump, case)
        elif case.execution.startswith("shardy") and not finding.outcome.mismatch:
            origin = Origin("shardy")
        else:
            with np.errstate(all="ignore"):
                origin = _of_wrong_value(finding, dump)
        if origin and origin.stage != "tracing":
            case = _up_to_the_first_failure(bench, finding, dump.first())
    if origin is None or (step := _last_working_step(case)) is None:
        return origin
    types = case_types(case)
    operands, results = (
        ", ".join(str(types[v]) for v in each) for each in (step.operands, step.results)
    )
    return replace(
        origin, opcode=step.op.name, instruction=f"{step.op.name}({operands}) -> {results}"
    )
