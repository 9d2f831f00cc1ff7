"""Options that are passed on, emulated or refused, according to what the replica can do."""

import pytest

from tests.end_to_end.translation.models import EVERY, options, prompt, served_by
from tests.support.answers import ask, user
from tests.support.process import wait_for
from tests.support.replicas import HANG, CompletionsOnly, Fail, Raw, Response, TritonVllm, Vllm


class IgnoresN(CompletionsOnly):
    heeds_n = False


MODELS = EVERY | {
    "ignores-n": served_by(IgnoresN),
    "old-vllm": served_by(lambda: Vllm(version="0.8.5.post1")),
    "mixed": served_by(lambda: [Vllm(), TritonVllm()]),
}
FANNED_OUT = ["triton-vllm", "ensemble", "llmapi", "llama", "llama-raw", "ollama"]


@pytest.mark.parametrize("model", FANNED_OUT)
def test_n_is_fanned_out_with_a_seed_for_each(gateway, replicas, front, model, stream):
    replicas[model].always(lambda request: [*str(options(request)["seed"])])
    answer = ask(gateway, front, model, stream, n=3, seed=10)

    assert answer.texts == ["10", "11", "12"]
    assert answer.usage == (len(replicas[model].last.prompts[0]), 6)


@pytest.mark.parametrize("model", ["vllm", "vllm-base", "sglang", "chat-only"])
def test_n_goes_whole_to_a_server_that_has_it(gateway, replicas, front, model, stream):
    answer = ask(gateway, front, model, stream, n=3)

    assert (answer.texts, answer.usage[1]) == (["Hello world"] * 3, 12)
    assert [request.json["n"] for request in replicas[model].requests] == [3]


@pytest.mark.parametrize("model", ["ignores-n", "mixed"])
def test_every_choice_is_delivered_whoever_lacks_n(gateway, front, model, stream):
    answer = ask(gateway, front, model, stream, n=3)
    assert (answer.texts, answer.usage[1]) == (["Hello world"] * 3, 12)


@pytest.mark.parametrize("front", ["completions", "triton"])
@pytest.mark.parametrize("model", ["triton-vllm", "ensemble", "llama"])
def test_a_prompt_list_is_fanned_out_in_order(gateway, replicas, front, model, stream):
    replicas[model].always(lambda request: [*prompt(request).upper()[::-1]])
    answer = ask(gateway, front, model, stream, prompt=["ab", "cde"], n=2)
    assert (answer.texts, answer.usage) == (["BA", "BA", "EDC", "EDC"], (5, 10))


def test_a_prompt_list_becomes_one_conversation_each(gateway, replicas, stream):
    replicas["chat-only"].always(lambda request: request.json["messages"][0]["content"].upper())
    assert ask(gateway, "completions", "chat-only", stream, prompt=["a", "b"]).texts == ["A", "B"]


def test_a_prompt_list_goes_whole_to_vllm(gateway, replicas, stream):
    answer = ask(gateway, "completions", "vllm", stream, prompt=["ab", "cde"], n=2)
    assert (len(answer.texts), answer.usage, len(replicas["vllm"].requests)) == (4, (5, 16), 1)


def test_one_refused_choice_ends_the_others(gateway, replicas):
    replica = replicas["triton-vllm"]
    replica.script(HANG)
    replica.script(Fail("top_k must be at least 1"))

    assert ask(gateway, "chat", "triton-vllm", n=2).status == 400
    wait_for(lambda: replica.disconnects == 1)


@pytest.mark.parametrize("model", ["vllm", "llama", "sglang", "completions-only"])
@pytest.mark.parametrize("ids", [[5, 6], [[5, 6]]])
def test_token_ids_pass(gateway, replicas, model, ids):
    assert ask(gateway, "completions", model, prompt=ids).text == "Hello world"
    assert replicas[model].last.prompts == [[5, 6]]


@pytest.mark.parametrize("model", ["chat-only", "ollama"])
def test_token_ids_are_refused_where_no_route_is_raw(gateway, replicas, model):
    answer = ask(gateway, "completions", model, prompt=[5, 6])
    assert (answer.status, answer.param, replicas[model].requests) == (400, "prompt", [])


def test_prompt_embeds_pass_to_vllm_alone(gateway, replicas):
    def send(model):
        return gateway.http.post("/v1/completions", json={"model": model, "prompt_embeds": "AA=="})

    assert send("vllm").json()["choices"][0]["text"] == "Hello world"
    assert replicas["vllm"].last.json["prompt_embeds"] == "AA=="
    for model in ("llama", "sglang", "chat-only", "triton-vllm"):
        assert send(model).json()["error"]["param"] == "prompt_embeds"


@pytest.mark.parametrize("model", EVERY)
def test_echo_is_passed_or_emulated(gateway, model, stream):
    answer = ask(gateway, "completions", model, stream, prompt=["a: ", "b: "], echo=True)
    assert answer.texts == ["a: Hello world", "b: Hello world"]


def test_an_echo_of_token_ids_is_their_text(gateway):
    assert ask(gateway, "completions", "llama", prompt=[72, 105], echo=True).text == "HiHello world"


def test_echo_with_logprobs_cannot_be_emulated(gateway):
    assert ask(gateway, "completions", "llama", echo=True, logprobs=1).param == "echo"


