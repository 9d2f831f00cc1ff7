"""Forced calls, strict tools and output schemas, on every kind of replica."""

import json
from pathlib import Path

import pytest

from tests.end_to_end.translation.models import options, prompt, served_by
from tests.support.answers import ask
from tests.support.process import wait_for
from tests.support.replicas import (
    CUT,
    HANG,
    Call,
    Fail,
    LlamaCpp,
    Ollama,
    SGLang,
    TritonEnsemble,
    TritonLlmApi,
    TritonVllm,
    Vllm,
)

HERMES = (Path(__file__).parents[2] / "real" / "hermes.jinja").read_text()
THINKING = HERMES.replace(
    '{{- message.content or "" }}', '{{- (message.content or "").split("</think>")[-1] }}'
)


def rendered(make, template=HERMES, **settings):
    return served_by(make, tokenizer={"template": template}, **settings)


GUIDED = {
    "vllm": rendered(Vllm, api="completions"),
    "sglang": rendered(SGLang, api="completions"),
    "llama": rendered(LlamaCpp, api="completions"),
    "triton-vllm": rendered(TritonVllm),
    "ensemble": rendered(TritonEnsemble),
}
UNGUIDED = {
    "old-ensemble": rendered(lambda: TritonEnsemble(without=["guided_decoding_guide_type"])),
    "llmapi": rendered(TritonLlmApi),
}
RELAYED = {
    "vllm-chat": served_by(Vllm),
    "llama-chat": served_by(LlamaCpp),
    "ollama": served_by(Ollama),
}
MODELS = {
    **GUIDED,
    **UNGUIDED,
    **RELAYED,
    "thinking": rendered(lambda: Vllm(context=2000), THINKING, api="completions"),
    "pair": rendered(lambda: [Vllm(), Vllm()], THINKING, api="completions"),
    "cached": rendered(lambda: [Vllm(), Vllm()], api="completions", cache={"mode": "always"}),
    "unreadable": rendered(TritonLlmApi, "{{ tools | tojson }}{{ messages[0].content }}"),
}

MINUTES = {
    "type": "object",
    "properties": {"minutes": {"type": "integer"}},
    "required": ["minutes"],
}
WAIT = {"type": "function", "function": {"name": "wait", "parameters": MINUTES}}
TOOLS = [{"type": "function", "function": {"name": "rest"}}, WAIT]
STRICT = [WAIT | {"function": WAIT["function"] | {"strict": True}}]
NAMED = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "wait"}}}
REQUIRED = {"tools": TOOLS, "tool_choice": "required"}
SCHEMA = {"response_format": {"type": "json_schema", "json_schema": {"schema": MINUTES}}}
FIVE = '{"minutes": 5}'
HEAD = '<tool_call>\n{"name": "wait", "arguments":'


def written(minutes):
    return f'{HEAD} {{"minutes": {json.dumps(minutes)}}}}}\n</tool_call>'


def waits(answer):
    assert (answer.text, answer.only.finish_reason) == ("", "tool_calls")
    assert {call["name"] for call in answer.only.calls} == {"wait"}
    return [json.loads(call["arguments"])["minutes"] for call in answer.only.calls]


def guided(replica):
    """For each request, whether it had a guide."""
    names = {"response_format", "json_schema", "structured_outputs", "guided_decoding_guide"}
    return [not names.isdisjoint({*options(each), *each.json}) for each in replica.requests]


@pytest.mark.parametrize("model", GUIDED)
def test_required_keeps_parallel_calls(gateway, replicas, model, stream):
    replica = replicas[model]
    replica.script('{"name": "wait", ', f'"arguments": {FIVE}}}')
    replica.script("\n", written(6))

    assert waits(ask(gateway, "chat", model, stream, **REQUIRED)) == [5, 6]
    first, second = map(prompt, replica.requests)
    assert first.endswith("assistant\n<tool_call>\n")
    assert second.endswith(f"assistant\n{written(5)}")
    assert guided(replica) == [True, False]


