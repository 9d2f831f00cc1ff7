"""Tool calls and reasoning, read from raw text or relayed from a chat route."""

import json
from pathlib import Path

import pytest

from tests.end_to_end.translation.models import prompt, served_by
from tests.support.answers import ask, user
from tests.support.replicas import (
    Call,
    ChatOnly,
    CompletionsOnly,
    LlamaCpp,
    Think,
    TritonEnsemble,
    TritonLlmApi,
    TritonVllm,
    Vllm,
)

HERMES = (Path(__file__).parents[2] / "real" / "hermes.jinja").read_text()
ITEMS = HERMES.replace(
    "{{- call.function.arguments | tojson }}",
    '{{- "{" }}{% for k, v in call.function.arguments | items %}'
    '{{ ", " if not loop.first }}"{{ k }}": {{ v | tojson }}{% endfor %}{{ "}" }}',
)
THINKING = HERMES.replace(
    '{{- "<|im_start|>assistant\\n" }}',
    '{{- "<|im_start|>assistant\\n" }}{% if open %}{{ "<think>\\n" }}{% endif %}',
).replace('{{- message.content or "" }}', '{{- (message.content or "").split("</think>")[-1] }}')
RAW = {
    "triton-vllm": served_by(TritonVllm, tokenizer={"template": HERMES}),
    "ensemble": served_by(TritonEnsemble, tokenizer={"template": HERMES}),
    "llmapi": served_by(TritonLlmApi, tokenizer={"template": HERMES}),
    "vllm": served_by(Vllm, api="completions", tokenizer={"template": HERMES}),
    "llama": served_by(LlamaCpp, api="completions", tokenizer={"template": HERMES}),
}
MODELS = RAW | {
    "items": served_by(CompletionsOnly, tokenizer={"template": ITEMS}),
    "thinking": served_by(TritonVllm, tokenizer={"template": THINKING}),
    "chat": served_by(ChatOnly),
    "vllm-chat": served_by(Vllm),
}
PARAMETERS = {"type": "object", "properties": {"s": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": n, "parameters": PARAMETERS}} for n in "fg"]


def written(name, text):
    return f'<tool_call>{{"name":"{name}","arguments":{{"s":"{text}"}}}}</tool_call>'


def calls(answer):
    return [(call["name"], json.loads(call["arguments"])) for call in answer.only.calls]


@pytest.mark.parametrize("stop", [None, ["zzz"]])
def test_a_call_is_the_same_wherever_it_is_cut(gateway, replicas, stop, stream):
    text = written("f", "}")
    for cut in range(1, len(text)):
        replicas["triton-vllm"].script(text[:cut], text[cut:])
        answer = ask(gateway, "chat", "triton-vllm", stream, tools=TOOLS, stop=stop)
        assert (calls(answer), answer.outcome) == ([("f", {"s": "}"})], ("", "tool_calls")), cut


@pytest.mark.parametrize("model", RAW)
def test_two_calls_come_as_a_strict_client_wants_them(gateway, replicas, model, stream):
    replicas[model].script(*f"Sure.\n{written('f', 'é')}\n{written('g', '2')}")
    answer = ask(gateway, "chat", model, stream, tools=TOOLS)

    assert calls(answer) == [("f", {"s": "é"}), ("g", {"s": "2"})]
    assert answer.outcome == ("Sure.", "tool_calls")
    assert "tools" not in replicas[model].last.json


@pytest.mark.parametrize("model", RAW)
def test_the_sdk_runs_a_tool_loop(gateway, replicas, model):
    replicas[model].script(*written("f", "Paris"))
    chat, messages = gateway.openai.chat.completions, [user("Weather?")]
    with chat.stream(model=model, messages=messages, tools=TOOLS) as events:
        message = events.get_final_completion().choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Sunny"}
    final = chat.create(model=model, messages=[*messages, message, result], tools=TOOLS)

    assert final.choices[0].message.content == "Hello world"
    assert '{"name": "f", "arguments": {"s": "Paris"}}' in prompt(replicas[model].last)
    assert "<tool_response>\nSunny" in prompt(replicas[model].last)


def history(arguments):
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return [
        user("Go"),
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "done"},
    ]


@pytest.mark.parametrize("model", ["triton-vllm", "items"])
def test_earlier_arguments_reach_the_template_as_an_object(gateway, replicas, model):
    ask(gateway, "chat", model, messages=history('{"z":1,"a":"é<"}'), tools=TOOLS)

    assert '"arguments": {"z": 1, "a": "é<"}' in prompt(replicas[model].last)
    assert "None" not in prompt(replicas[model].last)


@pytest.mark.parametrize("model", ["triton-vllm", "items"])
@pytest.mark.parametrize("arguments", ['{"z":', "", "[1]", "null", None])
def test_malformed_arguments_are_no_failure_of_ours(gateway, model, arguments):
    assert ask(gateway, "chat", model, messages=history(arguments), tools=TOOLS).status in (
        200,
        400,
    )


def test_without_tools_a_call_is_only_text(gateway, replicas):
    replicas["triton-vllm"].script(written("f", "x"))
    assert ask(gateway, "chat", "triton-vllm").outcome == (written("f", "x"), "stop")


@pytest.mark.parametrize(
    ("is_open", "pieces", "reasoning"),
    [
        (True, ["hm</th", "ink>4"], "hm"),
        (False, ["<thi", "nk>hm</think>4"], "hm"),
        (False, ["4"], ""),
    ],
)
def test_reasoning_begins_where_the_prompt_left_off(
    gateway, replicas, is_open, pieces, reasoning, stream
):
    replicas["thinking"].script(*pieces)
    choice = ask(gateway, "chat", "thinking", stream, chat_template_kwargs={"open": is_open}).only
    assert (choice.reasoning, choice.text) == (reasoning, "4")


@pytest.mark.parametrize("model", ["chat", "vllm-chat"])
def test_a_chat_routes_own_calls_and_reasoning_are_relayed(gateway, replicas, model, stream):
    replicas[model].script(Think("hm"), "So", Call("f", '{"s":"1"}', "a"), Call("g", "{}", "b"))
    answer = ask(gateway, "chat", model, stream, tools=TOOLS)

    assert (answer.only.reasoning, answer.outcome) == ("hm", ("So", "tool_calls"))
    assert calls(answer) == [("f", {"s": "1"}), ("g", {})]
    assert [call["id"] for call in answer.only.calls] == ["a", "b"]
    assert replicas[model].last.json["tools"] == TOOLS


@pytest.mark.parametrize("front", ["completions", "triton"])
def test_a_chat_routes_reasoning_stays_out_of_a_completions_text(gateway, replicas, front, stream):
    replicas["chat"].script(Think("hm"), "4")
    choice = ask(gateway, front, "chat", stream).only
    assert (choice.reasoning, choice.text) == ("hm", "4")
