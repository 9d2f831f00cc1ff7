"""The Responses API through OpenAI's SDK, over every text backend."""

import json

import openai
import pydantic
import pytest

from tests.end_to_end.apis.models import CHAT, CITY, EVERY, RAW, THREE, saying, shown
from tests.end_to_end.translation.models import options
from tests.fronts.streams import read_response
from tests.support.answers import user

MODELS = EVERY
CONFIG = {"cache": {"mode": "off"}}
WEATHER = {"type": "function", "name": "weather", "parameters": CITY, "strict": False}
CALLS = [("weather", {"city": "Paris"}), ("weather", {"city": 'Ré "}"'})]
PICTURE = "data:image/png;base64,aGk="
LOOK = [user([{"type": "input_text", "text": "?"}, {"type": "input_image", "image_url": PICTURE}])]


class Place(pydantic.BaseModel):
    city: str


@pytest.mark.parametrize("model", EVERY)
def test_text(respond, replicas, model):
    replicas[model].script(saying("Hi!"))
    response = respond(model, "Greet me", instructions="Be brief.")

    assert (response.status, response.model, response.output_text) == ("completed", model, "Hi!")
    assert response.usage.input_tokens == len(replicas[model].last.prompts[0])
    assert response.usage.total_tokens == response.usage.input_tokens + 3
    seen = shown(replicas[model].last)
    assert seen.index("Be brief.") < seen.index("Greet me")


@pytest.mark.parametrize("model", EVERY)
def test_the_token_limit_leaves_it_incomplete(respond, replicas, model):
    replicas[model].script(saying("abcdef"))
    response = respond(model, max_output_tokens=3)

    assert (response.status, response.output_text) == ("incomplete", "abc")
    assert response.incomplete_details.reason == "max_output_tokens"


@pytest.mark.parametrize("model", EVERY)
def test_a_tool_loop_with_reasoning(respond, replicas, model):
    replicas[model].script(saying("Looking.", "Two cities.", CALLS))
    first = respond(model, tools=[WEATHER])
    thought, _, *calls = first.output
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": f"{degrees} degrees"}
        for call, degrees in zip(calls, (21, 22), strict=True)
    ]
    last = respond(model, [user("Hi"), *first.output, *results], tools=[WEATHER])

    assert (thought.content[0].text, first.output_text) == ("Two cities.", "Looking.")
    assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS
    assert calls[0].call_id != calls[1].call_id
    assert last.output_text == "Hello world"
    seen = shown(replicas[model].last)
    said = ("weather", "Two cities.", "Looking.", "Paris", "21 degrees", "22 degrees")
    assert [text for text in said if text not in seen] == []


@pytest.mark.parametrize("model", EVERY)
def test_events_come_in_order(gateway, replicas, model):
    replicas[model].script(saying("Looking.", "Two cities.", CALLS))
    body = {"model": model, "input": "Hi", "tools": [WEATHER], "stream": True}
    response = read_response(gateway.http.post("/v1/responses", json=body).content)

    kinds = [item["type"] for item in response["output"]]
    assert kinds == ["reasoning", "message", "function_call", "function_call"]


@pytest.mark.parametrize("model", ["vllm", "triton-vllm"])
def test_structured_output(respond, replicas, model):
    if model in RAW:  # The model may reason, so its first step has no guide.
        replicas[model].script(saying(reasoning="A capital."))
    replicas[model].script(saying('{"city": "Paris"}'))

    assert respond(model, text_format=Place).output_parsed == Place(city="Paris")
    assert "city" in json.dumps(options(replicas[model].last))


@pytest.mark.parametrize("model", THREE)
def test_sampling_options_arrive(respond, replicas, model):
    respond(model, temperature=0.5, top_p=0.25, max_output_tokens=70, extra_body={"seed": 3})
    wanted = {"temperature": 0.5, "top_p": 0.25, "max_tokens": 70, "seed": 3}
    assert wanted.items() <= options(replicas[model].last).items()


@pytest.mark.parametrize("model", THREE)
def test_log_probabilities(respond, model):
    [part] = respond(model, top_logprobs=1).output[0].content
    assert [score.token for score in part.logprobs] == ["Hel", "lo", " wor", "ld"]


@pytest.mark.parametrize("model", CHAT)
def test_an_image_reaches_a_chat_route(respond, replicas, model):
    respond(model, LOOK)
    [_, image] = replicas[model].last.json["messages"][0]["content"]
    assert image == {"type": "image_url", "image_url": {"url": PICTURE}}


@pytest.mark.parametrize("model", RAW)
def test_an_image_is_refused_where_the_model_would_not_see_it(respond, replicas, model):
    with pytest.raises(openai.BadRequestError, match="image"):
        respond(model, LOOK)
    assert not replicas[model].requests


def test_an_earlier_response_cannot_be_referred_to(respond, replicas):
    with pytest.raises(openai.BadRequestError, match="send the whole conversation") as refusal:
        respond("chat", previous_response_id="resp_1")
    assert refusal.value.param == "previous_response_id"
    assert not replicas["chat"].requests


@pytest.mark.parametrize("model", THREE)
def test_a_namespaced_call_comes_back_with_both_names(respond, replicas, model):
    read = {"type": "function", "name": "read", "parameters": CITY}
    namespace = {"type": "namespace", "name": "fs", "description": "Files.", "tools": [read]}
    replicas[model].script(saying(calls=[("fs__read", {"city": "a"})]))
    [call] = respond(model, tools=[namespace, {"type": "web_search"}]).output

    assert (call.type, call.namespace, call.name) == ("function_call", "fs", "read")
    assert '"fs__read"' in shown(replicas[model].last)


def test_a_hosted_tool_is_named_as_dropped(openai_sdk):
    create = openai_sdk.responses.with_raw_response.create
    answer = create(model="triton-vllm", input="Hi", tools=[WEATHER, {"type": "web_search"}])
    assert answer.headers["x-gateway-dropped"] == "tools.web_search"


@pytest.mark.parametrize("model", THREE)
def test_a_free_form_tool_and_its_history(respond, replicas, model):
    parts = [{"type": "input_text", "text": text} for text in ("sunny", "windy")]
    history = [
        user("Go"),
        {"type": "custom_tool_call", "call_id": "a", "name": "patch", "input": "old diff"},
        {"type": "custom_tool_call_output", "call_id": "a", "output": "applied"},
        {"type": "function_call", "call_id": "b", "name": "weather", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "b", "output": parts},
    ]
    patch = {"type": "custom", "name": "patch", "description": "Edits files."}
    replicas[model].script(saying(calls=[("patch", {"input": '+ "new"\n'})]))
    [call] = respond(model, history, tools=[patch, WEATHER]).output

    assert (call.type, call.name, call.input) == ("custom_tool_call", "patch", '+ "new"\n')
    said = ("Edits files.", "old diff", "applied", "sunny", "windy")
    assert [text for text in said if text not in shown(replicas[model].last)] == []
