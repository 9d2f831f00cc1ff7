"""Namespaced and free-form tools as the plain functions that models know, and the way back."""

import contextlib
import json
from typing import NamedTuple

from pydantic_core import from_json

from gateway.core.errors import InvalidRequest
from gateway.core.parameters import Json
from gateway.fronts.messages.chat_body import ChatBody, function_tool, named_choice, unsupported

_CALLABLE = ("function", "custom")
_TOOL_FIELDS = ("type", "name", "description", "parameters", "strict", "format")


class Origin(NamedTuple):
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    custom: bool = False


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def custom_arguments(text: str) -> str:
    return json.dumps({"input": text}, ensure_ascii=False)


def custom_input(arguments: str, cut: bool) -> str:
    """The one string in the arguments; else whatever the model wrote."""
    with contextlib.suppress(ValueError):
        value = from_json(arguments, allow_partial="trailing-strings" if cut else False)
        if isinstance(value, dict) and len(value) == 1:
            [value] = value.values()
        if isinstance(value, str):
            return value
    return arguments


class Toolbox:
    def __init__(self, chat: ChatBody) -> None:
        self.offered: list[Json] = []  # The client's own definitions, without those dropped.
        self._chat = chat
        self._functions: dict[str, Json] = {}
        self._origins: dict[str, Origin] = {}

    def origin(self, name: str) -> Origin:
        return self._origins.get(name) or Origin(name)

    def add(self, tools: list[Json]) -> None:
        for tool in tools:
            if tool["type"] == "namespace":
                self._add_namespace(tool)
                self.offered.append(tool)
            elif self._add_function(tool):
                self.offered.append(tool)

    def choose(self, choice: str | Json | None, parallel: bool | None) -> None:
        functions = list(self._functions.values())
        if isinstance(choice, dict):
            if choice["type"] in _CALLABLE:
                choice = named_choice(flat_name(choice["name"], choice.get("namespace")))
            elif choice["type"] == "allowed_tools":
                functions = self._allowed(choice["tools"])
                choice = choice.get("mode")
            else:
                raise unsupported("tool_choice", f"the gateway has no '{choice['type']}' tool")
        self._chat.set_tools(functions, choice, parallel)

    def _allowed(self, tools: list[Json]) -> list[Json]:
        names = {flat_name(t["name"], t.get("namespace")) for t in tools if t["type"] in _CALLABLE}
        if unknown := names - self._functions.keys():
            raise InvalidRequest(
                f"'tool_choice' allows '{min(unknown)}', which is not in 'tools'.",
                param="tool_choice",
            )
        return [function for name, function in self._functions.items() if name in names]

    def _add_namespace(self, namespace: Json) -> None:
        # Its description can be pages long, so only the first of its tools carries it.
        about = namespace.get("description")
        for tool in namespace["tools"]:
            if self._add_function(tool, namespace["name"], about):
                about = None

    def _add_function(
        self, tool: Json, namespace: str | None = None, about: str | None = None
    ) -> bool:
        """Whether the model can call it: hosted tools run on OpenAI's servers alone."""
        if tool["type"] not in _CALLABLE:
            self._chat.drop(f"tools.{tool['type']}")
            return False
        self._chat.drop_others("tools", tool, _TOOL_FIELDS)
        origin = Origin(tool["name"], namespace, tool["type"] == "custom")
        name = flat_name(origin.name, namespace)
        if self._origins.setdefault(name, origin) != origin:
            raise InvalidRequest(f"Two tools would both be named '{name}'.", param="tools")
        description = tool.get("description")
        if about:
            description = f"{description or ''}\n\nAbout the {namespace} tools: {about}".lstrip()
        if origin.custom:
            function = function_tool(name, description, _custom_parameters(tool.get("format")))
        else:
            function = function_tool(name, description, tool.get("parameters"), tool.get("strict"))
        self._functions[name] = function
        return True


def _custom_parameters(form: Json | None) -> Json:
    description = "The tool's whole input, as plain text."
    if form and form["type"] == "grammar":
        description += f" It must follow this {form['syntax']} grammar:\n{form['definition']}"
    return {
        "type": "object",
        "properties": {"input": {"type": "string", "description": description}},
        "required": ["input"],
    }
