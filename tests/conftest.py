"""Fixtures for tests that run the gateway as a process. `README.md` shows their use."""

import contextlib
import os
import sys

import pytest
from hypothesis import HealthCheck, settings

from tests.support.process import Gateway
from tests.support.replicas import Replica
from tests.support.replicas.server import CRASHES
from tests.support.tokenizer import write_tokenizer

# Without bytecode on disk, each worker and each command would compile the package again.
sys.dont_write_bytecode = False
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

# Every run tries the same examples, and none fails because the machine is busy.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


class Stage(contextlib.ExitStack):
    """Starts servers, and ends them together."""

    def __init__(self, folders):
        super().__init__()
        self._folders = folders
        self.replicas = []

    def start(self, server):
        """A replica, a Redis, or any other context manager."""
        if isinstance(server, Replica):
            self.replicas.append(server)
        return self.enter_context(server)

    def gateway(self, config, *arguments, **options):
        return self.start(Gateway(self._folders.mktemp("gateway"), config, *arguments, **options))

    def tokenizer(self, **settings):
        return str(write_tokenizer(self._folders.mktemp("tokenizer"), **settings))


@pytest.fixture
def stage(tmp_path_factory):
    """For servers that last as long as the test."""
    with Stage(tmp_path_factory) as stage:
        yield stage


@pytest.fixture(scope="module")
def module_stage(tmp_path_factory):
    """For servers that a module's tests share. Its replicas are reset after each test."""
    with Stage(tmp_path_factory) as stage:
        yield stage


@pytest.fixture(scope="module", params=["native", "httpx"])
def transport(request):
    """The value for `transport` in a config. Whatever uses it runs once with each."""
    return request.param


@pytest.fixture(autouse=True)
def _tidy_replicas(request):
    uses_shared = "module_stage" in request.fixturenames
    shared = request.getfixturevalue("module_stage").replicas if uses_shared else []
    yield
    for replica in shared:
        replica.reset()
    crashes, CRASHES[:] = CRASHES[:], []
    assert not crashes, "A scripted replica crashed:\n" + "\n".join(crashes)