@pytest.mark.parametrize("model", UNGUIDED)
def test_a_call_is_forced_without_guided_decoding(gateway, replicas, model, stream):
    replica = replicas[model]
    replica.script(written(5).removeprefix("<tool_call>\n"), "\n", written(6))
    replica.script(written(7).removeprefix(HEAD), "\n", written(8))

    assert waits(ask(gateway, "chat", model, stream, **REQUIRED)) == [5, 6]
    assert waits(ask(gateway, "chat", model, stream, **NAMED, **SCHEMA)) == [7]
    assert prompt(replica.last).endswith(HEAD)


def test_a_call_that_cannot_be_forced_is_refused(gateway):
    other = NAMED | {"tools": TOOLS[:1]}
    for model, fields in [("unreadable", REQUIRED), ("vllm", other), ("vllm-chat", other)]:
        answer = ask(gateway, "chat", model, **fields)
        assert (answer.status, answer.param) == (400, "tool_choice")


@pytest.mark.parametrize("model", GUIDED | UNGUIDED | RELAYED)
def test_prose_in_place_of_a_call_is_an_error(gateway, model, stream):
    answer = ask(gateway, "chat", model, stream, **NAMED)
    assert (answer.status, answer.code) == (502, "invalid_model_output")


@pytest.mark.parametrize("model", GUIDED | RELAYED)
def test_strict_arguments_are_generated_again(gateway, replicas, model, stream):
    replica = replicas[model]
    replica.script(Call("wait", '{"minutes": "ever"}') if model in RELAYED else written("ever"))
    replica.script(FIVE)

    assert waits(ask(gateway, "chat", model, stream, tools=STRICT)) == [5]
    assert guided(replica) == [False, True]


@pytest.mark.parametrize("model", GUIDED | RELAYED)
def test_tools_and_a_schema_allow_either(gateway, replicas, model, stream):
    replica = replicas[model]
    replica.script(Call("wait", FIVE) if model in RELAYED else written(5))
    replica.script("Five", " minutes.")
    replica.script(FIVE)

    assert waits(ask(gateway, "chat", model, stream, tools=TOOLS, **SCHEMA)) == [5]
    assert ask(gateway, "chat", model, stream, tools=TOOLS, **SCHEMA).outcome == (FIVE, "stop")
    assert guided(replica) == [False, False, True]


def test_ollama_is_given_a_schema_in_place_of_the_choice_that_it_ignores(gateway, replicas, stream):
    replicas["ollama"].script("Hello")
    replicas["ollama"].script(f'{{"name": "wait", "arguments": {FIVE}}}')
    assert waits(ask(gateway, "chat", "ollama", stream, **REQUIRED)) == [5]
    assert replicas["ollama"].last.json["tools"] == TOOLS


def test_llama_cpp_is_required_to_call_only_the_named_tool(gateway, replicas):
    replicas["llama-chat"].script(Call("wait", FIVE))
    assert waits(ask(gateway, "chat", "llama-chat", **NAMED)) == [5]
    sent = replicas["llama-chat"].last.json
    assert (sent["tools"], sent["tool_choice"]) == ([WAIT], "required")


def test_a_miss_is_neither_cached_nor_tried_on_every_replica(gateway, pools, front, stream):
    for _ in range(2):
        answer = ask(gateway, front, "cached", stream, guided_json=MINUTES)
        assert "does not fit 'guided_json'" in answer.error
    assert sum(len(replica.requests) for replica in pools["cached"]) == 2


def test_steps_share_the_clients_limit_and_add_up_in_usage(gateway, replicas, stream):
    replica = replicas["thinking"]
    replica.script("<think>", "h", "m", "</think>", "Never written.")
    replica.script('{"minutes"', ": 5}")

    answer = ask(gateway, "chat", "thinking", stream, max_tokens=10, **SCHEMA)

    assert (answer.only.reasoning, *answer.outcome) == ("hm", FIVE, "stop")
    first, second = replica.requests
    assert prompt(second) == prompt(first) + "<think>hm</think>"
    assert (second.json["max_tokens"], guided(replica)) == (6, [False, True])
    assert answer.usage == (len(first.prompts[0]), 6)


def test_a_later_step_fits_the_context(gateway, replicas):
    replica = replicas["thinking"]
    replica.script("<think>", "long " * 20, "</think>")
    replica.script(FIVE)
    assert waits(ask(gateway, "chat", "thinking", **NAMED)) == [5]
    assert len(replica.last.prompts[0]) + replica.last.json["max_tokens"] in range(1990, 2001)


