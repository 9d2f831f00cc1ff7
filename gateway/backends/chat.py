"""OpenAI's chat completions, as servers speak it."""

import random
from typing import Literal

import orjson

from gateway.backends.answer_checks import RepeatedStart
from gateway.backends.documents import string
from gateway.backends.openai import OpenAIBackend, OpenAIDecoder
from gateway.backends.screening import is_guided, json_schema
from gateway.core.backend import BackendRequest, EncodedRequest
from gateway.core.capabilities import Capabilities
from gateway.core.errors import BrokenAnswer
from gateway.core.events import Arguments, CallStart, Event, Reasoning, Text
from gateway.core.parameters import Json

_MESSAGE = frozenset({"role", "content", "reasoning", "reasoning_content", "tool_calls"})


class ChatBackend(OpenAIBackend):
    """A replica's chat route, which applies the chat template itself."""

    api = "chat"
    kind: Literal["chat", "completion"] = "chat"

    def __init__(self, capabilities: Capabilities) -> None:
        ignores = capabilities.traits.chat_ignores
        if capabilities.thinks is False:
            ignores |= {"reasoning_effort"}
        super().__init__(capabilities, ignores)
        self.handles = self.handles & {"n", "truncate_prompt_tokens"}

    def screen(self, outgoing: BackendRequest) -> tuple[str, ...]:
        dropped = super().screen(outgoing)
        is_lost = self.capabilities.hides_tools and outgoing.fields.get("tools")
        return (*dropped, "tools") if is_lost else dropped

    def encode(self, outgoing: BackendRequest) -> EncodedRequest:
        body, engine, decoder = self.body(outgoing), self.engine, _Decoder(outgoing, self)
        if self.capabilities.thinks and _thinking_is_off(outgoing.fields):
            body["reasoning_effort"] = "none"
        if engine.ignores_choice_none and body.get("tool_choice") == "none" and not is_guided(body):
            body.pop("tools", None)  # Under a guide it writes no call, and may need to see them.
        if engine.needs_tool_type and any("type" not in tool for tool in body.get("tools") or ()):
            body["tools"] = [{"type": "function", **tool} for tool in body["tools"]]
        if engine.ignores_named_choice and isinstance(body.get("tool_choice"), dict):
            _require_only_the_named_tool(body)
        if engine.schema_as_value and "value" not in (body.get("response_format") or ()):
            _schema_as_value(body)
        last = (body.get("messages") or [{}])[-1] if engine.repeats_prefill else {}
        if last.get("role") == "assistant":
            if not body.get("echo"):
                decoder.expect_repeated(last)
            # Without this, only a whole answer repeats it. Now there is no need to guess.
            body["echo"] = True
        return EncodedRequest(self.post("/chat/completions", body), outgoing.stream, decoder)


def _thinking_is_off(fields: Json) -> bool:
    switches = fields.get("chat_template_kwargs") or {}
    return switches.get("enable_thinking", switches.get("thinking")) is False


def _require_only_the_named_tool(body: Json) -> None:
    name = body["tool_choice"]["function"]["name"]
    tools = [tool for tool in body.get("tools") or () if tool["function"]["name"] == name]
    body.update(tools=tools, tool_choice="required", parallel_tool_calls=False)


def _schema_as_value(body: Json) -> None:
    if is_guided(body):
        schema = json_schema(body["response_format"], "response_format")
        body["response_format"] = {"type": "json", "value": schema or {"type": "object"}}
    else:
        body.pop("response_format", None)


class _Decoder(OpenAIDecoder):
    api = "chat"

    def __init__(self, outgoing: BackendRequest, backend: ChatBackend) -> None:
        super().__init__(outgoing, backend)
        self._calls: dict[int, _Calls] = {}

    def expect_repeated(self, message: Json) -> None:
        """The answer will begin with this message, which the client already has."""
        content = message.get("content") or ""
        if not isinstance(content, str):
            content = "".join(part.get("text") or "" for part in content)
        if content:
            self.add_check(RepeatedStart(Text, content))
        if reasoning := message.get("reasoning_content"):
            self.add_check(RepeatedStart(Reasoning, reasoning))

    def read_end(self, index: int, events: list[Event]) -> None:
        if calls := self._calls.get(index):
            calls.close(events)

    def read_content(self, index: int, choice: Json, events: list[Event]) -> None:
        message = choice.get("delta")
        if message is None:
            message = (choice.get("message") or {}) if self.expects_finish else choice["message"]
        text = message.get("content")
        if len(message) == 1 and type(text) is str:
            if text:
                events.append(Text(index, text))
            return
        if not message.keys() <= _MESSAGE:
            self.read_extra(index, "message", message, _MESSAGE, events)
        if reasoning := message.get("reasoning") or message.get("reasoning_content"):
            events.append(Reasoning(index, string(reasoning)))
        if text:
            events.append(Text(index, string(text)))
        for call in message.get("tool_calls") or ():
            self._fast_path = None  # A part of a call may count without making an event.
            self._calls.setdefault(index, _Calls(index)).read(call, events)


class _Calls:
    """Numbers one choice's calls from 0, though servers omit or reuse `index` and `id`."""

    def __init__(self, choice: int) -> None:
        self._choice = choice
        self._count = 0
        self._open: dict[int | None, tuple[int, str]] = {}  # Their index: our number, and the id.
        self._nameless: dict[int | None, tuple[str | None, str]] = {}  # The id and arguments.

    def read(self, delta: Json, events: list[Event]) -> None:
        index, function = delta.get("index"), delta.get("function") or {}
        early_id, early_arguments = self._nameless.pop(index, (None, ""))
        call_id, name = delta.get("id") or early_id, function.get("name")
        arguments = function.get("arguments")
        if not isinstance(arguments, str):
            arguments = "" if arguments is None else orjson.dumps(arguments).decode()
        arguments = early_arguments + arguments
        known = self._open.get(index)
        if call_id and not (name or known):
            known = next((call for call in self._open.values() if call[1] == call_id), None)
        if name and (not known or (call_id != known[1] and (call_id or index is None))):
            self._adopt_strays(events)
            known = self._count, string(call_id or f"call_{random.getrandbits(96):024x}")
            self._open[index] = known
            self._count += 1
            events.append(CallStart(self._choice, *known, string(name)))
        if not known:
            self._nameless[index] = call_id, arguments
        elif arguments:
            events.append(Arguments(self._choice, known[0], arguments))

    def close(self, events: list[Event]) -> None:
        """The choice has ended, so no name will come for what still lacks one."""
        self._adopt_strays(events)
        if any(arguments for _, arguments in self._nameless.values()):
            raise BrokenAnswer("The replica sent a tool call without a name.")

    def _adopt_strays(self, events: list[Event]) -> None:
        """Some servers count pieces, not calls: one without name or id continues the last call."""
        for index, (call_id, arguments) in list(self._nameless.items()):
            if self._count and not call_id:
                del self._nameless[index]
                events += [Arguments(self._choice, self._count - 1, arguments)] if arguments else []
