"""The parts of a Responses request that the gateway reads."""

from typing import Annotated, Literal, NotRequired, Required

from typing_extensions import TypedDict

from gateway.core.parameters import Json
from gateway.fronts.validation import ByType, Count, Name, Shape, Typed


class _Named(TypedDict):
    name: Name
    namespace: NotRequired[str | None]


class _Described(TypedDict):
    name: Name
    description: NotRequired[str | None]


class _Function(_Described, total=False):
    parameters: Json | None
    strict: bool | None


class _Grammar(TypedDict):
    syntax: str
    definition: str


class _Custom(_Described, total=False):
    format: Annotated[Typed, ByType(grammar=_Grammar)] | None


class _Namespace(_Described):
    tools: list[Annotated[Typed, ByType(function=_Function, custom=_Custom)]]


class _Search(TypedDict, total=False):
    description: str | None
    parameters: Json | None


_Tool = Annotated[
    Typed, ByType(function=_Function, custom=_Custom, namespace=_Namespace, tool_search=_Search)
]


_Reference = Annotated[Typed, ByType(function=_Named, custom=_Named, namespace=_Named)]


class _ToolEntry(TypedDict, total=False):
    definition: _Tool
    reference: _Reference


class _ToolUpdate(TypedDict, total=False):
    add: list[_ToolEntry]
    replace: list[_ToolEntry]
    remove: list[_Reference]


class _AllowedTools(TypedDict):
    mode: NotRequired[Literal["auto", "required"]]
    tools: list[_Reference]


_ToolChoice = Annotated[Typed, ByType(function=_Named, custom=_Named, allowed_tools=_AllowedTools)]


class _Text(TypedDict):
    text: str


class _Refusal(TypedDict):
    refusal: str


class _Image(TypedDict, total=False):
    image_url: str | None
    detail: str | None


_Part = Annotated[
    Typed,
    ByType(input_text=_Text, output_text=_Text, text=_Text, refusal=_Refusal, input_image=_Image),
]


class _Message(TypedDict):
    role: Literal["user", "assistant", "system", "developer"]
    content: str | list[_Part]


class _Reasoning(TypedDict, total=False):
    content: list[_Text] | None
    summary: list[_Text] | None


class _FunctionCall(_Named):
    call_id: Name
    arguments: str


class _CustomCall(_Named):
    call_id: Name
    input: str


class _Output(TypedDict):
    call_id: NotRequired[str | None]
    output: str | list[_Part]


class _AdditionalTools(TypedDict):
    tools: list[_Tool]


class _SearchCall(TypedDict):
    call_id: NotRequired[str | None]
    arguments: Json


class _SearchOutput(_AdditionalTools):
    call_id: NotRequired[str | None]


class _AgentMessage(TypedDict, total=False):
    author: str | None
    content: str | list[_Part] | None


class _Format(TypedDict):
    type: Literal["text", "json_object", "json_schema"]
    name: NotRequired[str]
    schema: NotRequired[Json]


class _TextConfig(TypedDict, total=False):
    format: _Format | None


class _ReasoningConfig(TypedDict, total=False):
    effort: str | None


class _Update(TypedDict, total=False):
    reasoning: _ReasoningConfig | None
    text: _TextConfig | None
    tools: _ToolUpdate | None


_Item = Annotated[
    Typed,
    ByType(
        "message",
        message=_Message,
        reasoning=_Reasoning,
        function_call=_FunctionCall,
        custom_tool_call=_CustomCall,
        function_call_output=_Output,
        custom_tool_call_output=_Output,
        tool_search_call=_SearchCall,
        tool_search_output=_SearchOutput,
        additional_tools=_AdditionalTools,
        agent_message=_AgentMessage,
        configuration_update=_Update,
    ),
]


class _Create(TypedDict, total=False):
    model: Required[Name]
    input: str | list[_Item] | None
    instructions: str | None
    tools: list[_Tool] | None
    tool_choice: Literal["none", "auto", "required"] | _ToolChoice | None
    parallel_tool_calls: bool | None
    max_output_tokens: Count | None
    text: _TextConfig | None
    reasoning: _ReasoningConfig | None
    include: list[str] | None
    top_logprobs: Count | None
    metadata: Json | None
    stream: bool | None


class _Storing(TypedDict, total=False):
    previous_response_id: str | None
    store: bool | None


CREATE = Shape(_Create)
STORING = Shape(_Storing)
READ = frozenset(_Create.__annotations__)
