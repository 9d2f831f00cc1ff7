"""OpenAI's chat completions, as clients speak it."""

from dataclasses import replace

from gateway.core.errors import InvalidRequest
from gateway.core.events import (
    Arguments,
    CallStart,
    Event,
    Finish,
    Reasoning,
    Reply,
    Text,
    WholeChoice,
)
from gateway.core.parameters import ChatFields, Json
from gateway.core.requests import TextRequest
from gateway.fronts import Encoder, Front
from gateway.fronts.chat_body import custom_input, tool_call
from gateway.fronts.chat_tools import replace_functions, replace_other_tools, uses_functions
from gateway.fronts.openai import Delivery, OpenAIEncoder, error_body, split_delivery
from gateway.fronts.validation import Shape, refuse_template


class _Body(Delivery, ChatFields):
    pass


_SHAPE = Shape(_Body)


def decode(body: Json) -> tuple[TextRequest, Encoder]:
    """Check a chat body. It stays as it is, unless it has tools that are not plain functions."""
    custom: frozenset[str] = frozenset()
    withheld: tuple[str, ...] = ()
    try:
        _SHAPE.check(body)
    except InvalidRequest as error:
        # Custom tools and `allowed_tools` rightly have no function.
        if not (error.param or "").endswith(".function"):
            raise
        custom, withheld = replace_other_tools(body)
        _SHAPE.check(body)
    if "messages" not in body:
        raise InvalidRequest("'messages' is required.", param="messages")
    refuse_template(body)
    is_legacy = uses_functions(body) and replace_functions(body)
    request, include_usage = split_delivery(body, "chat", "chat")
    if withheld:
        request.options = replace(request.options, withheld_tools=withheld)
    if custom:
        return request, _CustomToolEncoder(request, include_usage, custom)
    return request, (_LegacyEncoder if is_legacy else _Encoder)(request, include_usage)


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
                tool_call(call.id, call.name, call.arguments) for call in choice.calls.values()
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


class _CustomToolEncoder(_Encoder):
    """Writes calls to custom tools as such. An input goes out whole, when its JSON has ended."""

    def __init__(self, request: TextRequest, include_usage: bool, custom: frozenset[str]) -> None:
        super().__init__(request, include_usage)
        self._custom = custom
        self._pieces: dict[int, dict[int, list[str]]] = {}  # By choice, then by custom call.

    def whole_choice(self, choice: WholeChoice, message_extra: Json) -> Json:
        written = super().whole_choice(choice, message_extra)
        cut = choice.finish is not None and choice.finish.reason == "length"
        for call in written["message"].get("tool_calls", ()):
            if call["function"]["name"] in self._custom:
                function = call.pop("function")
                text = custom_input(function["arguments"], cut)
                call |= {"type": "custom", "custom": {"name": function["name"], "input": text}}
        return written

    def feed(self, events: list[Event]) -> bytes:
        passed: list[Event] = []
        for event in events:
            if isinstance(event, CallStart) and event.name in self._custom:
                self._pieces.setdefault(event.choice, {})[event.call] = []
            elif isinstance(event, Arguments) and self._is_custom(event):
                self._pieces[event.choice][event.call].append(event.text)
                continue
            elif isinstance(event, Finish):
                for call, pieces in self._pieces.get(event.choice, {}).items():
                    text = custom_input("".join(pieces), event.reason == "length")
                    passed.append(Arguments(event.choice, call, text))
            passed.append(event)
        return super().feed(passed)

    def chunk_choice(self, index: int, event: Event | None, message_extra: Json) -> Json:
        written = super().chunk_choice(index, event, message_extra)
        if isinstance(event, CallStart | Arguments) and self._is_custom(event):
            [call] = written["delta"]["tool_calls"]
            call["custom"] = custom = call.pop("function")
            custom["input"] = custom.pop("arguments")
            if "type" in call:
                call["type"] = "custom"
        return written

    def _is_custom(self, event: CallStart | Arguments) -> bool:
        return event.call in self._pieces.get(event.choice, ())


class _LegacyEncoder(_Encoder):
    """Writes `function_call`, which holds one call. The model was asked for no more."""

    def whole(self, reply: Reply) -> bytes:
        for choice in reply.choices:
            choice.finish = choice.finish and _legacy_finish(choice.finish)
        return super().whole(reply)

    def whole_choice(self, choice: WholeChoice, message_extra: Json) -> Json:
        written = super().whole_choice(choice, message_extra)
        _as_function_call(written["message"])
        return written

    def feed(self, events: list[Event]) -> bytes:
        first = (e for e in events if not (isinstance(e, CallStart | Arguments) and e.call))
        return super().feed([_legacy_finish(e) if isinstance(e, Finish) else e for e in first])

    def chunk_choice(self, index: int, event: Event | None, message_extra: Json) -> Json:
        written = super().chunk_choice(index, event, message_extra)
        _as_function_call(written["delta"])
        return written


def _legacy_finish(finish: Finish) -> Finish:
    return replace(finish, reason="function_call") if finish.reason == "tool_calls" else finish


def _as_function_call(message: Json) -> None:
    if calls := message.pop("tool_calls", None):
        message["function_call"] = calls[0]["function"]


def _delta(event: Event | None) -> Json:
    match event:
        case Text(_, text):
            return {"content": text}
        case Reasoning(_, text):
            return {"reasoning": text, "reasoning_content": text}
        case Arguments(_, call, text):
            return {"tool_calls": [{"index": call, "function": {"arguments": text}}]}
        case CallStart(_, call, call_id, name):
            return {"tool_calls": [{"index": call, **tool_call(call_id, name, "")}]}
    return {}


FRONT = Front(decode, error_body)
