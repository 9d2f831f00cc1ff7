"""What needs the replica's side too: attachments, thinking and stop strings of an agent's turn."""

import pytest

from tests.end_to_end.apis.models import CITY, EVERY, RAW, TEMPLATE, shown, templated
from tests.end_to_end.translation.models import options, served_by
from tests.support.answers import ask, user
from tests.support.process import wait_for
from tests.support.replicas import HANG, Fail, Vllm

LEVELS = (
    "{% if reasoning_effort is defined and reasoning_effort not in ['low', 'xhigh'] %}"
    "{{ raise_exception('No such effort.') }}{% endif %}"
)
MODELS = EVERY | {
    "switch": templated(Vllm, TEMPLATE + "{{ 'OFF' if thinking is false }}", api="completions"),
    "levels": templated(Vllm, LEVELS + TEMPLATE),
    "mixed": served_by(
        lambda: [Vllm(has_template=False), Vllm()], tokenizer={"template": TEMPLATE}
    ),
}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,aGk="}}
CALL = {"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}}
AFTER_A_SCREENSHOT = [
    user("Look."),
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c", "content": [{"type": "text", "text": "Saved."}, IMAGE]},
]
NOTE = "[Image left out: this model cannot read it.]"


def chat(gateway, model, messages, **fields):
    body = {"model": model, "messages": messages, **fields}
    return gateway.http.post("/v1/chat/completions", json=body)


@pytest.mark.parametrize("model", RAW)
def test_an_image_in_the_history_gets_a_note_and_a_question_about_one_is_refused(
    gateway, replicas, model, stream
):
    answer = chat(gateway, model, AFTER_A_SCREENSHOT, stream=stream).raise_for_status()
    assert answer.headers["x-gateway-dropped"] == "messages.image_url"
    assert f"Saved.\n{NOTE}" in shown(replicas[model].last)
    assert chat(gateway, model, [user([IMAGE])], stream=stream).status_code == 400


@pytest.mark.parametrize(
    ("model", "refusal"),
    [
        ("vllm", Fail("/models/m is not a multimodal model", 400)),
        ("llama", Fail("image input is not supported - hint: provide the mmproj", 500)),
    ],
)
def test_a_chat_route_gets_the_note_once_it_has_refused_the_image(
    gateway, replicas, model, refusal, stream
):
    replicas[model].script(refusal)
    answer = chat(gateway, model, AFTER_A_SCREENSHOT, stream=stream).raise_for_status()
    assert answer.headers["x-gateway-dropped"] == "messages.image_url"
    assert [NOTE in shown(request) for request in replicas[model].requests] == [False, True]


def test_a_history_that_a_replicas_template_refuses_is_sent_again_in_a_plainer_order(
    gateway, replicas, stream
):
    def strict(request):
        messages = request.json["messages"]
        roles = "".join(message["role"][0] for message in messages)
        if any(len(message.get("tool_calls", ())) > 1 for message in messages):
            return [Fail("This model only supports single tool-calls at once!", 400)]
        return [Fail("Unexpected role 'user' after role 'tool'", 400) if "tu" in roles else "Fine."]

    replica = replicas["vllm"]
    replica.always(strict)
    calls = {"role": "assistant", "tool_calls": [CALL, CALL | {"id": "d"}]}
    results = [{"role": "tool", "tool_call_id": each, "content": each} for each in "cd"]
    chat(gateway, "vllm", [calls, *results, user("And?")], stream=stream).raise_for_status()
    contents = [message.get("content") for message in replica.last.json["messages"]]
    assert contents == ["Continue.", None, "c", "", "d\n\nAnd?"]

    replica.requests.clear()
    replica.always(Fail("Conversation roles must alternate", 400))
    assert "must alternate" in chat(gateway, "vllm", [user("Hi")], stream=stream).text
    assert len(replica.requests) == 1


def test_a_replica_that_takes_the_image_is_preferred(gateway):
    for _ in range(4):
        answer = chat(gateway, "mixed", AFTER_A_SCREENSHOT).raise_for_status()
        assert "x-gateway-dropped" not in answer.headers


@pytest.mark.parametrize("model", RAW)
def test_a_stop_string_ends_the_answer_and_not_the_reasoning(gateway, replicas, model, stream):
    replicas[model].script(*"<think>Q: easy.</think>\n\nFour.\n\nQ: next")
    choice = ask(gateway, "chat", model, stream, stop=["Q:", "\n\n"], max_tokens=99).only
    assert (choice.reasoning, choice.text) == ("Q: easy.", "Four.")


def test_the_replica_stops_with_the_answer(gateway, replicas, message):
    replica = replicas["completions"]
    replica.script(*"<think>END</think>Four.END and on", HANG)
    answer = message("completions", stop_sequences=["END"])
    assert (answer.stop_reason, answer.stop_sequence) == ("stop_sequence", "END")
    wait_for(lambda: replica.last.disconnected)


def test_a_stop_string_in_reasoning_loses_no_strict_call(gateway, replicas, stream):
    written = '<tool_call>\n{"name": "go", "arguments": {"city": "Oslo"}}\n</tool_call>'
    replicas["switch"].script(*f"<think>END</think>{written}")
    tools = [{"type": "function", "function": {"name": "go", "parameters": CITY, "strict": True}}]
    choice = ask(gateway, "chat", "switch", stream, stop="END", tools=tools, max_tokens=200).only
    assert (choice.reasoning, [call["name"] for call in choice.calls]) == ("END", ["go"])


def test_a_switch_of_another_api_reaches_the_template_and_not_the_replica(gateway, replicas):
    answer = chat(gateway, "switch", [user("Hi")], enable_thinking=False, stop="END")
    sent = options(replicas["switch"].last)
    assert sent["prompt"].endswith("OFF")
    assert "END" in sent["stop"]
    assert "enable_thinking" not in sent
    assert "x-gateway-dropped" not in answer.headers


def test_a_switch_that_the_template_lacks_is_named(gateway):
    answer = chat(gateway, "triton-vllm", [user("Hi")], reasoning_effort="none")
    assert answer.headers["x-gateway-dropped"] == "reasoning_effort"


def test_a_chat_route_gets_an_effort_that_the_models_template_takes(replicas, message):
    message("levels", output_config={"effort": "high"})
    assert replicas["levels"].last.json["reasoning_effort"] == "xhigh"
