import asyncio
import logging
from dataclasses import replace

import pytest

from gateway.core.errors import Outcome, ReplicaBusy, ReplicaError, ReplicaUnreachable, Unavailable
from tests.routing.simulation import Ask, Cluster, cluster_of, label, now, simulated, until

REFUSED = ReplicaUnreachable("Connection refused.")


@pytest.mark.parametrize("outcome", [Outcome.NEUTRAL, Outcome.BUSY])
@simulated
async def test_client_mistakes_and_busy_answers_never_eject(outcome):
    cluster = await cluster_of("ab")
    for _ in range(20):
        assert cluster.finish(1, outcome) + cluster.finish(1) == ["a", "b"]
        await asyncio.sleep(1)
    assert cluster.states == ["healthy", "healthy"]


@simulated
async def test_scattered_failures_do_not_eject():
    cluster = await cluster_of("a")
    for _ in range(10):
        cluster.finish(2, Outcome.FAILED)
        assert cluster.states == ["healthy"]
        cluster.finish(1)


@simulated
async def test_only_a_trial_clears_an_ejection():
    cluster = await cluster_of("ab")
    [earlier] = cluster.hold(1, only="a")
    cluster.finish(3, Outcome.FAILED, only="a")
    earlier.release(Outcome.ANSWERED)
    assert cluster.split(10) == {"b": 10}
    await asyncio.sleep(60)
    assert cluster.states == ["ejected", "healthy"]

    [trial] = [lease for lease in cluster.hold(10) if label(lease.replica) == "a"]
    trial.release(Outcome.NEUTRAL)
    assert cluster.states == ["ejected", "healthy"]
    [trial] = [lease for lease in cluster.hold(10) if label(lease.replica) == "a"]
    trial.produced()
    assert cluster.split(10) == {"a": 5, "b": 5}


@pytest.mark.parametrize("mid_stream", [False, True])
@simulated
async def test_trials_back_off(mid_stream):
    cluster = await cluster_of("ab")
    cluster.finish(3, Outcome.FAILED, only="a")
    pauses, last = [], now()
    while len(pauses) < 5:
        await asyncio.sleep(0.01)
        [lease] = cluster.hold(1)
        if label(lease.replica) == "a":
            pauses.append(round(now() - last))
            last = now()
            if mid_stream:
                lease.produced()
            lease.release(Outcome.FAILED)
        lease.release(Outcome.ANSWERED)
    assert pauses == [1, 2, 4, 4, 4]


@pytest.mark.parametrize("outage", [0, 3, 3600])
@pytest.mark.parametrize("interval", [2, 30])
@simulated
async def test_a_restarted_replica_is_identified_and_used_within_five_seconds(outage, interval):
    cluster = await cluster_of("ab", health={"interval": interval})
    server = cluster.servers["a"]
    server.fault = REFUSED
    cluster.finish(10, Outcome.FAILED, only="a")
    cluster.finish(1, Outcome.UNREACHABLE, only="a")
    await asyncio.sleep(outage)
    assert cluster.split(4) == {"b": 4}

    server.fault, server.capabilities = None, replace(server.capabilities, engine="llama.cpp")
    await until(lambda: "a" in cluster.finish(2), within=5)
    assert cluster.column("engine") == ["llama.cpp", "vllm"]
    assert cluster.split(10) == {"a": 5, "b": 5}


@pytest.mark.parametrize(
    ("fault", "state"),
    [
        (REFUSED, "down"),
        (ReplicaError("Status 500."), "down"),
        (ReplicaBusy("Loading."), "loading"),
        (KeyError("data"), "down"),
    ],
)
@simulated
async def test_probes_notice_faults_and_recovery_and_log_each_once(fault, state, caplog):
    cluster = await cluster_of("ab")
    caplog.set_level(logging.INFO, "gateway.routing.health")
    caplog.clear()
    cluster.servers["a"].fault = fault
    await asyncio.sleep(30)
    assert cluster.split(4) == {"b": 4}
    cluster.servers["a"].fault = None
    await asyncio.sleep(30)
    changes = [r.message for r in caplog.records if r.name == "gateway.routing.health"]
    assert [change.split(" is ")[1].split(":")[0] for change in changes] == [state, "healthy."]
    assert len(caplog.records) == (3 if isinstance(fault, KeyError) else 2)


@simulated
async def test_a_probe_that_cancels_itself_does_not_end_probing():
    cluster = await cluster_of("a")
    cluster.servers["a"].fault = asyncio.CancelledError()
    await asyncio.sleep(5)
    cluster.servers["a"].fault = REFUSED
    await until(lambda: cluster.states == ["down"], within=3)


@simulated
async def test_a_busy_probe_does_not_take_out_a_replica_that_produces():
    cluster = await cluster_of("a")
    cluster.servers["a"].fault = ReplicaBusy("Status 429.")
    for _ in range(100):
        cluster.finish(1)
        await asyncio.sleep(0.1)
        assert cluster.states == ["healthy"]


@simulated
async def test_if_all_look_down_the_most_promising_is_tried():
    cluster = await cluster_of("ab")
    cluster.finish(1, Outcome.UNREACHABLE, only="a")
    cluster.finish(3, Outcome.FAILED, only="b")
    assert cluster.finish(3, Outcome.FAILED) == ["b"] * 3
    a, b = cluster.pool.replicas
    assert cluster.finish(1, Outcome.UNREACHABLE, tried=[b]) == ["a"]
    assert not cluster.pool.has_other(Ask(tried=[a, b]))
    with pytest.raises(Unavailable, match=r"a: It broke\. https://b: It broke"):
        await cluster.pool.acquire(Ask(tried=[a, b]))


@simulated
async def test_a_replica_never_identified_is_asked_on_the_spot():
    cluster = Cluster()
    a, b = cluster.servers["a"], cluster.servers["b"]
    a.fault = b.fault = REFUSED
    pool = await cluster.load("ab")
    with pytest.raises(Unavailable, match="https://a: Connection refused"):
        await pool.acquire(Ask())

    a.fault, a.identified, b.delay = None, 0, 2
    began = now()
    leaver, *stayers = [asyncio.create_task(pool.acquire(Ask())) for _ in range(20)]
    await asyncio.sleep(0)
    leaver.cancel()
    await asyncio.gather(*stayers)
    assert now() - began < 1
    assert a.identified == 1
    assert cluster.column("in_flight") == [19, 0]
