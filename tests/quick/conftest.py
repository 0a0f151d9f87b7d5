import subprocess

import pytest


@pytest.fixture(autouse=True)
def no_process(monkeypatch):
    def refuse(*args, **options):
        pytest.fail("a test that starts a process belongs in tests/workers")

    monkeypatch.setattr(subprocess.Popen, "__init__", refuse)
