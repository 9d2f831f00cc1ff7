import asyncio
import random

import pytest

from gateway.core.errors import Outcome, RateLimited, Unavailable
from tests.routing.simulation import Ask, cluster_of, label, simulated


async def enqueue(cluster, count=1, **request):
    tasks = [asyncio.create_task(cluster.pool.acquire(Ask(**request))) for _ in range(count)]
    await asyncio.sleep(0.001)
    return tasks


@simulated
async def test_first_come_first_served():
    cluster = await cluster_of("a", max_concurrency=1)
    [lease] = cluster.hold(1)
    waiters = await enqueue(cluster, 5)
    assert cluster.pool.queued == 5
    for waiter in waiters:
        lease.release(Outcome.ANSWERED)
        assert cluster.hold(1) == [None]
        lease = await waiter
    assert cluster.pool.queued == 0


@simulated
async def test_a_waiter_does_not_block_requests_for_other_replicas():
    cluster = await cluster_of("ab", max_concurrency=1)
    _, on_b = cluster.hold(2)
    [for_a] = await enqueue(cluster, only="a")
    [for_any] = await enqueue(cluster)
    on_b.release(Outcome.ANSWERED)
    assert label((await for_any).replica) == "b"
    assert not for_a.done()


@simulated
async def test_a_full_queue_and_a_long_wait_are_refused():
    cluster = await cluster_of("a", max_concurrency=1, queue={"size": 1, "timeout": 10})
    cluster.hold(1)
    [waiter] = await enqueue(cluster)
    await asyncio.sleep(5)
    with pytest.raises(RateLimited, match="queue is full") as refusal:
        await cluster.pool.acquire(Ask())
    assert refusal.value.retry_after == 5
    with pytest.raises(RateLimited, match="within 10 s"):
        await waiter
    assert cluster.pool.queued == 0


@simulated
async def test_a_retry_goes_first_even_in_a_full_queue():
    cluster = await cluster_of("ab", max_concurrency=1, queue={"size": 1})
    on_a, on_b = cluster.hold(2)
    [newcomer] = await enqueue(cluster)
    on_a.release(Outcome.UNREACHABLE)
    [retry] = await enqueue(cluster, tried=[on_a.replica])
    on_b.release(Outcome.ANSWERED)
    assert label((await retry).replica) == "b"
    assert not newcomer.done()


@simulated
async def test_waiters_take_all_the_room_of_a_replica_that_returns():
    cluster = await cluster_of("ab", max_concurrency=3)
    cluster.finish(1, Outcome.UNREACHABLE, only="a")
    cluster.hold(3)
    await enqueue(cluster, 5)
    assert cluster.column("in_flight") == [0, 3]
    await asyncio.sleep(2)
    assert (cluster.column("in_flight"), cluster.pool.queued) == ([3, 3], 2)


@simulated
async def test_a_waiter_hears_when_nothing_is_left_to_wait_for():
    cluster = await cluster_of("ab", max_concurrency=1)
    cluster.hold(2)
    [waiter] = await enqueue(cluster, only="a")
    await cluster.load("b", max_concurrency=1)
    with pytest.raises(Unavailable):
        await waiter


@pytest.mark.parametrize("granted_first", [True, False])
@simulated
async def test_a_cancelled_waiter_passes_its_place_on(granted_first):
    cluster = await cluster_of("a", max_concurrency=1)
    [lease] = cluster.hold(1)
    leaver, stayer = await enqueue(cluster, 2)
    if granted_first:
        lease.release(Outcome.ANSWERED)
    leaver.cancel()
    lease.release(Outcome.ANSWERED)
    (await stayer).release(Outcome.ANSWERED)
    assert leaver.cancelled()
    assert (cluster.column("in_flight"), cluster.pool.queued) == ([0], 0)


@pytest.mark.parametrize("seed", range(5))
@simulated
async def test_counters_never_leak(seed):
    chance = random.Random(seed)
    settings = {"max_concurrency": 2, "queue": {"size": 20, "timeout": 0.02}}
    cluster = await cluster_of("ab", **settings)

    async def request():
        lease = await cluster.pool.acquire(Ask())
        try:
            assert lease.replica.in_flight <= 2
            await asyncio.sleep(chance.randrange(10) / 1000)
        finally:
            lease.release(chance.choice(list(Outcome)))

    tasks = []
    for step in range(1000):
        tasks.append(asyncio.create_task(request()))
        asyncio.get_running_loop().call_later(chance.randrange(30) / 1000, tasks[-1].cancel)
        await asyncio.sleep(chance.randrange(2) / 1000)
        if step % 100 == 0:
            await cluster.load("ab", **settings)
    endings = await asyncio.gather(*tasks, return_exceptions=True)
    assert {type(ending) for ending in endings} == {type(None), asyncio.CancelledError, RateLimited}
    assert (cluster.column("in_flight"), cluster.pool.queued) == ([0, 0], 0)
