import asyncio
import random

import pytest

from gateway.core.errors import Outcome
from tests.routing.simulation import HANG, Ask, cluster_of, label, simulated, until


async def request(pool, outcome_at, takes=0.001):
    """Retry as far as the pool allows. Returns whether it was answered."""
    request = Ask()
    while True:
        lease = await pool.acquire(request)
        request.tried.append(lease.replica)
        await asyncio.sleep(takes)
        outcome = outcome_at(label(lease.replica))
        lease.release(outcome)
        if outcome is Outcome.ANSWERED:
            return True
        if not (pool.has_other(request) and pool.may_retry(outcome, lease)):
            return False


@pytest.mark.parametrize("outcome", [Outcome.FAILED, Outcome.BUSY, Outcome.TIMED_OUT])
@pytest.mark.parametrize("together", [True, False])
@simulated
async def test_an_outage_does_not_multiply_load(outcome, together):
    cluster = await cluster_of("abc")
    requests = [request(cluster.pool, lambda _: outcome) for _ in range(900)]
    answered = await asyncio.gather(*requests) if together else [await one for one in requests]
    assert not any(answered)
    # The floor, and a few free retries until every replica is seen to fail.
    assert 900 < sum(cluster.column("requests")) <= 900 * 1.2 + 30


@simulated
async def test_poison_among_good_requests_stays_within_the_budget():
    cluster = await cluster_of("abcde")
    chance = random.Random(1)
    for _ in range(500):
        outcome = Outcome.FAILED if chance.random() < 0.3 else Outcome.ANSWERED
        answered = await request(cluster.pool, lambda _, outcome=outcome: outcome)
        assert answered == (outcome is Outcome.ANSWERED)
    assert sum(cluster.column("requests")) <= 500 * 1.25


@pytest.mark.parametrize("outcome", [Outcome.FAILED, Outcome.BUSY, Outcome.UNREACHABLE])
@simulated
async def test_one_bad_replica_costs_no_request_however_many_it_held(outcome):
    cluster = await cluster_of("ab")

    def outcome_at(name):
        return outcome if name == "a" else Outcome.ANSWERED

    assert all(await asyncio.gather(*(request(cluster.pool, outcome_at, 60) for _ in range(1000))))


@simulated
async def test_leaving_a_frozen_replica_is_free():
    cluster = await cluster_of("ab", retry={"budget": 0, "floor": 0})
    leases = cluster.hold(300, only="a")
    cluster.servers["a"].fault = HANG
    await until(lambda: cluster.states[0] == "frozen", within=15)
    for lease in leases:
        lease.release(Outcome.TIMED_OUT)
        assert cluster.pool.may_retry(Outcome.TIMED_OUT, lease)


@simulated
async def test_the_budget_survives_a_reload_and_renews_with_time():
    cluster = await cluster_of("ab")
    [lease, *_] = cluster.hold(100)
    lease.release(Outcome.FAILED)

    def allowed():
        return sum(cluster.pool.may_retry(Outcome.FAILED, lease) for _ in range(100))

    assert allowed() == 30
    await cluster.load("ab")
    assert allowed() == 0
    await asyncio.sleep(12)
    assert allowed() == 10
