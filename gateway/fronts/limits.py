"""The limits that hold for a text request, whichever front decoded it."""

from gateway.config.schema import Limits
from gateway.core.errors import InvalidRequest
from gateway.core.requests import TextRequest


def check_limits(request: TextRequest, limits: Limits) -> None:
    """Raise `InvalidRequest` if the request has too many of anything."""
    fields = request.fields
    best_of = fields.get("best_of") or 1
    choices = max(request.n, best_of) * request.prompt_count
    if request.kind == "chat":
        check_limit("messages", len(fields["messages"]), limits.messages, "messages")
        if tools := fields.get("tools"):
            check_limit("tools", len(tools), limits.tools, "tools")
    if choices > 1:
        param = "best_of" if best_of > request.n else "n" if request.n > 1 else "prompt"
        check_limit(param, choices, limits.choices, "choices")
        if request.fields.get("echo"):  # Each choice repeats its prompt in the answer.
            check_limit("echo", request.size * request.n, limits.max_prompt, "max_prompt")
    if stop := request.stop:
        check_limit("stop", len(stop), limits.stop_strings, "stop_strings")
        check_limit("stop", max(map(len, stop)), limits.stop_length, "stop_length")


def check_limit(param: str, size: int, limit: int, setting: str) -> None:
    if size > limit:
        raise InvalidRequest(
            f"'{param}' is too large: {size}, and the limit is {limit} (limits.{setting}).",
            param=param,
        )
