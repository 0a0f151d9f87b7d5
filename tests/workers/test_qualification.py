import shutil
import signal

import pytest

from samples import PROFILE, WAIVER, profile_of
from shardcheck.backends.backend import Backend
from shardcheck.platforms.options import BackendOptions
from shardcheck.qualification import bundle
from shardcheck.running import verdict
from shardcheck.storage import store
from shardcheck_reports import tables
from support import psum_case, result_count, session_in, shardcheck, started, summary, wait_for


@pytest.fixture(scope="module")
def sealed(tmp_path_factory):
    """A bundle whose run was killed, and then resumed."""
    folder = tmp_path_factory.mktemp("qualify")
    (folder / "profile.toml").write_text(PROFILE)
    args = (
        "qualify",
        "--profile",
        folder / "profile.toml",
        "--workers",
        1,
        "--out",
        folder / "bundle",
    )
    process = started(*args)
    wait_for(lambda: result_count(folder) > 5)
    process.send_signal(signal.SIGKILL)
    process.communicate()
    with (folder / "bundle" / "results.jsonl").open("ab") as results:
        results.write(b'{"id": "torn')
    assert "did not finish" in shardcheck("verify", folder / "bundle").stdout
    changed = shardcheck(*args, "--resume", "--devices", 3)
    assert (changed.returncode, "devices was 2, and is 3" in changed.stderr) == (2, True), (
        changed.stderr
    )
    resumed = shardcheck(*args, "--resume")
    assert resumed.returncode == 0, resumed.stdout + resumed.stderr
    return folder / "bundle"


def test_a_resumed_bundle_verifies_shows_its_claims_and_holds_no_secret(sealed):
    verified = shardcheck("verify", sealed)
    assert verified.returncode == 0, verified.stdout
    states = [each.state for each in verdict.read_run(sealed).conclusion.levels]
    assert states == ["reached", "not claimed", "not claimed", "not claimed"]
    assert not any(b"hunter2" in path.read_bytes() for path in sealed.rglob("*") if path.is_file())


def claim_a_pass(lines):
    index = next(i for i, line in enumerate(lines) if "not claimed" in line)
    return [*lines[:index], lines[index].replace('"unsupported"', '"pass"'), *lines[index + 1 :]]


@pytest.mark.parametrize(
    ("edit", "problem"), [(claim_a_pass, "contradict"), (lambda lines: lines[1:], "have no result")]
)
def test_verify_rejects_an_edit_even_with_new_checksums(edit, problem, sealed, tmp_path):
    copy = shutil.copytree(sealed, tmp_path / "copy")
    results = copy / "results.jsonl"
    results.write_text("".join(edit(results.read_text().splitlines(keepends=True))))
    verified = shardcheck("verify", copy)
    assert (verified.returncode, "results.jsonl" in verified.stdout) == (1, True)
    bundle.seal(verdict.read_run(copy), bundle.read_manifest(copy))
    verified = shardcheck("verify", copy)
    assert (verified.returncode, problem in verified.stdout) == (1, True), verified.stdout


def test_a_waiver_is_visible_and_a_stale_one_is_reported(tmp_path, needs_hook):
    waivers = WAIVER.format(id="ring", op="all_reduce") + WAIVER.format(id="old", op="sort")
    profile = profile_of(tmp_path, 'name = "waived"' + waivers)
    with Backend(BackendOptions("cpu", planted="all-reduce-doubled"), None, profile) as backend:
        session = session_in(tmp_path / "out", backend)
        session.check(backend.first, psum_case())
    report = session.finish(complete=True)
    assert (report.status, summary(tmp_path / "out")["findings"][0]["waiver"]) == (0, "ring")
    assert [row[1] for row in tables.waivers(report).rows] == [
        "covers 1 case",
        "STALE: it covers nothing",
    ]


def test_generation_keeps_to_the_claims_and_a_claimed_refusal_fails(tmp_path):
    claims = 'name = "a"\n[claims]\nmeshes = [[2, 2]]\ndtypes = ["f32", "s32"]\n'
    (tmp_path / "profile.toml").write_text(
        claims + 'collectives = ["all_reduce", "collective_broadcast"]'
    )
    options = ("--suite", "collectives", "--cases", 13, "--workers", 1, "--out", tmp_path / "out")
    ran = shardcheck("run", "--profile", tmp_path / "profile.toml", *options)
    results = list(store.read_results(tmp_path / "out"))
    passed = [result for result in results if result.verdict == "pass"]
    assert {
        (result.mesh, result.case.inputs[0].type.dtype in ("f32", "s32")) for result in passed
    } == {("2x2", True)}
    assert any(result.outcome.detail == "not claimed: all_gather" for result in results)
    assert (ran.returncode, "claimed but refused" in ran.stdout) == (1, True)
