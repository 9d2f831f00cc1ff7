"""What OpenAI's chat and completions APIs share, as servers speak them."""

from abc import ABC, abstractmethod

from gateway.backends.answer_checks import DoubtfulFinish, TruncatedPrompt, ZeroLimit
from gateway.backends.documents import (
    WRONG_SHAPE,
    ChunkFastPath,
    integer,
    parse,
    string,
    wrong_shape,
)
from gateway.backends.failures import engine_failure
from gateway.backends.screening import drop_or_refuse, json_schema, refusal
from gateway.core.backend import BackendRequest
from gateway.core.capabilities import Capabilities
from gateway.core.engines import Engine
from gateway.core.errors import GatewayError, ReplicaError
from gateway.core.events import (
    LOWEST_LOGPROB,
    Event,
    Extra,
    Finish,
    Logprobs,
    Place,
    Stage,
    Text,
    Usage,
)
from gateway.core.http import HttpRequest
from gateway.core.large_json import dump
from gateway.core.parameters import PREFERENCES, Json

_ENVELOPE = ("id", "created", "system_fingerprint", "service_tier")
_TOP = frozenset({*_ENVELOPE, "object", "model", "choices", "usage"})
_CHOICE = frozenset({"index", "delta", "message", "text", "logprobs", "finish_reason"})
_COUNTS = frozenset({"prompt_tokens", "completion_tokens", "total_tokens"})
_REASONS = {"eos_token": "stop", "stop_sequence": "stop", "load": "stop"}
_ABORTS = ("abort", "error", "server_interrupted")
_GUIDED = frozenset({"guided_json", "guided_regex", "guided_choice", "guided_grammar"})


class OpenAIBackend:
    """Writes a request as the replica's engine wants it. See `Backend` for the methods."""

    def __init__(self, capabilities: Capabilities, route_ignores: frozenset[str]) -> None:
        self.capabilities = capabilities
        self.engine = engine = capabilities.traits
        self.handles = engine.handles
        self.ignores = engine.ignores | route_ignores
        self._left_out = self.ignores if engine.strict else self.ignores & PREFERENCES

    def screen(self, outgoing: BackendRequest) -> tuple[str, ...]:
        if (bias := outgoing.fields.get("logit_bias")) and not self.engine.takes_llama_values:
            is_plain = isinstance(bias, dict) and all(b is not False for b in bias.values())
            if not (is_plain or self.engine.unknown):
                raise refusal(
                    "logit_bias", f"{self.capabilities.engine} takes an object of numbers"
                )
        if self.ignores.isdisjoint(outgoing.fields):
            return ()
        unhonoured = (name for name in outgoing.fields if name in self.ignores)
        return drop_or_refuse(outgoing.fields, unhonoured, self.capabilities.engine)

    def failure(self, status: int, body: bytes) -> GatewayError:
        return engine_failure(self.capabilities, status, body)

    def body(self, outgoing: BackendRequest) -> Json:
        """What both routes are sent."""
        engine = self.engine
        body = {"model": self.capabilities.name_for(outgoing.adapter), **outgoing.fields}
        if self._left_out:
            body = {name: value for name, value in body.items() if name not in self._left_out}
        for name, spellings in engine.values.items():
            if body.get(name) in spellings:
                body[name] = spellings[body[name]]
        for ours, theirs in engine.renames.items():
            if body.get(ours) is not None:
                body[theirs] = body.pop(ours)
        if engine.refuses_nulls:
            body = {name: value for name, value in body.items() if value is not None}
        if engine.max_stops and (stop := body.pop("stop", None)):
            body["stop"] = [stop] if isinstance(stop, str) else stop[: engine.max_stops]
        if engine.ignores_zero_limit and _limit(outgoing.fields) == 0:
            body.pop("max_completion_tokens", None)
            body["max_tokens"] = 1
        if body.get("response_format") and not engine.unknown:
            _spell_out_schema(body, engine)
        since = engine.structured_outputs_since
        if since and self.capabilities.version >= since:
            _rename_guides(body)
        if outgoing.stream:
            # Usage is always asked for: the cache, the limits and the metrics need it.
            body["stream"] = True
            body["stream_options"] = {"include_usage": True}
            if outgoing.continuous_usage:
                body["stream_options"]["continuous_usage_stats"] = True
        return body

    def post(self, path: str, body: Json) -> HttpRequest:
        """A request to one of OpenAI's routes, under the replica's root."""
        return HttpRequest("POST", self.capabilities.root + path, dump(body))


