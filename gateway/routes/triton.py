"""Triton's HTTP API: `generate`, `infer`, and the pages about the server and its models."""

from collections.abc import Awaitable, Callable
from functools import partial
from importlib.metadata import version as installed_version
from typing import Any

import orjson

from gateway.core.capabilities import Capabilities, in_order
from gateway.core.concurrency import off_loop_if_heavy
from gateway.core.errors import NotFound, Unavailable, Unsupported
from gateway.core.parameters import Json
from gateway.core.requests import TextRequest
from gateway.fronts import triton
from gateway.fronts.infer import HEADER_LENGTH, InferRequest
from gateway.fronts.validation import parse_object
from gateway.models.catalog import Target
from gateway.models.model import Model
from gateway.pipeline.infer import InferOperation, can_relay
from gateway.pipeline.text import TextOperation
from gateway.routes.models import named_in_path
from gateway.routes.route import GET, POST, HttpCall, Route
from gateway.routes.text import WholeAnswer, generate
from gateway.upstream.context import RequestContext

_EXTENSIONS = ("binary_tensor_data", "classification", "model_configuration", "parameters")


class _Generate(TextOperation):
    """A request for text, which only a model with the version in the path may answer."""

    def __init__(self, version: str, encoder: triton.GenerateEncoder, *others: Any) -> None:
        super().__init__(*others)
        self._version, self._encoder = version, encoder

    async def apply_settings(self, target: Target) -> tuple[str, ...]:
        if self._version:
            await target.model.probed.wait()
            _require_version(target.model, self._version)
        self._encoder.set_version(self._version or _default_version(target.model))
        return await super().apply_settings(target)

    def cache_key(self, context: RequestContext) -> str | None:
        # An entry does not say which version made it.
        return super().cache_key(context) if self._version in ("", "1") else None


async def _generate(streams: bool, call: HttpCall) -> None:
    request, encoder = await call.decoded(partial(_decode, call, streams=streams))
    operation = partial(_Generate, call.path_parameter("version"), encoder)
    await generate(call, request, encoder, operation=operation)


def _decode(
    call: HttpCall, body: Json, streams: bool
) -> tuple[TextRequest, triton.GenerateEncoder]:
    name, limits = call.path_parameter("model"), call.runtime.config.limits
    request, encoder = triton.decode(name, "1", streams, limits, body)
    request.size = call.size
    return request, encoder


async def _infer(call: HttpCall) -> None:
    length, limits = call.headers.get(HEADER_LENGTH.encode()), call.runtime.config.limits
    tensors = await call.parsed(lambda body: InferRequest(body, length, limits))
    name, model = await named_in_path(call)
    relayed = await _relay(call, name, model, tensors) if _relays(model) else None
    answer, header_length = relayed or await _infer_text(call, tensors)
    if header_length is None:
        return call.respond(answer)
    extra = [(HEADER_LENGTH.encode(), b"%d" % header_length)]
    return call.respond(answer, 200, b"application/octet-stream", extra)


async def _relay(
    call: HttpCall, name: str, model: Model, tensors: InferRequest
) -> tuple[bytes, int | None] | None:
    """None if the request waited for the model's first replica, and that only generates text."""
    operation = InferOperation(name, call.path_parameter("version"), tensors, call.size)
    try:
        await call.serve(operation)
    except Unsupported:
        if _relays(model):
            raise
        return None
    return operation.answer


async def _infer_text(call: HttpCall, tensors: InferRequest) -> tuple[bytes, int | None]:
    """Serve `infer` as `generate`."""
    request, encoder = await off_loop_if_heavy(
        lambda: _decode(call, tensors.as_generate(triton.OUTPUTS), streams=False)
    )
    version, limits = call.path_parameter("version"), call.runtime.config.limits
    sink = WholeAnswer(call, encoder)
    await call.serve(_Generate(version, encoder, request, limits, sink, call.cache_control))
    return tensors.answer(orjson.loads(sink.encoded()), triton.OUTPUTS)


async def _server(call: HttpCall) -> None:
    name = "inference-gateway"
    call.respond_json({"name": name, "version": installed_version(name), "extensions": _EXTENSIONS})


async def _index(call: HttpCall) -> None:
    limits = call.runtime.config.limits
    only_ready = await call.parsed(lambda body: parse_object(body or b"{}", limits).get("ready"))
    await call.runtime.until_probed()
    entries = []
    for name, model in call.runtime.catalog.names(call.caller).items():
        for version in _versions(model):
            if _is_ready(model, version):
                entries.append({"name": name, "version": version, "state": "READY"})
            elif not only_ready:
                state = {"state": "UNAVAILABLE", "reason": "no replica is healthy"}
                entries.append({"name": name, "version": version, **state})
    call.respond_json(entries)


