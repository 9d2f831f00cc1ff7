"""The Responses API's routes: generating, counting, and reading or deleting what is stored."""

import logging
from functools import partial

from gateway.core.concurrency import off_loop_if_heavy
from gateway.core.errors import InvalidRequest, NotFound, Unavailable
from gateway.core.parameters import Json
from gateway.core.requests import TextRequest
from gateway.fronts.responses.answer import ResponsesEncoder, error_body
from gateway.fronts.responses.request import STORE_IS_OFF, decode_request, load_history, own_items
from gateway.fronts.responses.store import ResponseStore
from gateway.fronts.responses.tools import Toolbox
from gateway.routes.models import implied_name
from gateway.routes.route import GET, HttpCall, Route, with_and_without_v1
from gateway.routes.tasks import tokenize_request
from gateway.routes.text import generate

logger = logging.getLogger(__name__)

_USUAL_PAGE, _MAX_PAGE = 20, 100


async def _create(call: HttpCall) -> None:
    body, store = await call.json(diagnose=decode_request), _store(call)
    request, toolbox, history = await _decode(call, body, store)
    if store is None or body.get("store") is False:
        return await generate(call, request, ResponsesEncoder(body, toolbox))
    encoder = ResponsesEncoder(body, toolbox, store=True)

    async def save(ending: bytes) -> bytes:
        """The client has its answer even if the store fails, and the answer then says so."""
        if encoder.response is None:
            return ending
        try:
            await store.save(encoder.response, [*history, *own_items(body)], request.size)
        except Unavailable as error:
            logger.warning("The response to %s was not stored. %s", call.log.id, error.message)
            call.log.note_dropped(("store",))
            return encoder.unstored(ending)
        return ending

    return await generate(call, request, encoder, save)


async def _count(call: HttpCall) -> None:
    body, store = await call.json(diagnose=decode_request), _store(call)
    body["model"] = implied_name(call, body.get("model"))
    request, _, _ = await _decode(call, body, store)
    done = await tokenize_request(call, request)
    call.respond_json({"object": "response.input_tokens", "input_tokens": len(done.tokens.ids)})


async def _decode(
    call: HttpCall, body: Json, store: ResponseStore | None
) -> tuple[TextRequest, Toolbox, list[Json]]:
    history = await load_history(body, store) if store else None
    request, toolbox = await off_loop_if_heavy(partial(decode_request, body, history))
    request.size = call.size + (store.size if store else 0)
    return request, toolbox, history or []


async def _retrieve_or_delete(call: HttpCall) -> None:
    store, response_id = _needed_store(call), call.path_parameter("id")
    if call.scope["method"] == "DELETE":
        await store.delete(response_id)
        call.respond_json({"id": response_id, "object": "response", "deleted": True})
    elif call.query().get("stream", "false").lower() != "false":
        raise InvalidRequest("A stored response cannot be streamed again.", param="stream")
    else:
        call.respond_json(await store.response(response_id))


async def _input_items(call: HttpCall) -> None:
    items = await _needed_store(call).input_items(call.path_parameter("id"))
    call.respond_json(_page(items, call.query()))


def _page(items: list[Json], query: dict[str, str]) -> Json:
    order, limit = query.get("order", "desc"), query.get("limit", str(_USUAL_PAGE))
    if order not in ("asc", "desc"):
        raise InvalidRequest("'order' must be asc or desc.", param="order")
    if limit not in map(str, range(1, _MAX_PAGE + 1)):
        raise InvalidRequest(f"'limit' must be from 1 to {_MAX_PAGE}.", param="limit")
    if order == "desc":
        items.reverse()
    if after := query.get("after"):
        ids = [item["id"] for item in items]
        if after not in ids:
            raise NotFound(f"The response has no input item '{after[:100]}'.", param="after")
        items = items[ids.index(after) + 1 :]
    data = items[: int(limit)]
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    has_more = len(items) > len(data)
    return {
        "object": "list",
        "data": data,
        "first_id": first,
        "last_id": last,
        "has_more": has_more,
    }


def _store(call: HttpCall) -> ResponseStore | None:
    config = call.runtime.config
    if not config.responses.store:
        return None
    reserve = call.footprint.add_bytes if call.footprint else None
    ttl, max_size = config.responses.ttl, config.server.max_body
    return ResponseStore(call.runtime.responses, call.caller.name, ttl, max_size, reserve)


def _needed_store(call: HttpCall) -> ResponseStore:
    if store := _store(call):
        return store
    raise InvalidRequest(f"This route is off: {STORE_IS_OFF}.")


def _paths(rest: str = "") -> tuple[str, str]:
    return with_and_without_v1(f"/responses{rest}")


ROUTES = (
    Route("responses", _paths(), _create, error_body=error_body),
    Route("count_tokens", _paths("/input_tokens"), _count, error_body=error_body),
    Route("stored_responses", _paths("/{id}"), _retrieve_or_delete, (*GET, "DELETE")),
    Route("stored_responses", _paths("/{id}/input_items"), _input_items, GET),
)
