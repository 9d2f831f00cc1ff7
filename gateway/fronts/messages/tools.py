"""The tools that the model is shown, which the conversation may add to and take from."""

from gateway.core.errors import InvalidRequest
from gateway.core.parameters import Json
from gateway.fronts.chat_body import ChatBody, function_tool, named_choice

_READ = ("type", "name", "description", "input_schema", "strict", "defer_loading", "cache_control")
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class Toolbox:
    def __init__(self, chat: ChatBody, tools: list[Json]) -> None:
        self._chat = chat
        self._functions: dict[str, Json] = {}
        self._hidden: set[str] = set()
        # Without Anthropic's own search tool, nothing would ever load the tools that it defers.
        can_load = not any((tool.get("type") or "").startswith("tool_search") for tool in tools)
        for tool in tools:
            if self._define(tool) and can_load and tool.get("defer_loading"):
                self._hidden.add(tool["name"])

    def load(self, name: str) -> None:
        self._hidden.discard(name)

    def change(self, block: Json) -> None:
        """Apply a `tool_addition` or a `tool_removal`."""
        tool = block["tool"]
        if tool["type"] == "tool_definition":
            if self._define(tool["definition"]):
                self.load(tool["definition"]["name"])
        elif tool["type"] != "tool_reference":
            self._chat.drop(f"tools.{tool['type']}")
        elif block["type"] == "tool_addition":
            self.load(tool["name"])
        else:
            self._hidden.add(tool["name"])

    def choose(self, choice: Json) -> None:
        mode: str | Json | None = _CHOICES.get(choice.get("type", ""))
        if choice.get("type") == "tool":
            if not choice.get("name"):
                raise InvalidRequest("'tool_choice.name' is required.", param="tool_choice.name")
            self.load(choice["name"])
            mode = named_choice(choice["name"])
        shown = [tool for name, tool in self._functions.items() if name not in self._hidden]
        self._chat.set_tools(
            shown, mode, False if choice.get("disable_parallel_tool_use") else None
        )

    def _define(self, tool: Json) -> bool:
        """Whether the model can call it: Anthropic's own tools come without a schema."""
        if (tool.get("type") or "custom") != "custom":
            self._chat.drop(f"tools.{tool['type']}")
            return False
        self._chat.drop_others("tools", tool, _READ)
        self._functions[tool["name"]] = function_tool(
            tool["name"], tool.get("description"), tool["input_schema"], tool.get("strict")
        )
        return True
