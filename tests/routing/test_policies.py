from collections import Counter

import pytest

from gateway.core.errors import Outcome, Unavailable
from tests.routing.simulation import Ask, cluster_of, label, simulated, weighted

KEYS = [b"%d" % number for number in range(3000)]


def homes(cluster):
    return [cluster.finish(1, key=key)[0] for key in KEYS]


@simulated
async def test_round_robin_keeps_its_order():
    cluster = await cluster_of("abcdefg")
    assert cluster.finish(7000) == list("abcdefg") * 1000


@pytest.mark.parametrize("unit", [1, 0.1, 1000])
@simulated
async def test_weights_are_exact_and_interleaved(unit):
    cluster = await cluster_of(weighted(a=5 * unit, b=unit, c=unit))
    assert cluster.finish(700) == list("aabacaa") * 100


@simulated
async def test_each_replica_gets_its_share_when_candidates_differ():
    cluster = await cluster_of("abc")
    total = Counter()
    for _ in range(600):
        total += cluster.split(1) + cluster.split(1, only="ab")
    assert total == {"a": 500, "b": 500, "c": 200}


@simulated
async def test_retries_are_spread_and_leave_the_order_alone():
    cluster = await cluster_of("abc")
    first, second = [], []
    for _ in range(60):
        first += cluster.finish(1)
        if first[-1] == "a":
            second += cluster.finish(1, tried=[cluster.pool.replicas[0]])
    assert first == list("abc") * 20
    assert second == list("bc") * 10


@pytest.mark.parametrize("balance", ["round_robin", "least_busy", "prefix"])
@simulated
async def test_weight_zero_is_never_chosen(balance):
    cluster = await cluster_of(weighted(a=0, b=1), balance=balance)
    assert set(cluster.finish(20, Outcome.FAILED)) == {"b"}
    assert cluster.states == ["draining", "ejected"]
    with pytest.raises(Unavailable, match="weight is 0"):
        await cluster.pool.acquire(Ask(only="a"))


@simulated
async def test_least_busy_fills_by_weight_and_takes_turns_when_idle():
    cluster = await cluster_of(weighted(a=2, b=1), balance="least_busy")
    assert cluster.split(30) == {"a": 20, "b": 10}
    cluster.hold(6, only="b")
    assert {label(lease.replica) for lease in cluster.hold(12)} == {"a"}


@simulated
async def test_aborted_requests_leave_no_load_behind():
    cluster = await cluster_of("a", balance="least_busy")
    for lease in cluster.hold(100):
        lease.release(Outcome.NEUTRAL)
        lease.release(Outcome.FAILED)
    await cluster.load("ab", balance="least_busy")
    assert cluster.column("in_flight") == cluster.column("failures") == [0, 0]
    cluster.hold(20)
    assert cluster.column("in_flight") == [10, 10]


@simulated
async def test_prefix_agrees_between_instances_and_follows_weights():
    one = homes(await cluster_of(weighted(a=2, b=1, c=1), balance="prefix"))
    other = homes(await cluster_of(weighted(c=1, b=1, a=2), balance="prefix"))
    assert one == other
    assert Counter(one) == pytest.approx({"a": 1500, "b": 750, "c": 750}, rel=0.1)


@simulated
async def test_prefix_moves_only_the_conversations_of_a_removed_replica():
    cluster = await cluster_of("abc", balance="prefix")
    before = homes(cluster)
    await cluster.load("ab", balance="prefix")
    moves = {pair for pair in zip(before, homes(cluster), strict=True) if pair[0] != pair[1]}
    assert moves == {("c", "a"), ("c", "b")}


@simulated
async def test_prefix_stays_home_under_light_load_and_spills_under_heavy():
    cluster = await cluster_of("abcd", balance="prefix")
    assert len({lease.replica for lease in cluster.hold(3, key=b"hot")}) == 1
    cluster.hold(397, key=b"hot")
    assert max(cluster.column("in_flight")) <= 1.25 * 100 + 2
