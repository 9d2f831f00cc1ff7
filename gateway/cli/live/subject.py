"""One replica alone behind the pipeline, so that no retry, fallback or cache hides its faults."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from gateway.access import Caller
from gateway.backends.probing import ReplicaProber
from gateway.cache import CacheControl
from gateway.config.cache import RedisConfig
from gateway.core.access_log import AccessLog
from gateway.core.capabilities import Capabilities
from gateway.core.engines import EngineMetrics
from gateway.core.errors import GatewayError, ReplicaTimeout
from gateway.core.events import Backpressure, Event, Reasoning, Text, ToolCall, Usage, collect
from gateway.core.http import Endpoint, Exchange, HttpRequest, Receiver, Transport
from gateway.core.parameters import Json
from gateway.core.pooling import Task
from gateway.models.model import Model
from gateway.pipeline.explaining import decode_any
from gateway.pipeline.lifecycle import Lifecycle, Operation
from gateway.pipeline.pooling import PoolingOperation
from gateway.pipeline.text import TextOperation, settle
from gateway.routing.discovery import Host
from gateway.routing.pool import Replica
from gateway.runtime import Runtime
from gateway.state import State

_NO_CACHE = CacheControl(read=False, store=False)
_PROMPT_COUNTS = (b'"prompt_tokens"', b'"num_input_tokens"')


@dataclass(slots=True)
class Answer:
    """What a client would have got."""

    text: str
    reasoning: str
    calls: list[ToolCall]
    finish: str
    usage: Usage | None
    is_reported: bool  # Whether the replica counted the prompt. If not, the gateway did.
    seconds: float

    @property
    def written(self) -> str:
        """All the text that the model wrote."""
        return self.reasoning + self.text


@dataclass(slots=True)
class _Events:
    """A sink that keeps the events, and notes when text comes."""

    events: list[Event] = field(default_factory=list)
    flowing: asyncio.Event = field(default_factory=asyncio.Event)

    def write(self, events: list[Event]) -> Backpressure:
        self.events += events
        if any(isinstance(event, Text | Reasoning) for event in events):
            self.flowing.set()
        return None


class _Tap:
    """A transport that keeps a copy of the latest answer's bytes."""

    def __init__(self, transport: Transport) -> None:
        self.received = bytearray()
        self._transport = transport

    def send(self, endpoint: Endpoint, request: HttpRequest, receiver: Receiver) -> Exchange:
        return self._transport.send(endpoint, request, _Copying(receiver, self.received))

    async def close(self) -> None:
        await self._transport.close()


@dataclass(slots=True)
class _Copying:
    receiver: Receiver
    copy: bytearray

    def on_head(self, status: int, headers: dict[bytes, bytes]) -> None:
        self.receiver.on_head(status, headers)

    def on_body(self, data: bytes) -> Backpressure:
        self.copy += data
        return self.receiver.on_body(data)


