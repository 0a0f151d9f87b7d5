"""What the first release stored still opens."""

import tarfile
from pathlib import Path

from shardcheck.backends.profile import read_profile
from shardcheck.storage import formats, store
from support import shardcheck


def test_format_1_opens_with_the_same_ids_and_its_bundle_verifies(tmp_path):
    with tarfile.open(Path(__file__).with_name("data") / "format-1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    for name in ("run", "bundle"):
        report = store.read_run(tmp_path / name)
        assert report.status == report.summary.status
        assert all(
            formats.validated(r.case, name).id == r.id for r in store.read_results(report.folder)
        )
    assert read_profile(tmp_path / "profile.toml").name
    verified = shardcheck("verify", tmp_path / "bundle")
    assert verified.returncode == 0, verified.stdout + verified.stderr
