import json
import os
import shutil
import subprocess
from xml.etree import ElementTree

import pytest
from msgspec.structs import replace

from shardcheck.backends.backend import Backend
from shardcheck.platforms.options import BackendOptions
from shardcheck.running import verdict
from shardcheck_oracles import ops
from shardcheck_oracles.mesh import Axis, Mesh
from shardcheck_reports import documents
from support import given, mapped, mesh, psum_case, session_in, spec

NAME = "<script>document.title=1</script>|```[a](b)]]>"


@pytest.fixture(scope="module")
def report(tmp_path_factory, backend):
    if not backend.environment.can_screen:
        pytest.skip("this JAX cannot edit compilations")
    folder, on = tmp_path_factory.mktemp("report"), Mesh.over([Axis(NAME, 2)])
    hostile = mapped(ops.AllReduce((NAME,), None, "add"), on, given([1, 2], spec([NAME])))
    gather = mapped(ops.AllGather(("x",), None, 0, True), mesh(x=2), given([1, 2], spec("x")))
    with Backend(BackendOptions("cpu", planted="all-reduce-one-bad-replica")) as planted:
        session = session_in(folder, planted)
        for case in (replace(hostile, topic=NAME + "\x1b"), psum_case(), gather):
            session.check(planted.first, case)
    session.writer.report.summary.notes.append(NAME)
    session.finish(complete=True)
    return verdict.read_run(folder)


def faulty_devices(report):
    """The shrunk case may keep the bad replica to itself, or gather it onto both devices."""
    return len(report.findings[0].outcome.mismatch.wrong)


def test_the_terminal_shows_a_finding_whole(report):
    text = documents.terminal(report)
    for part in (
        "mismatch  all_reduce",
        f"{faulty_devices(report)} of 2 devices differ",
        "shardcheck replay",
        "FAIL: 1 new",
    ):
        assert part in text


def test_junit_is_well_formed_and_fails_the_right_topics(report):
    (suite,) = ElementTree.fromstring(documents.junit(report))
    failed = [case.get("name") for case in suite if case.find("failure") is not None]
    assert failed == [NAME + "?", "test", "verdict"]
    assert (suite.get("tests"), suite.get("failures")) == ("3", "3")


def test_json_has_the_verdict_and_the_tables(report):
    content = json.loads(documents.json(report))
    assert (content["status"], content["counts"]) == (1, {"mismatch": 2, "pass": 1})
    assert content["tables"]["suites"][0].items() >= {"suite": "programs", "mismatch": 2}.items()


def test_names_stay_text_in_markdown_and_in_the_script(report):
    for text in (documents.markdown(report), (report.folder / "findings/1/report.md").read_text()):
        outside_fences = text.split("````")[::2]
        assert NAME in text
        assert not any("<script>" in part or "[a](b)" in part for part in outside_fences)
        assert "\x1b" not in text
    script = (report.folder / "findings/1/repro.py").read_text()
    assert script.count(NAME) == script.count(repr(NAME)) > 0


def test_the_page_in_chromium(report, tmp_path):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        assert not os.environ.get("SHARDCHECK_NEEDS_CHROMIUM"), "chromium is not on PATH"
        pytest.skip("chromium is not on PATH")
    page = tmp_path / "report.html"
    page.write_text(documents.FORMATS["html"].render(report))
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --dump-dom" + " --no-sandbox" * (
        os.geteuid() == 0
    )
    command = [chromium, *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", page.as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    assert shown.index("FAIL: 1 new finding") < shown.index("Ops and collectives")
    assert "<script" not in shown
    assert "http" not in page.read_text().replace("http-equiv", "")
    faulty = faulty_devices(report)
    assert (shown.count('class="device faulty"'), shown.count('class="device"')) == (
        faulty,
        2 - faulty,
    )
