"""The ASGI application: routing, CORS and the lifespan."""

import contextlib
import os
import re
from collections.abc import AsyncIterator
from pathlib import Path

from starlette import routing
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from gateway.config.schema import Config
from gateway.core.errors import NotFound
from gateway.fronts import triton
from gateway.loader import Loader
from gateway.routes import ROUTES
from gateway.routes.route import HttpCall, Route, RouteApp
from gateway.server.writer import WRITER
from gateway.service import Service

_EXPOSED_HEADERS = (
    "retry-after",
    "x-request-id",
    "x-gateway-backend",
    "x-gateway-cache",
    "x-gateway-dropped",
    "x-gateway-fallback",
)
# What comes of a base URL with a final slash, or with a `/v1` that the client adds again.
_SLIPS = re.compile(r"^(/+v1)(?=/+v1/)|/+(?=/)|(?<=[^/])(?<!/admin)/+$")


def create_app(config: Config | str | os.PathLike[str]) -> "App":
    """The gateway, for any ASGI server that runs the lifespan. A path is watched for edits."""
    if isinstance(config, Config):
        return App(Service(config))
    loader, path = Loader(), Path(config)
    return App(Service(loader.load(path), path, loader))


class App:
    """The gateway as an ASGI application: its routes, and its start and stop."""

    def __init__(self, service: Service) -> None:
        self._service = service
        apps = {
            path: RouteApp(route, service) for route in (*ROUTES, *_UNKNOWN) for path in route.paths
        }
        # A lookup spares the busiest routes the router's patterns.
        self._by_path = {path: app for path, app in apps.items() if "{" not in path}
        routes = [routing.Route(path, app) for path, app in apps.items()]
        self._router = routing.Router(routes, redirect_slashes=False, lifespan=self.lifespan)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._router(scope, receive, send)
            return
        app: ASGIApp | None = self._by_path.get(scope["path"])
        if app is None:
            app, scope["path"] = self._router, _SLIPS.sub("", scope["path"])
        origins = self._service.config.server.cors_origins
        if origins and any(name == b"origin" for name, _ in scope["headers"]):
            scope.pop(WRITER, None)  # The middleware has to see the response.
            app = CORSMiddleware(
                app, origins, ["*"], allow_headers=["*"], expose_headers=_EXPOSED_HEADERS
            )
        await app(scope, receive, send)

    @contextlib.asynccontextmanager
    async def lifespan(self, _: object) -> AsyncIterator[None]:
        """An application that mounts this one has to run it."""
        async with self._service.running():
            yield


async def _not_found(call: HttpCall) -> None:
    raise NotFound(f"There is no route {call.scope['method']} {call.scope['path'][:200]}.")


_UNKNOWN = (
    Route("unknown", ("/v2/{rest:path}",), _not_found, (), triton.error_body),
    Route("unknown", ("/{rest:path}",), _not_found, ()),
)
