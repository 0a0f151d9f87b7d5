"""Rewrites the tables that end docs/faults.md and docs/laws.md, from the code."""

from pathlib import Path

from shardcheck.triage.catalogue.entries import ENTRIES, SHARED_CAUSES
from shardcheck_oracles.laws import LAWS


def _table(*rows):
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:], ""])


def _named(fault):
    return f"`{fault.id}`", fault.title, f"`{fault.versions}`" if fault.versions else "all"


def pages():
    shared = (
        (*_named(f), "both" if "gpu" in f.compilers else "CPU", f.report)
        for f in ENTRIES.values()
        if "cpu" in f.compilers
    )
    own = (
        (
            *_named(f),
            f.check or ", ".join(f"`{name}`" for name in f.passes),
            f.option and f"`{f.option}`",
        )
        for f in ENTRIES.values()
        if "cpu" not in f.compilers
    )
    causes = (
        (text, ", ".join(f"`{f.id}`" for f in ENTRIES.values() if f.cause == name))
        for name, text in SHARED_CAUSES.items()
    )
    faults = (
        _table(("Id", "Fault", "JAX", "Compilers", "Report"), *shared)
        + "\n## Faults of the GPU compiler alone\n\n"
        + _table(("Id", "Fault", "JAX", "Pass or check", "Needs"), *own)
        + "\n## Causes that show in several ways\n\n"
        + _table(("Cause", "Entries"), *causes)
    )
    laws = ((f"`{law.name}`", f"`{law.summary}`", ", ".join(law.routes)) for law in LAWS.values())
    endings = {
        "faults.md": ("## The catalogue\n\n", faults),
        "laws.md": ("## The identities\n\n", _table(("Law", "Statement", "Routes"), *laws)),
    }
    for name, (heading, table) in endings.items():
        path = Path(__file__).with_name(name)
        yield path, path.read_text().partition(heading)[0] + heading + table


if __name__ == "__main__":
    for page, text in pages():
        page.write_text(text)
