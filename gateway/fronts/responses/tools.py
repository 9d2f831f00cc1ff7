"""Every kind of tool as one of the plain functions that models know, and the way back."""

import contextlib
from typing import NamedTuple

from pydantic_core import from_json

from gateway.core.errors import InvalidRequest
from gateway.core.parameters import Json
from gateway.fronts.chat_body import ChatBody, function_tool, named_choice, unsupported

SEARCH = "tool_search"
_CALLABLE = ("function", "custom")
_TOOL_FIELDS = ("type", "name", "description", "parameters", "strict", "format", "execution")


class Origin(NamedTuple):
    """A tool as the client knows it."""

    type: str
    name: str
    namespace: str | None = None


def flat_name(tool: Json) -> str:
    """The one name that the model knows a tool by, given a call to it or a mention of it."""
    name: str = tool["name"]
    return f"{tool['namespace'].rstrip('_')}__{name}" if tool.get("namespace") else name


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
        return self._origins.get(name) or Origin("function", name)

    def add(self, tools: list[Json]) -> list[str]:
        """Returns the names that the model will see."""
        names = []
        for tool in tools:
            if tool["type"] == "namespace":
                added = self._add_namespace(tool)
            else:
                added = self._add_function(tool)
            if added:
                self.offered.append(tool)
            names += added
        return names

    def choose(self, choice: str | Json | None, parallel: bool | None) -> None:
        functions = list(self._functions.values())
        if isinstance(choice, dict):
            if choice["type"] in _CALLABLE:
                choice = named_choice(flat_name(choice))
            elif choice["type"] == "allowed_tools":
                functions = self._allowed(choice["tools"])
                choice = choice.get("mode")
            else:
                raise unsupported("tool_choice", f"the gateway has no '{choice['type']}' tool")
        self._chat.set_tools(functions, choice, parallel)

    def _allowed(self, tools: list[Json]) -> list[Json]:
        names = {flat_name(tool) for tool in tools if tool["type"] in _CALLABLE}
        if unknown := names - self._functions.keys():
            raise InvalidRequest(
                f"'tool_choice' allows '{min(unknown)}', which is not in 'tools'.",
                param="tool_choice",
            )
        return [function for name, function in self._functions.items() if name in names]

    def _add_namespace(self, namespace: Json) -> list[str]:
        names: list[str] = []
        for tool in namespace["tools"]:
            # Its description can be pages long, so only the first of its tools carries it.
            about = None if names else namespace.get("description")
            names += self._add_function(tool, namespace["name"], about)
        return names

    def _add_function(
        self, tool: Json, namespace: str | None = None, about: str | None = None
    ) -> list[str]:
        if tool["type"] == SEARCH and tool.get("execution") == "client" and not namespace:
            origin = Origin(SEARCH, SEARCH)
        elif tool["type"] in _CALLABLE:
            origin = Origin(tool["type"], tool["name"], namespace)
        else:
            # Hosted tools run on OpenAI's servers alone.
            self._chat.drop(f"tools.{tool['type']}")
            return []
        self._chat.drop_others("tools", tool, _TOOL_FIELDS)
        name = flat_name(origin._asdict())
        if self._origins.setdefault(name, origin) != origin:
            raise InvalidRequest(f"Two tools would both be named '{name}'.", param="tools")
        description = tool.get("description")
        if about:
            description = f"{description or ''}\n\nAbout the {namespace} tools: {about}".lstrip()
        if origin.type == "custom":
            function = function_tool(name, description, _custom_parameters(tool.get("format")))
        else:
            function = function_tool(name, description, tool.get("parameters"), tool.get("strict"))
        self._functions[name] = function
        return [name]


def _custom_parameters(form: Json | None) -> Json:
    description = "The tool's whole input, as plain text."
    if form and form["type"] == "grammar":
        description += f" It must follow this {form['syntax']} grammar:\n{form['definition']}"
    return {
        "type": "object",
        "properties": {"input": {"type": "string", "description": description}},
        "required": ["input"],
    }
