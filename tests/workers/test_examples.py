import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)


def test_the_python_examples_run(tmp_path):
    (tmp_path / "test_examples.py").write_text("\n".join(blocks("docs/models.md", "python")))
    ran = subprocess.run(
        [sys.executable, "-m", "pytest"],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "4"},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert "5 passed" in ran.stdout, ran.stdout
