"""When a model's replicas fail, its fallback models answer."""

import pytest

from tests.support.answers import ask
from tests.support.process import wait_for
from tests.support.replicas import CUT, Fail, Gate, TritonVllm, Vllm
from tests.support.stories import Story

STORY = Story(snag=0)


@pytest.fixture
def spare(teller):
    return teller(TritonVllm, "spare")


@pytest.fixture
def backed(fleet, spare):
    """Serves replicas as a model whose fallback is `spare`."""
    other = fleet.serve(spare, defaults={"top_k": 5})
    return lambda *replicas, **settings: fleet.serve(*replicas, fallback=[other.name], **settings)


def assert_from_spare(answer, spare):
    assert answer.text == STORY.words("spare", top_k=5)
    assert answer.headers["x-gateway-fallback"].startswith("model-")
    assert answer.headers["x-gateway-backend"] == spare.url


def test_every_replica_is_tried_first_and_nothing_is_stored(backed, spare, teller, stream):
    own = [teller(Vllm), teller(Vllm)]
    model = backed(*own, defaults={"top_k": 9})
    for replica in own:
        replica.script(Fail())
    answer = model.ask(stream, STORY.prompt, temperature=0)
    assert_from_spare(answer, spare)
    assert [len(replica.requests) for replica in own] == [1, 1]
    assert model.log_of(answer)["fallback"] == answer.headers["x-gateway-fallback"]

    again = model.ask(stream, STORY.prompt, temperature=0)
    assert again.text == STORY.words(top_k=9)
    assert "x-gateway-fallback" not in again.headers


def test_a_killed_replicas_requests_fall_back(backed, spare, victim, transport, stream):
    only = victim(Vllm)
    model = backed(only)
    pending = model.send(stream, STORY.prompt)
    wait_for(lambda: only.in_flight)
    only.kill()
    assert_from_spare(pending.answer(), spare)
    assert_from_spare(model.ask(stream, STORY.prompt), spare)


def test_requests_do_not_wait_at_a_frozen_replica(backed, spare, victim):
    only = victim(Vllm)
    model = backed(only, health={"interval": 0.1, "timeout": 0.5})
    waiting = [model.send(stream, STORY.prompt) for stream in (False, True)]
    wait_for(lambda: only.in_flight == 2)
    only.freeze()
    for pending in waiting:
        assert_from_spare(pending.answer(), spare)
    assert_from_spare(model.ask(False, STORY.prompt), spare)
    assert model.each("requests") == [2]


def test_requests_do_not_wait_at_a_stalled_replica_until_it_works_again(backed, spare, teller):
    only = teller(Vllm)
    model = backed(only, timeouts={"first_token": 1})
    only.hung = True
    for _ in range(2):
        assert_from_spare(model.ask(True, STORY.prompt), spare)
    assert len(only.requests) == 1
    only.hung = False
    wait_for(lambda: model.ask(True, STORY.prompt).text == STORY.words())


def test_a_model_that_was_never_reached_falls_back(backed, spare):
    assert_from_spare(backed(Vllm()).ask(False, STORY.prompt), spare)


def test_a_full_queue_overflows_to_the_fallback(backed, spare, teller):
    only, gate = teller(Vllm), Gate()
    model = backed(only, max_concurrency=1, queue={"size": 0})
    only.script(gate, "own")
    first = model.send()
    wait_for(lambda: gate.arrived)
    assert_from_spare(model.ask(False, STORY.prompt), spare)
    gate.open()
    assert first.answer().text == "own"


def test_followers_are_told_of_the_fallback(backed, spare, teller, stream):
    only, gate = teller(Vllm), Gate()
    model = backed(only)
    only.script(gate, Fail())
    waiting = [model.send(stream, STORY.prompt, temperature=0) for _ in range(3)]
    model.until_waiting(3)
    gate.open()
    for pending in waiting:
        assert_from_spare(pending.answer(), spare)
    assert len(spare.requests) == 1


def test_mistakes_adapters_and_begun_streams_do_not_fall_back(backed, spare, teller):
    only = teller(Vllm, adapters=["lora"])
    model = backed(only)
    only.script(Fail("Bad input.", 400))
    assert model.ask().status == 400
    only.script("par", CUT)
    assert model.ask(True).code == "replica_failed"
    only.script(Fail())
    assert ask(model.gateway, "chat", "lora").status == 502
    assert not spare.requests


def test_fallbacks_go_in_order_and_the_last_error_is_the_models_own(fleet, teller, spare):
    own, broken = teller(Vllm), teller(Vllm)
    others = [fleet.serve(broken).name, fleet.serve(spare, drop_params=["top_p"]).name]
    model = fleet.serve(own, fallback=others)
    own.always(Fail("Own failure."))
    broken.always(Fail("Another's failure."))
    assert model.ask(False, STORY.prompt).headers["x-gateway-fallback"] == others[1]
    assert len(broken.requests) == 1

    spare.always(Fail())
    answer = model.ask(top_p=0.5)
    assert (answer.status, "Own failure." in answer.error) == (502, True)
    assert answer.headers["x-gateway-backend"] == own.url
    assert not {"x-gateway-fallback", "x-gateway-dropped"} & set(answer.headers)


def test_a_fallbacks_own_fallbacks_are_not_followed(fleet, backed, spare, teller):
    own, broken = teller(Vllm), teller(Vllm)
    model = fleet.serve(own, fallback=[backed(broken).name])
    own.always(Fail())
    broken.always(Fail())
    assert model.ask(False, STORY.prompt).status == 502
    assert (len(broken.requests), spare.requests) == (1, [])
