import asyncio

import pytest

from gateway.config.models import ReplicaConfig
from gateway.core.errors import Outcome
from gateway.routing.discovery import host_to_resolve, system_resolver
from tests.routing.simulation import HANG, Ask, Cluster, label, simulated, until

ONE, TWO, THREE = "127.0.0.2", "127.0.0.3", "127.0.0.4"


async def resolving(addresses, **settings):
    cluster = Cluster()
    cluster.dns["gpu"] = addresses
    await cluster.load(["http://gpu:8000"], **settings)
    return cluster


@pytest.mark.parametrize(
    ("url", "resolve", "host"),
    [
        ("http://gpu:8000", None, "gpu"),
        ("http://gpu:8000", False, None),
        ("https://gpu", None, None),
        ("https://gpu", True, "gpu"),
        ("http://localhost:8000", None, None),
        ("http://gpu.localhost.", None, None),
        ("http://localhost", True, "localhost"),
        ("http://127.0.0.1", True, None),
        ("http://[::1]:8000", None, None),
    ],
)
def test_which_names_are_resolved(url, resolve, host):
    assert host_to_resolve(ReplicaConfig(url=url, resolve=resolve)) == host


async def test_the_system_resolver():
    assert "127.0.0.1" in await system_resolver("localhost")


@simulated
async def test_every_address_gets_traffic_and_a_removed_one_drains():
    cluster = await resolving([TWO, ONE, ONE, "::1"])
    assert cluster.split(20) == {ONE: 10, TWO: 10}
    assert cluster.column("name") == [f"http://gpu:8000 ({ONE})", f"http://gpu:8000 ({TWO})"]
    assert set(cluster.servers) == {ONE, TWO}
    on_one, _ = cluster.hold(2)

    cluster.dns["gpu"] = [THREE, TWO]
    await asyncio.sleep(3)
    assert cluster.split(20) == {TWO: 10, THREE: 10}
    assert cluster.column("in_flight") == [1, 0]
    on_one.release(Outcome.ANSWERED)
    assert on_one.replica.in_flight == 0


@simulated
async def test_ipv6_is_used_when_there_is_nothing_else():
    assert (await resolving(["::1"])).column("address") == ["::1"]


@pytest.mark.parametrize("failure", [OSError("Name not known"), UnicodeError(), [], HANG])
@simulated
async def test_a_failed_lookup_keeps_the_addresses_even_over_a_reload(failure, caplog):
    cluster = await resolving([ONE, TWO])
    cluster.dns["gpu"] = failure
    await asyncio.sleep(30)
    await cluster.load(["http://gpu:8000"])
    await asyncio.sleep(30)
    assert cluster.split(4) == {ONE: 2, TWO: 2}
    assert caplog.text.count("Cannot resolve gpu") == 1
    cluster.dns["gpu"] = [THREE]
    await until(lambda: cluster.column("address") == [THREE], within=6)


@simulated
async def test_a_name_that_appears_later():
    cluster = await resolving(OSError("Name not known"))
    assert cluster.column("address") == [None]
    cluster.dns["gpu"] = [ONE, TWO]
    await asyncio.sleep(3)
    assert cluster.split(4) == {ONE: 2, TWO: 2}


@simulated
async def test_a_waiter_outlasts_a_change_of_every_address():
    cluster = await resolving([ONE], max_concurrency=1)
    [lease] = cluster.hold(1)
    waiter = asyncio.create_task(cluster.pool.acquire(Ask()))
    cluster.dns["gpu"], cluster.servers[TWO].delay = [TWO], 1
    await until(lambda: cluster.states == ["starting"], within=3)
    lease.release(Outcome.ANSWERED)
    assert label((await waiter).replica) == TWO
