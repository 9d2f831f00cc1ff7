"""The Messages API through Anthropic's SDK, over every text backend."""

import json

import anthropic
import pydantic
import pytest

from tests.end_to_end.apis.models import CHAT, CITY, EVERY, RAW, THREE, saying, shown
from tests.end_to_end.translation.models import options
from tests.fronts.streams import read_message
from tests.support.answers import user

MODELS = EVERY
WEATHER = {"name": "weather", "input_schema": CITY}
CALLS = [("weather", {"city": "Paris"}), ("weather", {"city": 'Ré "}"'})]
PICTURE = {"type": "base64", "media_type": "image/png", "data": "aGk="}
LOOK = [user([{"type": "text", "text": "?"}, {"type": "image", "source": PICTURE}])]


class Place(pydantic.BaseModel):
    city: str


@pytest.mark.parametrize("model", EVERY)
def test_text(message, replicas, model):
    replicas[model].script(saying("Hi!"))
    answer = message(model, "Greet me", system="Be brief.")

    assert (answer.stop_reason, answer.model, answer.content[0].text) == ("end_turn", model, "Hi!")
    assert answer.usage.input_tokens == len(replicas[model].last.prompts[0])
    assert answer.usage.output_tokens == 3
    seen = shown(replicas[model].last)
    assert seen.index("Be brief.") < seen.index("Greet me")


@pytest.mark.parametrize("model", EVERY)
def test_the_token_limit(message, replicas, model):
    replicas[model].script(saying("abcdef"))
    answer = message(model, max_tokens=3)
    assert (answer.stop_reason, answer.content[0].text) == ("max_tokens", "abc")


@pytest.mark.parametrize("model", EVERY)
def test_a_stop_sequence(message, replicas, model):
    replicas[model].script(saying("one END two"))
    answer = message(model, stop_sequences=["zzz", "END"])

    assert answer.content[0].text == "one "
    # The other servers take the sequence out, and don't say that they met one.
    tells = model in RAW or model == "vllm"
    ending = ("stop_sequence", "END") if tells else ("end_turn", None)
    assert (answer.stop_reason, answer.stop_sequence) == ending


@pytest.mark.parametrize("model", EVERY)
def test_a_tool_loop_with_thinking(message, replicas, model):
    thinking = {"type": "enabled", "budget_tokens": 1024}
    replicas[model].script(saying("Looking.", "Two cities.", CALLS))
    first = message(model, tools=[WEATHER], thinking=thinking)
    thought, text, *calls = first.content
    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": f"{degrees} degrees"}
        for call, degrees in zip(calls, (21, 22), strict=True)
    ]
    history = [user("Hi"), {"role": "assistant", "content": first.content}, user(results)]
    last = message(model, history, tools=[WEATHER], thinking=thinking)

    assert (thought.thinking, text.text) == ("Two cities.", "Looking.")
    assert (first.stop_reason, [(call.name, call.input) for call in calls]) == ("tool_use", CALLS)
    assert calls[0].id != calls[1].id
    assert last.content[0].text == "Hello world"
    seen = shown(replicas[model].last)
    said = ("weather", "Two cities.", "Looking.", "Paris", "21 degrees", "22 degrees")
    assert [text for text in said if text not in seen] == []


@pytest.mark.parametrize("model", EVERY)
def test_events_come_in_order(gateway, replicas, model):
    replicas[model].script(saying("Looking.", "Two cities.", CALLS))
    body = {"model": model, "messages": [user("Hi")], "tools": [WEATHER], "max_tokens": 1000}
    answer = read_message(gateway.http.post("/v1/messages", json=body | {"stream": True}).content)

    kinds = [block["type"] for block in answer["content"]]
    assert kinds == ["thinking", "text", "tool_use", "tool_use"]


@pytest.mark.parametrize("model", ["vllm", "triton-vllm"])
def test_structured_output(message, replicas, model):
    if model in RAW:  # The model may reason, so its first step has no guide.
        replicas[model].script(saying(reasoning="A capital."))
    replicas[model].script(saying('{"city": "Paris"}'))

    assert message(model, output_format=Place).parsed_output == Place(city="Paris")
    assert "city" in json.dumps(options(replicas[model].last))


@pytest.mark.parametrize("model", THREE)
def test_sampling_options_arrive(message, replicas, model):
    wanted = {"temperature": 0.5, "top_p": 0.25, "top_k": 3, "max_tokens": 70}
    message(model, extra_body=wanted)
    assert wanted.items() <= options(replicas[model].last).items()


@pytest.mark.parametrize("model", RAW)
def test_a_last_message_from_the_assistant_is_continued(message, replicas, model):
    answer = message(model, [user("Hi"), {"role": "assistant", "content": "Well,"}])

    assert shown(replicas[model].last).endswith("assistant\nWell,")
    assert answer.content[0].text == "Hello world"


@pytest.mark.parametrize("model", CHAT)
def test_an_image_reaches_a_chat_route(message, replicas, model):
    message(model, LOOK)
    [_, image] = replicas[model].last.json["messages"][0]["content"]
    assert image == {"type": "image_url", "image_url": {"url": "data:image/png;base64,aGk="}}


@pytest.mark.parametrize("model", RAW)
def test_an_image_is_refused_where_the_model_would_not_see_it(message, replicas, model):
    with pytest.raises(anthropic.BadRequestError, match="image"):
        message(model, LOOK)
    assert not replicas[model].requests
