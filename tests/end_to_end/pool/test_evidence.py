"""A replica is blamed on evidence: not for a slow answer, a client's request or our own stall."""

import signal
import time

import pytest

from tests.support.fleet import Fleet, preferred
from tests.support.process import wait_for
from tests.support.replicas import HANG, Fail, Gate, Generic, Pause, TritonVllm, Vllm
from tests.support.stories import Story

# The order of events stays, and the waits are a tenth. `tests/routing` checks the real ones.
HASTE = {
    "gateway.routing.watchdog._SILENCE_OF_ONE": 0.7,
    "gateway.routing.watchdog._INQUIRY_TO_STALL": 1.5,
    "gateway.routing.watchdog.SILENCE_TO_STALL": 1.2,
    "gateway.routing.health.STALLED_TO_MOVE": 0.2,
}


@pytest.fixture(scope="module")
def hasty_fleet(module_stage):
    return Fleet(module_stage, {}, constants=HASTE)


@pytest.fixture
def hasty(hasty_fleet):
    yield hasty_fleet
    hasty_fleet.tidy()


def poisoned(request):
    return [Fail(f"Error at 0x{id(request):x}")] if b"poison" in request.body else ["fine"]


@pytest.mark.parametrize("kind", [Vllm, TritonVllm])
def test_requests_leave_a_hung_replica_which_returns_by_itself(hasty, teller, kind):
    hung, peer, story = teller(kind), teller(kind), Story(pause=30)
    model = hasty.serve(preferred(hung), peer)
    begun = model.send(True, story.prompt).read_until("\n\n")
    hung.hung = True
    # More than the retry budget would allow.
    waiting = [model.send(number % 2 == 0, story.prompt) for number in range(30)]
    assert {pending.answer().text for pending in (begun, *waiting)} == {story.words()}
    assert model.each("state") == ["stalled", "healthy"]
    assert hung.canaries[0].json.get("max_tokens", 1) == 1
    hung.hung = False
    wait_for(lambda: model.ask(False, story.prompt).headers["x-gateway-backend"] == hung.url)


def test_a_hung_only_replica_gives_way_to_the_fallback(hasty, stage, stream):
    hung, spare = stage.start(Vllm()), stage.start(Vllm())
    fallback = hasty.serve(spare).name
    model = hasty.serve(hung, fallback=[fallback])
    hung.always(HANG)
    for _ in range(2):
        assert model.ask(stream).headers["x-gateway-fallback"] == fallback
    assert len(hung.requests) == 1


def test_a_long_answer_is_not_repeated(hasty, stage):
    slow, peer, gate = stage.start(Vllm()), stage.start(Vllm()), Gate()
    model = hasty.serve(preferred(slow), peer)
    slow.script(gate, "late")
    pending = model.send()
    wait_for(lambda: len(slow.canaries) >= 3)
    gate.open()
    assert (pending.answer().text, peer.requests) == ("late", [])


def test_a_server_that_blocks_its_probes_is_asked_for_a_stream(fleet, stage):
    busy, peer = stage.start(Vllm()), stage.start(Vllm())
    model = fleet.serve(preferred(busy), peer, health={"interval": 0.1, "timeout": 0.5})
    model.until("state", "healthy", "healthy")
    whole = model.ask(max_tokens=4)
    busy.script(*["x", Pause(0.05)] * 50)
    pending = model.send()
    wait_for(lambda: busy.in_flight)
    busy.frozen = True
    answer = pending.answer()
    assert (answer.summary, peer.requests) == (("x" * 50, "stop", (whole.usage[0], 50)), [])
    assert answer.documents[0]["object"] == "chat.completion"
    assert [request.json.get("stream") for request in busy.requests] == [None, True]


