"""Hung replicas are left quickly, and slow ones are left alone."""

import asyncio
import itertools

import pytest

from gateway.core.errors import Outcome, ReplicaBusy, ReplicaError, Unavailable
from tests.routing.simulation import Ask, cluster_of, label, now, simulated, until


class Trial:
    """Clients of a cluster, which note how often their requests were moved."""

    def __init__(self, cluster):
        self.cluster, self.moves = cluster, 0

    async def ask(self, seconds=0.05, **request):
        """Have a replica work for that long, and return the one that finished."""
        request = Ask(**request)
        while True:
            lease = await self.cluster.pool.acquire(request)
            request.only = None
            work = asyncio.create_task(self.cluster.servers[label(lease.replica)].work(seconds))
            lease.on_frozen = work.cancel
            try:
                await asyncio.wait([work])
                lease.release(Outcome.TIMED_OUT if work.cancelled() else Outcome.ANSWERED)
            finally:
                work.cancel()
                lease.release(Outcome.NEUTRAL)
            if not work.cancelled():
                return label(lease.replica)
            self.moves += 1
            request.tried.append(lease.replica)

    async def stays_in(self, work):
        """Whether every replica is shown healthy for as long as the work takes."""
        task, seen = asyncio.ensure_future(work), set()
        while not task.done():
            seen.update(self.cluster.states)
            await asyncio.sleep(0.1)
        await task
        return seen == {"healthy"} and not self.moves


async def trial_of(names, warm=True, **settings):
    trial = Trial(await cluster_of(names, **settings))
    for _ in range(2 * len(names) * warm):
        await trial.ask()
    return trial


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("count", [1, 60])
@pytest.mark.parametrize("evidence", ["canary", "counters"])
@simulated
async def test_a_burst_is_answered_within_twenty_seconds(warm, count, evidence):
    trial = await trial_of("abc", warm)
    hung = trial.cluster.servers["a"]
    hung.hung, hung.has_counters = True, evidence == "counters"
    async with asyncio.timeout(16):
        went = await asyncio.gather(*(trial.ask() for _ in range(count)))
    assert "a" not in went
    assert trial.cluster.states == ["stalled", "healthy", "healthy"]


@pytest.mark.parametrize("balance", ["least_busy", "prefix", "adaptive"])
@pytest.mark.parametrize("limit", [None, 4])
@simulated
async def test_a_burst_with_one_prefix_leaves_its_hung_replica_under_any_policy(balance, limit):
    trial, prompt = await trial_of("abc", balance=balance, max_concurrency=limit), "word " * 2000
    trial.cluster.servers[await trial.ask(prompt=prompt)].hung = True
    async with asyncio.timeout(20):
        await asyncio.gather(*(trial.ask(prompt=prompt) for _ in range(60)))


@simulated
async def test_queued_requests_leave_a_hung_only_replica_for_the_fallback():
    trial = await trial_of("a", max_concurrency=4, fallback=["spare"])
    trial.cluster.servers["a"].hung = True
    requests = [asyncio.create_task(trial.ask(has_fallback=True)) for _ in range(60)]
    done, _ = await asyncio.wait(requests, timeout=20)
    assert [type(request.exception()) for request in done] == [Unavailable] * 56


@simulated
async def test_a_replica_that_takes_no_canary_is_compared_with_the_others():
    trial = await trial_of("abc")
    hung = trial.cluster.servers["a"]
    hung.hung, hung.canary_error = True, ReplicaError("It takes no canary.")
    async with asyncio.timeout(16):
        await asyncio.gather(*(trial.ask() for _ in range(60)))
    hung.hung = False
    await asyncio.sleep(5)
    assert "a" in [await trial.ask() for _ in range(6)]


@pytest.mark.parametrize("balance", ["round_robin", "least_busy", "adaptive"])
@pytest.mark.parametrize(("patience", "most"), [(1, 4), (5, 2)])
@simulated
async def test_few_impatient_clients_are_lost(balance, patience, most):
    trial, lost = await trial_of("abc", balance=balance), 0
    trial.cluster.servers["a"].hung = True
    for _ in range(60):
        try:
            await asyncio.wait_for(trial.ask(), patience)
        except TimeoutError:
            lost += 1
    assert lost <= most


