import asyncio

import pytest

from gateway.access import Access
from gateway.access.window import Window
from gateway.config.cache import RedisConfig
from gateway.config.keys import KeyConfig
from gateway.core.errors import RateLimited
from gateway.shared.redis import RedisLink
from tests.support.cache import until
from tests.support.redis import RedisServer


def access_with(link=None, previous=None, name="team", **limits):
    return Access([KeyConfig(name=name, key="k", **limits)], link, previous)


def caller_of(access):
    return access.identify({b"x-api-key": b"k"})


async def admitted(callers):
    outcomes = await asyncio.gather(*(caller.admit() for caller in callers), return_exceptions=True)
    assert all(outcome is None or isinstance(outcome, RateLimited) for outcome in outcomes)
    return outcomes.count(None)


@pytest.fixture
def server():
    with RedisServer() as server:
        yield server


@pytest.fixture
async def links(server):
    links = [RedisLink(RedisConfig(url=server.url, timeout=1)) for _ in range(2)]
    for link in links:
        await link.start()
    await until(lambda: all(link.up for link in links))
    yield links
    for link in links:
        await link.close()


def test_a_window_tells_exactly_when_there_is_room():
    window = Window()
    for now, amount in [(100.2, 3), (100.9, 2), (110.5, 10), (130.0, 1)]:
        window.add(amount, now)
    assert [window.wait(limit, 140.5) for limit in (17, 16, 11, 1)] == [0, 19.5, 29.5, 49.5]
    assert [window.wait(limit, 160.0) for limit in (12, 11)] == [0, 10]
    assert window.wait(1, 190.0) == 0


async def test_requests_are_limited_across_a_reload():
    access = access_with(requests_per_minute=3)
    assert await admitted([caller_of(access)] * 5) == 3
    caller = caller_of(access_with(None, access, requests_per_minute=4))
    await caller.admit()
    with pytest.raises(RateLimited, match="4 requests per minute") as raised:
        await caller.admit()
    assert 30 < raised.value.retry_after <= 60


async def test_tokens_are_limited_once_spent():
    caller = caller_of(access_with(tokens_per_minute=100))
    caller.spend(99)
    await caller.admit()
    caller.spend(1)
    with pytest.raises(RateLimited, match="100 tokens per minute"):
        await caller.admit()


async def test_instances_share_requests_exactly(links):
    callers = [caller_of(access_with(link, requests_per_minute=25)) for link in links]
    assert await admitted(callers * 20) == 25
    assert await admitted([caller_of(access_with(links[0], name="b", requests_per_minute=1))]) == 1


async def test_instances_share_tokens(links):
    one, two = (caller_of(access_with(link, tokens_per_minute=100)) for link in links)
    one.spend(60)
    await one.admit()
    two.spend(60)
    with pytest.raises(RateLimited, match="tokens") as raised:
        await two.admit()
    assert 30 < raised.value.retry_after <= 60


async def test_the_shared_wait_is_true_and_refusals_cost_nothing(server, links):
    await caller_of(access_with(links[0], requests_per_minute=3)).admit()
    with server.client() as db:
        (key,) = db.keys()
        assert 0 < db.ttl(key) <= 60
        now = db.time()[0]
        db.delete(key)
        used = {f"r{now - 70}": 5, f"r{now - 57}": 2, f"r{now - 5}": 1}
        db.hset(key, mapping={"r": 8, "from": now - 100, **used})
    caller = caller_of(access_with(links[1], requests_per_minute=3))
    assert await admitted([caller] * 5) == 0
    with pytest.raises(RateLimited) as raised:
        await caller.admit()
    assert raised.value.retry_after <= 3
    await asyncio.sleep(raised.value.retry_after + 0.01)
    assert await admitted([caller] * 5) == 2


@pytest.mark.parametrize("fault", ["freeze", "kill", "restart", "fill", "damage"])
async def test_the_limit_holds_whatever_befalls_redis(server, links, fault):
    caller = caller_of(access_with(links[0], requests_per_minute=5))
    assert await admitted([caller] * 2) == 2
    with server.client() as db:
        if fault == "fill":
            db.config_set("maxmemory", 1)
        elif fault == "damage":
            db.set(db.keys()[0], "garbage")
        else:
            getattr(server, fault)()
    assert await admitted([caller] * 10) == 3
