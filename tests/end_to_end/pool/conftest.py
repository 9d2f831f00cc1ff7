"""One gateway for each transport serves a module's tests, each with a model of its own."""

import pytest

from tests.support.fleet import Fleet
from tests.support.replicas.process import ReplicaProcess
from tests.support.stories import storyteller


@pytest.fixture(scope="module")
def fleets(module_stage):
    return {name: Fleet(module_stage, {"transport": name}) for name in ("native", "httpx")}


@pytest.fixture
def fleet(request, fleets):
    """On both transports if the test uses the `transport` fixture."""
    on_both = "transport" in request.fixturenames
    fleet = fleets[request.getfixturevalue("transport") if on_both else "native"]
    yield fleet
    fleet.tidy()


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return request.param


@pytest.fixture
def teller(stage):
    """Starts a replica that tells stories, and whose requests the test can see."""

    def start(kind, name="smol", snags=False, **settings):
        replica = stage.start(kind(**settings))
        replica.always(storyteller(name, snags))
        return replica

    return start


@pytest.fixture
def victim(stage):
    """Starts a replica process that hangs at a story's snag."""
    return lambda kind: stage.start(ReplicaProcess(kind, snags=True))
