"""Equal conversations share one cache entry, whichever API brings them."""

import itertools
import json

import pytest

from tests.end_to_end.apis.models import CITY, THREE, saying
from tests.fronts.streams import read_message, read_response
from tests.support.answers import Answer, user

MODELS = THREE
APIS = ["chat", "responses", "messages"]
PATHS = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}
ARGUMENTS = {"city": "Paris"}
WEATHER = {"name": "weather", "description": "Looks outside.", "parameters": CITY}


def conversation(api, question):
    """The second turn of a tool loop."""
    function = {"name": "weather", "arguments": json.dumps(ARGUMENTS)}
    if api == "chat":
        call = {"id": "c", "type": "function", "function": function}
        messages = [
            {"role": "system", "content": "Be brief."},
            user(question),
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c", "content": "Sunny"},
        ]
        tools = [{"type": "function", "function": WEATHER}]
        return {"messages": messages, "tools": tools, "max_tokens": 500}
    if api == "responses":
        items = [
            user([{"type": "input_text", "text": question}]),
            {"type": "function_call", "call_id": "c", **function},
            {"type": "function_call_output", "call_id": "c", "output": "Sunny"},
        ]
        rest = {"tools": [{"type": "function", **WEATHER}], "max_output_tokens": 500}
        return {"instructions": "Be brief.", "input": items, "store": False, **rest}
    call = {"type": "tool_use", "id": "c", "name": "weather", "input": ARGUMENTS}
    messages = [
        user([{"type": "text", "text": question, "cache_control": {"type": "ephemeral"}}]),
        {"role": "assistant", "content": [call]},
        user([{"type": "tool_result", "tool_use_id": "c", "content": "Sunny"}]),
    ]
    tools = [{"name": "weather", "description": "Looks outside.", "input_schema": CITY}]
    return {"system": "Be brief.", "messages": messages, "tools": tools, "max_tokens": 500}


def post(gateway, api, model, body, stream=False):
    body = {"model": model, "temperature": 0, "stream": stream, **body}
    return gateway.http.post(PATHS[api], json=body).raise_for_status()


def meaning(api, response, stream):
    """The reasoning, the text, and the call's id and arguments."""
    if api == "chat":
        choice = Answer(response, "chat").only
        [call] = choice.calls
        return choice.reasoning, choice.text, call["id"], json.loads(call["arguments"])
    if api == "responses":
        *prose, call = (read_response(response.content) if stream else response.json())["output"]
        texts = [item["content"][0]["text"] for item in prose]
        return *texts, call["call_id"], json.loads(call["arguments"])
    thought, text, call = (read_message(response.content) if stream else response.json())["content"]
    return thought["thinking"], text["text"], call["id"], call["input"]


@pytest.mark.parametrize("model", THREE)
@pytest.mark.parametrize("first", APIS)
def test_one_answer_serves_every_api(gateway, replicas, model, first, stream):
    question = f"First in {first}, {stream}"
    replicas[model].script(saying("Again.", "Hm.", [("weather", ARGUMENTS)]))
    original = post(gateway, first, model, conversation(first, question), stream)
    reasoning, text, _, arguments = meaning(first, original, stream)
    assert (reasoning, text, arguments) == ("Hm.", "Again.", ARGUMENTS)

    for api, streamed in itertools.product(APIS, (False, True)):
        answer = post(gateway, api, model, conversation(api, question), streamed)
        assert answer.headers["x-gateway-cache"] == "hit", api
        assert meaning(api, answer, streamed)[:2] == (reasoning, text)
        assert meaning(api, answer, streamed)[3] == arguments
    assert len(replicas[model].requests) == 1


def test_the_token_limit_is_the_same_under_each_of_its_names(gateway):
    post(gateway, "responses", "chat", {"input": "Spelling", "max_output_tokens": 50})
    body = {"messages": [user("Spelling")], "max_completion_tokens": 50}
    assert post(gateway, "chat", "chat", body).headers["x-gateway-cache"] == "hit"


@pytest.mark.parametrize(
    ("api", "change"),
    [
        ("responses", {"instructions": "Be long."}),
        ("responses", {"max_output_tokens": 499}),
        ("responses", {"reasoning": {"effort": "low"}}),
        ("responses", {"tool_choice": "none"}),
        ("messages", {"system": "Be long."}),
        ("messages", {"stop_sequences": ["x"]}),
        ("messages", {"thinking": {"type": "disabled"}}),
    ],
)
def test_a_different_request_misses(gateway, api, change):
    body = conversation(api, f"Change {api} {change}")
    post(gateway, api, "chat", body)
    assert post(gateway, api, "chat", body | change).headers["x-gateway-cache"] == "miss"
