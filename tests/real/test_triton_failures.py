"""Triton reports failures under 400 and 200, and calls a dead model ready."""

import http.client
import json

import pytest

from tests.real.triton import DEFAULT_TEXT, run_triton
from tests.support.answers import FRONTS, Choice, ask
from tests.support.process import wait_for

pytestmark = pytest.mark.real

DECOUPLED = ["vllm", "ensemble", "llmapi"]
WORDS = ("one", " two", " three")


@pytest.fixture
def gateway(stage, triton, model, smol_tokenizer):
    """A new gateway with a pool for each front, so that no failure meets an earlier one."""
    pool = {"backends": [triton.url], "model": model, "tokenizer": smol_tokenizer}
    return stage.gateway({"models": dict.fromkeys(FRONTS, pool)})


def fail_from_now_on(triton, after):
    """Retries fail too."""
    triton.forget()
    triton.say(*WORDS, fail_after=after, delay=0.05)
    for _ in range(10):
        triton.say(*WORDS, fail_after=0)


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("model", [*DECOUPLED, "ensemble_unary", "llmapi_unary"])
def test_a_failure_before_the_first_token_is_a_502(gateway, triton, stream):
    for front in FRONTS:
        fail_from_now_on(triton, after=0)
        answer = ask(gateway, front, front, stream)
        assert (answer.status, answer.choices) == (502, {})
        assert "scripted failure" in answer.error


@pytest.mark.parametrize("model", DECOUPLED)
def test_a_failure_in_mid_stream_is_an_error_event_without_a_finish(gateway, triton):
    for front in FRONTS:
        fail_from_now_on(triton, after=2)
        answer = ask(gateway, front, front, stream=True)
        assert (answer.status, answer.choices) == (200, {0: Choice("one two", finish_reason=None)})
        assert "scripted failure" in answer.error


@pytest.mark.parametrize("model", DECOUPLED)
def test_half_an_answer_is_neither_returned_nor_cached(gateway, triton):
    for front in FRONTS:
        fail_from_now_on(triton, after=2)
        answer = ask(gateway, front, front, stream=False, temperature=0)
        assert (answer.status, answer.choices) == (502, {})
        triton.forget()
        assert ask(gateway, front, front, stream=False, temperature=0).text == DEFAULT_TEXT


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("model", ["vllm"])
def test_a_client_that_leaves_cancels_the_generation(gateway, triton, stream):
    triton.say(*[" word"] * 1000, delay=0.1)
    client = http.client.HTTPConnection(gateway.url.removeprefix("http://"))
    body = json.dumps({"model": "completions", "prompt": "Hi", "stream": stream})
    client.request("POST", "/v1/completions", body, {"content-type": "application/json"})
    wait_for(lambda: triton.requests)
    client.close()
    wait_for(lambda: triton.requests[0]["cancelled"])


def test_a_dead_worker_costs_no_request_while_another_replica_lives(
    stage, triton, smol_tokenizer, tmp_path
):
    doomed = stage.start(run_triton(tmp_path, ["vllm"]))
    pool = {"model": "vllm", "tokenizer": smol_tokenizer, "timeouts": {"first_token": 5}}
    models = {
        "alone": pool | {"backends": [doomed.url]},
        "pair": pool | {"backends": [doomed.url, triton.url]},
    }
    gateway = stage.gateway({"models": models})
    doomed.say(*WORDS, die_after=0)
    assert ask(gateway, "chat", "alone", stream=True).status in (502, 504)
    answers = [ask(gateway, front, "pair", stream) for front in FRONTS for stream in (False, True)]
    alone = ask(gateway, "chat", "alone", stream=False)

    assert [answer.text for answer in answers] == [DEFAULT_TEXT] * 6
    assert alone.status in (502, 503)
    assert "not healthy" in alone.error
