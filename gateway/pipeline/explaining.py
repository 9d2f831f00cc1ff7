"""What would go upstream for a request, worked out by the code that sends it."""

from functools import partial

from gateway.access import Caller
from gateway.cache import CacheControl
from gateway.config.schema import Limits
from gateway.core.access_log import AccessLog
from gateway.core.concurrency import off_loop_if_heavy
from gateway.core.errors import InvalidRequest
from gateway.core.events import Backpressure, Event
from gateway.core.large_json import dump, load_nested
from gateway.core.parameters import Json
from gateway.core.requests import TextRequest
from gateway.fronts import chat, completions, messages, responses, triton
from gateway.generation.choices import ChoiceGroup
from gateway.generation.fitting import PreparedRequest
from gateway.generation.generation import Generation
from gateway.pipeline.lifecycle import Lifecycle
from gateway.pipeline.text import TextOperation
from gateway.routing.pool import Replica
from gateway.runtime import Runtime

_FRONTS = {
    "chat": chat.FRONT,
    "completions": completions.FRONT,
    "responses": responses.FRONT,
    "messages": messages.FRONT,
}
APIS = (*_FRONTS, "triton")
_API_BY_FIELD = {
    "messages": "chat",
    "prompt": "completions",
    "input": "responses",
    "text_input": "triton",
}
# Only embeddings and their kin have these, and they too have an `input`.
_POOLING_ONLY = ("encoding_format", "dimensions", "use_activation", "query", "queries", "text_1")


def decode_any(body: Json, api: str | None, limits: Limits) -> TextRequest:
    """A text request of any front. Without `api`, the fields tell which.

    A Triton request names its model in the body here.
    """
    if api is None and (field := _pooling_field(body)):
        raise InvalidRequest(
            f"Only requests to generate text can be explained, and '{field}' is that of an "
            f"embedding, a class or a score. If it is not, name the API: {', '.join(APIS)}.",
            param=field,
        )
    api = api or next((api for field, api in _API_BY_FIELD.items() if field in body), "chat")
    size = len(dump(body))
    if api == "triton":
        if not isinstance(model := body.pop("model", None), str):
            raise InvalidRequest("'model' is required.", param="model")
        front = triton.front(model, "1", bool(body.get("stream")), limits)
    elif api in _FRONTS:
        front = _FRONTS[api]
    else:
        raise InvalidRequest(f"'api' must be one of {', '.join(APIS)}.", param="api")
    request, _ = front.decode(body)
    request.size = size
    return request


async def explain(runtime: Runtime, caller: Caller, request: TextRequest) -> Json:
    """What each replica would be sent. Raises what the request itself would be refused with."""
    log = AccessLog("", "explain", 0.0, dropped=request.dropped)
    operation = TextOperation(request, runtime.config.limits, _NoSink(), CacheControl())
    lifecycle = Lifecycle(runtime, operation, log)
    await lifecycle.resolve(caller)
    await lifecycle.apply_settings()
    context, model = lifecycle.context, lifecycle.context.target.model
    await model.until_usable()
    groups = await Generation(context, log.start_generation(), operation.settled, _NoSink()).plan()
    replicas = [replica for replica in model.pool.replicas if replica.config.weight]
    unreached = [replica for replica in replicas if replica.capabilities is None]
    prompt, requests = None, []
    for group in groups:
        takers = [
            (replica, prepared)
            for replica in replicas
            if group.accepts(replica) and (prepared := group.translation.prepared_for(replica))
        ]
        if not takers and group.refusal and not unreached:
            raise group.refusal
        for replica, prepared in takers:
            log.note_dropped(prepared.dropped)
            requests.append(
                await off_loop_if_heavy(partial(_upstream_request, group, replica, prepared))
            )
            prompt = prepared.chat.text if prepared.chat else prompt
    if not requests and request.kind == "chat" and model.prompter:
        prompt = groups[0].translation.chat_prompt().text
    return {
        "model": model.name,
        "prompt": prompt,
        "requests": requests,
        "unreached": {replica.name: replica.status()["last_error"] for replica in unreached},
        "dropped": list(log.dropped),
        "cache_key": await off_loop_if_heavy(partial(operation.cache_key, context)),
    }


def _pooling_field(body: Json) -> str | None:
    inputs = body.get("input")
    if isinstance(inputs, list) and inputs and not isinstance(inputs[0], dict):
        return "input"
    return next((field for field in _POOLING_ONLY if field in body), None)


def _upstream_request(group: ChoiceGroup, replica: Replica, prepared: PreparedRequest) -> Json:
    request = prepared.backend.encode(group.backend_request(prepared)).request
    return {
        "replica": replica.name,
        "api": prepared.backend.api,
        "engine": prepared.backend.capabilities.engine,
        "method": request.method,
        "url": replica.endpoint.url + request.path,
        "body": load_nested(bytes(request.body).decode()),
    }


class _NoSink:
    def write(self, events: list[Event]) -> Backpressure:
        raise AssertionError("Planning generates nothing.")
