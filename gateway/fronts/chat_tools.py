"""Chat's other kinds of tool, as the plain functions that models and servers know.

They are `custom` tools, `allowed_tools`, and the `functions` that came before tools.
"""

from typing import Annotated, Literal, NotRequired

from typing_extensions import TypedDict

from gateway.core.errors import InvalidRequest
from gateway.core.parameters import Json
from gateway.fronts.chat_body import (
    allowed_tools,
    custom_tool,
    dump_arguments,
    named_choice,
    tool_call,
)
from gateway.fronts.validation import ByType, Name, Shape, Typed


class _Named(TypedDict):
    name: Name


class _Grammar(TypedDict):
    syntax: str
    definition: str


class _GrammarFormat(TypedDict):
    grammar: _Grammar


class _Definition(_Named, total=False):
    description: str | None
    parameters: Json | None
    format: Annotated[Typed, ByType(grammar=_GrammarFormat)] | None


class _Function(TypedDict):
    function: _Named


class _Custom(TypedDict):
    custom: _Definition


class _Input(_Named):
    input: str


class _CustomCall(TypedDict):
    custom: _Input


_Tool = Annotated[_Function, ByType(custom=_Custom)]


class _Allowed(TypedDict):
    mode: Literal["auto", "required"]
    tools: list[_Tool]


class _AllowedChoice(TypedDict):
    allowed_tools: _Allowed


class _LegacyCall(_Named):
    arguments: NotRequired[str | Json | None]


class _Message(TypedDict, total=False):
    tool_calls: list[Annotated[Json, ByType(custom=_CustomCall)]] | None
    function_call: _LegacyCall | None


class _Body(TypedDict, total=False):
    messages: list[_Message]
    tools: list[_Tool] | None
    tool_choice: (
        str | Annotated[_Function, ByType(custom=_Custom, allowed_tools=_AllowedChoice)] | None
    )
    functions: list[_Definition] | None
    function_call: Literal["none", "auto"] | _Named | None


_SHAPE = Shape(_Body)


def replace_other_tools(body: Json) -> tuple[frozenset[str], tuple[str, ...]]:
    """Change `body` to use only function tools.

    Returns the names of those that were custom, and of those that `allowed_tools` left out.
    """
    withheld: tuple[str, ...] = ()
    _SHAPE.check(body)
    tools = body.get("tools") or []
    custom = frozenset(_name(tool) for tool in tools if tool.get("type") == "custom")
    if custom:
        if both := custom & {_name(tool) for tool in tools if tool.get("type") != "custom"}:
            raise InvalidRequest(f"Two tools are named '{min(both)}'.", param="tools")
        body["tools"] = tools = [_function_tool(tool) for tool in tools]
    choice = body.get("tool_choice")
    kind = choice.get("type") if isinstance(choice, dict) else None
    if choice and kind == "custom":
        body["tool_choice"] = named_choice(_name(choice))
    elif choice and kind == "allowed_tools":
        allowed = choice["allowed_tools"]
        body["tools"], withheld = allowed_tools(tools, set(map(_name, allowed["tools"])))
        body["tool_choice"] = allowed["mode"]
        if not body["tools"] and allowed["mode"] == "auto":
            del body["tools"], body["tool_choice"]
    for message in body.get("messages", ()):
        if message.get("tool_calls"):
            message["tool_calls"] = [_function_call(call) for call in message["tool_calls"]]
    return custom, withheld


def uses_functions(body: Json) -> bool:
    """Whether a valid chat body is in the form that came before tools."""
    for message in body["messages"]:
        if message.get("function_call"):
            return True
    return bool(body.get("functions"))


def replace_functions(body: Json) -> bool:
    """Change `body` to use tools. Returns whether the answer must be in the old form too."""
    _SHAPE.check(body)
    call_id = None
    for index, message in enumerate(body["messages"]):
        if call := message.pop("function_call", None):
            call_id = f"call{index:05}"
            made = {"id": call_id, "type": "function", "function": call}
            message["tool_calls"] = [*(message.get("tool_calls") or ()), made]
        elif message["role"] == "function":
            message |= {"role": "tool", "tool_call_id": call_id}
    functions, choice = body.pop("functions", None), body.pop("function_call", None)
    if not functions:
        return False
    if body.get("tools"):
        raise InvalidRequest("Send 'tools' or 'functions', not both.", param="functions")
    body["tools"] = [{"type": "function", "function": function} for function in functions]
    body["parallel_tool_calls"] = False
    if choice:
        body["tool_choice"] = choice if isinstance(choice, str) else named_choice(choice["name"])
    return True


def _name(tool: Json) -> str:
    name: str = tool["custom" if tool.get("type") == "custom" else "function"]["name"]
    return name


def _function_tool(tool: Json) -> Json:
    if tool.get("type") != "custom":
        return tool
    custom = tool["custom"]
    form = custom.get("format")
    grammar = form["grammar"] if form and form["type"] == "grammar" else None
    return custom_tool(custom["name"], custom.get("description"), grammar)


def _function_call(call: Json) -> Json:
    if call.get("type") != "custom":
        return call
    arguments = dump_arguments({"input": call["custom"]["input"]})
    return tool_call(call.get("id"), _name(call), arguments)
