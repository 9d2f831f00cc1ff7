"""The parts of a Messages request that the gateway reads."""

from typing import Annotated, Literal, NotRequired

from typing_extensions import TypedDict

from gateway.core.parameters import Json
from gateway.fronts.validation import ByType, Count, Name, Shape, Typed


class _Text(TypedDict):
    text: str


class _Base64(TypedDict):
    media_type: Name
    data: str


class _Url(TypedDict):
    url: Name


class _Image(TypedDict):
    source: Annotated[Typed, ByType(base64=_Base64, url=_Url)]


class _PlainText(TypedDict):
    data: str


class _TextOrImage(TypedDict):
    type: Literal["text", "image"]


class _Content(TypedDict):
    content: str | list[Annotated[_TextOrImage, ByType(text=_Text, image=_Image)]]


class _Document(TypedDict):
    source: Annotated[Typed, ByType(text=_PlainText, content=_Content)]
    title: NotRequired[str | None]
    context: NotRequired[str | None]


class _SearchResult(_Content):
    title: str
    source: str


class _ToolReference(TypedDict):
    tool_name: str


_PARTS = {
    "text": _Text,
    "image": _Image,
    "document": _Document,
    "search_result": _SearchResult,
    "tool_reference": _ToolReference,
}
_Part = Annotated[Typed, ByType(**_PARTS)]


class _Thinking(TypedDict):
    thinking: str


class _Compaction(TypedDict, total=False):
    content: str | None


class _ToolUse(TypedDict):
    id: Name
    name: Name
    input: Json


class _ToolResult(TypedDict):
    tool_use_id: Name
    content: NotRequired[str | list[_Part] | None]


class _Function(TypedDict):
    name: Name
    description: NotRequired[str | None]
    input_schema: Json
    strict: NotRequired[bool | None]


_Tool = Annotated[Typed, ByType("custom", custom=_Function)]


class _Named(TypedDict):
    name: Name


class _Definition(TypedDict):
    definition: _Tool


class _ToolChange(TypedDict):
    tool: Annotated[Typed, ByType(tool_reference=_Named, tool_definition=_Definition)]


_Block = Annotated[
    Typed,
    ByType(
        **_PARTS,
        thinking=_Thinking,
        compaction=_Compaction,
        tool_use=_ToolUse,
        tool_result=_ToolResult,
        tool_addition=_ToolChange,
        tool_removal=_ToolChange,
    ),
]


class _Message(TypedDict):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Block]


class _ToolChoice(TypedDict):
    type: Literal["auto", "any", "tool", "none"]
    name: NotRequired[str | None]
    disable_parallel_tool_use: NotRequired[bool | None]


class _ThinkingConfig(TypedDict):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]


class _Format(TypedDict):
    type: Literal["json_schema"]
    schema: Json


class _OutputConfig(TypedDict, total=False):
    effort: str | None
    format: _Format | None


class _Count(TypedDict):
    model: Name
    messages: list[_Message]
    system: NotRequired[str | list[_Block] | None]
    tools: NotRequired[list[_Tool] | None]
    tool_choice: NotRequired[_ToolChoice | None]
    thinking: NotRequired[_ThinkingConfig | None]
    output_config: NotRequired[_OutputConfig | None]
    output_format: NotRequired[_Format | None]
    stop_sequences: NotRequired[list[str] | None]
    stream: NotRequired[bool | None]


class _Create(_Count):
    max_tokens: Count


COUNT = Shape(_Count)
CREATE = Shape(_Create)
READ = frozenset(_Count.__annotations__)
