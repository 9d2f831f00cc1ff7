"""The request fields that the gateway knows, under OpenAI's and vLLM's names."""

from typing import Annotated, Any, Literal, NotRequired

from pydantic import Field
from typing_extensions import TypedDict

Json = dict[str, Any]
Prompt = str | list[int]

_Count = Annotated[int, Field(ge=0, lt=2**31)]
_Limit = Annotated[int, Field(ge=-1, lt=2**31)]  # To llama.cpp and its kin, -1 is no limit.
_Positive = Annotated[int, Field(ge=1, lt=2**31)]
_Share = Annotated[float, Field(ge=0, le=1)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]


class _Function(TypedDict):
    name: Annotated[str, Field(min_length=1)]
    description: NotRequired[str | None]
    parameters: NotRequired[Json | None]


class _Tool(TypedDict):
    type: NotRequired[str]
    function: _Function


class _CalledFunction(TypedDict):
    name: str
    arguments: NotRequired[str | Json | None]


class _Call(TypedDict):
    id: NotRequired[str | None]
    function: _CalledFunction


class _Part(TypedDict):
    type: str
    text: NotRequired[str | None]


class _Message(TypedDict):
    role: str
    content: NotRequired[str | list[_Part] | None]
    tool_calls: NotRequired[list[_Call] | None]
    tool_call_id: NotRequired[str | None]
    reasoning: NotRequired[str | None]
    reasoning_content: NotRequired[str | None]


class _Named(TypedDict):
    name: str


class _NamedChoice(TypedDict):
    function: _Named


class _ResponseFormat(TypedDict):
    type: str
    json_schema: NotRequired[Json | None]


class Sampling(TypedDict, total=False):
    """What shapes the generated text, whatever the input."""

    max_tokens: _Limit | None
    max_completion_tokens: _Limit | None
    min_tokens: _Count | None
    temperature: Annotated[float, Field(ge=0)] | None
    top_p: _Share | None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None
    min_p: _Share | None
    presence_penalty: _Penalty | None
    frequency_penalty: _Penalty | None
    repetition_penalty: Annotated[float, Field(gt=0)] | None
    length_penalty: float | None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None
    n: _Positive | None
    best_of: _Positive | None
    use_beam_search: bool | None
    stop: str | list[str] | None
    stop_token_ids: list[_Count] | None
    include_stop_str_in_output: bool | None
    ignore_eos: bool | None
    # llama.cpp also takes pairs, and `false` to ban a token.
    logit_bias: dict[str, float | Literal[False]] | list[list[int | float | str | bool]] | None
    bad_words: list[str] | None
    allowed_token_ids: list[_Count] | None
    prompt_logprobs: int | None
    echo: bool | None
    response_format: _ResponseFormat | None
    structured_outputs: Json | None
    guided_json: Json | str | None
    guided_regex: str | None
    guided_choice: list[str] | None
    guided_grammar: str | None
    add_special_tokens: bool | None
    skip_special_tokens: bool | None
    spaces_between_special_tokens: bool | None
    truncate_prompt_tokens: Annotated[int, Field(ge=-1, lt=2**31)] | None


class Hints(TypedDict, total=False):
    """What leaves the answer as it is, so that a replica may do without it."""

    priority: int | None
    cache_salt: Annotated[str, Field(min_length=1)] | None
    user: str | None
    store: bool | None
    metadata: Json | None
    service_tier: str | None
    safety_identifier: str | None
    prompt_cache_key: str | None
    prediction: Json | None


class Conversation(TypedDict, total=False):
    """What a chat template consumes."""

    messages: Annotated[list[_Message], Field(min_length=1)]
    tools: list[_Tool] | None
    tool_choice: Literal["none", "auto", "required"] | _NamedChoice | None
    parallel_tool_calls: bool | None
    documents: list[Json] | None
    chat_template_kwargs: Json | None
    reasoning_effort: str | None
    add_generation_prompt: bool | None
    continue_final_message: bool | None


class ChatOnly(TypedDict, total=False):
    """What only a server's own chat route can honour."""

    functions: list[Json] | None
    function_call: str | Json | None
    modalities: list[str] | None
    audio: Json | None


class ChatFields(Sampling, Hints, Conversation, ChatOnly, total=False):
    """The known fields of a chat request, with their types."""

    logprobs: bool | None
    top_logprobs: _Count | None


class CompletionFields(Sampling, Hints, total=False):
    """The known fields of a completions request, with their types."""

    prompt: str | list[str] | list[_Count] | list[list[_Count]] | None
    prompt_embeds: str | list[str] | None
    suffix: str | None
    logprobs: _Count | None


HINTS = frozenset(Hints.__annotations__)
# Wishes about how to answer, which clients send to any model. They are dropped, not refused.
PREFERENCES = frozenset({"reasoning_effort", "chat_template_kwargs", "parallel_tool_calls"})
CONVERSATION = frozenset(Conversation.__annotations__)
DELIVERY = frozenset({"model", "stream", "stream_options"})
# The fields by which servers select a LoRA adapter: by its name, or by an id, a path or weights.
ADAPTER_NAME_FIELDS = ("lora_name", "lora_path", "adapter_id")
ADAPTER_FIELDS = frozenset(
    {*ADAPTER_NAME_FIELDS, "lora", "lora_request", "lora_task_id", "lora_weights", "lora_config"}
)
KNOWN = frozenset(ChatFields.__annotations__) | set(CompletionFields.__annotations__) | DELIVERY

_NEUTRAL: Json = {
    "n": 1,
    "best_of": 1,
    "min_tokens": 0,
    "top_p": 1,
    "min_p": 0,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "repetition_penalty": 1,
    "length_penalty": 1,
    "use_beam_search": False,
    "include_stop_str_in_output": False,
    "ignore_eos": False,
    "echo": False,
    "top_logprobs": 0,
    "skip_special_tokens": True,
    "add_special_tokens": True,
    "spaces_between_special_tokens": True,
    "response_format": {"type": "text"},
    "modalities": ["text"],
    "function_call": "none",
    "parallel_tool_calls": True,
    "add_generation_prompt": True,
    "continue_final_message": False,
}


def is_neutral(name: str, value: object) -> bool:
    """Whether a replica that ignores this field still gives the answer that was asked for."""
    if name == "logprobs":
        # Zero asks for the chosen token's own log-probability.
        return value is None or value is False
    if name == "top_k":
        return value in (None, 0, -1)
    return value in (None, "", [], {}) or value == _NEUTRAL.get(name)
