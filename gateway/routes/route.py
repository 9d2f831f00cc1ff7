"""Runs a route as an ASGI application: its key, its errors and its access log."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Literal

from starlette.types import Receive, Scope, Send

from gateway.core.errors import GatewayError, Unavailable, WrongMethod
from gateway.core.parameters import Json
from gateway.fronts import messages, openai
from gateway.routes.call import HttpCall
from gateway.server.body import ClientLeft
from gateway.server.writer import WRITER, AsgiWriter
from gateway.service import Service

logger = logging.getLogger(__name__)

# Routes that belong to no one API.
_SHARED = ("models", "unknown")
POST, GET = ("POST",), ("GET", "HEAD")
CLIENT_LEFT = 499


@dataclass(frozen=True, slots=True)
class Route:
    """Some paths, and what serves them."""

    name: str  # In logs, metrics and spans.
    paths: tuple[str, ...]  # In Starlette's notation.
    handler: Callable[[HttpCall], Awaitable[None]]
    methods: tuple[str, ...] = POST  # Any, if empty.
    error_body: Callable[[GatewayError], Json] = openai.error_body
    needs: Literal["nothing", "key", "admin"] = "key"
    observed: bool = True


def with_and_without_v1(path: str) -> tuple[str, str]:
    """Both forms of a path, since base URLs are written with and without `/v1`."""
    return f"/v1{path}", path


class RouteApp:
    """A route as an ASGI application."""

    def __init__(self, route: Route, service: Service) -> None:
        self._route = route
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route, service = self._route, self._service
        writer = scope.get(WRITER) or AsgiWriter(receive, send)
        call = HttpCall(service, route.name, scope, receive, writer)
        log = call.log
        if route.observed:
            service.observer.started(log)
        try:
            self._let_in(call)
            await route.handler(call)
        except GatewayError as error:
            call.fail(_without_frames(error), self._error_shape(call))
        except ClientLeft:
            log.status = CLIENT_LEFT
        except asyncio.CancelledError:
            if not writer.left:
                call.fail(Unavailable("The gateway is shutting down."), route.error_body)
                raise
            log.status = CLIENT_LEFT
        except Exception:
            logger.exception("The request %s failed unexpectedly.", log.id)
            message = f"The gateway failed unexpectedly. Its log tells why, under {log.id}."
            call.fail(GatewayError(message), route.error_body)
        finally:
            if call.footprint:
                call.footprint.release()
            log.ended = time.monotonic()
            if route.observed:
                service.observer.finished(log)
            if type(writer) is AsgiWriter:
                await writer.close()

    def _error_shape(self, call: HttpCall) -> Callable[[GatewayError], Json]:
        if self._route.name in _SHARED and call.speaks_anthropic:
            return messages.FRONT.error_body
        return self._route.error_body

    def _let_in(self, call: HttpCall) -> None:
        route, access = self._route, call.runtime.access
        if route.needs != "nothing":
            call.caller = access.identify(call.headers)
            call.log.key = call.caller.name
        if route.needs == "admin":
            client = call.scope.get("client")
            access.require_admin(call.headers, client[0] if client else None)
        if route.methods and call.scope["method"] not in route.methods:
            raise WrongMethod(call.scope["method"], route.methods)


def _without_frames(error: GatewayError) -> GatewayError:
    """The access log keeps the error, and its frames would keep the whole request alive."""
    error.__context__ = error.__cause__ = None
    return error.with_traceback(None)