def _limit(fields: Json) -> int | None:
    limit: int | None = fields.get("max_completion_tokens")
    return fields.get("max_tokens") if limit is None else limit


def _rename_guides(body: Json) -> None:
    for name in _GUIDED.intersection(body):
        if (guide := body.pop(name)) is not None:
            body["structured_outputs"] = {name.removeprefix("guided_"): guide}


def _spell_out_schema(body: Json, engine: Engine) -> None:
    """Only llama.cpp reads a schema beside the type `json_object`."""
    given = body["response_format"]
    if given["type"] == "json_object" and (schema := json_schema(given, "response_format")):
        named = {"name": "answer", "schema": schema}
        body["response_format"] = {"type": "json_schema", "json_schema": named}
    elif engine.ignores_empty_schema and (given.get("json_schema") or {}).get("schema") == {}:
        named = given["json_schema"] | {"schema": {"type": "object"}}
        body["response_format"] = given | {"json_schema": named}


class OpenAIDecoder(ABC):
    """Reads all but the content of the choices."""

    api: str
    damaged = False
    # Top-level names that tell nothing new. Empty at first, so that the envelope is read.
    _routine: frozenset[str] = frozenset()

    def __init__(self, outgoing: BackendRequest, backend: OpenAIBackend) -> None:
        self.expects_finish = outgoing.stream
        self._stream = outgoing.stream
        self._fast_path = ChunkFastPath() if outgoing.stream else None
        self._backend = backend
        self._checks: list[Stage] = []
        self._finishes: DoubtfulFinish | None = None
        engine = backend.engine
        if engine.truncates_silently and backend.capabilities.context_length:
            self._checks.append(TruncatedPrompt(backend.capabilities.context_length))
        if engine.ignores_zero_limit and _limit(outgoing.fields) == 0:
            self._checks.append(ZeroLimit())
        if engine.always_says_stop or outgoing.fields.get("tools"):
            self._finishes = DoubtfulFinish(_limit(outgoing.fields), engine.always_says_stop)
            self._checks.append(self._finishes)

    def add_check(self, check: Stage) -> None:
        """Have every event pass through a stage, except text that takes the fast path."""
        self._checks.append(check)

    @abstractmethod
    def read_content(self, index: int, choice: Json, events: list[Event]) -> None: ...

    def read_end(self, index: int, events: list[Event]) -> None:  # noqa: B027
        """Add what was held back for a choice that has now finished."""

    def read_logprobs(self, logprobs: Json) -> list[Json]:
        return [_clamped(token) for token in logprobs.get("content") or ()]

    def decode(self, document: bytes) -> list[Event]:
        if self._fast_path and (events := self._fast_path.read(document)):
            return events
        events = self._parse(document)
        for check in self._checks:
            events = check.feed(events)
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
                    self.read_end(index, events)
                    events.append(_finish(index, choice))
            if (usage := chunk.get("usage")) and (counted := _usage(usage)):
                events.append(counted)
        except WRONG_SHAPE:
            raise wrong_shape(document) from None
        return events

    def finish(self) -> list[Event]:
        return self._finishes.release() if self._finishes else []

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
            raise self._backend.failure(200, document)
        if not self._stream and not chunk.get("choices"):
            raise wrong_shape(document)
        envelope = {
            n: value for n in _ENVELOPE if (value := chunk.get(n)) and n not in self._routine
        }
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
        if "token" not in entry:  # mlx-lm gives only the id. This is vLLM's way to write one.
            entry["token"] = f"token_id:{integer(entry['id'])}"
        string(entry["token"])
    return token


def _finish(index: int, choice: Json) -> Finish:
    reason = string(choice["finish_reason"])
    if reason in _ABORTS:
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
