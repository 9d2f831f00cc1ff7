import asyncio

import pytest

from gateway.core.errors import Outcome, ReplicaUnreachable
from tests.routing.simulation import HANG, Ask, cluster_of, simulated, until


def watch(leases):
    moved = []
    for lease in leases:
        lease.on_frozen = lambda lease=lease: moved.append(lease)
    return moved


@pytest.mark.parametrize("moment", [0, 0.5, 1.9, 2.1, 3, 4.9, 5.1])
@simulated
async def test_requests_leave_a_frozen_replica_within_fifteen_seconds(moment):
    cluster = await cluster_of("ab")
    leases = cluster.hold(3, only="a")
    for lease in leases:
        lease.request.only = None
    moved = watch(leases)
    cluster.servers["a"].fault = HANG
    await asyncio.sleep(moment)
    leases[0].heard()
    await until(lambda: moved, within=15)
    await asyncio.sleep(30)
    assert len(moved) == 3
    assert cluster.states == ["frozen", "healthy"]
    assert not cluster.pool.has_other(Ask(tried=[cluster.pool.replicas[1]]))

    cluster.servers["a"].fault = None
    await until(lambda: cluster.states == ["healthy", "healthy"], within=5)


@pytest.mark.parametrize(("delay", "frozen"), [(2, True), (0.01, False)])
@simulated
async def test_a_host_that_vanished_is_frozen_but_one_that_is_shutting_down_is_not(delay, frozen):
    cluster = await cluster_of("ab")
    moved = watch(cluster.hold(1))
    cluster.servers["a"].fault = ReplicaUnreachable("No connection.")
    cluster.servers["a"].delay = delay
    await asyncio.sleep(15)
    assert bool(moved) == frozen


@simulated
async def test_a_server_with_slow_probes_that_sends_tokens_is_healthy():
    cluster = await cluster_of("ab")
    streaming, _, waiting = cluster.hold(3)
    moved = watch([streaming, waiting])
    streaming.produced()
    cluster.servers["a"].fault = HANG
    for _ in range(60):
        streaming.heard()
        await asyncio.sleep(1)
        assert cluster.states == ["healthy", "healthy"]
    assert not moved


@simulated
async def test_requests_stay_on_a_frozen_replica_until_another_could_take_them():
    cluster = await cluster_of("ab")
    moved = watch(cluster.hold(1))
    cluster.servers["a"].fault = cluster.servers["b"].fault = HANG
    await asyncio.sleep(60)
    assert not moved
    cluster.servers["b"].fault = None
    await until(lambda: moved, within=10)


@simulated
async def test_a_removed_replica_is_watched_until_its_requests_end():
    cluster = await cluster_of("ab")
    [lease] = cluster.hold(1)
    moved = watch([lease])
    await cluster.load("b")
    server = cluster.servers["a"]
    server.fault = HANG
    await until(lambda: moved, within=15)
    lease.release(Outcome.TIMED_OUT)
    await asyncio.sleep(3)
    probes = server.checked + server.identified
    await asyncio.sleep(30)
    assert server.checked + server.identified == probes


@simulated
async def test_tokens_of_an_older_stream_show_life():
    cluster = await cluster_of("ab")
    [stream] = cluster.hold(1, only="a")
    stream.produced()
    for _ in range(30):
        cluster.hold(1, only="a")
        cluster.finish(5, only="b")
        stream.heard()
        await asyncio.sleep(1)
        assert cluster.states == ["healthy", "healthy"]


@simulated
async def test_one_long_generation_does_not_stall_its_replica():
    cluster = await cluster_of("ab")
    cluster.hold(1, only="a")
    cluster.finish(100, only="b")
    await asyncio.sleep(600)
    assert cluster.split(10) == {"a": 5, "b": 5}
