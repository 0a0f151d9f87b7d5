import shutil
import signal

import pytest

from shardcheck.backends.backend import Backend
from shardcheck.backends.profile import read_profile
from shardcheck.errors import UsageError
from shardcheck.platforms.options import BackendOptions
from shardcheck.qualification import bundle, mustpass
from shardcheck.storage import store
from shardcheck.triage import catalogue
from shardcheck.triage.known_faults import KNOWN_FAULTS
from shardcheck_oracles import coverage
from shardcheck_oracles.laws import LAWS
from shardcheck_reports import tables
from support import psum_case, result_count, session_in, shardcheck, started, summary, wait_for

PROFILE = """
name = "young"

[backend]
platform = "cpu"
devices = 2
environment = { VENDOR_TOKEN = "hunter2-secret" }

[claims]
level = "placement"
"""
WAIVER = """
[[waivers]]
id = "{id}"
ops = ["{op}"]
verdict = "mismatch"
reason = "The ring adds twice."
bug = "https://bugs.example/1"
"""


def profile_of(tmp_path, text):
    (tmp_path / "profile.toml").write_text(text)
    return read_profile(tmp_path / "profile.toml")


def test_the_list_covers_every_op_law_and_known_fault():
    listed = mustpass.load()
    # A released list never changes: a new one gets a new version.
    assert listed.sha256 == "ea988560411a3d3117d2613ae3dcfd3bde550236a68885853fa3c0c7715cba7e"
    ops = {use.op for case in listed.cases for use in coverage.uses(case)}
    assert set(coverage.all_op_names()) - ops == {"offload"}  # It is newer than the list.
    for tier in mustpass.TIERS:
        laws = {case.law.name for case in listed.for_tier(tier) if case.law}
        assert laws >= {law.name for law in LAWS.values() if 2**law.parts <= tier}
    # The list holds the reproducers that there were when it was made, and they have not changed.
    reproducers = {catalogue.reproducer(fault).id for fault in KNOWN_FAULTS}
    assert len(reproducers & {case.id for case in listed.cases}) == 89
    sizes = {
        case.inputs[0].type.nbytes // case.mesh.size
        for case in listed.cases
        if "sweep" in case.topic
    }
    assert min(sizes) <= 4 < 64 << 20 <= max(sizes)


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
    states = [row[1] for row in tables.levels(store.read_run(sealed)).rows]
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
    bundle.seal(store.read_run(copy), bundle.read_manifest(copy))
    verified = shardcheck("verify", copy)
    assert (verified.returncode, problem in verified.stdout) == (1, True), verified.stdout


@pytest.mark.parametrize(
    ("text", "key"),
    [
        (PROFILE.replace("devices", "devises"), "devises"),
        (PROFILE + 'dtypes = ["f33"]', "claims.dtypes"),
        (PROFILE + 'ops = ["dynamic_slise"]', "dynamic_slise"),
        (PROFILE + WAIVER.format(id="a", op="add").replace("https://bugs.example/1", ""), "bug"),
        (PROFILE + "ops = add\n", "line"),
    ],
)
def test_a_typo_in_a_profile_names_the_key(text, key, tmp_path):
    with pytest.raises(UsageError, match=key):
        profile_of(tmp_path, text)


def test_a_waiver_is_visible_and_a_stale_one_is_reported(tmp_path, needs_hook):
    waivers = WAIVER.format(id="ring", op="all_reduce") + WAIVER.format(id="old", op="sort")
    profile = profile_of(tmp_path, 'name = "waived"' + waivers)
    with Backend(BackendOptions("cpu", planted="all-reduce-doubled"), None, profile) as backend:
        session = session_in(tmp_path / "out", backend)
        session.check(backend.first, psum_case())
    report = session.writer.finish(complete=True)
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