class Subject:
    """The replica under test. Each request raises `GatewayError` as it would for a client."""

    def __init__(self, runtime: Runtime, replica: Replica, capabilities: Capabilities) -> None:
        [self.model] = runtime.models.values()
        self.capabilities = capabilities
        self.backend = self.model.backend(capabilities, "chat")
        # Whether the gateway writes the prompt. Without any template, only raw prompts work.
        self.renders = self.backend is not None and self.backend.kind == "completion"
        self.chats = not self.renders or self.model.prompter is not None
        # Whether the gateway tokenises and decodes too, for TensorRT-LLM's core model.
        takes_ids = self.backend is not None and "token_ids" in self.backend.handles
        self.sends_ids = takes_ids and capabilities.traits.protocol == "triton"
        self._runtime = runtime
        self._prober = ReplicaProber(
            runtime.transport, self.model.name, self.model.config, replica.endpoint, replica.config
        )
        self._tap = self.model.transport = _Tap(runtime.transport)
        # A model that reasons would spend these few tokens on that.
        self.options: Json = {}
        if self.chats and (self.renders or not capabilities.traits.unknown):
            self.options["chat_template_kwargs"] = {"enable_thinking": False, "thinking": False}

    def fields(self, text: str) -> Json:
        """A request for this text as the template would get it, with the model's settings."""
        request = decode_any(self._body(text, {}), None, self.model.limits)
        return settle(request, self.model.config)[0].fields

    async def ask(self, text: str, limit: int, **fields: object) -> Answer:
        """The answer to one message, at temperature 0."""
        sink, began = _Events(), time.monotonic()
        self._tap.received.clear()
        await self._generate(text, {"max_tokens": limit, **fields}, sink)
        reply = collect(sink.events)
        choice = reply.choices[0]
        return Answer(
            choice.text,
            choice.reasoning,
            list(choice.calls.values()),
            choice.finish.reason if choice.finish else "",
            reply.usage,
            any(name in self._tap.received for name in _PROMPT_COUNTS),
            time.monotonic() - began,
        )

    async def leave(self, text: str, limit: int) -> bool:
        """Leave a stream after its first text. False if it had ended by then."""
        sink = _Events()
        asking = asyncio.create_task(
            self._generate(text, {"max_tokens": limit, "stream": True}, sink)
        )
        flowing = asyncio.create_task(sink.flowing.wait())
        await asyncio.wait([asking, flowing], return_when=asyncio.FIRST_COMPLETED)
        flowing.cancel()
        if not asking.cancel():
            asking.result()
            return False
        await asyncio.wait([asking])
        return True

    async def pool(self, task: Task, fields: Json) -> None:
        """Have it embed, classify or rerank."""
        await self._run(PoolingOperation(task, self.model.name, dict(fields), 0, _NO_CACHE))

    async def load(self) -> EngineMetrics | None:
        """The replica's own figures, if it has any."""
        with contextlib.suppress(GatewayError):
            return await self._prober.read_metrics(self.capabilities)
        return None

    def _body(self, text: str, fields: Json) -> Json:
        asked = (
            {"messages": [{"role": "user", "content": text}]} if self.chats else {"prompt": text}
        )
        return {
            "model": self.model.name,
            **asked,
            "temperature": 0,
            "n": 1,
            **self.options,
            **fields,
        }

    async def _generate(self, text: str, fields: Json, sink: _Events) -> None:
        limits = self.model.limits
        body = self._body(text, fields)
        await self._run(TextOperation(decode_any(body, None, limits), limits, sink, _NO_CACHE))

    async def _run(self, operation: Operation) -> None:
        timeouts = self.model.config.timeouts
        patience = timeouts.first_token + timeouts.idle
        log = AccessLog("check", "check", time.monotonic())
        try:
            async with asyncio.timeout(patience):
                await Lifecycle(self._runtime, operation, log).run(Caller())
        except TimeoutError:
            raise ReplicaTimeout(f"No answer came within {patience:g} s (`timeouts`).") from None


@contextlib.asynccontextmanager
async def isolated(runtime: Runtime, model: Model, replica: Replica) -> AsyncIterator[Subject]:
    """A runtime of its own, whose only model has only this replica, and the files of `model`."""
    assert replica.capabilities
    backend = replica.config.model_copy(update={"weight": 1})
    alone = model.config.model_copy(update={"backends": [backend], "fallback": []})
    settings = {"models": {model.name: alone}, "aliases": {}, "keys": [], "redis": RedisConfig()}
    state = State()
    loaded, own = runtime.state.model(model.name), state.model(model.name)
    own.origin, own.served = loaded.origin, loaded.served
    own.files, own.prompter = loaded.files, loaded.prompter

    async def resolve(_: str) -> list[str]:
        return [replica.endpoint.address] if replica.endpoint.address else []

    name = urlsplit(backend.url).hostname or ""
    host = Host(name, resolve)  # The state holds it only weakly.
    own.pool.hosts[name] = host
    single = Runtime(runtime.config.model_copy(update=settings), state)
    try:
        await single.models[model.name].pool.start()
        single.models[model.name].probed.set()
        found = single.models[model.name].capabilities()
        yield Subject(single, replica, found[0] if found else replica.capabilities)
    finally:
        await single.close()
        await state.retain(None)
