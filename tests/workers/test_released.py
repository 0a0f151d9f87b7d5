"""What the first release stored still opens, replays and verifies."""

import tarfile

import pytest

from shardcheck.backends.profile import read_profile
from shardcheck.running import verdict
from shardcheck.storage import formats, store
from shardcheck_reports import documents
from support import DATA, shardcheck


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(DATA / "format-1.tar.gz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.mark.parametrize("name", ["run", "bundle"])
def test_it_opens_with_the_same_ids_and_verdict(name, released):
    report = verdict.read_run(released / name)
    assert report.status == report.summary.status
    results = list(store.read_results(report.folder))
    assert [formats.validated(r.case, name).id for r in results] == [r.id for r in results]
    for path in report.folder.glob("findings/*/case.json"):
        assert formats.parse_case(path.read_text(), path).program.steps
    assert all(kind.render(report) for kind in documents.FORMATS.values())


def test_its_bundle_verifies(released):
    verified = shardcheck("verify", released / "bundle")
    assert verified.returncode == 0, verified.stdout + verified.stderr


@pytest.mark.parametrize("name", ["run", pytest.param("bundle", marks=pytest.mark.long)])
def test_it_replays(name, released, tmp_path):
    profile = ("--profile", released / "profile.toml") if name == "bundle" else ()
    assert read_profile(released / "profile.toml").name
    ran = shardcheck("replay", released / name, *profile, "--workers", 1, "--out", tmp_path)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    before, now = ({r.id for r in store.read_results(each)} for each in (released / name, tmp_path))
    assert now == before
