import asyncio

import pytest

from gateway.core.errors import Outcome
from tests.routing.simulation import HANG, Ask, cluster_of, label, now, simulated, weighted


@simulated
async def test_load_survives_probes_and_reloads():
    cluster = await cluster_of("a", balance="prefix")
    streams = cluster.hold(8)
    await asyncio.sleep(10)
    await cluster.load("ab", balance="prefix")
    assert cluster.column("in_flight") == [8, 0]
    assert {cluster.finish(1, key=b"%d" % n)[0] for n in range(20)} == {"b"}
    for lease in streams:
        lease.release(Outcome.ANSWERED)
    assert cluster.column("in_flight") == [0, 0]


@simulated
async def test_a_replica_removed_and_put_back_still_counts_its_requests():
    cluster = await cluster_of("ab")
    cluster.hold(4)
    await cluster.load("b")
    await cluster.load("ab")
    assert cluster.column("in_flight") == [2, 2]


@simulated
async def test_health_carries_over_without_a_wait_for_probes():
    cluster = await cluster_of("abc")
    cluster.finish(3, Outcome.FAILED, only="a")
    cluster.servers["b"].fault = HANG
    await asyncio.sleep(15)
    endpoints, began = [replica.endpoint for replica in cluster.pool.replicas], now()
    await cluster.load(weighted(a=1, b=1, c=5))
    assert now() == began
    assert cluster.states == ["ejected", "frozen", "healthy"]
    assert [replica.endpoint for replica in cluster.pool.replicas] == endpoints
    assert cluster.servers["c"].identified == 1


@pytest.mark.parametrize(
    "change",
    [
        {"api": "chat"},
        {"engine": "generic"},
        {"model": "x"},
        {"api_key": "k"},
        {"headers": {"h": "v"}},
    ],
)
@simulated
async def test_other_settings_mean_a_new_identification(change):
    cluster = await cluster_of("a")
    cluster.hold(1)
    cluster.finish(3, Outcome.FAILED)
    await cluster.load([{"url": "https://a", **change}])
    assert cluster.servers["a"].identified == 2
    assert (cluster.states, cluster.column("in_flight")) == (["healthy"], [1])


@simulated
async def test_waiters_keep_their_turn_and_use_new_replicas():
    cluster = await cluster_of("a", max_concurrency=1)
    cluster.hold(1)
    first, second = [asyncio.create_task(cluster.pool.acquire(Ask())) for _ in range(2)]
    await cluster.load("ab", max_concurrency=1)
    third = asyncio.create_task(cluster.pool.acquire(Ask()))
    for waiter in (first, second, third):
        lease = await waiter
        assert label(lease.replica) == "b"
        lease.release(Outcome.ANSWERED)


@simulated
async def test_old_requests_retry_on_the_new_replicas():
    cluster = await cluster_of("ab")
    old, [lease] = cluster.pool, cluster.hold(1)
    await cluster.load("a")
    await cluster.load(weighted(a=1, b=0, c=1))
    request = Ask(tried=[lease.replica])
    assert {label((await old.acquire(request)).replica) for _ in range(4)} == {"c"}


@simulated
async def test_old_requests_never_reach_another_model():
    cluster = await cluster_of("a")
    old = cluster.pool
    await cluster.load("b", model="other")
    assert label((await old.acquire(Ask())).replica) == "a"


@simulated
async def test_an_abandoned_reload_changes_nothing():
    cluster = await cluster_of("ab")
    abandoned = cluster.build("c")
    await abandoned.start()
    await abandoned.close()
    assert cluster.split(4) == {"a": 2, "b": 2}


@simulated
async def test_closing_ends_every_task():
    cluster = await cluster_of("a")
    cluster.dns["gpu"] = cluster.servers["b"].fault = HANG
    pool = cluster.build(["a", "b", "http://gpu"])
    starting = asyncio.create_task(pool.start())
    await asyncio.sleep(1)
    await pool.close()
    await cluster.pool.close()
    await starting
    assert asyncio.all_tasks() == {asyncio.current_task()}


@simulated
async def test_status_and_endpoint():
    backend = {"url": "https://a/é/v1", "api_key": "secret", "headers": {"X-Team": "hidden"}}
    cluster = await cluster_of([backend, backend], timeouts={"connect": 7})
    cluster.finish(1, Outcome.FAILED)
    endpoint = cluster.pool.replicas[0].endpoint
    assert dict(endpoint.headers) == {"authorization": "Bearer secret", "x-team": "hidden"}
    assert endpoint.connect_timeout == 7
    assert cluster.column("name") == ["https://a/%C3%A9", "https://a/%C3%A9 #2"]
    status = cluster.pool.status()["replicas"][0]
    assert status.pop("since") <= status.pop("errors")[0]["time"]
    assert status == {
        "name": "https://a/%C3%A9",
        "url": "https://a/é",
        "address": None,
        "state": "healthy",
        "healthy": True,
        "suspect": False,
        "weight": 1,
        "in_flight": 0,
        "requests": 1,
        "failures": 1,
        "last_error": "It broke.",
        "apis": ["chat"],
        "engine": "vllm",
        "model": "m",
        "context_length": None,
        "adapters": [],
        "load": None,
    }
