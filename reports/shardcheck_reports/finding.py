"""One finding, as text that needs no further explanation."""

from shardcheck_oracles import coverage
from shardcheck_oracles.compiling import PARTITIONER
from shardcheck_oracles.run import Blame, Environment, Finding, Stage
from shardcheck_reports.listing import case_lines

_DETAIL_LINES = 8
_SPLITS = {
    "uneven": "split unevenly",
    "sparse": "more devices than elements",
    "unreduced": "unreduced",
    "reduced": "reduced",
}
BLAMES: dict[Blame, str] = {
    "op": "an op fault: it is wrong without sharding too",
    "sharding": "a sharding fault inherited from JAX or XLA",
    "backend": "this backend's own: built-in CPU gets it right",
    "unknown": "not known",
}
_STAGES: dict[Stage, str] = {
    "tracing": "JAX's tracing",
    "shardy": "Shardy",
    "xla": "a pass of XLA's",
    "runtime": "code generation or the runtime",
}


def title(finding: Finding) -> str:
    uses = coverage.uses(finding.case)
    traits = [text for split, text in _SPLITS.items() if any(use.split == split for use in uses)]
    modes = sorted({use.mode for use in uses} - {"auto"})
    names = list(dict.fromkeys(finding.ops)) or ["placement"]
    return ", ".join([" + ".join(names[:6]), *traits[:1], *modes[-1:]])


def backend(finding: Finding, environment: Environment) -> str:
    ran = [each.partitioner for each in finding.outcome.witnesses if each.partitioner]
    partitioner = ran[0] if ran else finding.case.partitioner or environment.partitioner
    return f"jax {environment.jax}, {environment.name}, {partitioner}"


def evidence(finding: Finding, environment: Environment) -> list[str]:
    lines = [line[:300] for line in finding.outcome.detail.splitlines()[:_DETAIL_LINES]]
    if not finding.shrunk:
        return [*lines, "not shrunk: the run was stopped first"]
    if not finding.recurs:
        return [*lines, "it did not happen again when the case was repeated"]
    if finding.simulated:
        lines.append("simulated: the mesh is too large to run here")
    trials = {
        "unsharded on this backend": finding.unsharded,
        "on built-in CPU": "not run" if environment.builtin_cpu else finding.builtin_cpu,
        "compiled for the nearest target, and simulated": finding.stock_gpu,
        "XLA's partitioned program, simulated": finding.partitioned,
    }
    lines += [f"{name}: {trial}" for name, trial in trials.items() if trial != "not run"]
    if origin := finding.origin:
        lines.append(f"stage   {_STAGES[origin.stage]}{f': {origin.place}' * bool(origin.place)}")
        lines += [f"first   {origin.instruction}"] * bool(origin.instruction)
    elif name := finding.outcome.compiler_pass:
        earlier = ", or what comes before it" if name == PARTITIONER else ""
        lines.append(f"pass    {name}{earlier}")
    lines.append(f"blame   {BLAMES[finding.blame]}")
    return [*lines, environment.caveat] if environment.caveat else lines


def _releases(finding: Finding, environment: Environment) -> str:
    seen = f"; seen on {', '.join(finding.seen_on)}" * bool(finding.seen_on)
    returned = f". REGRESSION: {environment.jax} is not among these" * finding.has_returned
    return finding.versions + seen + returned


def finding_lines(finding: Finding, environment: Environment) -> list[str]:
    head = f"{finding.verdict}  {title(finding)}"
    lines = [*case_lines(finding.case), *evidence(finding, environment)]
    if finding.known:
        lines.append(f"known   {finding.known}: {finding.explanation}")
    remarks = {
        "in JAX ": _releases(finding, environment),
        "exposed": finding.exposure,
        "avoid  ": finding.workaround,
        "old    ": "the baseline has it too" if finding.in_baseline else "",
    }
    lines += [f"{label} {remark}" for label, remark in remarks.items() if remark]
    if finding.waiver:
        lines.append(f"waived  {finding.waiver}")
    return [f"{head:46} {backend(finding, environment)}", *(f"  {line}" for line in lines)]
