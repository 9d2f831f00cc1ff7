"""Builds the body that a chat client would have sent, so that equal conversations are equal."""

import json

from gateway.core.errors import InvalidRequest
from gateway.core.parameters import DELIVERY, HINTS, ChatFields, Json, Sampling, is_neutral
from gateway.core.requests import TextRequest
from gateway.fronts.validation import Shape

_CHAT = Shape(ChatFields)
# Only a chat answer has a place for what these ask for.
_CHAT_ONLY = frozenset({"n", "best_of", "echo", "logprobs", "prompt_logprobs"})
_PASSED = (frozenset(Sampling.__annotations__) - _CHAT_ONLY) | {
    "add_generation_prompt",
    "cache_salt",
    "chat_template_kwargs",
    "continue_final_message",
    "documents",
    "priority",
    "reasoning_effort",
}


def unsupported(path: str, why: str) -> InvalidRequest:
    return InvalidRequest(f"'{path}' is not supported: {why}.", param=path)


def dump_arguments(arguments: Json) -> str:
    """With the spaces that models write, so that a past call reads as it was generated."""
    return json.dumps(arguments, ensure_ascii=False)


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: str, detail: str | None = None) -> Json:
    image = {"url": url} if detail in (None, "auto") else {"url": url, "detail": detail}
    return {"type": "image_url", "image_url": image}


def function_tool(
    name: str, description: str | None, parameters: Json | None, strict: bool | None = None
) -> Json:
    function: Json = {"name": name}
    if description is not None:
        function["description"] = description
    if parameters is not None:
        function["parameters"] = parameters
    if strict:
        function["strict"] = True
    return {"type": "function", "function": function}


def named_choice(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


class ChatBody:
    """Takes a conversation piece by piece. The assistant's pieces gather into one message."""

    def __init__(self) -> None:
        self.messages: list[Json] = []
        self.fields: Json = {"messages": self.messages}
        self._dropped: dict[str, None] = {}
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._calls: list[Json] = []

    def drop(self, name: str) -> None:
        self._dropped[name] = None

    def drop_others(self, parent: str, value: Json, known: tuple[str, ...]) -> None:
        for name, member in value.items():
            if name not in known and member is not None:
                self.drop(f"{parent}.{name}")

    def take_options(self, body: Json, handled: frozenset[str], refused: dict[str, str]) -> None:
        """Pass, refuse or drop each top-level field that the front does not handle itself."""
        passed = {}
        for name, value in body.items():
            if value is None or name in handled or name in DELIVERY:
                continue
            if name in _PASSED:
                passed[name] = value
            elif name in refused:
                if value:
                    raise unsupported(name, refused[name])
            elif name in _CHAT_ONLY:
                if not is_neutral(name, value):
                    raise unsupported(name, "only /v1/chat/completions has it")
            elif name not in HINTS:
                self.drop(name)
        _CHAT.check(passed)
        if isinstance(passed.get("stop"), str):
            passed["stop"] = [passed["stop"]]
        self.fields.update(passed)

    def set_tools(
        self, tools: list[Json], choice: str | Json | None, parallel: bool | None
    ) -> None:
        if isinstance(choice, dict):
            name = choice["function"]["name"]
            if all(tool["function"]["name"] != name for tool in tools):
                raise InvalidRequest(
                    f"'tool_choice' names '{name}', which is not a function in 'tools'.",
                    param="tool_choice",
                )
        if not tools:
            if choice == "required":
                raise InvalidRequest(
                    "'tool_choice' demands a call, but 'tools' has no function to call.",
                    param="tool_choice",
                )
            return
        self.fields["tools"] = tools
        if choice is not None:
            self.fields["tool_choice"] = choice
        if parallel is not None:
            self.fields["parallel_tool_calls"] = parallel

    def add_message(self, role: str, parts: list[Json]) -> None:
        self.end_turn()
        self.messages.append({"role": role, "content": _content(parts)})

    def add_instructions(self, parts: list[Json]) -> None:
        """Join a system message that comes just before: many templates take only one."""
        self.end_turn()
        last = self.messages[-1] if self.messages else {}
        if last.get("role") != "system":
            self.add_message("system", parts)
        elif isinstance(last["content"], str):
            last["content"] = _content([text_part(last["content"]), *parts])
        else:
            last["content"] += parts

    def add_result(self, call_id: str, parts: list[Json]) -> None:
        self.end_turn()
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": _content(parts)})

    def add_text(self, text: str) -> None:
        self._text.append(text)

    def add_reasoning(self, text: str) -> None:
        if text:
            self._reasoning.append(text)

    def add_call(self, call_id: str, name: str, arguments: str) -> None:
        function = {"name": name, "arguments": arguments}
        self._calls.append({"id": call_id, "type": "function", "function": function})

    def split_turn(self) -> None:
        """Begin another assistant message, unless that would part calls from their results."""
        if self._text and not self._calls:
            self.end_turn()

    def end_turn(self) -> None:
        if not (self._text or self._reasoning or self._calls):
            return
        text = "".join(self._text)
        message: Json = {"role": "assistant", "content": (text or None) if self._calls else text}
        if self._reasoning:
            message["reasoning_content"] = "".join(self._reasoning)
        if self._calls:
            message["tool_calls"] = self._calls
        self.messages.append(message)
        self._text, self._reasoning, self._calls = [], [], []

    def request(self, body: Json, api: str, source: str) -> TextRequest:
        """`source` is the client's name for the conversation."""
        self.end_turn()
        if not self.messages:
            raise InvalidRequest(f"'{source}' must hold at least one message.", param=source)
        stream = bool(body.get("stream"))
        return TextRequest(body["model"], "chat", self.fields, stream, api, tuple(self._dropped))


def _content(parts: list[Json]) -> str | list[Json]:
    if len(parts) == 1 and parts[0]["type"] == "text":
        text: str = parts[0]["text"]
        return text
    return parts or ""
