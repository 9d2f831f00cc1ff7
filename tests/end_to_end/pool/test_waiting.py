"""Heartbeats for clients that wait, and back-pressure from those that read slowly."""

import time

import pytest

from tests.fronts.streams import read_message, read_response
from tests.support.answers import user
from tests.support.fleet import Fleet, preferred
from tests.support.pending import Pending, connect
from tests.support.process import wait_for
from tests.support.replicas import HANG, Fail, Gate, Vllm

BEAT = "\n\n"  # Before the first token, any event is one.
TOKEN = "~" * 2**16
FLOOD = 1200  # 79 MB. Linux grows the buffer of a single socket to as much as 32 MB.


@pytest.fixture(scope="module")
def beating_fleet(module_stage):
    return Fleet(module_stage, {"server": {"heartbeat": 0.2}})


@pytest.fixture
def beating(beating_fleet):
    yield beating_fleet
    beating_fleet.tidy()


@pytest.mark.parametrize("front", ["chat", "completions", "triton"])
def test_heartbeats_fill_silences_between_events(beating, stage, front):
    only, before, between = stage.start(Vllm()), Gate(), Gate()
    only.script(before, "one", between, "two")
    pending = beating.serve(only).send(True, front=front, headers={"accept-encoding": "gzip"})
    pending.read_until(BEAT, 2)
    before.open()
    events = pending.read_until("one").received.count(b"\n\n")
    pending.read_until(BEAT, events + 2)
    between.open()
    answer = pending.answer()
    assert answer.outcome == ("onetwo", "stop")
    assert "content-encoding" not in answer.headers


def test_heartbeats_are_events_of_responses_and_messages(beating, stage):
    only, gate = stage.start(Vllm()), Gate()
    only.always(gate, "late")
    model = beating.serve(only)
    common = {"model": model.name, "stream": True}
    bodies = {"responses": {"input": "Hi"}, "messages": {"messages": [user("Hi")], "max_tokens": 9}}
    response, message = (
        Pending(connect(model.gateway), f"/v1/{path}", common | body).read_until(BEAT, 3)
        for path, body in bodies.items()
    )
    gate.open()
    assert read_response(response.read_all().content)["output"][0]["content"][0]["text"] == "late"
    assert read_message(message.read_all().content)["content"][0]["text"] == "late"


def test_a_prompt_refusal_is_still_a_status(fleet, stage):
    only = stage.start(Vllm())
    only.script(Fail("Bad input.", 400))
    assert fleet.serve(only).ask(True).status == 400


def test_after_a_heartbeat_retries_go_on_and_errors_are_events(beating, stage):
    first, second = stage.start(Vllm()), stage.start(Vllm())
    model = beating.serve(preferred(first), second)
    for failure, code in ((Fail(), None), (Fail("Bad input.", 400), "error")):
        gate = Gate()
        first.script(gate, failure)
        pending = model.send(True).read_until(BEAT)
        gate.open()
        answer = pending.answer()
        assert answer.status == 200
        assert answer.error == "Bad input." if code else answer.text == "Hello world"


def test_no_heartbeat_hides_the_queues_429(beating, stage):
    only = stage.start(Vllm())
    model = beating.serve(only, max_concurrency=1, queue={"timeout": 1})
    only.script("x", HANG)
    running = model.send(True).read_until("x")
    queued = [model.send(True, temperature=0) for _ in range(3)]
    assert [pending.answer().status for pending in queued] == [429] * 3
    running.leave()


@pytest.mark.parametrize("temperature", [0, 1])
def test_no_heartbeat_hides_a_refusal_on_the_way_to_the_queue(stage, temperature):
    fleet = Fleet(stage, {"server": {"heartbeat": 0.001}})
    model = fleet.serve(stage.start(Vllm()), api="completions")
    slow_and_too_long = "word " * 400_000
    assert model.ask(True, slow_and_too_long, temperature=temperature).status == 400


def test_followers_get_heartbeats(beating, stage):
    only, gate = stage.start(Vllm()), Gate()
    model = beating.serve(only)
    only.script(gate, "late")
    listeners = [model.send(True, temperature=0).read_until(BEAT) for _ in range(2)]
    gate.open()
    assert [pending.answer().text for pending in listeners] == ["late"] * 2


def assert_whole(pending):
    body = pending.read_all().content
    pending.leave()
    size, end = body.count(b"~"), body[-600:]
    assert size == len(TOKEN) * FLOOD
    assert b'"finish_reason":"stop"' in end


def until_blocked(replica):
    """Until the replica has had no room to write for a while."""

    def stays_blocked():
        for _ in range(50):
            if replica.last.connection.writable.is_set():
                return False
            time.sleep(0.01)
        return True

    wait_for(lambda: replica.requests)
    wait_for(stays_blocked)


@pytest.mark.parametrize("options", [{}, {"temperature": 0}], ids=["uncached", "cacheable"])
def test_a_slow_reader_slows_its_replica_and_times_nothing_out(fleet, transport, stage, options):
    only = stage.start(Vllm())
    model = fleet.serve(only, timeouts={"idle": 1})
    only.script(*[TOKEN] * FLOOD)
    pending = model.send(True, **options)
    for _ in range(3):
        until_blocked(only)
    assert not only.last.finished
    assert model.ask().text == "Hello world"
    assert_whole(pending)


def test_a_slow_reader_may_leave(fleet, transport, stage):
    only = stage.start(Vllm())
    only.script(*[TOKEN] * FLOOD)
    pending = fleet.serve(only).send(True)
    until_blocked(only)
    pending.leave()
    wait_for(lambda: only.disconnects)


def test_a_stuck_listener_does_not_hold_up_the_others(fleet, transport, stage):
    only, gate = stage.start(Vllm()), Gate()
    model = fleet.serve(only)
    only.script("x", gate, *[TOKEN] * FLOOD)
    stuck, reading = (model.send(True, temperature=0).read_until("x") for _ in range(2))
    gate.open()
    assert_whole(reading)
    assert b"reader_too_slow" in stuck.read_all().content[-500:]
    stuck.leave()
