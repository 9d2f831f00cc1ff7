"""`balance: adaptive` among small models of servers, in simulated time."""

import asyncio
import itertools
import random
from collections import Counter
from statistics import mean

import pytest

from gateway.core.engines import EngineMetrics
from gateway.core.errors import Outcome, ReplicaUnreachable
from gateway.routing.adaptive import Adaptive
from gateway.routing.prefixes import Fingerprint
from tests.routing.simulation import Ask, Key, cluster_of, label, now, simulated

CHAT, OTHER, BATCH = Key("chat"), Key("other"), Key("batch", "low")
NUMBERS = itertools.count()


def fresh(size=4000):
    return f"{next(NUMBERS)} ".ljust(size, "x")


class Engine:
    """Prefills one prompt at a time, unless `parallel`, and runs up to `slots` requests."""

    def __init__(self, rate=20_000, slots=10**6, parallel=False):
        self.rate, self.slots = rate, asyncio.Semaphore(slots)
        self.prefill = asyncio.Semaphore(10**6 if parallel else 1)
        self.requests = self.most = 0

    async def generate(self, size, decode, on_token):
        self.requests += 1
        self.most = max(self.most, self.requests)
        async with self.slots:
            async with self.prefill:
                await asyncio.sleep(size / self.rate)
            on_token()
            await asyncio.sleep(decode)
        self.requests -= 1


class Site:
    def __init__(self, cluster, engines):
        self.cluster, self.engines = cluster, engines
        self.went = []

    async def ask(self, prompt=None, key=CHAT, decode=1.0, streams=True):
        """The seconds to the first output."""
        began, pool, outputs = now(), self.cluster.pool, []
        request = Ask(caller=key, prompt=prompt or fresh(), streams=streams)
        lease = pool.try_acquire(request) or await pool.acquire(request)
        self.went.append((key.name, label(lease.replica)))

        def on_token():
            if streams:
                outputs.append(now())
                lease.produced()

        try:
            await self.engines[label(lease.replica)].generate(request.size, decode, on_token)
        finally:
            lease.release(Outcome.ANSWERED)
        return (outputs[0] if streams else now()) - began

    async def arrivals(self, rate, count, **request):
        chance, tasks = random.Random(1), []
        for _ in range(count):
            await asyncio.sleep(chance.expovariate(rate))
            tasks.append(asyncio.create_task(self.ask(**request)))
        return await asyncio.gather(*tasks)

    def flood(self, connections, **request):
        async def keep_asking():
            while True:
                await self.ask(**request)

        return [asyncio.create_task(keep_asking()) for _ in range(connections)]

    async def rate(self, key, seconds):
        before = len(self.went)
        await asyncio.sleep(seconds)
        return sum(name == key.name for name, _ in self.went[before:]) / seconds

    def split(self):
        return Counter(replica for _, replica in self.went)


async def site_of(*engines, **settings):
    names = "abcdefgh"[: len(engines)]
    cluster = await cluster_of(names, balance="adaptive", **settings)
    return Site(cluster, dict(zip(names, engines, strict=True)))


@pytest.mark.parametrize("streams", [True, False])
@simulated
async def test_conversations_spread_out_and_stay(streams):
    site = await site_of(*(Engine() for _ in range(4)))
    openings = [fresh(300) for _ in range(8)]
    for turn in range(5):
        for opening in openings:
            await site.ask(opening + "And then? " * 20 * turn, streams=streams)
    assert site.went == site.went[:8] * 5
    assert site.split() == dict.fromkeys("abcd", 10)


@simulated
async def test_a_popular_prefix_spills_over():
    site, document = await site_of(*(Engine() for _ in range(4))), fresh(4000)
    await asyncio.gather(*(site.ask(document + fresh(4000)) for _ in range(80)))
    assert min(site.split()[name] for name in "abcd") >= 15


@simulated
async def test_a_short_prompt_avoids_the_long_prefill_and_not_the_many_requests():
    site = await site_of(Engine(), Engine())
    await site.arrivals(1, 10)
    long = asyncio.create_task(site.ask(fresh(400_000)))
    assert max(await site.arrivals(2, 10, decode=20)) < 1
    await long


