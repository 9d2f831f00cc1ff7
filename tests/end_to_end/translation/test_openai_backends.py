"""Failures and odd streams from servers of the OpenAI family."""

import openai
import pytest

from tests.end_to_end.translation.models import served_by
from tests.support.answers import ask, user
from tests.support.process import wait_for
from tests.support.replicas import (
    CUT,
    END,
    ChatOnly,
    CompletionsOnly,
    Fail,
    Finish,
    LlamaCpp,
    Raw,
    Response,
    SGLang,
    Vllm,
)

SERVERS = {
    "chat": ChatOnly,
    "completions": CompletionsOnly,
    "vllm": Vllm,
    "llama": LlamaCpp,
    "sglang": SGLang,
}
MODELS = {name: served_by(server) for name, server in SERVERS.items()}
DONE = Raw(b"data: [DONE]\n\n")


@pytest.fixture(autouse=True)
def _leave_the_replicas_in_good_standing(gateway, replicas):
    yield
    for name, replica in replicas.items():
        if replica.requests:
            replica.reset()
            wait_for(lambda name=name: ask(gateway, "chat", name).status == 200)


@pytest.mark.parametrize("model", MODELS)
def test_a_servers_400_reaches_the_client_with_its_message(gateway, replicas, front, model, stream):
    replicas[model].script(Fail("No such grammar.", 400))
    answer = ask(gateway, front, model, stream)
    assert (answer.status, answer.error, len(replicas[model].requests)) == (
        400,
        "No such grammar.",
        1,
    )


@pytest.mark.parametrize(
    ("step", "status"),
    [
        (Fail(), 502),
        (Fail("Slow down.", 429), 429),
        (Fail("Loading model", 503), 503),
        (Fail("Bad key sk-secret", 401), 502),
        (Fail("No such model.", 404), 502),
        (Response(502, b"<html><h1>Bad Gateway</h1></html>", "text/html"), 502),
        (Response(200, b"<html>Log in</html>", "text/html"), 502),
        (Response(200, b""), 502),
        (Response(200, {"choices": []}), 502),
        (Response(200, {"choices": [{"message": {"content": 5}}]}), 502),
        (Response(200, {"choices": [{"index": 1, "message": {"content": "a"}}]}), 502),
        (Finish("abort"), 502),
    ],
)
def test_a_failure_before_the_first_token_is_a_status(gateway, replicas, step, status, stream):
    replicas["vllm"].script(step)
    answer = ask(gateway, "chat", "vllm", stream)
    assert (answer.status, "sk-secret" in answer.error) == (status, False)


@pytest.mark.parametrize("model", ["chat", "completions"])
@pytest.mark.parametrize(
    "ending", [[CUT], [END], [DONE, END], [Fail()], [Raw(b'data: {"choi'), END]], ids=repr
)
def test_a_stream_without_a_finish_reason_is_an_error(gateway, replicas, front, model, ending):
    replicas[model].script("par", *ending)
    answer = ask(gateway, front, model, stream=True)

    assert answer.error
    assert (answer.choices[0].text, answer.choices[0].finish_reason) == ("par", None)


def test_the_sdk_raises_on_a_broken_stream(gateway, replicas):
    replicas["vllm"].script("par", Fail("Out of memory."))
    chunks = gateway.openai.chat.completions.create(
        model="vllm", messages=[user("Hi")], stream=True
    )
    with pytest.raises(openai.APIError, match="Out of memory"):
        list(chunks)


def test_a_stream_needs_neither_done_nor_usage_nor_unix_line_ends(gateway, replicas):
    events = b': hello\r\n\r\ndata:{"choices":[{"text":"abc","finish_reason":"length"}]}'
    replicas["completions"].script(Raw(events), END)
    answer = ask(gateway, "completions", "completions", stream=True)
    assert (answer.outcome, answer.usage) == (("abc", "length"), (2, 3))


def test_a_server_that_ignores_stream_still_gives_the_client_one(gateway, replicas):
    choice = {"index": 0, "message": {"content": "abc"}, "finish_reason": "stop"}
    replicas["chat"].script(Response(200, {"choices": [choice]}))
    answer = ask(gateway, "chat", "chat", stream=True)

    assert answer.outcome == ("abc", "stop")
    assert answer.headers["content-type"].startswith("text/event-stream")


@pytest.mark.parametrize("model", ["vllm", "llama", "sglang"])
def test_each_servers_overflow_has_the_same_code(gateway, replicas, model):
    assert ask(gateway, "chat", model, prompt="x" * 9000).code == "context_length_exceeded"
    assert len(replicas[model].requests) == 1


def test_an_older_llama_cpp_tells_of_an_overflow_in_a_field_of_its_own(gateway, replicas):
    event = b'error: {"code":400,"message":"the request exceeds the available context size"}\n\n'
    replicas["llama"].script(Raw(event), DONE, END)
    answer = ask(gateway, "chat", "llama", stream=True)
    assert (answer.status, answer.code) == (400, "context_length_exceeded")
