"""vLLM's `/tokenize` and `/detokenize`, as clients speak them."""

from typing import Annotated

from pydantic import Field
from typing_extensions import TypedDict

from gateway.core.errors import InvalidRequest
from gateway.core.parameters import Conversation, Json
from gateway.core.tokens import Tokenized
from gateway.fronts.validation import Shape, refuse_template


class _Tokenize(Conversation, total=False):
    prompt: str | None
    add_special_tokens: bool | None
    return_token_strs: bool | None


class _Detokenize(TypedDict):
    tokens: list[Annotated[int, Field(ge=0, lt=2**31)]]


_TOKENIZE, _DETOKENIZE = Shape(_Tokenize), Shape(_Detokenize)


def check_tokenize(body: Json) -> tuple[str, ...]:
    """Validate a `/tokenize` body, and name the fields that have no part in it."""
    _TOKENIZE.check(body)
    refuse_template(body)
    if ("messages" in body) == (body.get("prompt") is not None):
        raise InvalidRequest("Send either 'prompt' or 'messages'.", param="prompt")
    return _others(body, _Tokenize)


def check_detokenize(body: Json) -> tuple[str, ...]:
    """Validate a `/detokenize` body, and name the fields that have no part in it."""
    _DETOKENIZE.check(body)
    return _others(body, _Detokenize)


def _others(body: Json, shape: type) -> tuple[str, ...]:
    return tuple(n for n in body if n not in shape.__annotations__ and body[n] is not None)


def tokenize_answer(tokens: Tokenized, context_length: int | None) -> Json:
    """The body of an answer to `/tokenize`."""
    return {
        "count": len(tokens.ids),
        "max_model_len": context_length,
        "tokens": tokens.ids,
        "token_strs": tokens.strings,
    }
