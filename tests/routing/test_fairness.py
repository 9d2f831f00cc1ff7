"""The order of the queue: between keys, between priorities, and under a key's own limit."""

import asyncio
from collections import Counter

import pytest

from gateway.core.errors import Outcome, RateLimited
from gateway.routing.state import PoolState
from tests.routing.simulation import Ask, Cluster, Key, cluster_of, now, simulated

A, B = Key("a"), Key("b")
HIGH, LOW = Key("high", "high"), Key("low", "low")


class Clients:
    """Requests that hold their place for a time. `served` has their keys, in order."""

    def __init__(self, pool):
        self.pool, self.served = pool, []

    def send(self, key, count=1, seconds=0.1, **request):
        return [asyncio.create_task(self._ask(key, seconds, request)) for _ in range(count)]

    async def _ask(self, key, seconds, request):
        lease = await self.pool.acquire(Ask(caller=key, **request))
        self.served.append(key.name)
        await asyncio.sleep(seconds)
        lease.release(Outcome.ANSWERED)


async def clients_of(backends="a", max_concurrency=1, **settings):
    return Clients((await cluster_of(backends, max_concurrency=max_concurrency, **settings)).pool)


@pytest.mark.parametrize("balance", ["round_robin", "least_busy", "prefix", "adaptive"])
@simulated
async def test_a_newcomer_does_not_wait_behind_another_keys_backlog(balance):
    clients = await clients_of(balance=balance)
    backlog = clients.send(A, 100)
    await asyncio.sleep(1.05)
    await asyncio.gather(*clients.send(B, 3), *backlog)
    assert clients.served[11:17].count("b") == 3


@pytest.mark.parametrize(
    ("heavy", "light"),
    [({"seconds": 1}, {"seconds": 0.1}), ({"prompt": "x" * 100_000}, {"prompt": "x" * 10_000})],
    ids=["long answers", "long prompts"],
)
@simulated
async def test_keys_get_equal_work_and_not_equal_numbers(heavy, light):
    clients = await clients_of(queue={"timeout": 1000})
    await asyncio.gather(*clients.send(A, 200, **heavy), *clients.send(B, 200, **light))
    assert Counter(clients.served[:110]) == pytest.approx({"a": 10, "b": 100}, abs=2)


@simulated
async def test_a_key_cannot_save_up_while_it_is_idle():
    clients = await clients_of()
    first = clients.send(A, 200) + clients.send(B)
    await asyncio.sleep(10.05)
    await asyncio.gather(*first, *clients.send(B, 50))
    assert 9 <= clients.served[101:121].count("b") <= 11


@simulated
async def test_one_keys_backlog_does_not_fill_the_queue_for_others():
    clients = await clients_of(queue={"size": 5})
    endings = await asyncio.gather(*clients.send(A, 9), *clients.send(B, 5), return_exceptions=True)
    assert [type(ending) for ending in endings if ending] == [RateLimited] * 3
    assert Counter(clients.served) == {"a": 6, "b": 5}


@simulated
async def test_priorities_go_in_order():
    clients = await clients_of()
    tasks = clients.send(B) + clients.send(LOW, 2) + clients.send(A, 3) + clients.send(HIGH, 4)
    await asyncio.sleep(0.01)
    assert clients.pool.status()["queued_by_priority"] == {"high": 4, "normal": 3, "low": 2}
    await asyncio.gather(*tasks)
    assert clients.served[1:] == ["high"] * 4 + ["a"] * 3 + ["low"] * 2


@simulated
async def test_no_priority_starves():
    clients = await clients_of()
    await asyncio.gather(*clients.send(HIGH, 200), *clients.send(A, 20), *clients.send(LOW, 20))
    served = Counter(clients.served[:100])
    assert 4 <= served["a"] <= 7
    assert 4 <= served["low"] <= 7


@simulated
async def test_low_priority_waits_as_long_as_the_queue_moves_and_no_longer():
    clients = await clients_of(queue={"timeout": 1})
    await asyncio.gather(*clients.send(LOW, 100, seconds=0.5))
    began = now()
    stuck, waiting = clients.send(LOW, 2, seconds=30)
    with pytest.raises(RateLimited):
        await waiting
    assert now() - began == pytest.approx(1, abs=0.01)
    await stuck


@simulated
async def test_a_key_at_its_limit_waits_and_holds_up_nobody():
    clients = await clients_of("ab", max_concurrency=None, queue={"timeout": 1.5})
    limited = clients.send(Key("limited", max_concurrency=2), 5, seconds=1)
    await asyncio.gather(*clients.send(A, 20))
    assert Counter(clients.served) == {"limited": 2, "a": 20}
    await asyncio.gather(*limited[:4])
    with pytest.raises(RateLimited, match="The key 'limited' is at its max_concurrency"):
        await limited[4]


@simulated
async def test_models_take_turns_at_the_places_of_a_key():
    one, other, key = Cluster(), Cluster(), Key("limited", max_concurrency=1)
    other.state = PoolState("other", one.state.fleet, clock=now)
    busy, quiet = Clients(await one.load("a")), Clients(await other.load("b"))
    backlog = busy.send(key, 100)
    await asyncio.sleep(0.05)
    await asyncio.gather(*quiet.send(key, 5))
    assert len(busy.served) <= 7
    await asyncio.gather(*backlog)
