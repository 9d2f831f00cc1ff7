import asyncio
import hashlib
import time

import pytest

from gateway.access import Access, Reservation, limits
from gateway.access.limits import Window
from gateway.config.cache import RedisConfig
from gateway.config.schema import KeyConfig
from gateway.core.errors import RateLimited
from gateway.shared.redis import RedisLink
from tests.support.cache import until
from tests.support.redis import RedisServer


def access_with(link=None, meters=None, name="team", **limits):
    return Access([KeyConfig(name=name, key="k", **limits)], link, meters)


def caller_of(access):
    return access.identify({b"x-api-key": b"k"})


async def reservations(callers, estimate=0):
    asked = (caller.admit(estimate) for caller in callers)
    outcomes = await asyncio.gather(*asked, return_exceptions=True)
    assert all(isinstance(outcome, Reservation | RateLimited) for outcome in outcomes), outcomes
    return [outcome for outcome in outcomes if isinstance(outcome, Reservation)]


async def admitted(callers, estimate=0):
    return len(await reservations(callers, estimate))


async def use(caller, tokens):
    (await caller.admit()).settle(tokens)


async def flushed(links):
    for link in links:
        await link.call("PING")


class Clock:
    """The workers' monotonic clock, to move forward."""

    ahead = 0

    def monotonic(self):
        return time.monotonic() + self.ahead


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(limits, "time", clock := Clock())
    return clock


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
    meters = {}
    access = access_with(None, meters, requests_per_minute=3)
    assert await admitted([caller_of(access)] * 5) == 3
    caller = caller_of(access_with(None, meters, requests_per_minute=4))
    await caller.admit()
    with pytest.raises(RateLimited, match="4 requests per minute") as raised:
        await caller.admit()
    assert 30 < raised.value.retry_after <= 60


async def test_tokens_are_limited_once_spent():
    caller = caller_of(access_with(tokens_per_minute=100))
    await use(caller, 99)
    await use(caller, 1)
    with pytest.raises(RateLimited, match="100 tokens per minute"):
        await caller.admit()


async def test_instances_share_requests_exactly(links):
    callers = [caller_of(access_with(link, requests_per_minute=25)) for link in links]
    assert await admitted(callers * 20) == 25
    assert await admitted([caller_of(access_with(links[0], name="b", requests_per_minute=1))]) == 1


async def test_instances_share_tokens(links):
    one, two = (caller_of(access_with(link, tokens_per_minute=100)) for link in links)
    await use(one, 60)
    await flushed(links)
    await use(two, 60)
    with pytest.raises(RateLimited, match="tokens") as raised:
        await two.admit()
    assert 30 < raised.value.retry_after <= 60


async def test_the_shared_wait_is_true_and_refusals_cost_nothing(links, clock):
    one, two = (caller_of(access_with(link, requests_per_minute=3)) for link in links)
    assert await admitted([one] * 2) == 2
    clock.ahead += 40
    await one.admit()
    assert await admitted([two] * 5) == 0
    with pytest.raises(RateLimited) as raised:
        await two.admit()
    assert raised.value.retry_after <= 20
    clock.ahead += raised.value.retry_after + 2
    assert await admitted([two] * 5) == 2


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("limit", ["tokens_per_minute", "tokens_per_day"])
async def test_a_burst_reserves_and_settles(links, shared, limit):
    callers = [caller_of(access_with(link, **{limit: 1000})) for link in links if shared]
    callers = callers or [caller_of(access_with(**{limit: 1000}))]
    running = await reservations(callers * 50, estimate=300)
    assert len(running) == 4
    for reservation in running:
        reservation.settle(200)
        reservation.settle(10**6)
    await flushed(links)
    lone = await callers[0].admit(10**30)
    assert await admitted(callers) == 0
    lone.settle(199)
    await flushed(links)
    await use(callers[-1], 1)
    await flushed(links)
    assert await admitted(callers) == 0


async def test_a_days_tokens_count_for_a_day(links, clock):
    one, two = (caller_of(access_with(link, tokens_per_day=100)) for link in links)
    await two.admit()
    await use(one, 100)
    await flushed(links)
    clock.ahead += 23 * 3600
    with pytest.raises(RateLimited, match="100 tokens per day") as raised:
        await two.admit()
    assert 2600 < raised.value.retry_after <= 3600
    clock.ahead += 3601
    assert await admitted([one, two]) == 2


async def test_a_reservation_holds_while_its_worker_lives(links, clock, monkeypatch):
    monkeypatch.setattr(limits, "_RENEWAL", 0.01)
    one, two = (caller_of(access_with(link, tokens_per_minute=100)) for link in links)
    await two.admit()
    await one.admit(100)
    clock.ahead += 600
    await asyncio.sleep(0.05)
    await flushed(links)
    assert await admitted([two]) == 0
    await links[0].close()
    clock.ahead += 16
    assert await admitted([two]) == 1


async def test_a_cancelled_admission_reserves_nothing(links):
    one, two = (caller_of(access_with(link, tokens_per_minute=100)) for link in links)
    admission = asyncio.create_task(one.admit(100))
    await asyncio.sleep(0)
    admission.cancel()
    await asyncio.wait([admission])
    await flushed(links)
    assert await admitted([one, two]) == 2


@pytest.mark.parametrize("step", [-(10**7), -100, 100, 10**7])
async def test_counts_survive_a_step_of_the_clock_of_redis(server, links, clock, monkeypatch, step):
    one, two = (caller_of(access_with(link, requests_per_minute=3)) for link in links)
    assert await admitted([one] * 2) == 2
    stepped = limits._SCRIPT.replace("time[1] *", f"(time[1] + {step}) *")
    assert stepped != limits._SCRIPT
    monkeypatch.setattr(limits, "_SCRIPT", stepped)
    with server.client() as db:
        assert db.ttl(db.keys()[0]) > step
    assert await admitted([two] * 3) == 1
    assert await admitted([one]) == 0
    clock.ahead += 61
    assert await admitted([one, two] * 3) == 3


async def test_counts_of_the_first_release_do_no_harm(server, links):
    with server.client() as db:
        name = f"{links[0].prefix}limit:{hashlib.sha256(b'team').hexdigest()[:32]}"
        db.hset(name, mapping={"r": 1, "t": 0, "from": db.time()[0]})
    callers = [caller_of(access_with(link, requests_per_minute=2)) for link in links]
    assert await admitted(callers * 2) == 2
    assert [link.status()["errors"] for link in links] == [0, 0]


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
