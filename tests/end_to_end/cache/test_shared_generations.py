"""Identical requests in flight make one generation, in one worker and between instances."""

import signal
from collections import Counter

import pytest

from tests.support.answers import FRONTS
from tests.support.fleet import Fleet, preferred, status
from tests.support.process import wait_for
from tests.support.replicas import CUT, HANG, Fail, Gate, TritonVllm

with_redis = pytest.mark.parametrize("fleet", ["redis"], indirect=True)


def send_to_all(fleet, model, count, **options):
    """`count` identical requests for each instance, half of them streamed."""
    waiting = [
        model.on(gateway).send(number % 2 == 0, **options)
        for number in range(count)
        for gateway in fleet.gateways
    ]
    for gateway in fleet.gateways:
        model.on(gateway).until_waiting(count)
    return waiting


def test_fifty_requests_make_one_generation(fleet, model, replica):
    gate = Gate()
    replica.script(gate, "one ", "answer")
    waiting = send_to_all(fleet, model, 50 // len(fleet.gateways))
    gate.open()
    answers = [pending.answer() for pending in waiting]
    assert len(replica.requests) == 1
    assert {(answer.outcome, answer.usage[1]) for answer in answers} == {
        (("one answer", "stop"), 2)
    }
    assert len({answer.documents[0]["id"] for answer in answers}) == 50
    assert Counter(answer.headers["x-gateway-cache"] for answer in answers)["miss"] == 1


@pytest.mark.parametrize("front", FRONTS)
def test_a_follower_hears_it_live_and_it_outlasts_the_leader(model, replica, front):
    gates = Gate(), Gate()
    replica.script("first", gates[0], "second", gates[1], "third")
    leader = model.send(True, front=front).read_until("first")
    follower = model.send(True, front=front).read_until("first")
    leader.leave()
    assert model.log_of(leader)["status"] == 499
    gates[0].open()
    follower.read_until("second")
    gates[1].open()
    answer = follower.answer()
    assert (answer.text, answer.headers["x-gateway-cache"]) == ("firstsecondthird", "coalesced")
    assert model.ask(front=front).text == "firstsecondthird"


def test_it_ends_with_its_last_listener(model, replica):
    replica.script("first", HANG)
    for pending in [model.send(True).read_until("first") for _ in range(3)]:
        assert not replica.disconnects
        pending.leave()
        model.log_of(pending)
    wait_for(lambda: replica.disconnects)
    assert model.ask().text == "1"


def test_when_it_breaks_those_who_have_heard_nothing_start_afresh(model, replica):
    gate = Gate()
    replica.script("par", gate, CUT)
    listening = [model.send(True).read_until("par") for _ in range(2)]
    waiting = [model.send() for _ in range(5)]
    model.until_waiting(7)
    gate.open()
    assert {pending.answer().code for pending in listening} == {"replica_failed"}
    assert {pending.answer().text for pending in waiting} == {"1"}


def test_a_mistake_is_shared(model, replica):
    gate = Gate()
    replica.always(gate, Fail("Bad input.", 400))
    waiting = [model.send() for _ in range(5)]
    model.until_waiting(5)
    gate.open()
    assert {pending.answer().status for pending in waiting} == {400}


def test_followers_get_a_resumed_answer_which_is_not_stored(fleet, stage):
    first, second, gate = stage.start(TritonVllm()), stage.start(TritonVllm()), Gate()
    model = fleet.serve(preferred(first), second, defaults={"temperature": 0})
    first.script("one ", gate, CUT)
    second.script("two")
    listening = [model.send(True).read_until("one") for _ in range(3)]
    gate.open()
    assert {pending.answer().text for pending in listening} == {"one two"}
    assert model.ask().text == "Hello world"


@with_redis
def test_a_lease_is_renewed_while_the_generation_lasts(fleet, model, replica, redis):
    gate = Gate()
    replica.script(gate, "slow")
    waiting = send_to_all(fleet, model, 1)
    wait_for(lambda: gate.arrived)
    with redis.client() as client:
        [key] = [key for key in client.keys("*cache:*") if client.get(key).startswith(b"lease:")]
        expiry = client.pexpiretime(key)
        wait_for(lambda: client.pexpiretime(key) > expiry)
    gate.open()
    assert {pending.answer().text for pending in waiting} == {"slow"}


@with_redis
def test_an_answer_does_not_wait_for_its_write(model, replica, redis, stream):
    gate = Gate()
    replica.script(gate, "kept")
    pending = model.send(stream)
    wait_for(lambda: gate.arrived)
    redis.freeze()
    try:
        gate.open()
        assert pending.answer().text == "kept"
        # A gateway that had waited would have given up on Redis by now.
        assert status(model.gateway)["redis"]["up"]
    finally:
        redis.thaw()
    answer = model.ask()
    assert (answer.text, len(replica.requests)) == ("kept", 1)


@with_redis
def test_another_instance_takes_over_from_a_client_that_left(fleet, model, replica):
    replica.script("par", HANG)
    leader = model.send(True).read_until("par")
    other = model.on(fleet.gateways[1])
    followers = [other.send() for _ in range(5)]
    other.until_waiting(5)
    leader.leave()
    assert {pending.answer().text for pending in followers} == {"1"}


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_dead_leader_is_replaced(stage, redis, replica, fate):
    fleet = Fleet(stage, {"redis": {"url": redis.url, "timeout": 20}}, instances=2)
    model = fleet.serve(replica, defaults={"temperature": 0})
    replica.script("par", HANG)
    leader = model.send(True).read_until("par")
    other = model.on(fleet.gateways[1])
    followers = [other.send(number % 2 == 0) for number in range(10)]
    other.until_waiting(10)
    assert len(replica.requests) == 1
    model.gateway.signal(fate)
    assert {pending.answer().text for pending in followers} == {"1"}
    leader.leave()


def test_a_clear_voids_the_answers_under_way(fleet, model, replica):
    gate = Gate()
    replica.script("old", gate)
    under_way = model.send(True).read_until("old")
    fleet.gateways[-1].http.delete("/admin/cache").raise_for_status()
    assert model.ask().text == "1"
    gate.open()
    assert under_way.answer().text == "old"
    assert model.ask().text == "1"
