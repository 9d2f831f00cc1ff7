import pytest

from gateway.cache import Cache
from gateway.config.cache import CacheConfig, RedisConfig
from gateway.shared.redis import RedisLink
from tests.support.cache import until
from tests.support.redis import RedisServer


@pytest.fixture
def server():
    with RedisServer() as server:
        yield server


@pytest.fixture
async def connect(server):
    """Makes a link, by default too patient for a busy machine to upset."""
    links = []

    async def connect(timeout=10):
        links.append(link := RedisLink(RedisConfig(url=server.url, timeout=timeout)))
        await link.start()
        await until(lambda: link.up)
        return link

    yield connect
    for link in links:
        await link.close()


@pytest.fixture(params=["memory", "redis"])
def store(request):
    """What `connect` is with Redis, and None without."""
    return request.getfixturevalue("connect") if request.param == "redis" else None


@pytest.fixture
def new_worker(store, tmp_path):
    """Makes the cache of one more worker of the same server."""

    async def new_worker(**settings):
        return Cache(CacheConfig(**settings), await store() if store else None, tmp_path)

    return new_worker


@pytest.fixture
async def cache(new_worker):
    cache = await new_worker()
    yield cache
    assert cache.status()["in_flight"] == 0
    assert not cache.status().get("leases")
    await cache.close()