@pytest.mark.parametrize(
    ("make", "count", "options"),
    [
        (Vllm, 1, {}),
        (lambda: Vllm(counters=True), 2, {}),
        (Generic, 2, {}),
        (Vllm, 2, {"logprobs": True}),
        (Vllm, 2, {"return_token_ids": True}),
        (Vllm, 2, {"tools": [{"type": "function", "function": {"name": "f"}}]}),
    ],
)
def test_no_stream_is_asked_for_if_it_is_needless_or_may_differ(fleet, stage, make, count, options):
    first, *others = (stage.start(make()) for _ in range(count))
    model = fleet.serve(preferred(first), *others)
    if first.owner == "vllm" and others:
        wait_for(lambda: any(probe.path == "/metrics" and probe.finished for probe in first.probes))
        model.ask(max_tokens=1)
    assert model.ask(**options).text == "Hello world"
    assert "stream" not in first.last.json


@pytest.mark.parametrize("warm", [False, True])
def test_a_request_that_fails_alike_everywhere_ejects_nobody(fleet, stage, stream, warm):
    replicas = [stage.start(Vllm()) for _ in range(3)]
    model = fleet.serve(*replicas)
    for replica in replicas:
        replica.always(poisoned)
    if warm:
        model.ask()
    answers = [model.ask(stream, "poison") for _ in range(6)]
    assert {answer.status for answer in answers} == {502}
    assert "two replicas that serve others" in answers[-1].error
    assert model.each("state") == ["healthy"] * 3
    if warm:
        assert (sum(model.each("requests")), model.each("failures")) == (1 + 6 * 2, [0] * 3)


def test_replicas_that_fail_every_request_are_still_to_blame(fleet, stage):
    replicas = [stage.start(Vllm()) for _ in range(3)]
    model = fleet.serve(*map(preferred, replicas[:2]), replicas[2])
    model.ask()
    for replica in replicas[:2]:
        replica.always(Fail("CUDA out of memory."))
    assert {model.ask().text for _ in range(3)} == {"Hello world"}
    assert model.each("state") == ["ejected", "ejected", "healthy"]
    assert model.each("failures") == [3, 3, 0]


def test_dead_replicas_behind_a_proxy_do_not_use_up_the_tries(fleet, transport, stage):
    *dead, live = (stage.start(Vllm()) for _ in range(7))
    model = fleet.serve(*map(preferred, dead), live, health={"interval": 600})
    for replica in dead:
        replica.hangs_up = True
    assert model.ask().text == "Hello world"
    assert model.each("state") == ["down"] * 6 + ["healthy"]


def test_the_status_shows_a_replica_that_answers_only_503_and_its_recovery(fleet, stage):
    refusing, peer = stage.start(Vllm()), stage.start(Vllm())
    model, began = fleet.serve(preferred(refusing), peer), time.time()
    refusing.always(Fail("Unavailable.", 503))
    assert {model.ask().text for _ in range(3)} == {"Hello world"}
    assert model.each("state") == ["ejected", "healthy"]
    refusing.always("Back")
    wait_for(lambda: model.ask().text == "Back")
    [error], none = model.each("errors")
    assert (model.each("state"), none, error["count"]) == (["healthy"] * 2, [], 3)
    assert "503" in error["error"]
    assert began < error["time"] < model.each("since")[0] < time.time()


def test_the_gateways_own_stall_is_not_held_against_a_replica(stage, transport):
    replica, gate = stage.start(Vllm()), Gate()
    waits = {"timeouts": {"first_token": 1, "idle": 1}, "health": {"interval": 0.01, "timeout": 1}}
    model = Fleet(stage, {"transport": transport}).serve(replica, **waits)
    model.until("state", "healthy")

    async def slow_health(request):
        await gate.wait()
        return {}

    replica.script(gate, "first")
    replica.script("a", gate, "b")
    replica.route("GET", "/health", slow_health)
    silent = model.send(True)
    wait_for(lambda: replica.in_flight)
    begun = model.send(True)
    wait_for(lambda: gate.arrived == 3)
    model.gateway.signal(signal.SIGSTOP)
    time.sleep(1.5)
    model.gateway.signal(signal.SIGCONT)
    time.sleep(0.05)  # Its timers ring, and the replica has still said nothing.
    gate.open()
    assert (silent.answer().text, begun.answer().text) == ("first", "ab")
    assert (model.each("failures"), model.each("errors")) == ([0], [[]])
