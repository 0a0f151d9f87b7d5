"""Runs topics inside pytest. Each process stores a part, and the controller merges them."""

import itertools
import os
import shutil
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest
from msgspec.structs import replace

from shardcheck import store
from shardcheck.backends import Backend
from shardcheck.errors import UsageError
from shardcheck.options import BackendOptions
from shardcheck.profile import read_profile
from shardcheck.session import Session
from shardcheck_generators import stream, topics
from shardcheck_generators.topics import Topic
from shardcheck_oracles.run import Finding, Result
from shardcheck_reports import text
from shardcheck_reports.finding import finding_lines
from shardcheck_reports.report import Report

_NAME = "shardcheck-suite"
_FEWEST_CASES = 3
_NOT_STARTED = "shardcheck could not start: "
_SHARES = dict(zip(topics.TOPICS, topics.shares(list(topics.TOPICS)), strict=True))


def attach(config: pytest.Config) -> "Harness":
    if not config.pluginmanager.has_plugin(_NAME):
        try:
            config.pluginmanager.register(Harness(config), _NAME)
        except UsageError as error:
            raise pytest.UsageError(str(error)) from None
    harness = config.pluginmanager.get_plugin(_NAME)
    assert isinstance(harness, Harness)
    return harness


class Harness:
    def __init__(self, config: pytest.Config) -> None:
        given = self.given = config.option
        self.xdist: dict[str, Any] = getattr(config, "workerinput", {})
        out = self.xdist.get(_NAME) or given.shardcheck_out or store.default_folder()
        self.folder = config.invocation_params.dir / out
        if not self.xdist:
            store.require_unused(self.folder)
        self.strict = given.shardcheck_strict or "--strict" in config.invocation_params.args
        self.profile, options = None, BackendOptions()
        if given.shardcheck_profile:
            path = Path(given.shardcheck_profile)
            self.profile = read_profile(path)
            index = int(self.xdist.get("workerid", "gw0").removeprefix("gw"))
            options = self.profile.backend_options(path.parent, index)
        flags = {
            "platform": given.shardcheck_platform,
            "plugin": given.shardcheck_plugin and Path(given.shardcheck_plugin),
            "devices": given.shardcheck_devices,
            "partitioner": given.shardcheck_partitioner,
            "timeout": given.shardcheck_case_timeout,
            "planted": given.shardcheck_plant,
        }
        self.options = replace(options, **{name: value for name, value in flags.items() if value})
        self.backend: Backend | None = None
        self.writer: store.RunWriter | None = None
        self.start_error = ""
        self.report: Report | None = None

    def _session(self) -> Session:
        try:
            if not self.backend and not self.start_error:
                self.backend = Backend(self.options, None, self.profile)
        except UsageError as error:
            self.start_error = str(error)
        if not self.backend:
            pytest.fail(_NOT_STARTED + self.start_error, pytrace=False)
        if not self.writer:
            summary = self.backend.summary("pytest", self.given.shardcheck_seed, strict=self.strict)
            self.writer = store.RunWriter(self.folder / "parts" / str(os.getpid()), summary)
        return Session(self.backend, self.writer)

    def check(self, topic: Topic) -> None:
        session = self._session()
        backend = session.backend
        share = _SHARES[topic] / sum(_SHARES.values())
        count = max(_FEWEST_CASES, round(self.given.shardcheck_cases * share))
        cases = stream.cases(
            [topic], backend.target, self.given.shardcheck_seed, allowed=backend.allows
        )
        try:
            checked = [
                session.check(backend.first, case) for case in itertools.islice(cases, count)
            ]
        finally:
            # Workers take turns on an accelerator, unless each has a group of devices.
            groups = len(self.profile.backend.device_groups) if self.profile else 0
            if backend.exclusive and self.xdist.get("workercount", 1) > max(groups, 1):
                backend.close()
                self.backend = None
        self._conclude([r for r, _ in checked], [f for _, found in checked for f in found], backend)

    def _conclude(self, results: list[Result], findings: list[Finding], backend: Backend) -> None:
        failing = {each.cause: each for each in findings if each.is_new or self.strict}
        blocks = ["\n".join(finding_lines(each, backend.environment)) for each in failing.values()]
        blocks += [r.outcome.detail for r in results if r.outcome.harness_failed][:1]
        if blocks:
            pytest.fail("\n\n".join(blocks), pytrace=False)
        if not any(result.verdict == "pass" for result in results):
            if findings:
                pytest.xfail(", ".join(sorted({str(f.known or f.waiver) for f in findings})))
            pytest.skip(results[0].outcome.detail.partition("\n")[0][:200])

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[_NAME] = str(self.folder)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed and report.longreprtext.startswith(_NOT_STARTED):
            self.start_error = report.longreprtext.removeprefix(_NOT_STARTED)

    @pytest.hookimpl(wrapper=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        finished = session.exitstatus != pytest.ExitCode.INTERRUPTED
        if self.backend:
            self.backend.close()
        if self.writer:
            self.writer.finish(complete=finished)
        yield
        if self.xdist:
            return
        parts = sorted(path.parent for path in self.folder.glob(f"parts/*/{store.SUMMARY}"))
        if parts:
            self.report = store.merge(parts, self.folder, complete=finished)
            shutil.rmtree(self.folder / "parts")
            session.exitstatus = session.exitstatus or self.report.status
        elif self.start_error:
            session.exitstatus = 2

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self.report:
            terminalreporter.section("shardcheck")
            terminalreporter.write_line(text.header(self.report) + "\n" + text.body(self.report))