@simulated
async def test_a_prefix_that_has_left_the_replicas_cache_does_not_draw():
    site = await site_of(Engine(), Engine())
    site.cluster.servers["a"].metrics = EngineMetrics(cache_tokens=5000)
    adaptive, prompt = site.cluster.state.ledger.adaptive, Ask(prompt=fresh()).fingerprint()
    for name in "ab":
        adaptive.place(adaptive.loads[f"https://{name}"], prompt, True, False, now())
    await site.arrivals(1, 30)
    assert [load.name for load in adaptive.cached(prompt)[1]] == ["https://b"]


@pytest.mark.parametrize("streams", [True, False])
@simulated
async def test_a_slow_replica_gets_less_until_it_recovers(streams):
    site = await site_of(Engine(rate=4000), Engine(), Engine())
    await site.arrivals(2, 300, streams=streams, decode=0.2)
    assert site.split()["a"] < 40
    assert site.cluster.column("load")[0]["speed"] < 0.8
    site.engines["a"].rate = 20_000
    await site.arrivals(2, 600, streams=streams, decode=0.2)
    site.went.clear()
    await site.arrivals(2, 150, streams=streams, decode=0.2)
    assert site.split()["a"] > 35


@simulated
async def test_traffic_that_bypasses_the_gateway_is_seen_and_an_idle_pool_is_not_asked():
    site = await site_of(Engine(), Engine())
    server = site.cluster.servers["a"]
    server.metrics = EngineMetrics(waiting=20, running=8)
    await site.arrivals(2, 40)
    assert site.split()["a"] <= 1
    assert site.cluster.column("load")[0]["bypassing"] == 28
    await asyncio.sleep(30)
    before = server.metrics_read
    await asyncio.sleep(300)
    assert server.metrics_read == before


@pytest.mark.parametrize("streams", [True, False])
@simulated
async def test_a_server_that_never_saturates_is_not_held_back(streams):
    site, chance = await site_of(Engine(parallel=True)), random.Random(1)
    for _ in range(20):
        await site.ask(fresh(20), decode=0.01, streams=streams)

    async def client():
        lost = 0
        for _ in range(10):
            size, decode = chance.randrange(2000, 40_000), chance.uniform(0.5, 10)
            wait = await site.ask(fresh(size), decode=decode, streams=streams)
            lost += wait - size / 20_000 - (0 if streams else decode)
        return lost / 10

    assert mean(await asyncio.gather(*(client() for _ in range(200)))) < 0.3


@pytest.mark.parametrize(
    ("engine", "streams", "capacity", "most", "longest"),
    [
        ({}, True, 5, 12, 1),
        ({"slots": 4, "parallel": True}, True, 4 / 1.2, 10, 2.5),
        ({"slots": 4, "parallel": True}, False, 4 / 1.2, 24, 8),
    ],
    ids=["prefill", "slots", "slots, unstreamed"],
)
@simulated
async def test_a_backlog_waits_in_the_gateway_at_no_cost_in_throughput(
    engine, streams, capacity, most, longest
):
    site = await site_of(Engine(**engine), queue={"timeout": 1000})
    site.flood(100, key=OTHER, streams=streams)
    await asyncio.sleep(60)
    site.engines["a"].most = 0
    assert await site.rate(OTHER, 60) > 0.97 * capacity
    assert site.engines["a"].most <= most
    assert site.cluster.pool.queued >= 100 - most
    assert max(await site.arrivals(0.2, 10, streams=streams)) < longest


@simulated
async def test_short_prompts_overtake_long_ones_but_not_for_ever():
    site = await site_of(Engine())
    site.flood(10)
    await asyncio.sleep(10)
    long, short = await asyncio.gather(site.ask(fresh(20_000)), site.ask(fresh(100)))
    assert short < 1
    assert 2 < long < 12


