import re
import runpy
from pathlib import Path

from shardcheck.backends.profile import read_profile

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)


def test_the_generated_tables_are_current():
    for path, text in runpy.run_path(ROOT / "docs" / "tables.py")["pages"]():
        assert path.read_text() == text


def test_the_example_profile_is_valid(tmp_path):
    (tmp_path / "profile.toml").write_text(*blocks("docs/qualification.md", "toml"))
    assert len(read_profile(tmp_path / "profile.toml").waivers) == 1


def test_ci_calls_the_readmes_test_command():
    assert blocks("README.md", "sh")[1].strip() in (ROOT / ".ci" / "run").read_text()
