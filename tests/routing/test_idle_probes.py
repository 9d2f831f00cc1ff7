"""A large fleet that nobody uses is probed within a budget."""

import asyncio

from gateway.core.errors import ReplicaUnreachable
from tests.routing.simulation import cluster_of, simulated, until

FLEET = [f"https://r{number}" for number in range(300)]


async def probes_a_second(cluster, seconds):
    def count():
        return sum(server.checked + server.identified for server in cluster.servers.values())

    before = count()
    await asyncio.sleep(seconds)
    return (count() - before) / seconds


@simulated
async def test_the_rate_is_bounded_while_idle_and_as_configured_in_use():
    cluster = await cluster_of(FLEET)
    assert 15 < await probes_a_second(cluster, 30) < 35
    cluster.finish(1)
    await asyncio.sleep(1)
    assert 140 < await probes_a_second(cluster, 4) < 160


@simulated
async def test_a_fault_still_shows_and_a_reload_causes_no_burst():
    cluster = await cluster_of(FLEET)
    await cluster.load(FLEET, revision="2")
    assert await probes_a_second(cluster, 1) < 35
    cluster.servers["r0"].fault = ReplicaUnreachable("Connection refused.")
    await until(lambda: cluster.pool.replicas[0].status()["state"] == "down", within=20)
