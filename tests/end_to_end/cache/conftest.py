"""Two instances on one Redis, and one without, each test with a model of its own."""

import itertools

import pytest

from tests.support.fleet import Fleet
from tests.support.redis import RedisServer
from tests.support.replicas import Vllm

CACHE = {"max_entry": "20KB"}


@pytest.fixture(scope="module")
def redis(module_stage):
    return module_stage.start(RedisServer())


@pytest.fixture(scope="module")
def fleets(module_stage, redis):
    # On a loaded machine, the default timeout would make requests skip a sound Redis.
    patient = {"url": redis.url, "timeout": 20}
    return {
        "memory": Fleet(module_stage, {"cache": CACHE, "transport": "httpx"}),
        "redis": Fleet(module_stage, {"cache": CACHE, "redis": patient}, instances=2),
    }


@pytest.fixture(params=["memory", "redis"])
def fleet(request, fleets):
    yield fleets[request.param]
    fleets[request.param].tidy()


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return request.param


@pytest.fixture
def replica(stage):
    """Unless it is scripted otherwise, it numbers its answers from 1."""
    replica, numbers = stage.start(Vllm()), itertools.count(1)
    replica.always(lambda _: str(next(numbers)))
    return replica


@pytest.fixture
def model(fleet, replica):
    return fleet.serve(replica, defaults={"temperature": 0})