async def _metadata(call: HttpCall) -> None:
    name, model = await _versioned_in_path(call)
    capabilities = _described_by(call, model)
    page = capabilities.metadata if capabilities and capabilities.metadata else triton.METADATA
    call.respond_json(page | {"name": name, "versions": _versions(model)})


async def _config(call: HttpCall) -> None:
    name, model = await _versioned_in_path(call)
    capabilities = _described_by(call, model)
    if capabilities and capabilities.config is None:
        raise NotFound(f"The replicas of the model '{name}' show no configuration.")
    call.respond_json(
        (capabilities.config if capabilities and capabilities.config else triton.CONFIG)
        | {"name": name}
    )


async def _ready(call: HttpCall) -> None:
    name, model = await _versioned_in_path(call)
    if not _is_ready(model, call.path_parameter("version")):
        raise Unavailable(f"The model '{name}' is not ready.")
    call.respond(b"")


async def _for_one_server(call: HttpCall) -> None:
    raise Unsupported(
        f"{call.scope['path'][:200]} concerns a single Triton server. Ask that server itself."
    )


async def _versioned_in_path(call: HttpCall) -> tuple[str, Model]:
    name, model = await named_in_path(call)
    if (version := call.path_parameter("version")) and version not in _versions(model):
        _require_version(model, version)
    return name, model


def _in_use(model: Model) -> list[Capabilities]:
    return [r.capabilities for r in model.pool.replicas if r.capabilities and r.config.weight]


def _relays(model: Model) -> bool:
    """Whether `infer` goes to the replicas as it is. If not, it is served as `generate`."""
    return not any(
        capabilities.apis and not can_relay(capabilities) for capabilities in _in_use(model)
    )


def _described_by(call: HttpCall, model: Model) -> Capabilities | None:
    """The replica whose own pages describe the model; None for the gateway's text model."""
    in_use, version = _in_use(model), call.path_parameter("version")
    if not in_use and model.config.api == "kserve":
        raise Unavailable(f"No replica of the model '{model.name}' has been reached yet.")
    relaying = (
        capabilities for capabilities in in_use if can_relay(capabilities) and _relays(model)
    )
    return next(
        (
            capabilities
            for capabilities in relaying
            if not version or version in capabilities.versions
        ),
        None,
    )


def _versions(model: Model) -> list[str]:
    """Those that a path may name: any for a relayed model, else the one that answers."""
    if _relays(model) and (
        held := {v for capabilities in _in_use(model) for v in capabilities.versions}
    ):
        return in_order(held)
    return [_default_version(model)]


def _default_version(model: Model) -> str:
    """That of the first replica, since this is on the way of every `generate`."""
    in_use = (r.capabilities for r in model.pool.replicas if r.config.weight)
    return next((capabilities.versions[-1] for capabilities in in_use if capabilities), "1")


def _require_version(model: Model, version: str) -> None:
    """Raise unless this is the version that every replica uses if none is named."""
    in_use = {capabilities.versions[-1] for capabilities in _in_use(model)} or {"1"}
    if in_use == {version}:
        return
    if not _in_use(model):
        raise Unavailable(f"No replica of the model '{model.name}' has been reached yet.")
    listed = " and ".join(in_order(in_use))
    raise NotFound(
        f"Version '{version[:20]}' of the model '{model.name}' cannot be asked for: its replicas "
        f"use {listed}. Leave the version out of the path."
    )


def _is_ready(model: Model, version: str) -> bool:
    return not model.error and any(
        replica.config.weight
        and replica.health.healthy
        and replica.capabilities
        and (not version or version in replica.capabilities.versions)
        for replica in model.pool.replicas
    )


def _route(
    name: str,
    tail: str,
    handler: Callable[[HttpCall], Awaitable[None]],
    methods: tuple[str, ...] = POST,
) -> Route:
    """A route of one model, with and without a version."""
    model = "/v2/models/{model:path}"
    paths = (f"{model}/versions/{{version}}{tail}", model + tail)
    return Route(name, paths, handler, methods, triton.error_body, observed=name != "models")


_OF_ONE_SERVER = (
    *("/v2/repository/models/{rest:path}", "/v2/models/stats", "/v2/logging", "/v2/trace/setting"),
    *("/v2/models/{model:path}/stats", "/v2/models/{model:path}/trace/setting"),
    *("/v2/systemsharedmemory/{rest:path}", "/v2/cudasharedmemory/{rest:path}"),
)
ROUTES = (
    _route("generate", "/generate", partial(_generate, False)),
    _route("generate", "/generate_stream", partial(_generate, True)),
    _route("infer", "/infer", _infer),
    Route("unknown", _OF_ONE_SERVER, _for_one_server, POST + GET, triton.error_body),
    _route("models", "/ready", _ready, GET),
    _route("models", "/config", _config, GET),
    _route("models", "", _metadata, GET),
    Route("models", ("/v2",), _server, GET, triton.error_body, observed=False),
    Route("models", ("/v2/repository/index",), _index, POST, triton.error_body, observed=False),
)
