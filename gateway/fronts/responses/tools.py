"""Every kind of tool as one of the plain functions that models know, and the way back."""

from typing import NamedTuple

from gateway.core.errors import InvalidRequest
from gateway.core.parameters import Json
from gateway.fronts.chat_body import (
    ChatBody,
    allowed_tools,
    custom_tool,
    function_tool,
    named_choice,
    unsupported,
)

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


class Toolbox:
    """The tools of one request, which its input may add to."""

    def __init__(self, chat: ChatBody) -> None:
        self.offered: list[Json] = []  # The client's own definitions, without those dropped.
        self._chat = chat
        self._functions: dict[str, Json] = {}
        self._origins: dict[str, Origin] = {}
        self._hidden: set[str] = set()

    def origin(self, name: str) -> Origin:
        """The tool that the model knows by this name."""
        return self._origins.get(name) or Origin("function", name)

    def add(self, tools: list[Json]) -> list[str]:
        """Define tools, and return the names that the model will see."""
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

    def update(self, change: Json) -> None:
        """Apply the `tools` of a `configuration_update` item."""
        if "replace" in change:
            self._hidden.update(self._functions)
        for reference in change.get("remove", ()):
            self._hidden.update(self._referred_to(reference))
        for entry in (*change.get("replace", ()), *change.get("add", ())):
            if "definition" in entry:
                self._hidden.difference_update(self.add([entry["definition"]]))
            elif "reference" in entry:
                self._hidden.difference_update(self._referred_to(entry["reference"]))

    def choose(self, choice: str | Json | None, parallel: bool | None) -> None:
        """Give the chat its tools, once all of the input has been read."""
        functions = [tool for name, tool in self._functions.items() if name not in self._hidden]
        if isinstance(choice, dict):
            if choice["type"] in _CALLABLE:
                choice = named_choice(flat_name(choice))
            elif choice["type"] == "allowed_tools":
                callable_tools = (tool for tool in choice["tools"] if tool["type"] in _CALLABLE)
                names = set(map(flat_name, callable_tools))
                functions, self._chat.withheld_tools = allowed_tools(functions, names)
                choice = choice.get("mode")
            else:
                raise unsupported("tool_choice", f"the gateway has no '{choice['type']}' tool")
        self._chat.set_tools(functions, choice, parallel)

    def _referred_to(self, reference: Json) -> list[str]:
        if reference["type"] in _CALLABLE:
            return [flat_name(reference)]
        namespace = reference.get("name") if reference["type"] == "namespace" else ""
        return [name for name, origin in self._origins.items() if origin.namespace == namespace]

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
            form = tool.get("format")
            grammar = form if form and form["type"] == "grammar" else None
            function = custom_tool(name, description, grammar)
        else:
            function = function_tool(name, description, tool.get("parameters"), tool.get("strict"))
        self._functions[name] = function
        return [name]
