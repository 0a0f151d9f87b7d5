"""Runs topics inside pytest. Each process stores a part, and the controller merges them."""

import itertools
import os
import shutil
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest
from msgspec.structs import replace

from shardcheck.backends import cluster
from shardcheck.backends.backend import Backend
from shardcheck.backends.profile import read_profile
from shardcheck.errors import BusyError, UsageError
from shardcheck.platforms.options import BackendOptions, compiler_option
from shardcheck.running.session import Session
from shardcheck.storage import store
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
            "target": given.shardcheck_target and given.shardcheck_target.lower(),
            "compiler_options": tuple(
                dict(map(compiler_option, given.shardcheck_compiler_option or ())).items()
            ),
            "processes": given.shardcheck_processes,
            "coordinator": given.shardcheck_coordinator,
        }
        options = replace(options, **{name: value for name, value in flags.items() if value})
        self.options, self.rank = cluster.placed(options, given.shardcheck_rank)
        self.options.validate()
        if options.coordinator and getattr(given, "numprocesses", None):
            raise UsageError("a cluster runs one case at a time, so leave out -n")
        if not self.xdist and not self.rank:
            store.require_unused(self.folder)
        self.backend: Backend | None = None
        self.writer: store.RunWriter | None = None
        self.start_error = ""
        self._is_hopeless = False
        self.report: Report | None = None

    def _session(self) -> Session:
        try:
            if not self.backend and not self._is_hopeless:
                self.backend = Backend(self.options, None, self.profile)
        except UsageError as error:
            self.start_error, self._is_hopeless = str(error), not isinstance(error, BusyError)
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
        checked = [session.check(backend.first, case) for case in itertools.islice(cases, count)]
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

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool | None:
        """The other hosts of a cluster run what rank 0 sends them, and no item of their own."""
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
        if self.start_error and not (self.report and self.report.status == 1):
            session.exitstatus = 2

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self.report:
            terminalreporter.section("shardcheck")
            terminalreporter.write_line(text.header(self.report) + "\n" + text.body(self.report))
