"""Replicas that die, freeze, hang, fail or are merely slow."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.fleet import preferred
from tests.support.process import wait_for
from tests.support.replicas import HANG, Fail, Gate, Pause, TritonVllm, Vllm
from tests.support.stories import Story

QUICK = {"interval": 0.1, "timeout": 0.5}


def backend_of(answer):
    assert answer.status == 200, answer
    return answer.headers["x-gateway-backend"]


def test_a_kill_under_load_costs_no_request_and_a_restart_brings_traffic(
    fleet, transport, victim, teller
):
    first = victim(TritonVllm)
    model = fleet.serve(first, teller(TritonVllm), teller(TritonVllm))
    answered, backends, done = [], [], []

    def keep_asking(client):
        while not done:
            story = Story(1000 * client + len(answered), length=20, pause=20)
            answer = model.send(client % 2 == 0, story.prompt).answer()
            answered.append((answer.outcome, answer.usage[1]) == ((story.words(), "stop"), 20))
            backends.append(backend_of(answer))

    with ThreadPoolExecutor(48) as threads:
        clients = [threads.submit(keep_asking, client) for client in range(48)]
        try:
            wait_for(lambda: first.in_flight >= 4)
            first.kill()
            model.until("healthy", False, True, True)
            first.start()
            wait_for(lambda: first.in_flight)
        finally:
            done.append(True)
    for client in clients:
        client.result()
    assert all(answered)
    assert model.each("failures")[0]


def test_waiting_requests_leave_a_frozen_replica_which_serves_again_once_thawed(
    fleet, transport, victim, teller
):
    first, story = victim(Vllm), Story(snag=0)
    model = fleet.serve(preferred(first), teller(Vllm), health=QUICK)
    # More than the retry budget would allow.
    waiting = [model.send(number % 2 == 0, story.prompt) for number in range(30)]
    wait_for(lambda: first.in_flight == 30)
    first.freeze()
    assert {pending.answer().text for pending in waiting} == {story.words()}
    first.thaw()
    wait_for(lambda: backend_of(model.ask(False, Story().prompt)) == first.url)
    wait_for(lambda: first.in_flight == 0)


def test_a_lone_frozen_replica_keeps_its_requests(fleet, victim):
    only = victim(Vllm)
    model = fleet.serve(only, health=QUICK)
    only.freeze()
    pending = model.send(False, Story().prompt)
    model.until("state", "frozen")
    only.thaw()
    assert pending.answer().text == Story().words()


def test_a_replica_that_has_restarted_since_it_failed_gets_another_try(fleet, stage):
    first, second, gate = stage.start(Vllm()), stage.start(Vllm()), Gate()
    model = fleet.serve(preferred(first), second, health={"interval": 0.1})
    first.script(HANG)
    second.script(gate, Fail())
    pending = model.send()
    wait_for(lambda: first.in_flight)
    first.stop()
    model.until("state", "down", "healthy")
    first.start()
    model.until("state", "healthy", "healthy")
    gate.open()
    assert backend_of(pending.answer()) == first.url


def test_a_hung_replica_gets_no_more_requests_until_it_shows_life(fleet, stage):
    hung, *peers = (stage.start(Vllm()) for _ in range(3))
    model = fleet.serve(hung, *peers)
    hung.always("late")
    hung.hung = True
    stuck = [model.send() for _ in range(6)]
    wait_for(lambda: sum(len(peer.requests) for peer in peers) == 4)
    model.until("suspect", True, False, False)
    assert hung.url not in {backend_of(model.ask()) for _ in range(12)}
    hung.hung = False
    assert sorted(p.answer().text for p in stuck) == ["Hello world"] * 4 + ["late"] * 2
    assert hung.url in {backend_of(model.ask()) for _ in range(3)}


def test_requests_leave_a_hung_replica_when_they_time_out(fleet, transport, stage):
    hung, peer = stage.start(Vllm()), stage.start(Vllm())
    model = fleet.serve(preferred(hung), peer, timeouts={"first_token": 1, "total": 2})
    hung.always(HANG)
    waiting = [model.send(stream) for stream in (False, True)]
    assert [backend_of(pending.answer()) for pending in waiting] == [peer.url] * 2
    wait_for(lambda: hung.disconnects == 2)


def test_a_flowing_answer_that_reaches_the_total_timeout_is_not_repeated(fleet, stage, stream):
    slow, peer = stage.start(TritonVllm()), stage.start(TritonVllm())
    model = fleet.serve(preferred(slow), peer, timeouts={"total": 1})
    slow.script("x", HANG)
    answer = model.ask(stream)
    assert (answer.status, answer.code) == (200 if stream else 504, "replica_timeout")
    assert "timeouts.total" in answer.error
    assert not peer.requests


def test_an_unstreamed_request_has_no_first_token_timeout(fleet, stage):
    slow, peer = stage.start(Vllm()), stage.start(Vllm())
    model = fleet.serve(preferred(slow), peer, timeouts={"first_token": 0.1, "idle": 0.1})
    slow.script(Pause(0.5), "late")
    assert model.ask().text == "late"


def test_a_slow_stream_is_not_aborted_though_probes_time_out(fleet, stage):
    slow, peer = stage.start(Vllm()), stage.start(Vllm())
    model = fleet.serve(preferred(slow), peer, api="completions", health=QUICK)
    slow.script(*["x", Pause(0.05)] * 50)
    pending = model.send(True).read_until("x")
    slow.frozen = True
    assert pending.answer().text == "x" * 50
    assert not peer.requests


@pytest.mark.parametrize(
    ("kind", "failure", "status"),
    [
        (Vllm, Fail("The prompt is malformed.", 400), 400),
        (TritonVllm, Fail("temperature must be non-negative", 500), 400),
    ],
)
def test_mistakes_are_relayed_and_eject_nobody(fleet, stage, kind, failure, status, stream):
    replicas = [stage.start(kind()), stage.start(kind())]
    model = fleet.serve(*replicas)
    for replica in replicas * 10:
        replica.script(failure)
    for _ in range(20):
        answer = model.ask(stream)
        assert (answer.status, answer.error) == (status, failure.message)
    assert (model.each("requests"), model.each("state")) == ([10, 10], ["healthy"] * 2)
    assert model.ask(stream).text == "Hello world"


@pytest.mark.parametrize(
    ("kind", "busy"), [(Vllm, Fail("Busy.", 429)), (TritonVllm, Fail("Exceeds maximum queue size"))]
)
def test_a_busy_replica_is_passed_over_and_stays_healthy(fleet, stage, kind, busy):
    first, second = stage.start(kind()), stage.start(kind())
    model = fleet.serve(preferred(first), second)
    first.always(busy)
    assert {backend_of(model.ask()) for _ in range(30)} == {second.url}
    second.always(busy)
    answer = model.ask()
    assert (answer.status, answer.headers["retry-after"]) == (429, "1")
    assert model.each("state") == ["healthy"] * 2


def test_only_a_trial_clears_a_triton_with_a_dead_worker(fleet, stage):
    dead, peer = stage.start(TritonVllm()), stage.start(TritonVllm())
    model = fleet.serve(dead, peer, health={"interval": 0.05})
    dead.always(Fail("Stub process is not healthy.", 400))
    assert {backend_of(model.ask()) for _ in range(8)} == {peer.url}
    dead.always("Back")
    probes = len(dead.probes)
    wait_for(lambda: len(dead.probes) > probes + 3)
    assert model.each("state") == ["ejected", "healthy"]
    wait_for(lambda: model.ask().text == "Back")
    assert model.each("state") == ["healthy"] * 2


def test_one_is_tried_when_all_look_down(fleet, stage):
    replicas = [stage.start(Vllm()), stage.start(Vllm())]
    model = fleet.serve(*replicas, health={"interval": 0.1}, queue={"wait_for_replica": 0.1})
    for replica in replicas:
        replica.healthy = False
    model.until("healthy", False, False)
    assert model.ask().text == "Hello world"
    for replica in replicas:
        replica.stop()
    assert (model.ask().status, model.ask(True).code) == (503, "no_replica_available")


def test_an_outage_does_not_multiply_the_load(fleet, stage):
    replicas = [stage.start(Vllm()) for _ in range(3)]
    model = fleet.serve(*replicas)
    for replica in replicas:
        replica.always(Fail())
    assert {model.ask().status for _ in range(100)} == {502}
    assert 110 <= sum(len(replica.requests) for replica in replicas) <= 140


def test_a_request_that_kills_replicas_stops_at_three(fleet, transport, stage):
    """On kept connections, each death looks at first like a stale one."""
    replicas = [stage.start(Vllm()) for _ in range(5)]
    model = fleet.serve(*replicas)
    for _ in replicas:
        model.ask()
    for replica in replicas:
        replica.always(HANG)
    pending = model.send()
    for _ in range(3):
        wait_for(lambda: [each for each in replicas if each.running and each.in_flight])[0].stop()
    answer = pending.answer()
    assert answer.status in (502, 503)
    assert "since it has failed 3 times" in answer.error
    assert sum(len(replica.requests) for replica in replicas) == 5 + 3


def test_a_request_that_breaks_replicas_stops_at_three(fleet, stage):
    replicas = [stage.start(Vllm()) for _ in range(5)]
    model = fleet.serve(*replicas)
    for replica in replicas:
        replica.always(Fail())
    assert model.ask().status == 502
    assert sum(len(replica.requests) for replica in replicas) == 3
