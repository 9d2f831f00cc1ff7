"""While no replica is up, requests are held for `queue.wait_for_replica`."""

import asyncio

import pytest

from gateway.core.errors import Outcome, ReplicaUnreachable, Unavailable
from tests.routing.simulation import Ask, Cluster, cluster_of, label, now, simulated

REFUSED = ReplicaUnreachable("Connection refused.")


async def down(**settings):
    cluster = Cluster()
    cluster.servers["a"].fault = REFUSED
    await cluster.load("a", **settings)
    return cluster


@simulated
async def test_requests_wait_in_the_queue_beyond_its_timeout_for_the_first_replica():
    settings = {"queue": {"wait_for_replica": 300, "timeout": 5}, "max_concurrency": 2}
    cluster = await cluster_of([], **settings)
    waiters = [asyncio.create_task(cluster.pool.acquire(Ask())) for _ in range(3)]
    await asyncio.sleep(100)
    assert cluster.pool.queued == 3
    await cluster.load("a", **settings)
    (await waiters[0]).release(Outcome.ANSWERED)
    assert [label((await waiter).replica) for waiter in waiters] == ["a"] * 3


@simulated
async def test_the_wait_ends_with_the_cause_and_a_time_to_come_back():
    cluster, began = await down(), now()
    endings = await asyncio.gather(
        *(cluster.pool.acquire(Ask()) for _ in range(50)), return_exceptions=True
    )
    assert now() - began == pytest.approx(10, abs=0.3)
    assert all(isinstance(ending, Unavailable) and ending.retry_after for ending in endings)
    assert "Connection refused." in endings[-1].message


@pytest.mark.parametrize(
    ("queue", "has_fallback"), [({}, True), ({"wait_for_replica": 0}, False), ({"size": 0}, False)]
)
@simulated
async def test_no_wait(queue, has_fallback):
    cluster, began = await down(queue=queue), now()
    with pytest.raises(Unavailable) as refusal:
        await cluster.pool.acquire(Ask(has_fallback=has_fallback))
    assert now() - began < 0.1
    assert refusal.value.retry_after


@simulated
async def test_a_fallback_that_comes_up_ends_the_wait():
    cluster, request, began = await down(), Ask(), now()
    asyncio.get_running_loop().call_later(2, setattr, request, "has_fallback", True)
    with pytest.raises(Unavailable):
        await cluster.pool.acquire(request)
    assert now() - began < 2.5


@simulated
async def test_a_failed_request_waits_only_if_its_replica_has_gone():
    cluster = await cluster_of("a")
    [replica] = cluster.pool.replicas
    assert not await cluster.pool.is_worth_waiting(Ask(), [replica])
    cluster.servers["a"].fault = REFUSED
    assert await cluster.pool.is_worth_waiting(Ask(), [replica])
    asyncio.get_running_loop().call_later(3, setattr, cluster.servers["a"], "fault", None)
    await cluster.pool.acquire(Ask(), after_outage=True)
    assert cluster.states == ["healthy"]


@simulated
async def test_replicas_that_were_ejected_as_they_died_do_not_count_as_up():
    cluster = await cluster_of("ab")
    cluster.finish(3, Outcome.FAILED, only="b")
    assert cluster.states == ["healthy", "ejected"]
    cluster.servers["a"].fault = cluster.servers["b"].fault = REFUSED
    assert await cluster.pool.is_worth_waiting(Ask(), cluster.pool.replicas[:1])


@simulated
async def test_requests_that_can_fall_back_neither_share_nor_prolong_the_wait_of_others():
    cluster = await cluster_of("a")
    cluster.servers["a"].fault = REFUSED
    await cluster.pool.passes_probe(cluster.pool.replicas[0])
    held = asyncio.create_task(cluster.pool.acquire(Ask(), after_outage=True))
    for _ in range(11):
        await asyncio.sleep(1)
        lease = await asyncio.wait_for(cluster.pool.acquire(Ask(has_fallback=True)), 0.1)
        lease.release(Outcome.UNREACHABLE)
    assert isinstance(held.exception(), Unavailable)
