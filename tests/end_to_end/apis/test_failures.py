"""Errors in each API's own shape, the end of a broken stream, and heartbeats."""

import anthropic
import pytest

from tests.end_to_end.apis.models import THREE
from tests.fronts.streams import TERMINAL, parse, read_message, read_response
from tests.support.answers import user
from tests.support.replicas import CUT, Fail, Finish, Gate

MODELS = THREE
CONFIG = {"server": {"heartbeat": "0.1s"}}
BODIES = {
    "responses": {"input": "Hi", "stream": True},
    "messages": {"messages": [user("Hi")], "max_tokens": 100, "stream": True},
}


def events_of(gateway, api, model):
    return parse(gateway.http.post(f"/v1/{api}", json={"model": model, **BODIES[api]}).content)


@pytest.mark.parametrize("model", THREE)
@pytest.mark.parametrize(
    ("ending", "terminal"),
    [
        (Finish("stop"), "response.completed"),
        (Finish("length"), "response.incomplete"),
        (CUT, "response.failed"),
        (Fail(), "response.failed"),
    ],
)
def test_a_response_stream_has_one_terminal_event(gateway, replicas, model, ending, terminal):
    replicas[model].script("par", ending)
    events = events_of(gateway, "responses", model)

    assert [event["type"] for event in events if event["type"] in TERMINAL] == [terminal]
    assert events[-1]["type"] == terminal


@pytest.mark.parametrize("model", THREE)
def test_openais_sdk_learns_of_a_failure_in_mid_stream(openai_sdk, replicas, model):
    gate = Gate()
    replicas[model].script("par", gate, Fail("Out of memory."))
    with openai_sdk.responses.stream(model=model, input="Hi") as events:
        for event in events:
            if event.type == "response.output_text.delta":
                gate.open()

    response = event.response
    assert (response.status, response.error.code) == ("failed", "server_error")
    assert (response.output_text, response.output[0].status) == ("par", "incomplete")
    assert "Out of memory." in response.error.message


@pytest.mark.parametrize("model", THREE)
@pytest.mark.parametrize("ending", [CUT, Fail()])
def test_anthropics_sdk_learns_of_a_failure_in_mid_stream(anthropic_sdk, replicas, model, ending):
    gate = Gate()
    replicas[model].script("par", gate, ending)
    with anthropic_sdk.messages.stream(model=model, messages=[user("Hi")], max_tokens=9) as events:
        assert next(events.text_stream) == "par"
        gate.open()
        with pytest.raises(anthropic.APIStatusError) as failure:
            events.get_final_message()
    assert failure.value.body["error"]["type"] == "api_error"


@pytest.mark.parametrize(
    ("api", "beat"), [("responses", "response.in_progress"), ("messages", "ping")]
)
def test_heartbeats_are_events_of_the_api(gateway, replicas, api, beat):
    gates = [Gate(), Gate()]
    replicas["triton-vllm"].script(gates[0], "Hel", gates[1], "lo")
    received, beats = b"", 0
    body = {"model": "triton-vllm", **BODIES[api]}
    with gateway.http.stream("POST", f"/v1/{api}", json=body) as answer:
        for line in answer.iter_lines():
            received += f"{line}\n".encode()
            beats = 0 if '"Hel"' in line else beats + (line == f"event: {beat}")
            if beats == 3:
                gates[b'"Hel"' in received].open()

    whole = read_response(received)["output"][0] if api == "responses" else read_message(received)
    assert whole["content"][0]["text"] == "Hello"
