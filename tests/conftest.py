import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import pytest
from hypothesis import settings

from shardcheck.backends.backend import Backend
from shardcheck.platforms.options import BackendOptions

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def backend():
    with Backend(BackendOptions("cpu")) as started:
        yield started


@pytest.fixture
def needs_hook(backend):
    if not backend.environment.can_screen:
        pytest.skip("this JAX cannot edit or stop compilations")
