"""The pipeline in this process, over a transport whose replicas the test plays by hand."""

import asyncio
import json
from types import SimpleNamespace

import pytest

from gateway.cache import CacheControl
from gateway.config.schema import Config
from gateway.core.access_log import AccessLog
from gateway.core.errors import ReplicaError
from gateway.core.requests import TextRequest
from gateway.fronts.audio import JsonBody
from gateway.pipeline.audio import AudioOperation
from gateway.pipeline.lifecycle import Lifecycle
from gateway.pipeline.pooling import PoolingOperation
from gateway.pipeline.text import TextOperation
from gateway.pipeline.tokens import DetokenizeOperation
from gateway.runtime import Runtime


class Exchange:
    """One request that a replica has received."""

    def __init__(self, endpoint, request, receiver):
        self.replica = endpoint.url.removeprefix("https://")
        self.body = json.loads(request.body) if request.body else None
        self._receiver = receiver
        self._end = asyncio.get_running_loop().create_future()

    def __await__(self):
        return self._end.__await__()

    def abort(self, error=None):
        if not self._end.done():
            self._end.set_exception(error) if error else self._end.set_result(None)

    def head(self, content_type="text/event-stream", status=200):
        self._receiver.on_head(status, {b"content-type": content_type.encode()})
        return self

    def write(self, data):
        return self._receiver.on_body(data)

    def token(self, text):
        chunk = {"choices": [{"index": 0, "delta": {"content": text}}]}
        return self.write(b"data: %b\n\n" % json.dumps(chunk).encode())

    def respond(self, document, status=200):
        self.head("application/json", status).write(json.dumps(document).encode())
        self.abort()

    def answer(self, text="Hello", usage=(7, 3)):
        choice = {"index": 0, "message": {"content": text}, "finish_reason": "stop"}
        counts = usage and {"prompt_tokens": usage[0], "completion_tokens": usage[1]}
        self.respond({"choices": [choice], "usage": counts})

    def fail(self, status=500):
        self.respond({"error": {"message": "It broke."}}, status)

    def cut(self):
        self.abort(ReplicaError("The connection broke."))


class Transport:
    """Answers probes as a vLLM with two adapters would, and leaves the rest to the test."""

    def __init__(self):
        self.received = asyncio.Queue()

    def send(self, endpoint, request, receiver):
        exchange = Exchange(endpoint, request, receiver)
        if any(name == "x-request-id" for name, _ in request.headers):
            self.received.put_nowait(exchange)
            return exchange
        adapters = [{"id": name, "parent": "base"} for name in ("open", "secret")]
        models = [entry | {"owned_by": "vllm"} for entry in ({"id": "base"}, *adapters)]
        page = {"/health": {}, "/v1/models": {"data": models}}.get(request.path)
        asyncio.get_running_loop().call_soon(exchange.respond, page, 404 if page is None else 200)
        return exchange

    async def close(self):
        pass


class Client:
    """A sink for text and for audio, and the request that writes to it."""

    def __init__(self):
        self.received = []
        self.backpressure = None

    def write(self, data):
        self.received.append(data)
        return self.backpressure

    def start(self, headers):
        pass

    def end(self, data):
        self.received.append(data)

    def whole(self, headers, body):
        self.received.append(body)

    async def leave(self):
        self.task.cancel()
        await asyncio.wait([self.task])

    def __await__(self):
        return self.task.__await__()


class Pipeline:
    def __init__(self, runtime):
        self.runtime = runtime
        self.metrics = runtime.state.metrics
        self.caller = runtime.access.identify({b"x-api-key": b"k"})
        self.bills = []  # For each request: what it reserved, and what it was charged.
        self.caller.limited, self.caller.admit = True, self._admit

    async def _admit(self, estimate):
        self.bills.append(bill := SimpleNamespace(reserved=estimate, charged=[]))
        return SimpleNamespace(settle=bill.charged.append)

    def ask(self, kind="text", model="m", stream=False, **fields):
        client, limits, control = Client(), self.runtime.config.limits, CacheControl()
        if kind == "text":
            fields = {"messages": [{"role": "user", "content": "hi"}]} | fields
            request = TextRequest(model, "chat", fields, stream, size=len(json.dumps(fields)))
            operation = TextOperation(request, limits, client, control)
        elif kind == "pooling":
            operation = PoolingOperation("embed", model, {"input": "hi"} | fields, 40, control)
        elif kind == "audio":
            body = JsonBody({"input": "hi", "stream": stream} | fields)
            operation = AudioOperation("speech", model, body, client)
        else:
            operation = DetokenizeOperation(model, [1])
        client.log = AccessLog("id", kind, 0.0, key=self.caller.name, stream=stream)
        lifecycle = Lifecycle(self.runtime, operation, client.log)
        client.task = asyncio.create_task(lifecycle.run(self.caller))
        return client

    async def received(self):
        return await asyncio.wait_for(self.runtime.transport.received.get(), 30)

    @property
    def is_quiet(self):
        return self.runtime.transport.received.empty()


@pytest.fixture
async def start(monkeypatch):
    """Takes each model's settings, with a letter for each replica, and those of the one key."""
    monkeypatch.setattr("gateway.runtime.create_transport", lambda _: Transport())
    runtimes = []

    async def start(key=None, aliases=None, **models):
        for name, settings in models.items():
            backends = [f"https://{letter}" for letter in settings.get("backends", "a")]
            usual = {"api": "openai", "engine": "vllm", "model": "base"}
            models[name] = usual | settings | {"backends": backends}
        keys = [{"name": "team", "key": "k", **(key or {})}]
        config = Config.model_validate({"models": models, "keys": keys, "aliases": aliases or {}})
        runtimes.append(runtime := Runtime(config))
        await runtime.start()
        await runtime.until_probed()
        return Pipeline(runtime)

    yield start
    for runtime in runtimes:
        await runtime.close()
