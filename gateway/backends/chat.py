"""OpenAI's chat completions, as servers speak it."""

import random
from typing import Literal

import orjson

from gateway.backends.documents import string
from gateway.backends.openai import OpenAIBackend, OpenAIDecoder
from gateway.core.backend import BackendRequest, EncodedRequest
from gateway.core.capabilities import Capabilities
from gateway.core.events import Arguments, CallStart, Event, Reasoning, Text
from gateway.core.parameters import Json

_MESSAGE = frozenset({"role", "content", "reasoning", "reasoning_content", "tool_calls"})


class ChatBackend(OpenAIBackend):
    api = "chat"
    kind: Literal["chat", "completion"] = "chat"

    def __init__(self, capabilities: Capabilities) -> None:
        super().__init__(capabilities)
        self.handles = self.handles & {"n", "truncate_prompt_tokens"}

    def encode(self, job: BackendRequest) -> EncodedRequest:
        return EncodedRequest(
            self.post("/v1/chat/completions", self.body(job)), job.stream, _Decoder(job)
        )


class _Decoder(OpenAIDecoder):
    api = "chat"

    def __init__(self, job: BackendRequest) -> None:
        super().__init__(job)
        self._calls: dict[int, _Calls] = {}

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
        if name and (not known or (call_id != known[1] and (call_id or index is None))):
            known = self._count, string(call_id or f"call_{random.getrandbits(96):024x}")
            self._open[index] = known
            self._count += 1
            events.append(CallStart(self._choice, *known, string(name)))
        if not known:
            self._nameless[index] = call_id, arguments
        elif arguments:
            events.append(Arguments(self._choice, known[0], arguments))
