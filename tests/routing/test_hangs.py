import asyncio

import pytest

from gateway.core.errors import Outcome, ReplicaUnreachable
from tests.routing.simulation import HANG, Ask, cluster_of, label, simulated, until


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
async def test_a_server_with_slow_probes_that_sends_bytes_is_healthy():
    cluster = await cluster_of("ab")
    streaming, _, waiting = cluster.hold(3)
    moved = watch([streaming, waiting])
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


async def visit(cluster, patience, ending=Outcome.NEUTRAL, key=b""):
    """One request to a pool whose replica `a` hangs. Returns whether it was stuck."""
    [lease] = cluster.hold(1, key=key)
    stuck = label(lease.replica) == "a"
    lease.heard()
    await asyncio.sleep(patience if stuck else 0.02)
    lease.release(ending if stuck else Outcome.ANSWERED)
    return stuck


@pytest.mark.parametrize("balance", ["round_robin", "least_busy", "prefix"])
@pytest.mark.parametrize(("ending", "most"), [(Outcome.TIMED_OUT, 1), (Outcome.NEUTRAL, 3)])
@pytest.mark.parametrize("patience", [1, 120])
@simulated
async def test_few_sequential_requests_are_stuck_on_a_hung_replica(balance, ending, most, patience):
    cluster = await cluster_of("abc", balance=balance)
    stuck = [await visit(cluster, patience, ending, b"%d" % n) for n in range(60)]
    assert 1 <= sum(stuck) <= most
    assert cluster.states[0] == "stalled"


@pytest.mark.parametrize(("gap", "most"), [(0.05, 4), (0.25, 2), (0.9, 2)])
@simulated
async def test_few_overlapping_requests_are_stuck_on_a_hung_replica(gap, most):
    cluster = await cluster_of("abc")
    visits = []
    for _ in range(60):
        visits.append(asyncio.create_task(visit(cluster, 120)))
        await asyncio.sleep(gap)
    assert sum(await asyncio.gather(*visits)) == most


async def stalled_cluster():
    cluster = await cluster_of("ab")
    waiting = cluster.hold(2, only="a")
    cluster.finish(4, only="b")
    await asyncio.sleep(1)
    assert cluster.split(10) == {"b": 10}
    return cluster, waiting


@simulated
async def test_a_stalled_replica_keeps_its_requests_and_returns_at_the_first_token():
    cluster, waiting = await stalled_cluster()
    moved = watch(waiting)
    await asyncio.sleep(50)
    assert cluster.split(10) == {"b": 10}
    assert not moved
    waiting[0].produced()
    assert cluster.split(10) == {"a": 5, "b": 5}


@pytest.mark.parametrize(("clients_leave", "within"), [(True, 5), (False, 61)])
@simulated
async def test_a_stalled_replica_has_a_way_back(clients_leave, within):
    cluster, waiting = await stalled_cluster()
    for lease in waiting if clients_leave else ():
        lease.release(Outcome.NEUTRAL)
    await until(lambda: "a" in cluster.finish(2), within)
    assert cluster.states == ["healthy", "healthy"]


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


@simulated
async def test_a_replica_that_is_always_slow_does_not_stall():
    cluster = await cluster_of("ab")
    [first] = cluster.hold(1, only="a")
    await asyncio.sleep(10)
    first.release(Outcome.ANSWERED)
    cluster.hold(5, only="a")
    cluster.finish(100, only="b")
    await asyncio.sleep(15)
    assert cluster.states == ["healthy", "healthy"]
