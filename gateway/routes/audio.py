"""Transcriptions, translations and speech: relayed by the model's name, and never cached."""

import time
from functools import partial

import orjson

from gateway.core.audio import AudioBody
from gateway.core.errors import GatewayError
from gateway.core.events import Backpressure
from gateway.core.sse import encode_event
from gateway.fronts import audio, openai
from gateway.generation.audio import EVENTS, AudioRelay
from gateway.generation.model import Model
from gateway.pipeline import POOL_FAILURES, fall_back, fallbacks_of
from gateway.routes.admission import BYTES_A_TOKEN, admit, model_name, settle
from gateway.routes.answers import STREAM_HEADERS
from gateway.routes.call import HttpCall
from gateway.routes.route import Route, with_and_without_v1
from gateway.web.writer import Headers


class _Outlet:
    def __init__(self, call: HttpCall) -> None:
        self._call = call
        self.text_size = 0  # Of a transcript.

    def whole(self, headers: dict[bytes, bytes], body: bytes) -> None:
        self.text_size = len(body)
        self._call.respond(body, 200, _content_type(headers), _file_name(headers))

    def start(self, headers: dict[bytes, bytes]) -> None:
        content_type = _content_type(headers)
        error_event = _error_event if content_type.startswith(EVENTS) else None
        self._call.record.first_token = time.monotonic()
        self._call.start_stream(content_type, STREAM_HEADERS + _file_name(headers), error_event)

    def write(self, data: bytes) -> Backpressure:
        self.text_size += len(data)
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
        return audio.Form(content_type, await call.body())
    return audio.JsonBody(await call.json())


async def _serve(action: str, call: HttpCall) -> None:
    body, record, outlet = await _read(call), call.record, _Outlet(call)
    model, adapter = await admit(call, model_name(call, body.fields.get("model")))
    streams = str(body.fields.get("stream")).lower() in ("true", "1")
    record.stream = streams or body.fields.get("stream_format") == "sse"

    async def relay(model: Model) -> None:
        fields = settle(call, model, body.fields, lambda _: True)
        path = f"/v1/audio/{action}"
        await AudioRelay(model, adapter, record, path, body, fields, outlet).perform()

    async def relay_or_fall_back() -> None:
        try:
            await relay(model)
        except POOL_FAILURES as error:
            if call.streaming:
                raise
            names, models = fallbacks_of(model, adapter), call.runtime.models
            await fall_back(
                error, names, record, lambda name, _: relay(models[name]), lambda: call.streaming
            )

    refused = False
    try:
        await relay_or_fall_back()
    except GatewayError:
        refused = not call.streaming
        raise
    finally:
        if record.usage:
            call.caller.spend(record.usage.prompt_tokens + record.usage.completion_tokens)
        elif record.backend and not refused:
            # Without a count, the text that was spoken or heard stands for the work.
            size = call.size if action == "speech" else outlet.text_size
            call.caller.spend(size // BYTES_A_TOKEN)


ROUTES = tuple(
    Route(action, with_and_without_v1(f"/audio/{action}"), partial(_serve, action))
    for action in ("transcriptions", "translations", "speech")
)
