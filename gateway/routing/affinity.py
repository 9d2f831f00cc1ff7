"""What marks requests as turns of one conversation: the part before the first answer."""

from collections.abc import Iterator
from hashlib import blake2b
from itertools import islice

from gateway.core.parameters import Json, Prompt
from gateway.core.requests import TextRequest
from gateway.routing.prefixes import substance

# How prompts that a client has rendered itself usually open the model's turn.
_ANSWER_MARKERS = (
    ">assistant",
    "<|assistant|>",
    "<｜Assistant｜>",
    "<start_of_turn>model",
    "[/INST]",
    "\nAssistant:",
    "ASSISTANT:",
    "### Response:",
)
_MARKER_RANGE = 32_768
# What stands for a prompt without such a marker.
_OPENING_CHARACTERS = 1024
_OPENING_TOKENS = 256
# A long text is told apart by its length and this much of each end, which bounds the cost.
_SAMPLE = 1024
_MAX_PARTS = 256


def affinity_key(request: TextRequest) -> bytes:
    fields = request.fields
    hints = (fields.get("cache_salt"), fields.get("prompt_cache_key"))
    pieces = [request.model, *map(_sample, filter(None, hints))]
    if request.kind == "chat":
        pieces += map(_sample, islice(_chat_opening(request.messages), _MAX_PARTS))
    elif prompts := request.prompts:
        pieces.append(_sample(_prompt_opening(prompts[0])))
    text = "\0".join(filter(None, pieces))
    return blake2b(text.encode(errors="surrogatepass"), digest_size=16).digest()


def _chat_opening(messages: list[Json]) -> Iterator[str]:
    asked = False
    for message in messages:
        if message["role"] == "user":
            asked = True
        elif asked:
            return
        content = message.get("content") or ""
        if isinstance(content, str):
            yield content
        else:
            yield from map(substance, content)


def _prompt_opening(prompt: Prompt) -> str:
    if not isinstance(prompt, str):
        return str(prompt[:_OPENING_TOKENS])
    end = _MARKER_RANGE
    for marker in _ANSWER_MARKERS:
        if (found := prompt.find(marker, 0, end)) > 0:
            end = found
    return prompt[: end if end < _MARKER_RANGE else _OPENING_CHARACTERS]


def _sample(text: str) -> str:
    if len(text) <= 2 * _SAMPLE:
        return text
    return f"{text[:_SAMPLE]}{len(text)}{text[-_SAMPLE:]}"
