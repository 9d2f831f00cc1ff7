"""Policies, the queue, and host names with several addresses."""

import sys
from collections import Counter

import pytest

from tests.support.answers import user
from tests.support.fleet import Fleet
from tests.support.process import ROOT, wait_for
from tests.support.replicas import HANG, Gate, TritonVllm, Vllm

# Makes a gateway resolve one name from a file.
RESOLVER = """
import pathlib
import gateway.routing.pool

async def resolve(name):
    return (pathlib.Path(__file__).parent / name).read_text().split()

gateway.routing.pool.Pool.__init__.__kwdefaults__["resolver"] = resolve
"""


@pytest.fixture
def replicas(stage):
    return [stage.start(Vllm()) for _ in range(3)]


def counts(replicas):
    return [len(replica.requests) for replica in replicas]


def test_round_robin_follows_the_weights(fleet, replicas):
    model = fleet.serve(
        *({"url": r.url, "weight": w} for r, w in zip(replicas, (3, 1, 0), strict=True))
    )
    for _ in range(12):
        model.ask()
    assert counts(replicas) == [9, 3, 0]


def test_least_busy_avoids_a_replica_at_work(fleet, replicas):
    model = fleet.serve(*replicas, balance="least_busy")
    replicas[0].script("x", HANG)
    held = model.send(True).read_until("x")
    for _ in range(8):
        model.ask()
    assert counts(replicas) == [1, 4, 4]
    held.leave()


def test_instances_agree_on_a_conversations_replica(replicas, stage):
    config = {"backends": [replica.url for replica in replicas], "balance": "prefix"}
    reordered = config | {"backends": config["backends"][::-1]}
    instances = [stage.gateway({"models": {"smol": each}}) for each in (config, reordered)]
    homes = Counter()
    for conversation in range(30):
        messages, backends = [user(f"Topic {conversation}")], set()
        for gateway in instances * 2:
            body = {"model": "smol", "messages": messages}
            backends.add(
                gateway.http.post("/chat/completions", json=body).headers["x-gateway-backend"]
            )
            messages = [*messages, {"role": "assistant", "content": "Yes."}, user("And?")]
        [home] = backends
        homes[home] += 1
    assert len(homes) == 3


def test_held_streams_count_across_probes_and_a_reload(fleet, replicas):
    first, second, _ = replicas
    gate = Gate()
    for replica in replicas:
        replica.always("x", gate, "y")
    model = fleet.serve(first, balance="prefix", health={"interval": 0.05})
    held = [model.send(True).read_until("x") for _ in range(8)]
    probes = len(first.probes)
    wait_for(lambda: len(first.probes) > probes + 6)
    fleet.edit(model.name, backends=[first.url, second.url])
    assert model.each("in_flight") == [8, 0]
    held.append(model.send(True).read_until("x"))
    assert counts(replicas) == [8, 1, 0]
    gate.open()
    assert {pending.answer().text for pending in held} == {"xy"}


def test_aborted_requests_leave_no_load_behind(fleet, transport, replicas):
    first, second, _ = replicas
    model, gate = fleet.serve(first, balance="least_busy"), Gate()
    first.always("x", HANG)
    aborted = [model.send(number % 2 == 0) for number in range(100)]
    model.until("in_flight", 100)
    for pending in aborted:
        pending.leave()
    model.until("in_flight", 0)
    fleet.edit(model.name, backends=[first.url, second.url])
    for replica in replicas:
        replica.always(gate, "x")
    slow = [model.send() for _ in range(20)]
    model.until("in_flight", 10, 10)
    gate.open()
    assert {pending.answer().text for pending in slow} == {"x"}


def test_requests_queue_in_order_and_the_surplus_gets_429(fleet, replicas, stream):
    only, gate = replicas[0], Gate()
    model = fleet.serve(only, max_concurrency=1, queue={"size": 3})
    only.always(gate, "x")
    waiting = [model.send(stream, "0")]
    wait_for(lambda: gate.arrived)
    for place in (1, 2, 3):
        waiting.append(model.send(stream, str(place)))
        model.until_queued(place)
    refused = model.ask(stream)
    assert (refused.status, refused.code) == (429, "rate_limit_exceeded")
    assert int(refused.headers["retry-after"]) >= 1
    assert only.in_flight == 1
    gate.open()
    assert {pending.answer().text for pending in waiting} == {"x"}
    assert [request.json["messages"][0]["content"] for request in only.requests] == list("0123")


def test_a_dead_replicas_requests_find_room_in_a_full_queue(fleet, replicas):
    first, second, _ = replicas
    model, gate = fleet.serve(first, second, max_concurrency=2, queue={"size": 1}), Gate()
    first.always(HANG)
    second.always(gate, "x")
    waiting = [model.send() for _ in range(5)]
    model.until_queued(1)
    wait_for(lambda: first.in_flight == 2)
    first.stop()
    model.until_queued(3)
    gate.open()
    assert {pending.answer().text for pending in waiting} == {"x"}


@pytest.mark.skipif(sys.platform != "linux", reason="needs several loopback addresses")
def test_a_name_is_as_many_replicas_as_it_has_addresses(stage, tmp_path, transport):
    old = stage.start(Vllm(host="127.0.0.2"))
    kept, new = (stage.start(Vllm(host=f"127.0.0.{n}", port=old.port)) for n in (3, 4))
    (tmp_path / "sitecustomize.py").write_text(RESOLVER)
    addresses = tmp_path / "vllm.test"
    addresses.write_text(f"{old.host} {kept.host} ::1")
    fleet = Fleet(stage, {"transport": transport}, env={"PYTHONPATH": f"{ROOT}:{tmp_path}"})
    model = fleet.serve(f"http://vllm.test:{old.port}", health={"interval": 0.1})
    model.until("state", "healthy", "healthy")
    for _ in range(20):
        model.ask()
    assert counts([old, kept, new]) == [10, 10, 0]
    assert old.last.headers["host"] == f"vllm.test:{old.port}"

    gate = Gate()
    old.script("x", gate, "y")
    draining = model.send(True).read_until("x")
    addresses.write_text(f"{kept.host} {new.host}")
    model.until("address", kept.host, new.host)
    model.until("state", "healthy", "healthy")
    for _ in range(20):
        model.ask()
    assert counts([old, kept, new]) == [11, 20, 10]
    gate.open()
    assert draining.answer().text == "xy"


@pytest.mark.parametrize("kind", [Vllm, TritonVllm])
def test_adaptive_keeps_each_conversation_on_its_replica(fleet, stage, kind, stream):
    replicas = [stage.start(kind()) for _ in range(2)]
    model = fleet.serve(*replicas, balance="adaptive")
    for turn in range(3):
        for opening in ("First. ", "Second. "):
            assert model.ask(stream, opening * 60 + "More. " * turn).text == "Hello world"
    for replica in replicas:
        assert len({b"First" in request.body for request in replica.requests}) == 1
