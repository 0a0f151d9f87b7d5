import pytest

from shardcheck.backends.backend import Backend
from shardcheck.platforms.options import BackendOptions


@pytest.fixture(scope="session")
def backend():
    with Backend(BackendOptions("cpu")) as started:
        yield started


@pytest.fixture
def needs_hook(backend):
    if not backend.environment.can_screen:
        pytest.skip("this JAX cannot edit or stop compilations")
