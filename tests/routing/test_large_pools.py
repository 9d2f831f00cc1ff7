"""Above 32 replicas a policy works from a shortlist, and must keep its promises all the same."""

import asyncio
from collections import Counter

import pytest

from gateway.core.errors import Outcome
from tests.routing.simulation import Ask, cluster_of, label, simulated, weighted

NAMES = [f"r{number}" for number in range(100)]
POLICIES = ["round_robin", "least_busy", "prefix", "adaptive"]


def large(names=NAMES, **settings):
    return cluster_of([f"https://{name}" for name in names], **settings)


@pytest.mark.parametrize("balance", POLICIES)
@simulated
async def test_choosing_looks_at_a_few_replicas(balance):
    cluster, looks = await large(balance=balance), []
    for number in range(200):
        request = Ask(key=b"%d" % number, prompt=f"{number} " * 200)
        request.accepts = lambda replica: not looks.append(replica)
        assert cluster.pool.try_acquire(request)
    assert len(looks) <= 200 * 10
    assert len(cluster.pool.kinds) == 1


@pytest.mark.parametrize("balance", POLICIES)
@simulated
async def test_the_one_suitable_replica_and_the_last_free_place_are_found(balance):
    cluster = await large(balance=balance, max_concurrency=1)
    assert set(cluster.finish(20, only=["r77"])) == {"r77"}
    leases = cluster.hold(100)
    assert sorted(label(lease.replica) for lease in leases) == sorted(NAMES)
    waiter = asyncio.create_task(cluster.pool.acquire(Ask()))
    await asyncio.sleep(0.01)
    leases[42].release(Outcome.ANSWERED)
    assert (await waiter).replica is leases[42].replica


@simulated
async def test_round_robin_stays_exact():
    assert (await large()).finish(300) == NAMES * 3
    weights = {name: 1 + number % 3 for number, name in enumerate(NAMES)}
    cluster = await cluster_of(weighted(**weights))
    assert cluster.split(sum(weights.values())) == weights


@simulated
async def test_round_robin_passes_over_the_dead_and_is_not_upset_by_choosy_requests():
    cluster = await large()
    cluster.finish(1, Outcome.UNREACHABLE)
    assert cluster.split(198) == dict.fromkeys(NAMES[1:], 2)
    went = Counter()
    for _ in range(990):
        went += cluster.split(1) + cluster.split(1, only=NAMES[50:])
    assert {went[name] for name in NAMES[1:50]} <= {13, 14}
    assert max(went.values()) <= 35


@simulated
async def test_least_busy_keeps_the_load_even():
    cluster = await large(balance="least_busy")
    cluster.hold(1000)
    assert max(cluster.column("in_flight")) <= 12


@simulated
async def test_prefix_agrees_between_instances_and_moves_little():
    def homes(cluster):
        return [cluster.finish(1, key=b"%d" % number)[0] for number in range(3000)]

    one = homes(await large(balance="prefix"))
    assert one == homes(await large(NAMES[::-1], balance="prefix"))
    assert max(Counter(one).values()) < 2 * 30
    fewer = homes(await large(NAMES[1:], balance="prefix"))
    assert sum(before != after for before, after in zip(one, fewer, strict=True)) < 3 * 30


@simulated
async def test_adaptive_finds_a_conversations_replica():
    cluster = await large(balance="adaptive")
    assert len({cluster.finish(1, prompt="Hello. " * 100 * turn)[0] for turn in range(1, 9)}) == 1
