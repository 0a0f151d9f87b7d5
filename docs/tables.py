"""Rewrites the tables that end docs/faults.md and docs/laws.md, from the code."""

from pathlib import Path

from shardcheck.triage.known_faults import KNOWN_FAULTS
from shardcheck_oracles.laws import LAWS


def _table(*rows):
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:], ""])


def pages():
    faults = (
        (f"`{f.id}`", f.title, f"`{f.versions}`" if f.versions else "all", f.report)
        for f in KNOWN_FAULTS
    )
    laws = ((f"`{law.name}`", f"`{law.summary}`", ", ".join(law.routes)) for law in LAWS.values())
    endings = {
        "faults.md": ("## The catalogue\n\n", _table(("Id", "Fault", "JAX", "Report"), *faults)),
        "laws.md": ("## The identities\n\n", _table(("Law", "Statement", "Routes"), *laws)),
    }
    for name, (heading, table) in endings.items():
        path = Path(__file__).with_name(name)
        yield path, path.read_text().partition(heading)[0] + heading + table


if __name__ == "__main__":
    for page, text in pages():
        page.write_text(text)
