"""What would go upstream for a request, worked out by the code that sends it."""

import orjson

from gateway.access import Caller
from gateway.config.schema import Limits
from gateway.core.errors import InvalidRequest
from gateway.core.events import Backpressure, Event
from gateway.core.parameters import Json
from gateway.core.record import Record
from gateway.core.requests import TextRequest
from gateway.fronts import chat, completions, messages, responses, triton
from gateway.fronts.limits import check_limits
from gateway.generation.assignment import PreparedRequest
from gateway.generation.generation import Generation
from gateway.generation.part import ChoiceGroup
from gateway.generation.settings import apply_settings
from gateway.pipeline import cache_key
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


def decode_any(body: Json, api: str | None, limits: Limits) -> TextRequest:
    """Without `api`, the fields tell. A Triton request names its model in the body here."""
    api = api or next((api for field, api in _API_BY_FIELD.items() if field in body), "chat")
    size = len(orjson.dumps(body))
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
    """Raises what the request itself would be refused with."""
    check_limits(request, runtime.config.limits)
    model, adapter = await runtime.find(request.model, caller)
    await model.until_usable()
    request = apply_settings(request, model.config)
    record = Record("", "explain", 0.0, dropped=request.dropped)
    parts = await Generation(model, request, adapter, record, _NoSink()).plan()
    replicas = [replica for replica in model.pool.replicas if replica.config.weight]
    unreached = [replica for replica in replicas if replica.capabilities is None]
    prompt, requests = None, []
    for part in parts:
        assignments = [
            (replica, assignment)
            for replica in replicas
            if part.accepts(replica) and (assignment := part.translation.assignment(replica))
        ]
        if not assignments and part.refusal and not unreached:
            raise part.refusal
        for replica, assignment in assignments:
            record.note_dropped(assignment.dropped)
            requests.append(_upstream_request(part, replica, assignment))
            prompt = assignment.chat.text if assignment.chat else prompt
    if not requests and request.kind == "chat" and model.prompter:
        prompt = parts[0].translation.chat_prompt().text
    return {
        "model": model.name,
        "prompt": prompt,
        "requests": requests,
        "unreached": {replica.name: replica.status()["last_error"] for replica in unreached},
        "dropped": list(record.dropped),
        "cache_key": cache_key(model, request, caller),
    }


def _upstream_request(part: ChoiceGroup, replica: Replica, assignment: PreparedRequest) -> Json:
    request = assignment.backend.encode(part.job(assignment)).request
    return {
        "replica": replica.name,
        "api": assignment.backend.api,
        "engine": assignment.backend.capabilities.engine,
        "method": request.method,
        "url": replica.endpoint.url + request.path,
        "body": orjson.loads(request.body),
    }


class _NoSink:
    def write(self, events: list[Event]) -> Backpressure:
        raise AssertionError("Planning generates nothing.")