def test_reasoning_that_uses_up_the_limit_ends_the_answer(gateway, replicas, stream):
    replicas["thinking"].script("<think>", "hm", "</think>")
    answer = ask(gateway, "chat", "thinking", stream, max_tokens=3, **SCHEMA)
    assert (answer.only.reasoning, *answer.outcome) == ("hm", "", "length")
    assert len(replicas["thinking"].requests) == 1


def test_a_model_that_does_not_reason_is_left_at_its_first_word(gateway, replicas, stream):
    replica = replicas["thinking"]
    replica.script("Well", ",", HANG)
    replica.script(FIVE)
    assert ask(gateway, "chat", "thinking", stream, **SCHEMA).outcome == (FIVE, "stop")
    wait_for(lambda: replica.requests[0].disconnected)


def test_each_choice_takes_its_own_steps(gateway, replicas, stream):
    def reply(request):
        return [FIVE] if "response_format" in request.json else ["<think>hm", "</think>"]

    replicas["thinking"].always(reply)
    assert ask(gateway, "chat", "thinking", stream, n=2, **SCHEMA).texts == [FIVE, FIVE]


@pytest.mark.parametrize("failure", [[Fail("Oh no.", 500)], [CUT]], ids=["refused", "cut"])
def test_another_replica_takes_over_between_steps(gateway, pools, failure, stream):
    failures = [failure]

    def reply(request):
        if "response_format" not in request.json:
            return ["<think>", "hm", "</think>"]
        return failures.pop() if failures else [FIVE]

    for replica in pools["pair"]:
        replica.always(reply)
    answer = ask(gateway, "chat", "pair", stream, **NAMED)
    assert (answer.only.reasoning, waits(answer), answer.usage[1]) == ("hm", [5], 4)


def test_reasoning_before_a_guide_is_resumed(gateway, pools):
    scripts = iter([["<think>", "h", CUT], ["m", "</think>"], [FIVE]])
    for replica in pools["pair"]:
        replica.always(lambda request: next(scripts))
    answer = ask(gateway, "chat", "pair", True, **SCHEMA)
    assert (answer.only.reasoning, *answer.outcome) == ("hm", FIVE, "stop")


@pytest.mark.parametrize("tools", [TOOLS, STRICT], ids=["plain", "strict"])
@pytest.mark.parametrize("model", ["llama", "ensemble", "llmapi"])
def test_a_model_that_quoted_its_arguments_is_asked_for_more_calls(
    gateway, replicas, model, tools, stream
):
    replica = replicas[model]
    for more, expected in [(written(6), [5, 6]), ("Done.", [5]), (written(5), [5])]:
        replica.script(f"{HEAD} {json.dumps(FIVE)}}}\n</tool_call>")
        replica.script("\n", more)
        assert waits(ask(gateway, "chat", model, stream, tools=tools)) == expected
        assert prompt(replica.last).endswith(f"assistant\n{written(5)}")

    replica.script(written(5))
    assert waits(ask(gateway, "chat", model, stream, tools=tools)) == [5]
    assert len(replica.requests) == 7


def allowing(name):
    tools = [{"type": "function", "function": {"name": name}}]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": tools}}
    return {"tools": TOOLS, "tool_choice": choice}


@pytest.mark.parametrize("model", ["cached", "vllm-chat"])
def test_a_tool_that_is_not_allowed_is_never_called(gateway, pools, model, stream):
    def asked(**fields):
        return ask(gateway, "chat", model, stream, **fields)

    for replica in pools[model]:
        replica.always(Call("wait", FIVE) if model in RELAYED else written(5))
    assert waits(asked(**allowing("wait"))) == [5]
    # The same prompt, from a client that has no such tool and can tell the model so.
    assert waits(asked(tools=TOOLS[:1], tool_choice="auto")) == [5]
    refused = asked(**allowing("rest"))
    assert (refused.status, refused.code) == (502, "invalid_model_output")

    tools = [{"type": "function", **tool["function"]} for tool in TOOLS]
    choice = {"type": "allowed_tools", "mode": "auto", "tools": tools[:1]}
    body = {"model": model, "input": "Hi", "tools": tools, "tool_choice": choice, "stream": stream}
    assert (
        "allowed_tools" in gateway.http.post("/v1/responses", json=body).json()["error"]["message"]
    )
