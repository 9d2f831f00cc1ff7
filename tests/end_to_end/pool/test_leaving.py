"""Clients that leave, at every moment. The `fleet` fixture checks that no count is left over."""

import random
import time

import pytest

from tests.support.fleet import preferred
from tests.support.process import wait_for
from tests.support.replicas import CUT, HANG, HEAD, Fail, TritonVllm, Vllm

pytestmark = pytest.mark.usefixtures("transport")


@pytest.fixture(params=[{}, {"temperature": 0}], ids=["uncached", "cacheable"])
def options(request):
    return request.param


def assert_left(model, pending):
    pending.leave()
    assert model.log_of(pending)["status"] == 499


@pytest.mark.parametrize("kind", [Vllm, TritonVllm])
def test_the_replica_is_let_go_and_nothing_is_retried(fleet, stage, kind, options):
    first, second = stage.start(kind()), stage.start(kind())
    model = fleet.serve(preferred(first), second)
    moments = [(False, ()), (False, ("x",)), (True, ()), (True, (HEAD,)), (True, ("x",))]
    for number, (stream, steps) in enumerate(moments, start=1):
        first.script(*steps, HANG)
        pending = model.send(stream, **options)
        wait_for(lambda: first.in_flight)
        if stream and "x" in steps:
            pending.read_until("x")
        assert_left(model, pending)
        wait_for(lambda number=number: first.disconnects == number)
    assert not second.requests
    assert (model.each("failures"), model.each("state")) == ([0, 0], ["healthy"] * 2)
    assert model.ask(**options).text == "Hello world"


def test_a_queued_request_never_reaches_a_replica(fleet, stage, options, stream):
    only = stage.start(Vllm())
    model = fleet.serve(only, max_concurrency=1)
    only.script("x", HANG)
    running = model.send(True).read_until("x")
    queued = model.send(stream, "queued", **options)
    model.until_queued(1)
    assert_left(model, queued)
    model.until_queued(0)
    running.leave()
    model.ask()
    assert [b"queued" in request.body for request in only.requests] == [False, False]


@pytest.mark.parametrize("failure", [(Fail(),), ("x", CUT)], ids=["retry", "resume"])
def test_leaving_during_a_second_attempt(fleet, stage, failure, options):
    first, second = stage.start(TritonVllm()), stage.start(TritonVllm())
    model = fleet.serve(preferred(first), second)
    first.script(*failure)
    second.script(HANG)
    pending = model.send(True, **options)
    wait_for(lambda: second.in_flight)
    assert_left(model, pending)
    wait_for(lambda: second.disconnects)


def test_leaving_stops_every_choice_of_a_fallback(fleet, stage, options):
    spare = stage.start(TritonVllm())
    model = fleet.serve(Vllm(), fallback=[fleet.serve(spare).name])
    spare.always(HANG)
    pending = model.send(n=3, **options)
    wait_for(lambda: spare.in_flight == 3)
    assert_left(model, pending)
    wait_for(lambda: spare.disconnects == 3)


def test_requests_cancelled_at_once_hold_no_place(fleet, stage, options):
    only, chance = stage.start(Vllm()), random.Random(0)
    model = fleet.serve(only, max_concurrency=2)
    only.always(lambda request: "Hello" if b"normal" in request.body else [HANG])
    for number in range(200):
        pending = model.send(number % 2 == 0, str(number % 7), **options)
        time.sleep(chance.uniform(0, 0.005))
        pending.leave()
    assert model.ask(prompt="normal").text == "Hello"
    wait_for(lambda: only.in_flight == 0)
