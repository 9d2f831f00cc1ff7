"""What OpenAI's chat and completions APIs share."""

import random
import time
from abc import ABC, abstractmethod
from typing import Literal, NotRequired

from orjson import dumps
from typing_extensions import TypedDict

from gateway.core.errors import ContextOverflow, GatewayError
from gateway.core.events import (
    Event,
    Extra,
    Finish,
    Logprobs,
    Reply,
    Text,
    Usage,
    WholeChoice,
    merge_extra,
)
from gateway.core.parameters import Json
from gateway.core.requests import CHAT_OPTIONS, FrontOptions, TextRequest
from gateway.core.sse import HEARTBEAT, encode_event

_OPTIONS = {"chat": CHAT_OPTIONS, "completions": FrontOptions("completions", default_n=True)}


class _StreamOptions(TypedDict, total=False):
    include_usage: bool | None
    continuous_usage_stats: bool | None


class Delivery(TypedDict):
    """The fields that say where a request goes and how its answer comes, and not what it is."""

    model: str
    stream: NotRequired[bool | None]
    stream_options: NotRequired[_StreamOptions | None]


def error_body(error: GatewayError) -> Json:
    """An error in OpenAI's shape."""
    fields = {"message": error.message, "type": error.type, "param": error.param}
    if isinstance(error, ContextOverflow):
        # LangChain looks for the code in the text of the SDK's exception, which has only this.
        fields["message"] = f"{error.message} ({error.code})"
    return {"error": fields | {"code": error.code}}


def split_delivery(
    body: Json, kind: Literal["chat", "completion"], api: str
) -> tuple[TextRequest, bool]:
    """The request, and whether its stream should report usage."""
    request = TextRequest(body.pop("model"), kind, body, bool(body.pop("stream", False)), api)
    request.options = _OPTIONS[api]
    options = body.pop("stream_options", None)
    if not options or not options.get("include_usage"):
        return request, False
    request.continuous_usage = request.stream and bool(options.get("continuous_usage_stats"))
    return request, True


def usage_object(usage: Usage) -> Json:
    """Token counts in OpenAI's shape."""
    counts = {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
    return counts | usage.details if usage.details else counts


def finish_fields(finish: Finish) -> Json:
    """A choice's `finish_reason`, and vLLM's `stop_reason` if a stop string ended it."""
    if finish.matched is None:
        return {"finish_reason": finish.reason}
    return {"finish_reason": finish.reason, "stop_reason": finish.matched}


def _counts_first(events: list[Event]) -> list[Event]:
    """A running count follows the text that it includes, and belongs in that text's chunk."""
    ordered: list[Event] = []
    start = 0
    for event in events:
        if type(event) is Usage:
            ordered.insert(start, event)
            start = len(ordered)
        else:
            ordered.append(event)
    return ordered


class OpenAIEncoder(ABC):
    """The envelope, usage, log-probabilities and unknown fields. Subclasses write the choices."""

    api: str
    id_prefix: str
    whole_object: str
    chunk_object: str
    # A chunk's `choices` when there is only text to tell: filled with an index and a JSON string.
    text_choices: bytes

    def __init__(self, request: TextRequest, include_usage: bool) -> None:
        self._include_usage = include_usage
        self._live_usage = request.continuous_usage
        self._envelope: Json = {
            "id": f"{self.id_prefix}-{random.getrandbits(96):024x}",
            "object": self.chunk_object if request.stream else self.whole_object,
            "created": int(time.time()),
            "model": request.model,
        }
        self._head = b""  # Every chunk up to its `choices`, encoded once.
        self._plain: set[int] = set()  # Choices whose next text needs nothing but `text_choices`.
        self._attached: dict[tuple[int, str], Json] = {}  # What waits for the next chunk.
        self._usage: Usage | None = None

    @abstractmethod
    def whole_choice(self, choice: WholeChoice, message_extra: Json) -> Json: ...

    @abstractmethod
    def chunk_choice(self, index: int, event: Event | None, message_extra: Json) -> Json: ...

    @abstractmethod
    def logprobs(self, index: int, tokens: list[Json]) -> Json: ...

    def whole(self, reply: Reply) -> bytes:
        extra, api = reply.extras.get, self.api
        choices = []
        for choice in reply.choices:
            index, tokens = choice.index, choice.logprobs
            assert choice.finish
            choices.append(
                {
                    "index": index,
                    **self.whole_choice(choice, extra((api, "message", index), {})),
                    "logprobs": None if tokens is None else self.logprobs(index, tokens),
                    **finish_fields(choice.finish),
                    **extra((api, "choice", index), {}),
                }
            )
        document = {**self._envelope, **extra((api, "envelope", 0), {}), "choices": choices}
        if reply.usage:
            document["usage"] = usage_object(reply.usage)
        return dumps(document | extra((api, "top", 0), {}))

    def feed(self, events: list[Event]) -> bytes:
        if self._live_usage:
            events = _counts_first(events)
        chunks = []
        for event in events:
            if type(event) is Text and event.choice in self._plain and not self._attached:
                chunks.append(self._head + self.text_choices % (event.choice, dumps(event.text)))
            elif isinstance(event, Usage):
                self._usage = event
            elif isinstance(event, Extra | Logprobs):
                self._attach(event)
            else:
                chunks.append(self._chunk(event.choice, event))
        return b"".join(chunks)

    def heartbeat(self) -> bytes:
        return HEARTBEAT

    def finish(self) -> bytes:
        late = sorted({index for index, place in self._attached if place != "top"})
        chunks = [self._chunk(index, None) for index in late]
        if self._include_usage and self._usage:
            last = {"choices": [], "usage": usage_object(self._usage)}
            top = self._attached.pop((0, "top"), {})
            chunks.append(encode_event(dumps(self._envelope | last | top)))
        return b"".join(chunks) + encode_event(b"[DONE]")

    def fail(self, error: GatewayError) -> bytes:
        return encode_event(dumps(error_body(error))) + encode_event(b"[DONE]")

    def _attach(self, event: Extra | Logprobs) -> None:
        if isinstance(event, Logprobs):
            waiting = self._attached.setdefault((event.choice, "logprobs"), {"tokens": []})
            waiting["tokens"] += event.tokens
        elif event.api != self.api:
            return
        elif event.place != "envelope":
            merge_extra(self._attached.setdefault((event.choice, event.place), {}), event)
        elif self._head:
            # A stream keeps its identity, whichever replicas serve it.
            self._envelope = event.fields | self._envelope
        else:
            self._envelope |= event.fields

    def _chunk(self, index: int, event: Event | None) -> bytes:
        take = self._attached.pop
        logprobs = take((index, "logprobs"), None)
        choice = {
            "index": index,
            **self.chunk_choice(index, event, take((index, "message"), {})),
            "logprobs": logprobs and self.logprobs(index, logprobs["tokens"]),
            **(finish_fields(event) if isinstance(event, Finish) else {"finish_reason": None}),
            **take((index, "choice"), {}),
        }
        chunk = {**self._envelope, "choices": [choice], **take((0, "top"), {})}
        if not self._live_usage:
            self._plain.add(index)
        elif self._usage:
            chunk["usage"] = usage_object(self._usage)
        if not self._head:
            self._head = b'data: %b,"choices":' % dumps(self._envelope)[:-1]
        return encode_event(dumps(chunk))
