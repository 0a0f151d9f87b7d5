"""Every format that a report comes in."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple
from xml.etree import ElementTree

import msgspec
from tabulate import tabulate

from shardcheck_oracles.run import Finding
from shardcheck_reports import page, tables, text
from shardcheck_reports.finding import finding_lines
from shardcheck_reports.markup import escaped, fenced, printable
from shardcheck_reports.report import Report


def _listing(report: Report, finding: Finding) -> str:
    return printable("\n".join(finding_lines(finding, report.summary.environment)))


def terminal(report: Report) -> str:
    return f"{text.header(report)}\n{text.body(report)}"


def markdown(report: Report) -> str:
    parts = [f"# {escaped(text.header(report))}", f"**{escaped(text.verdict(report))}**"]
    for shown in tables.everything(report).values():
        if shown.rows:
            cells = [list(map(escaped, row)) for row in shown.rows]
            parts.append(tabulate(cells, shown.headers, "github"))
    parts += [f"- {escaped(note)}" for note in (*report.summary.notes, *report.notes)]
    for number, finding in enumerate(report.all_findings(), 1):
        parts += [f"## Finding {number}", fenced(_listing(report, finding))]
    return "\n\n".join(parts)


def junit(report: Report) -> str:
    """A test case for each topic, and one for the run's own verdict."""
    status, reason = report.status, report.conclusion.reason
    failing: dict[tuple[str, str], dict[int, Finding]] = {}
    for number, finding in enumerate(report.all_findings()):
        for name in finding.case_ids if number in report.conclusion.failing else ():
            source = report.failures.get(name) or finding.case
            failing.setdefault((source.suite, source.topic), {})[number] = finding
    suite = ElementTree.Element("testsuite", name="shardcheck", time=str(report.summary.seconds))
    for key in dict.fromkeys([*report.topics, *failing]):
        group, topic = key
        item = ElementTree.SubElement(
            suite, "testcase", classname=f"shardcheck.{group}", name=topic
        )
        counts = report.topics.get(key, Counter())
        message = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
        if key in failing:
            failure = ElementTree.SubElement(item, "failure", message=message)
            failure.text = "\n\n".join(_listing(report, each) for each in failing[key].values())
        elif not counts.get("pass"):
            ElementTree.SubElement(item, "skipped", message=message)
    whole = ElementTree.SubElement(suite, "testcase", classname="shardcheck", name="verdict")
    if status:
        ElementTree.SubElement(whole, "error" if status == 3 else "failure", message=reason)
    if caveat := report.summary.environment.caveat:
        ElementTree.SubElement(whole, "system-out").text = caveat
    suite.set("tests", str(len(suite)))
    for attribute, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(attribute, str(len(suite.findall(f"*/{tag}"))))
    root = ElementTree.Element("testsuites")
    root.append(suite)
    ElementTree.indent(root)
    return printable(ElementTree.tostring(root, "unicode", xml_declaration=True))


def json(report: Report) -> str:
    status, reason = report.status, report.conclusion.reason
    content = msgspec.to_builtins(report.summary) | {
        "status": status,
        "reason": reason,
        "caveat": report.summary.environment.caveat or None,
        "counts": dict(report.counts),
        "tables": {
            name: [dict(zip(shown.headers, row, strict=True)) for row in shown.rows]
            for name, shown in tables.everything(report).items()
        },
    }
    return msgspec.json.format(msgspec.json.encode(content), indent=2).decode()


class Format(NamedTuple):
    render: Callable[[Report], str]
    file_name: str | None
    """Its name in a bundle."""


FORMATS = {
    "text": Format(terminal, None),
    "markdown": Format(markdown, "report.md"),
    "junit": Format(junit, "junit.xml"),
    "json": Format(json, "report.json"),
    "html": Format(page.html, "report.html"),
}
