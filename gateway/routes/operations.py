"""The routes for operators: health, metrics and `/admin`."""

import json
from functools import partial

from gateway.core.errors import InvalidRequest, ModelNotFound, NotFound
from gateway.observe.logs import MAX_CLIENT_TEXT
from gateway.observe.page import admin_page
from gateway.observe.recent import group_repeats
from gateway.pipeline.explaining import decode_any, explain
from gateway.routes.route import GET, POST, HttpCall, Route

_LISTED = 1000


async def _live(call: HttpCall) -> None:
    call.respond_json({"status": "ok"})


async def _ready(call: HttpCall) -> None:
    service = call.service
    if service.ready:
        call.respond_json({"status": "ready"})
    else:
        call.respond_json({"status": "shutting down" if service.draining else "starting"}, 503)


async def _metrics(call: HttpCall) -> None:
    body, content_type = await call.service.observer.metrics()
    call.respond(body, content_type=content_type.encode())


async def _page(call: HttpCall) -> None:
    if not call.scope["path"].endswith("/"):
        # Relative, like the page's own links, so that it works under a proxy's path prefix.
        call.respond(b"", 307, extra=[(b"location", b"admin/")])
        return
    html, headers = admin_page()
    content_type = headers.pop("content-type").encode()
    call.respond(html, 200, content_type, [(k.encode(), v.encode()) for k, v in headers.items()])


async def _status(call: HttpCall) -> None:
    call.respond_json(await call.service.observer.overview())


async def _requests(call: HttpCall) -> None:
    query = call.query()
    failed, grouped = _pop_flag(query, "failed"), _pop_flag(query, "grouped")
    limit = query.pop("limit", str(_LISTED))
    if query:
        message = "This route takes 'failed', 'grouped' and 'limit'."
        raise InvalidRequest(message, param=next(iter(query)))
    if not (limit.isascii() and limit.isdigit() and len(limit) < 10):
        raise InvalidRequest("'limit' must be a whole number.", param="limit")
    entries = await call.service.observer.requests(failed)
    if grouped:
        entries = group_repeats(entries)
    call.respond(json.dumps({"data": entries[: int(limit)]}).encode())


def _pop_flag(query: dict[str, str], name: str) -> bool:
    value = query.pop(name, "false").lower()
    if value not in ("true", "false", "1", "0"):
        raise InvalidRequest(f"'{name}' must be true or false.", param=name)
    return value in ("true", "1")


async def _request(call: HttpCall) -> None:
    wanted = call.path_parameter("id")[:MAX_CLIENT_TEXT]
    entries = await call.service.observer.requests(failed=False)
    # A client may send one id twice. What it looks for is then the failure.
    found = [entry for entry in entries if entry["id"] == wanted]
    if not found:
        raise NotFound(f"No request with the id '{wanted}' is among the recent ones.")
    call.respond(json.dumps(min(found, key=lambda entry: not entry["error"])).encode())


async def _explain(call: HttpCall) -> None:
    request = await call.decoded(
        partial(decode_any, api=call.query().get("api"), limits=call.runtime.config.limits)
    )
    await call.respond_large_json(await explain(call.runtime, call.caller, request))


async def _clear_cache(call: HttpCall) -> None:
    query = call.query()
    model = query.pop("model", None)
    # A misspelt parameter must not widen the request to every model.
    if query:
        raise InvalidRequest("This route takes one parameter: 'model'.", param=next(iter(query)))
    if (await call.body()).strip():
        raise InvalidRequest("This route takes no body. Name a model as '?model=NAME'.")
    if model is not None and model not in call.runtime.models:
        raise ModelNotFound(f"The config has no model '{model[:200]}'.", param="model")
    await call.runtime.cache.clear(model)
    call.respond_json({"cleared": list(call.runtime.models) if model is None else [model]})


_quiet = partial(Route, methods=GET, observed=False)

ROUTES = (
    _quiet("health", ("/health", "/v2/health/live"), _live, needs="nothing"),
    _quiet("ready", ("/ready", "/v2/health/ready"), _ready, needs="nothing"),
    _quiet("metrics", ("/metrics",), _metrics),
    _quiet("admin", ("/admin/", "/admin"), _page, needs="nothing"),
    _quiet("admin", ("/admin/status",), _status, needs="admin"),
    _quiet("admin", ("/admin/requests",), _requests, needs="admin"),
    _quiet("admin", ("/admin/requests/{id:path}",), _request, needs="admin"),
    _quiet("admin", ("/admin/explain",), _explain, methods=POST, needs="admin"),
    _quiet("admin", ("/admin/cache",), _clear_cache, methods=("DELETE",), needs="admin"),
)
