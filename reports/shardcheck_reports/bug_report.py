"""A finding as Markdown, ready to paste into an issue tracker."""

from shardcheck_oracles.run import Environment, Finding
from shardcheck_reports.finding import backend, evidence, title
from shardcheck_reports.listing import case_lines
from shardcheck_reports.markup import escaped, fenced

_SYMPTOMS = {
    "mismatch": "Wrong result",
    "error": "Internal error",
    "crash": "Crash",
    "timeout": "Hang",
}


def bug_report(finding: Finding, environment: Environment, script: str) -> str:
    versions = [
        backend(finding, environment),
        f"jaxlib {environment.jaxlib}, {environment.devices} x {environment.device_kind}",
        *(f"{name}={value}" for name, value in environment.flags.items()),
    ]
    sections = [
        f"# {_SYMPTOMS[finding.verdict]}: {escaped(title(finding))}",
        fenced("\n".join(case_lines(finding.case))),
        "## What happens",
        fenced("\n".join(evidence(finding, environment))),
        "## To reproduce",
        "This script exits non-zero while the fault is there. Its wanted values come from NumPy.",
        fenced(script, "python"),
        "## Environment",
        fenced("\n".join(versions)),
    ]
    return "\n\n".join(sections) + "\n"
