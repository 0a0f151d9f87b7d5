"""Runs topics inside pytest. Each process stores a part, and the controller merges them."""

import itertools
import os
import shutil
from collections import Counter
from collections.abc import Generator
from typing import Any

import pytest
from msgspec.structs import replace

from shardcheck.backends import cluster
from shardcheck.backends.backend import Backend
from shardcheck.errors import BusyError, UsageError
from shardcheck.pytest_plugin import PYTEST_NAMES
from shardcheck.running import merging, plans, settings, verdict
from shardcheck.running.baseline import Baseline
from shardcheck.running.session import Session, new_summary
from shardcheck.storage import store
from shardcheck_generators import stream, topics
from shardcheck_generators.topics import Topic
from shardcheck_oracles.run import Plan
from shardcheck_reports import text
from shardcheck_reports.finding import finding_lines
from shardcheck_reports.markup import printable
from shardcheck_reports.report import Report

_NAME = "shardcheck-suite"
_FEWEST_CASES = 3
_NOT_STARTED = "shardcheck could not start: "
_SHARES = dict(zip(topics.TOPICS, topics.shares(list(topics.TOPICS)), strict=True))


def attach(config: pytest.Config) -> Harness:
    if not config.pluginmanager.has_plugin(_NAME):
        try:
            config.pluginmanager.register(Harness(config), _NAME)
        except UsageError as error:
            raise pytest.UsageError(str(error)) from None
    harness = config.pluginmanager.get_plugin(_NAME)
    assert isinstance(harness, Harness)
    return harness


def _conclude(item: Report) -> None:
    """What only the whole run can lack, such as a sharded case, is left to its verdict."""
    conclusion, environment = verdict.conclusion(item), item.summary.environment
    failing = {item.findings[place].cause: item.findings[place] for place in conclusion.failing}
    blocks = ["\n".join(finding_lines(each, environment)) for each in failing.values()]
    blocks += item.harness_failures[:1]
    blocks += [f"refused: {each.message}" for each in conclusion.refusals if not each.listed_as]
    if blocks:
        pytest.fail(printable("\n\n".join(blocks)), pytrace=False)
    if item.counts["pass"]:
        return
    if item.findings:
        pytest.xfail(", ".join(sorted({str(f.known or f.waiver) for f in item.findings})))
    reasons = [*(each.message for each in conclusion.refusals), *(why for _, why in item.reasons)]
    pytest.skip(printable(reasons[0]))


class Harness:
    def __init__(self, config: pytest.Config) -> None:
        given = self.given = config.option
        self.xdist: dict[str, Any] = getattr(config, "workerinput", {})
        flags = {
            name: getattr(given, f"shardcheck_{own.replace('-', '_')}")
            for name, own in PYTEST_NAMES.items()
        }
        flags["strict"] |= "--strict" in config.invocation_params.args
        worker = int(self.xdist.get("workerid", "gw0").removeprefix("gw"))
        self.settings = settings.from_flags(flags, worker)
        out = self.xdist.get(_NAME) or self.settings.out or store.default_folder()
        self.folder = config.invocation_params.dir / out
        self.options, self.rank = self.settings.backend, self.settings.rank
        if self.options.coordinator and getattr(given, "numprocesses", None):
            raise UsageError("a cluster runs one case at a time, so leave out -n")
        if not self.xdist and not self.rank:
            store.require_unused(self.folder)
        self.baseline = Baseline(self.settings.baseline) if self.settings.baseline else None
        self.planned: Counter[str] = Counter()
        self.session: Session | None = None
        self.backend: Backend | None = None
        self.start_error = ""
        self._is_hopeless = False
        self.report: Report | None = None

    def _session(self) -> Session:
        try:
            if not self.backend and not self._is_hopeless:
                self.backend = Backend(self.options, None, self.settings.profile)
        except UsageError as error:
            self.start_error, self._is_hopeless = str(error), not isinstance(error, BusyError)
        if not self.backend:
            pytest.fail(_NOT_STARTED + self.start_error, pytrace=False)
        if not self.session:
            plan = Plan(dict(self.planned), gaps=plans.missing_types(self.backend))
            seed, strict = self.given.shardcheck_seed, self.settings.strict
            summary = new_summary(self.backend, "pytest", plan, seed, strict=strict)
            writer = store.RunWriter(self.folder / "parts" / str(os.getpid()), summary)
            self.session = Session(self.backend, writer, self.baseline)
        elif self.session.backend is not self.backend:
            self.session = Session(self.backend, self.session.writer, self.baseline)
        return self.session

    def _count(self, topic: Topic) -> int:
        share = _SHARES[topic] / sum(_SHARES.values())
        return max(_FEWEST_CASES, round(int(self.given.shardcheck_cases) * share))

    def check(self, topic: Topic) -> None:
        """An item is judged as a run of its own would be."""
        session = self._session()
        backend, seed = session.backend, self.given.shardcheck_seed
        cases = stream.cases([topic], backend.target, seed, allowed=backend.allows)
        item = Report(replace(session.writer.report.summary, plan=None, complete=True), self.folder)
        for case in itertools.islice(cases, self._count(topic)):
            result, findings = session.check(backend.first, case)
            item.add(result)
            item.findings += findings
        _conclude(item)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool | None:
        """The other hosts of a cluster run what rank 0 sends them, and no item of their own."""
        for item in session.items:
            topic = getattr(item, "callspec", None) and item.callspec.params.get("topic")  # type: ignore[attr-defined]
            if isinstance(topic, Topic):
                self.planned[topic.suite] += self._count(topic)
        if not self.rank or session.config.option.collectonly:
            return None
        try:
            cluster.follow(self.options, self.rank)
        except UsageError as error:
            pytest.exit(str(error), 2)
        return True

    def pytest_runtest_teardown(self, item: pytest.Item, nextitem: pytest.Item | None) -> None:
        """A worker keeps its backend for all its items, and others that need the devices wait."""
        is_last = nextitem is None or nextitem.path != item.path
        if is_last and self.backend and self.backend.exclusive and not self.options.coordinator:
            self.backend.close()
            self.backend = None

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[_NAME] = str(self.folder)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed and report.longreprtext.startswith(_NOT_STARTED):
            self.start_error = report.longreprtext.removeprefix(_NOT_STARTED)

    @pytest.hookimpl(wrapper=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None]:
        finished = session.exitstatus != pytest.ExitCode.INTERRUPTED
        if self.backend:
            self.backend.close()
        if self.session:
            self.session.finish(complete=finished)
        yield
        if self.xdist or self.rank:  # Hosts may share a file system, and only rank 0 writes.
            return
        parts = sorted(path.parent for path in self.folder.glob(f"parts/*/{store.SUMMARY}"))
        if parts:
            self.report = merging.merge_workers(parts, self.folder, complete=finished)
            shutil.rmtree(self.folder / "parts")
            session.exitstatus = session.exitstatus or self.report.status
        if self.start_error and not (self.report and self.report.status == 1):
            session.exitstatus = 2

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self.report:
            terminalreporter.section("shardcheck")
            terminalreporter.write_line(text.header(self.report) + "\n" + text.body(self.report))