def scored_tokens(front, parts):
    if front == "chat":
        return [(t["token"], t["logprob"]) for part in parts for t in part["content"]]
    if front == "completions":
        return [pair for p in parts for pair in zip(p["tokens"], p["token_logprobs"], strict=True)]
    return [(t["decoded_token"], t["logprob"]) for part in parts for t in part.values()]


@pytest.mark.parametrize("model", ["vllm", "vllm-base", "llama-raw", "chat-only", "triton-vllm"])
def test_logprobs_come_once_each_in_the_clients_shape(gateway, replicas, front, model, stream):
    asked = {
        "chat": {"logprobs": True, "top_logprobs": 1},
        "completions": {"logprobs": 1},
        "triton": {"return_logprobs": True},
    }
    replicas[model].script("a", "b", "c")
    choice = ask(gateway, front, model, stream, **asked[front]).only
    assert scored_tokens(front, choice.logprobs) == [("a", -0.5), ("b", -0.5), ("c", -0.5)]


def test_logprobs_are_refused_where_there_are_none(gateway):
    assert ask(gateway, "chat", "ensemble", logprobs=True).param == "logprobs"


@pytest.mark.parametrize("model", ["vllm", "vllm-base"])
def test_priority_and_cache_salt_reach_vllm(gateway, replicas, front, model):
    answer = ask(gateway, front, model, priority=3, cache_salt="s")

    assert {"priority": 3, "cache_salt": "s"}.items() <= replicas[model].last.json.items()
    assert "x-gateway-dropped" not in answer.headers


@pytest.mark.parametrize("model", ["llama", "triton-vllm"])
def test_a_hint_that_has_no_effect_is_named(gateway, model):
    assert ask(gateway, "chat", model, priority=3).headers["x-gateway-dropped"] == "priority"


@pytest.mark.parametrize(
    ("model", "given", "sent"),
    [
        ("llama", {"repetition_penalty": 1.5}, {"repeat_penalty": 1.5}),
        (
            "llama-raw",
            {"response_format": {"type": "json_object"}},
            {"json_schema": {"type": "object"}},
        ),
        ("sglang", {"include_stop_str_in_output": True}, {"no_stop_trim": True}),
        ("vllm", {"guided_regex": "a+"}, {"structured_outputs": {"regex": "a+"}}),
        ("old-vllm", {"guided_regex": "a+"}, {"guided_regex": "a+"}),
    ],
)
def test_an_option_gets_the_name_that_the_server_heeds(gateway, replicas, model, given, sent):
    ask(gateway, "chat", model, **given)
    body = replicas[model].last.json
    assert {name: body[name] for name in {*given, *sent} if name in body} == sent


@pytest.mark.parametrize(
    ("model", "given"),
    [
        ("llama", {"min_tokens": 3}),
        ("ollama", {"top_k": 3}),
        ("sglang", {"bad_words": ["x"]}),
        ("completions-only", {"response_format": {"type": "json_object"}}),
        ("vllm-base", {"modalities": ["audio"]}),
    ],
)
def test_an_option_that_the_server_would_ignore_is_refused(gateway, replicas, model, given):
    answer = ask(gateway, "chat", model, **given)
    assert (answer.status, answer.param, replicas[model].requests) == (400, *given, [])


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions"])
def test_a_relay_changes_only_the_models_name(gateway, replicas, path):
    text = {"messages": [user("Hi") | {"x": 1}]} if "chat" in path else {"prompt": ["Hi"]}
    body = {"model": "vllm", "return_token_ids": True, **text, "future_knob": {"b": 1, "a": 2}}
    body |= {"temperature": 1.0, "seed": None, "stop": "x"}
    gateway.http.post(path, json=body)

    assert repr(replicas["vllm"].last.json) == repr(body | {"model": "smol"})


def test_a_relay_keeps_the_answers_unknown_fields(gateway, replicas):
    message = {"role": "assistant", "content": "a", "annotations": [{"k": 1}]}
    choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": "stop", "ids": [1]}
    usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2, "details": {"c": 1}}
    sent = {"id": "theirs", "object": "chat.completion", "created": 5, "model": "smol"}
    sent |= {"choices": [choice], "usage": usage, "timings": {"ms": 3}}
    replicas["vllm"].script(Response(200, sent))

    assert ask(gateway, "chat", "vllm").documents == [sent | {"model": "vllm"}]


def test_a_relayed_stream_keeps_its_unknown_fields(gateway, replicas):
    chunk = b'data: {"id":"i","choices":[{"delta":{"content":"a"},"token_ids":[7]}],"x":1}\n\n'
    replicas["vllm"].script(Raw(chunk), "b")
    first = ask(gateway, "chat", "vllm", stream=True).documents[0]
    assert (first["id"], first["x"], first["choices"][0]["token_ids"]) == ("i", 1, [7])


def test_a_stream_has_usage_only_on_request(gateway, replicas):
    assert ask(gateway, "chat", "vllm", stream=True, stream_options=None).usage is None


@pytest.mark.parametrize("model", ["vllm", "vllm-base", "triton-vllm"])
def test_continuous_usage_counts_up(gateway, model):
    running = {"include_usage": True, "continuous_usage_stats": True}
    answer = ask(gateway, "chat", model, stream=True, stream_options=running)
    counts = [document["usage"]["completion_tokens"] for document in answer.documents]
    assert counts == [1, 2, 3, 4, 4, 4]