@pytest.mark.parametrize("replicas", [1, 3])
@simulated
async def test_low_priority_takes_what_is_left(replicas):
    site = await site_of(*(Engine() for _ in range(replicas)))
    alone = mean(await site.arrivals(0.5 * replicas, 100))
    site.flood(100, key=BATCH)
    await asyncio.sleep(10)
    assert await site.rate(BATCH, 10) > 0.95 * 5 * replicas
    assert max(engine.most for engine in site.engines.values()) < 15

    waits, rate = await asyncio.gather(
        site.arrivals(0.5 * replicas, 25 * replicas), site.rate(BATCH, 40)
    )
    assert mean(waits) < 1.5 * alone
    assert rate > 0.5 * 4.5 * replicas
    await asyncio.sleep(25)
    assert await site.rate(BATCH, 10) > 0.95 * 5 * replicas


@pytest.mark.parametrize(("allowance", "seconds"), [(1, 0), (0.5, 1)])
@simulated
async def test_a_moment_with_a_tiny_share_does_not_shut_low_priority_out(allowance, seconds):
    adaptive, prompt = Adaptive(), Fingerprint(4096, [])
    [replica] = (await cluster_of("a")).pool.replicas
    load = adaptive.loads[replica.name]
    load.allowance = 0.001
    job = adaptive.place(load, prompt, True, True, 0)
    adaptive.begin(job, 0.1, 0.1)
    assert not adaptive.has_room(replica, True, True, 1)
    load.allowance = allowance
    assert adaptive.has_room(replica, True, True, 0.1 + seconds)


@simulated
async def test_low_priority_moves_even_when_others_want_everything():
    site = await site_of(Engine(), Engine())
    site.flood(50)
    site.flood(50, key=BATCH)
    await asyncio.sleep(10)
    assert 0.2 < await site.rate(BATCH, 30) < 1


@simulated
async def test_what_was_learned_outlives_a_reload_and_no_job_leaks():
    site, opening = await site_of(Engine(), Engine(), Engine()), fresh()
    await site.ask(opening)
    flood = site.flood(50)
    await asyncio.sleep(5)
    await site.cluster.load("ba", balance="adaptive")
    await asyncio.sleep(5)
    for task in flood:
        task.cancel()
    await asyncio.sleep(1)
    assert {(load["requests"], load["pending"]) for load in site.cluster.column("load")} == {(0, 0)}
    await site.ask(opening + "More.")
    assert site.went[-1] == site.went[0]


@simulated
async def test_the_old_pool_serves_while_a_reload_drops_its_replica():
    site = await site_of(Engine())
    successor = site.cluster.build("b", balance="adaptive")
    await successor.start()
    await site.ask()
    assert site.split() == {"a": 1}


@simulated
async def test_a_restarted_replica_is_not_credited_with_its_old_cache():
    site, prompt = await site_of(Engine()), fresh()
    await site.ask(prompt)
    adaptive = site.cluster.state.ledger.adaptive
    assert adaptive.cached(Ask(prompt=prompt).fingerprint())[1]
    site.cluster.servers["a"].fault = ReplicaUnreachable("Connection refused.")
    await asyncio.sleep(3)
    assert not adaptive.cached(Ask(prompt=prompt).fingerprint())[1]


@simulated
async def test_low_priority_that_needs_a_replica_kept_for_others_still_gets_it():
    cluster = await cluster_of("abcd", balance="adaptive")
    for lease in cluster.hold(3, only="a"):
        lease.produced()
    assert label(cluster.pool.try_acquire(Ask(caller=BATCH)).replica) != "a"
    assert label(cluster.pool.try_acquire(Ask(caller=BATCH, only="a")).replica) == "a"


@pytest.mark.parametrize("reloaded", [False, True])
@simulated
async def test_low_priority_that_failed_on_its_own_replicas_gets_one_kept_for_others(reloaded):
    cluster = await cluster_of("abcd", balance="adaptive")
    for lease in cluster.hold(3, only="a"):
        lease.produced()
    tried = [replica for replica in cluster.pool.replicas if label(replica) != "a"]
    if reloaded:
        await cluster.load("abcd", balance="adaptive")
    lease = await cluster.pool.acquire(Ask(caller=BATCH, tried=tried))
    assert label(lease.replica) == "a"
