"""OpenAI's completions, as clients speak it."""

from gateway.core.errors import InvalidRequest
from gateway.core.events import Event, Reasoning, Text, WholeChoice
from gateway.core.parameters import CompletionFields, Json
from gateway.core.requests import TextRequest
from gateway.fronts import Encoder, Front
from gateway.fronts.openai import Delivery, OpenAIEncoder, error_body, split_delivery
from gateway.fronts.validation import Shape


class _Body(Delivery, CompletionFields):
    pass


_SHAPE = Shape(_Body)


def decode(body: Json) -> tuple[TextRequest, Encoder]:
    """A completions body as a request, and the encoder for its answer."""
    _SHAPE.check(body)
    prompt = body.get("prompt")
    if prompt is None and not body.get("prompt_embeds"):
        raise InvalidRequest("'prompt' is required.", param="prompt")
    if isinstance(prompt, list) and (not prompt or [] in prompt):
        raise InvalidRequest("'prompt' must not be or hold an empty list.", param="prompt")
    request, include_usage = split_delivery(body, "completion", "completions")
    return request, _Encoder(request, include_usage)


class _Encoder(OpenAIEncoder):
    """Reasoning, which only a chat replica sets apart, goes in `reasoning_content`."""

    api = "completions"
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    text_choices = b'[{"index":%d,"text":%b,"logprobs":null,"finish_reason":null}]}\n\n'

    def __init__(self, request: TextRequest, include_usage: bool) -> None:
        super().__init__(request, include_usage)
        self._offsets: dict[int, int] = {}

    def whole_choice(self, choice: WholeChoice, message_extra: Json) -> Json:
        if choice.reasoning_pieces:
            return {"text": choice.text, "reasoning_content": choice.reasoning}
        return {"text": choice.text}

    def chunk_choice(self, index: int, event: Event | None, message_extra: Json) -> Json:
        if isinstance(event, Reasoning):
            return {"text": "", "reasoning_content": event.text}
        return {"text": event.text if isinstance(event, Text) else ""}

    def logprobs(self, index: int, tokens: list[Json]) -> Json:
        offsets = []
        for token in tokens:
            offsets.append(token.get("text_offset", self._offsets.get(index, 0)))
            self._offsets[index] = offsets[-1] + len(token["token"])
        return {
            "tokens": [token["token"] for token in tokens],
            "token_logprobs": [token["logprob"] for token in tokens],
            "top_logprobs": [_alternatives(token.get("top_logprobs")) for token in tokens],
            "text_offset": offsets,
        }


def _alternatives(top: list[Json] | None) -> Json | None:
    return None if top is None else {other["token"]: other["logprob"] for other in top}


FRONT = Front(decode, error_body)
