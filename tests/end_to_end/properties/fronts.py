"""One question in each of the five text APIs, and each one's answer without its ids."""

import json
from dataclasses import dataclass

from hypothesis import Phase

from tests.end_to_end.apis.models import CITY, TEMPLATE
from tests.end_to_end.translation.models import EVERY
from tests.fronts.streams import parse, read_message, read_response, without_noise
from tests.support.answers import Answer, question

# Through sockets, shrinking a failure would take minutes.
UNSHRUNK = (Phase.explicit, Phase.generate)
CONVERSING = ["chat", "responses", "messages"]
FRONTS = [*CONVERSING, "completions", "triton"]
MODELS = {
    name: (make, settings | {"tokenizer": {"template": TEMPLATE}})
    for name, (make, settings) in EVERY.items()
}
_TOOLS = {
    "chat": {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    "responses": {"type": "function", "name": "weather", "parameters": CITY},
    "messages": {"name": "weather", "input_schema": CITY},
}
_OWN_NAMES = {
    "responses": {"max_tokens": "max_output_tokens"},
    "messages": {"stop": "stop_sequences"},
}


def request_in(front, model, stream, turns, tools=False, **options):
    """The path and the body. A turn is a role and a text; options go by chat's names."""
    if front not in CONVERSING:
        return question(front, model, stream, "\n".join(text for _, text in turns), **options)
    messages = [part for turn in turns for part in _turn(front, *turn)]
    if tools:
        options["tools"] = [_TOOLS[front]]
    if front == "chat":
        return question(front, model, stream, messages=messages, **options)
    body = {_OWN_NAMES[front].get(name, name): value for name, value in options.items()}
    body["input" if front == "responses" else "messages"] = messages
    return f"/v1/{front}", {"model": model, "stream": stream, **body}


def _turn(front, role, text):
    """The role `thinker` is an assistant with its reasoning."""
    if role != "thinker":
        return [{"role": role, "content": text}]
    said = {"role": "assistant", "content": text}
    if front == "chat":
        return [said | {"reasoning_content": "Hm."}]
    if front == "responses":
        return [{"type": "reasoning", "content": [{"text": "Hm."}]}, said]
    blocks = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": text}]
    return [said | {"content": blocks}]


@dataclass
class Heard:
    reasoning: str
    text: str
    calls: list  # Names and arguments.
    ending: object
    usage: object


def hear(front, response, stream):
    assert response.status_code == 200, response.text
    if front == "responses":
        return _from_response(read_response(response.content) if stream else response.json())
    if front == "messages":
        return _from_message(_streamed(response) if stream else without_noise(response.json()))
    answer = Answer(response, front)
    choice = answer.only
    calls = [(call["name"], call["arguments"]) for call in choice.calls]
    return Heard(choice.reasoning, choice.text, calls, choice.finish_reason, answer.usage)


def _from_response(response):
    def prose(kind):
        return "".join(i["content"][0]["text"] for i in response["output"] if i["type"] == kind)

    calls = [(item["name"], item["arguments"]) for item in response["output"] if "name" in item]
    ending = response["status"], response["incomplete_details"]
    return Heard(prose("reasoning"), prose("message"), calls, ending, response["usage"])


def _streamed(response):
    """A stream carries broken arguments as they were written; a whole message has to wrap them."""
    message, events = read_message(response.content), parse(response.content)
    for index, block in enumerate(message["content"]):
        deltas = (event.get("delta", {}) for event in events if event.get("index") == index)
        written = "".join(delta.get("partial_json", "") for delta in deltas).strip()
        if written and message["stop_reason"] != "max_tokens":
            try:
                json.loads(written)
            except ValueError:
                block["input"] = {"INVALID_JSON": written}
    return message


def _from_message(message):
    def prose(kind):
        return "".join(block[kind] for block in message["content"] if block["type"] == kind)

    calls = [(b["name"], json.dumps(b["input"])) for b in message["content"] if "name" in b]
    ending = message["stop_reason"], message.get("stop_sequence")
    return Heard(prose("thinking"), prose("text"), calls, ending, message["usage"])
