"""OpenAI's chat completions, as clients speak it."""

import re
from typing import Any

from gateway.core.errors import InvalidRequest, Unsupported
from gateway.core.events import Arguments, CallStart, Event, Reasoning, Text
from gateway.core.parameters import ChatFields, Json
from gateway.core.reply import WholeChoice
from gateway.core.requests import TextRequest
from gateway.fronts.base import Encoder, Front
from gateway.fronts.openai import Delivery, OpenAIEncoder, error_body, split_delivery
from gateway.fronts.validation import Shape, refuse_template


class _Body(Delivery, ChatFields):
    pass


_SHAPE = Shape(_Body)


def decode(body: Json) -> tuple[TextRequest, Encoder]:
    try:
        _SHAPE.check(body)
    except InvalidRequest as error:
        raise _other_kind_of_tool(body, error.param or "") or error from None
    if "messages" not in body:
        raise InvalidRequest("'messages' is required.", param="messages")
    refuse_template(body)
    request, include_usage = split_delivery(body, "chat", "chat")
    return request, _Encoder(request, include_usage)


def _other_kind_of_tool(body: Json, param: str) -> InvalidRequest | None:
    """OpenAI has `custom` tools and `allowed_tools`, which rightly have no function."""
    if not param.endswith(".function"):
        return None
    path = param.removesuffix(".function")
    tool: Any = body
    for step in re.findall(r"\w+", path):
        tool = tool[int(step) if step.isdigit() else step]
    if tool.get("type") not in ("custom", "allowed_tools"):
        return None
    return Unsupported(
        f"'{path}' has the type '{tool['type']}', which is not supported here. "
        "Use 'function', or /v1/responses.",
        param=path,
    )


class _Encoder(OpenAIEncoder):
    api = "chat"
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    text_choices = (
        b'[{"index":%d,"delta":{"content":%b},"logprobs":null,"finish_reason":null}]}\n\n'
    )

    _begun: frozenset[int] = frozenset()

    def whole_choice(self, choice: WholeChoice, message_extra: Json) -> Json:
        message: Json = {"role": "assistant", "content": choice.text, **message_extra}
        if choice.reasoning_pieces:
            message["reasoning"] = message["reasoning_content"] = choice.reasoning
        if choice.calls:
            message["tool_calls"] = [
                _call(call.id, call.name, call.arguments) for call in choice.calls.values()
            ]
        if not message["content"] and (choice.calls or choice.reasoning_pieces):
            message["content"] = None
        return {"message": message}

    def chunk_choice(self, index: int, event: Event | None, message_extra: Json) -> Json:
        delta = _delta(event) | message_extra
        if index not in self._begun:
            # The role rides with the first token: alone, it would falsify the time to that token.
            self._begun |= {index}
            delta = {"role": "assistant", **delta}
        return {"delta": delta}

    def logprobs(self, index: int, tokens: list[Json]) -> Json:
        return {"content": tokens}


def _call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _delta(event: Event | None) -> Json:
    match event:
        case Text(_, text):
            return {"content": text}
        case Reasoning(_, text):
            return {"reasoning": text, "reasoning_content": text}
        case Arguments(_, call, text):
            return {"tool_calls": [{"index": call, "function": {"arguments": text}}]}
        case CallStart(_, call, call_id, name):
            return {"tool_calls": [{"index": call, **_call(call_id, name, "")}]}
    return {}


FRONT = Front(decode, error_body)
