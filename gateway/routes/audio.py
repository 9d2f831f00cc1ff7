"""Transcriptions, translations and speech: relayed by the model's name, and never cached."""

import time
from functools import partial

import orjson

from gateway.core.concurrency import off_loop_if_heavy
from gateway.core.errors import GatewayError
from gateway.core.events import Backpressure
from gateway.core.sse import encode_event
from gateway.fronts import audio, openai
from gateway.pipeline.audio import AudioBody, AudioOperation
from gateway.routes.route import STREAM_HEADERS, HttpCall, Route, with_and_without_v1
from gateway.server.writer import Headers


class _Response:
    """An `AudioSink` that writes to the client."""

    def __init__(self, call: HttpCall) -> None:
        self._call = call

    def whole(self, headers: dict[bytes, bytes], body: bytes) -> None:
        self._call.respond(body, 200, _content_type(headers), _file_name(headers))

    def start(self, headers: dict[bytes, bytes]) -> None:
        content_type = _content_type(headers)
        error_event = _error_event if content_type.startswith(b"text/event-stream") else None
        self._call.log.first_token = time.monotonic()
        self._call.start_stream(content_type, STREAM_HEADERS + _file_name(headers), error_event)

    def write(self, data: bytes) -> Backpressure:
        return self._call.writer.write(data)

    def end(self, data: bytes) -> None:
        self._call.writer.end(data)


def _content_type(headers: dict[bytes, bytes]) -> bytes:
    return headers.get(b"content-type", b"application/octet-stream")


def _file_name(headers: dict[bytes, bytes]) -> Headers:
    return [(name, value) for name, value in headers.items() if name == b"content-disposition"]


def _error_event(error: GatewayError) -> bytes:
    return encode_event(orjson.dumps(openai.error_body(error)))


async def _read(call: HttpCall) -> AudioBody:
    content_type = call.headers.get(b"content-type", b"")
    if audio.is_form(content_type):
        return await off_loop_if_heavy(partial(audio.Form, content_type, await call.body()))
    return audio.JsonBody(await call.json())


async def _serve(action: str, call: HttpCall) -> None:
    body = await _read(call)
    model = call.model_name(body.fields.get("model"))
    operation = AudioOperation(action, model, body, _Response(call))
    call.log.stream = operation.stream
    await call.serve(operation)


ROUTES = tuple(
    Route(action, with_and_without_v1(f"/audio/{action}"), partial(_serve, action))
    for action in ("transcriptions", "translations", "speech")
)
