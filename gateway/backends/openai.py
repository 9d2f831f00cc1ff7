"""What OpenAI's chat and completions APIs share, as servers speak them."""

from abc import ABC, abstractmethod

import orjson

from gateway.backends.documents import WRONG_SHAPE, integer, parse, string, wrong_shape
from gateway.backends.failures import openai_failure
from gateway.backends.fast_path import ChunkFastPath
from gateway.backends.screening import drop_or_refuse
from gateway.core.backend import BackendRequest
from gateway.core.capabilities import Capabilities
from gateway.core.errors import GatewayError, ReplicaError
from gateway.core.events import LOWEST_LOGPROB, Event, Extra, Finish, Logprobs, Place, Text, Usage
from gateway.core.http import HttpRequest
from gateway.core.parameters import Json

_ENVELOPE = ("id", "created", "system_fingerprint", "service_tier")
_TOP = frozenset({*_ENVELOPE, "object", "model", "choices", "usage"})
_CHOICE = frozenset({"index", "delta", "message", "text", "logprobs", "finish_reason"})
_COUNTS = frozenset({"prompt_tokens", "completion_tokens", "total_tokens"})
_REASONS = {"eos_token": "stop", "stop_sequence": "stop"}
_GUIDED = frozenset({"guided_json", "guided_regex", "guided_choice", "guided_grammar"})


class OpenAIBackend:
    def __init__(self, capabilities: Capabilities) -> None:
        self.capabilities = capabilities
        self.engine = capabilities.traits
        self.handles = self.engine.handles

    def screen(self, job: BackendRequest) -> tuple[str, ...]:
        ignored = self.engine.ignores
        if ignored.isdisjoint(job.fields):
            return ()
        unhonoured = (name for name in job.fields if name in ignored)
        return drop_or_refuse(job.fields, unhonoured, self.capabilities.engine)

    def failure(self, status: int, body: bytes) -> GatewayError:
        return openai_failure(status, body)

    def body(self, job: BackendRequest) -> Json:
        body = {"model": job.adapter or self.capabilities.model, **job.fields}
        for ours, theirs in self.engine.renames.items():
            if body.get(ours) is not None:
                body[theirs] = body.pop(ours)
        since = self.engine.structured_outputs_since
        if since and self.capabilities.version >= since:
            for name in _GUIDED.intersection(body):
                if (guide := body.pop(name)) is not None:
                    body["structured_outputs"] = {name.removeprefix("guided_"): guide}
        if job.stream:
            # Usage is always asked for: the cache, the limits and the metrics need it.
            body["stream"] = True
            body["stream_options"] = {"include_usage": True}
            if job.continuous_usage:
                body["stream_options"]["continuous_usage_stats"] = True
        return body

    def post(self, path: str, body: Json) -> HttpRequest:
        return HttpRequest("POST", path, orjson.dumps(body))


class OpenAIDecoder(ABC):
    """Reads all but the content of the choices."""

    api: str
    damaged = False
    # Top-level names that tell nothing new. Empty at first, so that the envelope is read.
    _routine: frozenset[str] = frozenset()

    def __init__(self, job: BackendRequest) -> None:
        self.expects_finish = job.stream
        self._stream = job.stream
        self._fast_path = ChunkFastPath() if job.stream else None

    @abstractmethod
    def read_content(self, index: int, choice: Json, events: list[Event]) -> None: ...

    def read_logprobs(self, logprobs: Json) -> list[Json]:
        return [_clamped(token) for token in logprobs.get("content") or ()]

    def decode(self, document: bytes) -> list[Event]:
        if self._fast_path and (events := self._fast_path.read(document)):
            return events
        events = self._parse(document)
        if self._fast_path and len(events) == 1 and type(events[0]) is Text:
            self._fast_path.cut(document, events[0], self._parse)
        return events

    def _parse(self, document: bytes) -> list[Event]:
        events: list[Event] = []
        if document == b"[DONE]" or not document:
            return events
        chunk = parse(document)
        try:
            if not chunk.keys() <= self._routine:
                self._read_top(chunk, document, events)
            for choice in chunk.get("choices") or ():
                index = integer(number) if (number := choice.get("index")) else 0
                if not choice.keys() <= _CHOICE:
                    self.read_extra(index, "choice", choice, _CHOICE, events)
                if (logprobs := choice.get("logprobs")) and (
                    tokens := self.read_logprobs(logprobs)
                ):
                    events.append(Logprobs(index, tokens))
                self.read_content(index, choice, events)
                if choice.get("finish_reason"):
                    events.append(_finish(index, choice))
            if (usage := chunk.get("usage")) and (counted := _usage(usage)):
                events.append(counted)
        except WRONG_SHAPE:
            raise wrong_shape(document) from None
        return events

    def finish(self) -> list[Event]:
        return []

    def read_extra(
        self, index: int, place: Place, fields: Json, known: frozenset[str], events: list[Event]
    ) -> None:
        """Streams repeat their nulls in every chunk, so those are left out."""
        unknown = {
            name: value
            for name, value in fields.items()
            if name not in known and name != "stop_reason" and not (value is None and self._stream)
        }
        if unknown:
            events.append(Extra(index, self.api, place, unknown))

    def _read_top(self, chunk: Json, document: bytes, events: list[Event]) -> None:
        if chunk.get("error") or chunk.get("object") == "error":
            raise openai_failure(200, document)
        if not self._stream and not chunk.get("choices"):
            raise wrong_shape(document)
        envelope = {n: chunk[n] for n in _ENVELOPE if n not in self._routine and chunk.get(n)}
        if envelope:
            events.append(Extra(0, self.api, "envelope", envelope))
        if not chunk.keys() <= _TOP:
            self.read_extra(0, "top", chunk, _TOP, events)
        if self._stream and (envelope or not self._routine):
            self._routine |= _TOP.intersection(chunk) | {"usage"}


def _clamped(token: Json) -> Json:
    """Servers write a log-probability of minus infinity as null or as a huge number."""
    for entry in (token, *(token.get("top_logprobs") or ())):
        logprob = entry["logprob"]
        entry["logprob"] = LOWEST_LOGPROB if logprob is None else max(logprob, LOWEST_LOGPROB)
        string(entry["token"])
    return token


def _finish(index: int, choice: Json) -> Finish:
    reason = string(choice["finish_reason"])
    if reason in ("abort", "error"):
        raise ReplicaError(f"The replica gave up on the answer (finish reason '{reason}').")
    matched = choice.get("stop_reason") or choice.get("matched_stop")
    return Finish(
        index, _REASONS.get(reason, reason), matched if isinstance(matched, str | int) else None
    )


def _usage(usage: Json) -> Usage | None:
    prompt, completion = usage.get("prompt_tokens"), usage.get("completion_tokens")
    if prompt is None or completion is None or prompt == completion == 0:
        return None
    details = None
    if len(usage) > len(_COUNTS):
        details = {name: value for name, value in usage.items() if name not in _COUNTS}
    return Usage(integer(prompt), integer(completion), details)
