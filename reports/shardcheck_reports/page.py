"""One self-contained HTML page."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import jinja2
import msgspec
import numpy as np

from shardcheck_oracles import layout
from shardcheck_oracles.laws import LAWS, ROUTES
from shardcheck_oracles.run import Finding
from shardcheck_oracles.tensor import DTYPES
from shardcheck_reports import tables, text
from shardcheck_reports.finding import finding_lines, title
from shardcheck_reports.markup import printable
from shardcheck_reports.report import Counts, Report, judged

_MOST_DEVICES = 64
_MOST_CELLS = 256


class Cell(NamedTuple):
    state: str
    label: str
    hint: str


class Matrix(NamedTuple):
    columns: list[str]
    rows: dict[str, list[Cell]]


def _cell(counts: Counts | None, new: bool) -> Cell:
    if not counts:
        return Cell("none", "", "not tested")
    hint = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
    failed = judged(counts) - counts["pass"]
    if failed:
        return Cell("fail" if new else "known", f"{counts['pass']}/{judged(counts)}", hint)
    return Cell("pass", str(counts["pass"]), hint) if counts["pass"] else Cell("skip", "-", hint)


def _matrix(
    cells: Mapping[tuple[str, str], Counts], columns: Iterable[str], new: set[tuple[str, str]]
) -> Matrix:
    used = [column for column in columns if any(key[1] == column for key in cells)]
    names = sorted({op for op, _ in cells})
    return Matrix(
        used, {op: [_cell(cells.get((op, c)), (op, c) in new) for c in used] for op in names}
    )


def _matrices(report: Report) -> dict[str, Matrix]:
    """A failure marks only the ops of its shrunk case, and not those that stood by."""
    by_dtype: dict[tuple[str, str], Counts] = defaultdict(Counter)
    by_mesh: dict[tuple[str, str], Counts] = defaultdict(Counter)
    for use, counts in report.uses.items():
        by_dtype[use.op, use.dtype].update(_unfailed(counts))
    for (op, mesh), counts in report.meshes.items():
        by_mesh[op, _plain_mesh(mesh)].update(_unfailed(counts))
    new: set[tuple[str, str]] = set()
    for finding in report.all_findings():
        for result in filter(None, map(report.failures.get, finding.case_ids)):
            for use in (use for use in result.uses if use.op in finding.ops):
                keys = (use.op, use.dtype), (use.op, _plain_mesh(result.mesh))
                by_dtype[keys[0]][result.verdict] += 1
                by_mesh[keys[1]][result.verdict] += 1
                new.update(keys if finding.is_new else ())
    meshes = sorted(
        {mesh for _, mesh in by_mesh}, key=lambda m: (math.prod(map(int, m.split("x"))), m)
    )
    return {
        "dtype": _matrix(by_dtype, sorted(DTYPES, key=_width), new),
        "mesh": _matrix(by_mesh, meshes, new),
    }


def _unfailed(counts: Counts) -> Counts:
    return Counter(
        {v: n for v, n in counts.items() if v in ("pass", "unsupported", "inconclusive")}
    )


def _width(dtype: str) -> tuple[str, int, str]:
    return dtype.removeprefix("b")[0], len(dtype.partition("e")[0]), dtype


def _plain_mesh(mesh: str) -> str:
    return "x".join(size for size in mesh.split("x") if size != "1") or "1"


class Device(NamedTuple):
    label: str
    faulty: bool
    elements: list[str]
    """The whole array: `wrong`, `held` or `absent` for each element."""


class Picture(NamedTuple):
    caption: str
    devices_across: int
    elements_across: int
    devices: list[Device]


def _picture(finding: Finding) -> Picture:
    """Without a wrong value, it shows how the first input is laid out."""
    case, found = finding.case, finding.outcome.mismatch
    given = case.inputs[0]
    shape, sharding = (found.shape, found.sharding) if found else (given.type.shape, given.sharding)
    mesh = sharding.mesh or case.mesh
    count = min(math.prod(shape), _MOST_CELLS)
    places = np.unravel_index(np.arange(count), shape) if shape and count else ()
    devices = []
    for position, window in enumerate(layout.windows(shape, sharding, mesh)[:_MOST_DEVICES]):
        held, local = np.ones(count, bool), np.zeros(count, int)
        for index, span in zip(places, window, strict=False):
            held &= (index >= span.start) & (index < span.stop)
            local = local * (span.stop - span.start) + index - span.start
        wrong = found.wrong.get(mesh.devices[position], ()) if found else ()
        states = np.where(held, np.where(np.isin(local, wrong), "wrong", "held"), "absent")
        label = f"device {mesh.devices[position]} ({layout.describe_position(mesh, position)})"
        devices.append(Device(label, bool(wrong), states.tolist()))
    what = f"Output {found.output}" if found else "No output to compare. The first input"
    cut = f" (its first {count} elements)" if count < math.prod(shape) else ""
    caption = f"{what}, of shape {list(shape)}{cut}, sharded {sharding}"
    across = next((size for size in reversed(shape) if size > 1), 1)
    return Picture(caption, min(mesh.shape[-1], 8), min(across, 32), devices)


def html(report: Report) -> str:
    engine = jinja2.Environment(
        loader=jinja2.PackageLoader("shardcheck_reports", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment = report.summary.environment
    findings = [
        (number, each, title(each), "\n".join(finding_lines(each, environment)), _picture(each))
        for number, each in enumerate(report.all_findings(), 1)
    ]
    laws = [
        (law, route, record, tables.witnessed(record))
        for law in LAWS.values()
        for route in ROUTES
        if (record := report.laws.get((law.name, route)))
    ]
    rendered = engine.get_template("page.html").render(
        header=text.header(report),
        verdict=text.verdict(report),
        status=report.status,
        tables=tables.everything(report),
        matrices=_matrices(report),
        laws=laws,
        notes=[*report.summary.notes, *report.notes],
        findings=sorted(findings, key=lambda row: not row[1].is_new),
        environment=msgspec.to_builtins(environment),
    )
    return printable(rendered)
