"""Requests in the form that Claude Code sends."""

import pytest

from tests.end_to_end.apis.models import TEMPLATE, shown, templated
from tests.support.answers import user
from tests.support.replicas import Call, CompletionsOnly, TritonVllm, Vllm

STRICT = (
    "{% for m in messages %}{% if m.role == 'system' and not loop.first %}"
    "{{ raise_exception('System message must be at the beginning.') }}{% endif %}"
    "{% if 'forbidden' in m.content %}{{ raise_exception('A forbidden word.') }}{% endif %}"
    "{% endfor %}"
) + TEMPLATE
MODELS = {
    "strict": templated(TritonVllm, STRICT),
    "pool": templated(lambda: [CompletionsOnly() for _ in range(3)], balance="prefix"),
    "small-raw": templated(TritonVllm, context_length=500),
    "small-chat": templated(lambda: Vllm(context=500)),
}


def system(text):
    return {"role": "system", "content": text}


@pytest.fixture
def send(gateway):
    def send(model, messages, billing="cch=1;"):
        blocks = [
            {"type": "text", "text": f"x-anthropic-billing-header: {billing}"},
            {"type": "text", "text": "You write code.", "cache_control": {"type": "ephemeral"}},
        ]
        body = {
            "model": model,
            "system": blocks,
            "messages": messages,
            "max_tokens": 32000,
            "metadata": {"user_id": "someone"},
            "thinking": {"type": "adaptive"},
            "output_config": {"effort": "high"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        }
        return gateway.http.post("/v1/messages?beta=true", json=body)

    return send


def test_a_late_system_message_stays_in_place_under_a_strict_template(send, replicas):
    first = [user("One"), system("Note A")]
    second = [*first, {"role": "assistant", "content": "Yes"}, user("Two"), system("Note B")]
    assert [send("strict", messages).status_code for messages in (first, second)] == [200, 200]

    earlier, later = map(shown, replicas["strict"].requests)
    assert earlier.index("You write code.") < earlier.index("One") < earlier.index("Note A")
    assert later.startswith(earlier)
    assert later.index("Two") < later.index("Note B")


def test_a_chat_route_gets_late_instructions_inside_the_turn_before(gateway, send, replicas):
    call = {"type": "tool_use", "id": "c", "name": "f", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": "Done"}
    loop = [{"role": "assistant", "content": [call]}, user([result]), system("Note B")]
    send("small-chat", [user("One"), system("Note A"), *loop]).raise_for_status()
    codex = [user("One"), {"role": "developer", "content": "Note A"}, user("Two")]
    gateway.openai.responses.create(model="small-chat", input=codex)
    gateway.openai.chat.completions.create(model="small-chat", messages=[user("One"), system("A")])

    messages, responses, chat = (r.json["messages"] for r in replicas["small-chat"].requests)
    assert [(message["role"], message["content"]) for message in messages] == [
        ("system", "You write code."),
        ("user", "One\n\nNote A"),
        ("assistant", None),
        ("tool", "Done\n\nNote B"),
    ]
    assert responses == [user("One\n\nNote A\n\nTwo")]
    assert chat == [user("One"), system("A")]


def test_a_calls_id_is_never_one_that_the_conversation_has_used(message, replicas):
    replicas["small-chat"].always(Call("f", id="call_0"))
    history, ids = [user("Go")], []
    for _ in range(3):
        [call] = message("small-chat", history).content
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "Done"}
        history += [{"role": "assistant", "content": [call]}, user([result])]
        ids.append(call.id)
    assert (ids[0], len(set(ids))) == ("call_0", 3)


def test_earlier_thinking_reaches_a_chat_route_under_both_names(send, replicas):
    thought = {"type": "thinking", "thinking": "Hm.", "signature": "unsigned"}
    send("small-chat", [user("One"), {"role": "assistant", "content": [thought]}, user("Two")])

    earlier = replicas["small-chat"].last.json["messages"][2]
    assert earlier["reasoning"] == earlier["reasoning_content"] == "Hm."


@pytest.mark.parametrize("model", ["strict", "small-chat"])
def test_a_count_is_what_the_conversation_then_takes(anthropic_sdk, model):
    question = {"model": model, "system": "Be brief.", "messages": [user("One"), system("Note")]}
    counted = anthropic_sdk.beta.messages.count_tokens(**question)
    answer = anthropic_sdk.beta.messages.create(**question, max_tokens=9)
    assert counted.input_tokens == answer.usage.input_tokens


def test_a_templates_refusal_is_the_clients_error(send):
    answer = send("strict", [user("forbidden")])

    assert (answer.status_code, answer.json()["error"]["type"]) == (400, "invalid_request_error")
    assert "A forbidden word." in answer.json()["error"]["message"]


def test_the_billing_line_changes_neither_the_prompt_nor_the_replica(send, pools):
    for number in range(6):
        send("pool", [user("A long task. " * 200)], f"cch={number};").raise_for_status()

    [requests] = [replica.requests for replica in pools["pool"] if replica.requests]
    [prompt] = set(map(shown, requests))
    assert "billing" not in prompt


@pytest.mark.parametrize("model", ["small-raw", "small-chat"])
def test_a_token_limit_beyond_the_context_is_lowered(send, replicas, model):
    send(model, [user("Hi")]).raise_for_status()

    request = replicas[model].last
    limit = getattr(request, "options", request.json)["max_tokens"]
    assert limit == 500 - len(request.prompts[0])


@pytest.mark.parametrize("model", ["small-raw", "small-chat"])
def test_an_overflow_is_told_in_the_words_that_start_a_compaction(send, model):
    answer = send(model, [user("long " * 120)])

    assert answer.status_code == 400
    assert answer.json()["error"]["message"].startswith("prompt is too long")
