"""Each API of the clients, in front of each kind of server, streamed and not."""

import socket

import orjson
import pytest

from tests.end_to_end.translation.models import EVERY, RAW, options, prompt, served_by
from tests.support.answers import ask, question, user
from tests.support.process import wait_for
from tests.support.replicas import (
    HANG,
    ChatOnly,
    CompletionsOnly,
    Gate,
    TritonEnsemble,
    TritonLlmApi,
    TritonVllm,
    Vllm,
    chatml,
)


def one_of_each():
    return [ChatOnly(), CompletionsOnly(), TritonVllm(), TritonEnsemble(), TritonLlmApi(), Vllm()]


MODELS = EVERY | {"mixed": served_by(one_of_each)}
every_model = pytest.mark.parametrize("model", EVERY)


@every_model
def test_text_finish_reason_and_usage_are_true(gateway, replicas, front, model, stream):
    replicas[model].script(*"Hello")
    answer = ask(gateway, front, model, stream)

    [request] = replicas[model].requests
    assert answer.outcome == ("Hello", "stop")
    assert answer.usage == (len(request.prompts[0]), 5)
    assert {d.get("model") or d["model_name"] for d in answer.documents} == {model}
    assert str(replicas[model].port) in answer.headers["x-gateway-backend"]


@every_model
def test_the_limit_gives_length(gateway, replicas, front, model, stream):
    replicas[model].script(*"abcdefgh")
    answer = ask(gateway, front, model, stream, max_tokens=5)

    assert answer.outcome == ("abcde", "length")
    assert answer.usage[1] == 5


@every_model
def test_sampling_parameters_arrive_with_their_zeros(gateway, replicas, front, model):
    sampling = {"temperature": 0, "top_p": 0.5, "presence_penalty": 0.25, "frequency_penalty": 0}
    sampling["seed"] = 0
    assert ask(gateway, front, model, max_completion_tokens=7, **sampling).text == "Hello world"

    got = options(replicas[model].last)
    assert sampling.items() <= got.items()
    is_relay = front == "chat" and model not in (*RAW, "ollama")
    assert got["max_completion_tokens" if is_relay else "max_tokens"] == 7


@every_model
def test_a_stop_string_ends_the_text(gateway, replicas, front, model, stream):
    replicas[model].script("one E", "ND two", " three")
    assert ask(gateway, front, model, stream, stop=["END", "\n\n"]).outcome == ("one ", "stop")
    sent = options(replicas[model].last).get("stop", [])
    assert sent[:2] == ([] if model.startswith("llmapi") else ["END", "\n\n"])


@every_model
@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # The SDK's, about completions.
def test_the_sdk_reads_chat_and_completions(gateway, model):
    client, hi = gateway.openai, [user("Hi")]
    whole = client.chat.completions.create(model=model, messages=hi)
    with client.chat.completions.stream(model=model, messages=hi) as events:
        streamed = events.get_final_completion()
    completion = client.completions.create(model=model, prompt="Hi")
    chunks = client.completions.create(model=model, prompt="Hi", stream=True)

    for chat in (whole, streamed):
        [choice] = chat.choices
        assert (choice.message.role, choice.message.content) == ("assistant", "Hello world")
    for answer in (whole, completion):
        type(answer).model_validate(answer.to_dict())
    assert completion.choices[0].text == "Hello world"
    assert "".join(chunk.choices[0].text for chunk in chunks) == "Hello world"


@pytest.mark.parametrize("model", RAW)
def test_chat_is_rendered_and_not_cut_at_a_servers_default(gateway, replicas, model, stream):
    messages = [{"role": "system", "content": "Be brief."}, user("é?")]
    replicas[model].script(*"x" * 40)

    assert ask(gateway, "chat", model, stream, messages=messages).outcome == ("x" * 40, "stop")
    assert prompt(replicas[model].last) == chatml(messages)


@pytest.mark.parametrize("front", ["completions", "triton"])
def test_a_prompt_goes_to_a_chat_route_as_one_user_message(gateway, replicas, front):
    ask(gateway, front, "chat-only", prompt="2+2=")
    assert replicas["chat-only"].last.json == {"model": "smol", "messages": [user("2+2=")]}


def test_a_mixed_pool_takes_turns(gateway, pools, front, stream):
    pool = pools["mixed"]
    answers = [ask(gateway, front, "mixed", stream) for _ in range(2 * len(pool))]

    assert {answer.outcome for answer in answers} == {("Hello world", "stop")}
    assert [len(replica.requests) for replica in pool] == [2] * len(pool)


def test_a_mixed_pool_uses_only_the_replicas_that_can_honour_a_request(gateway, pools):
    for _ in range(6):
        # Half a character, for which no text can stand.
        assert ask(gateway, "completions", "mixed", prompt=[1, 2, 0xE7]).text == "Hello world"
    assert [len(replica.requests) for replica in pools["mixed"]] == [0, 3, 0, 0, 0, 3]


@pytest.mark.parametrize("model", ["chat-only", "completions-only", "triton-vllm", "llmapi"])
def test_a_token_is_passed_on_before_the_next_exists(gateway, replicas, front, model):
    gate = Gate()
    replicas[model].script("early", gate, "late")
    path, body = question(front, model, stream=True)
    with gateway.http.stream("POST", path, json=body) as response:
        lines = response.iter_lines()
        assert "early" in next(lines)
        gate.open()
        assert "late" in "".join(lines)


@pytest.mark.parametrize("model", ["chat-only", "completions-only", "triton-vllm", "ensemble"])
def test_a_client_that_leaves_closes_the_upstream_request(gateway, replicas, front, model, stream):
    replica, gate = replicas[model], Gate()
    gate.open()
    replica.script("a", gate, HANG)
    path, body = question(front, model, stream)
    body = orjson.dumps(body)
    head = f"POST {path} HTTP/1.1\r\nhost: gateway\r\ncontent-length: {len(body)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", gateway.port)) as client:
        client.sendall(head.encode() + body)
        wait_for(lambda: gate.arrived)

    wait_for(lambda: replica.last.disconnected)
    assert len(replica.requests) == 1
