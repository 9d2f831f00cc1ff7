"""Applies a model's `defaults`, `system_prompt` and `drop_params` to a request."""

from gateway.config.models import ModelConfig
from gateway.core.parameters import KNOWN, ChatFields, CompletionFields, Json
from gateway.core.requests import TextRequest

_OTHER_KINDS_FIELDS = {
    "chat": KNOWN - ChatFields.__annotations__.keys(),
    "completion": KNOWN - CompletionFields.__annotations__.keys(),
}
_TOKEN_LIMITS = ("max_tokens", "max_completion_tokens")
_TOOL_OPTIONS = ("tool_choice", "parallel_tool_calls")


def apply_settings(request: TextRequest, config: ModelConfig) -> TextRequest:
    """The request itself is left as it is, for a fallback model with other settings."""
    if not (config.defaults or config.drop_params or config.system_prompt):
        return request
    given = request.fields
    fields = {name: value for name, value in given.items() if name not in config.drop_params}
    settled = request.with_fields(fields)
    settled.dropped += tuple(name for name in config.drop_params if given.get(name) is not None)
    for name, value in config.defaults.items():
        if fields.get(name) is None and _suits(name, value, settled):
            fields[name] = value
    if config.system_prompt and request.kind == "chat" and not _has_instructions(request.messages):
        fields["messages"] = [
            {"role": "system", "content": config.system_prompt},
            *request.messages,
        ]
    return settled


def _suits(name: str, value: object, request: TextRequest) -> bool:
    if name in _TOKEN_LIMITS:
        return request.max_tokens is None
    if name in _TOOL_OPTIONS:
        return bool(request.tools)
    if name == "n":  # The other APIs write only as many answers as the client asked for.
        return request.api in ("chat", "completions")
    if name == "logprobs":  # A switch in chat, and a count in completions.
        return isinstance(value, bool) == (request.kind == "chat")
    return name not in _OTHER_KINDS_FIELDS[request.kind]


def _has_instructions(messages: list[Json]) -> bool:
    return any(message["role"] in ("system", "developer") for message in messages)