@simulated
async def test_a_stream_that_hangs_half_way_is_moved():
    cluster = await cluster_of("ab")
    [stream], moved = cluster.hold(1, only="a"), []
    stream.request.only, stream.on_frozen = None, lambda: moved.append(now())
    stream.produced()
    cluster.servers["a"].hung = True
    await until(lambda: moved, within=16)


@pytest.mark.parametrize("loses_canaries", [False, True])
@simulated
async def test_a_stalled_replica_returns_without_risking_a_request(loses_canaries):
    trial = await trial_of("ab")
    server = trial.cluster.servers["a"]
    server.hung, server.loses_work = True, loses_canaries
    await trial.ask(only="a")
    for _ in range(200):
        await asyncio.wait_for(trial.ask(), 1)
        await asyncio.sleep(1)
    server.hung = False
    await until(lambda: trial.cluster.states == ["healthy", "healthy"], within=5)


@simulated
async def test_nothing_is_moved_while_every_replica_hangs():
    trial = await trial_of("ab")
    for server in trial.cluster.servers.values():
        server.hung = True
    waiting = asyncio.gather(*(trial.ask() for _ in range(4)))
    await asyncio.sleep(100)
    assert (trial.moves, trial.cluster.states) == (0, ["stalled", "stalled"])
    trial.cluster.servers["b"].hung = False
    assert await asyncio.wait_for(waiting, 10) == ["b"] * 4


@pytest.mark.parametrize("evidence", ["canary", "counters", "full queue"])
@simulated
async def test_long_answers_among_short_ones_take_no_replica_out(evidence):
    trial = await trial_of("abcd")
    for server in trial.cluster.servers.values():
        server.has_counters = evidence == "counters"
        server.canary_error = ReplicaBusy("Full.") if evidence == "full queue" else None

    async def client(number):
        for seconds in itertools.islice(itertools.cycle([0.1, 40, 0.2, 0.1]), number, number + 20):
            await trial.ask(seconds)

    assert await trial.stays_in(asyncio.gather(*map(client, range(5))))


@simulated
async def test_moving_counters_spare_a_deep_queue_the_canary():
    trial = await trial_of("ab")
    server = trial.cluster.servers["a"]
    server.has_counters, server.slots = True, asyncio.Semaphore(1)
    await server.read_progress(None)
    queue = asyncio.gather(*(trial.ask(60, only="a") for _ in range(5)))
    assert await trial.stays_in(queue)
    assert server.canaries <= 1


@simulated
async def test_a_long_prefill_in_the_only_slot_is_waited_for():
    trial = await trial_of("ab")
    trial.cluster.servers["a"].slots = asyncio.Semaphore(1)
    assert await trial.stays_in(trial.ask(35, only="a", prompt="x" * 400_000))


@simulated
async def test_replicas_that_are_all_slow_are_not_stalled():
    trial = await trial_of("ab", warm=False)
    for server in trial.cluster.servers.values():
        server.delay_of_work = 40
    assert await trial.stays_in(trial.ask())


@simulated
async def test_a_pool_learns_how_long_its_replicas_can_be_silent():
    trial = await trial_of("ab")
    trial.cluster.servers["a"].slots = asyncio.Semaphore(1)
    for seconds in (10, 14, 18, 22):
        assert await trial.stays_in(trial.ask(seconds, only="a"))


@simulated
async def test_a_replica_in_work_costs_no_canary_and_an_idle_one_no_task():
    trial = await trial_of("ab")
    for _ in range(100):
        await trial.ask(1)
    await asyncio.sleep(1)
    assert [server.canaries for server in trial.cluster.servers.values()] == [0, 0]
    assert not [task for task in asyncio.all_tasks() if "Watchdog" in repr(task)]
