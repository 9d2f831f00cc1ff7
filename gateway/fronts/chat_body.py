"""Builds the body that a chat client would have sent, so that equal conversations are equal."""

import contextlib
import json

from pydantic_core import from_json

from gateway.core import attachments
from gateway.core.errors import InvalidRequest
from gateway.core.parameters import DELIVERY, HINTS, ChatFields, Json, Sampling, is_neutral
from gateway.core.requests import FrontOptions, TextRequest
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
_BOOKKEEPING = frozenset(
    {"type", "id", "call_id", "tool_use_id", "status", "caller", "cache_control", "fingerprint"}
)


def unsupported(path: str, why: str) -> InvalidRequest:
    """The refusal of one field of the client's request."""
    return InvalidRequest(f"'{path}' is not supported: {why}.", param=path)


def dump_arguments(arguments: object) -> str:
    """With the spaces that models write, so that a past call reads as it was generated."""
    return json.dumps(arguments, ensure_ascii=False)


def text_part(text: str) -> Json:
    """A chat message's part that is text."""
    return {"type": "text", "text": text}


def image_part(url: str, detail: str | None = None) -> Json:
    """A chat message's part that is an image. The default `detail` is left out."""
    image = {"url": url} if detail in (None, "auto") else {"url": url, "detail": detail}
    return {"type": "image_url", "image_url": image}


def function_tool(
    name: str, description: str | None, parameters: Json | None, strict: bool | None = None
) -> Json:
    """A tool's definition, without the members that the client left out."""
    function: Json = {"name": name}
    if description is not None:
        function["description"] = description
    if parameters is not None:
        function["parameters"] = parameters
    if strict:
        function["strict"] = True
    return {"type": "function", "function": function}


def custom_tool(name: str, description: str | None, grammar: Json | None) -> Json:
    """A tool that takes free text, as a function with one string. The grammar is only described."""
    about = "The tool's whole input, as plain text."
    if grammar:
        about += f" It must follow this {grammar['syntax']} grammar:\n{grammar['definition']}"
    properties = {"input": {"type": "string", "description": about}}
    return function_tool(
        name, description, {"type": "object", "properties": properties, "required": ["input"]}
    )


def custom_input(arguments: str, cut: bool) -> str:
    """A custom tool's input: the one string in the arguments, else whatever the model wrote."""
    with contextlib.suppress(ValueError):
        value = from_json(arguments, allow_partial="trailing-strings" if cut else False)
        if isinstance(value, dict) and len(value) == 1:
            [value] = value.values()
        if isinstance(value, str):
            return value
    return arguments


def allowed_tools(tools: list[Json], names: set[str]) -> tuple[list[Json], tuple[str, ...]]:
    """The tools that an `allowed_tools` choice names, and the names of the others."""
    defined = {tool["function"]["name"] for tool in tools}
    if unknown := names - defined:
        raise InvalidRequest(
            f"'tool_choice' allows '{min(unknown)}', which is not in 'tools'.", param="tool_choice"
        )
    allowed = [tool for tool in tools if tool["function"]["name"] in names]
    return allowed, tuple(sorted(defined - names))


def tool_call(call_id: str | None, name: str, arguments: str) -> Json:
    """One member of a message's `tool_calls`."""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def named_choice(name: str) -> Json:
    """The `tool_choice` that demands one tool."""
    return {"type": "function", "function": {"name": name}}


class ChatBody:
    """Takes a conversation piece by piece. The assistant's pieces gather into one message."""

    def __init__(self) -> None:
        self.messages: list[Json] = []
        self.fields: Json = {"messages": self.messages}
        self.withheld_tools: tuple[str, ...] = ()
        self._dropped: dict[str, None] = {}
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._calls: list[Json] = []
        self._notes: list[tuple[Json, InvalidRequest]] = []
        self._refusal: InvalidRequest | None = None  # For an attachment of the latest message.

    def drop(self, name: str) -> None:
        """Name something in `x-gateway-dropped`."""
        self._dropped[name] = None

    def note(self, kind: str, path: str, why: str) -> Json:
        """The text part that stands in for an attachment. `why` is for a refusal."""
        self.drop(f"{path.partition('[')[0]}.{kind}")
        part = attachments.note(kind)
        self._notes.append((part, unsupported(path, why)))
        return part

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
        own = {id(part) for part in parts} if self._notes else ()
        self._refusal = next((error for part, error in self._notes if id(part) in own), None)
        self._notes.clear()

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
        self._calls.append(tool_call(call_id, name, arguments))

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
        if self._refusal and attachments.plain_question(self.fields):
            raise self._refusal
        stream = bool(body.get("stream"))
        options = FrontOptions(
            names_stop=api == "messages",
            reshapes_history=True,  # Claude Code and Codex give instructions in mid-conversation.
            instructions_per_turn=api == "responses",
            withheld_tools=self.withheld_tools,
        )
        dropped = tuple(self._dropped)
        return TextRequest(
            body["model"], "chat", self.fields, stream, api, dropped, options=options
        )


def details(value: Json) -> Json:
    """What an item or block of an unknown kind has to say to the model, without its bookkeeping."""
    return {
        name: _readable(member)
        for name, member in value.items()
        if name not in _BOOKKEEPING and not name.startswith("encrypted_") and member is not None
    }


def _readable(value: object) -> object:
    if isinstance(value, list):
        return [_readable(member) for member in value]
    if isinstance(value, dict):
        return {k: _readable(v) for k, v in value.items() if not k.startswith("encrypted_")}
    return value


def _content(parts: list[Json]) -> str | list[Json]:
    if len(parts) == 1 and parts[0]["type"] == "text":
        text: str = parts[0]["text"]
        return text
    return parts or ""
