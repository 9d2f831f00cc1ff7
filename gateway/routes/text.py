"""The routes that generate text, in every front's API."""

from functools import partial

from gateway import pipeline
from gateway.core.record import Record
from gateway.fronts import chat, completions, messages, responses, triton
from gateway.fronts.base import Front
from gateway.routes.admission import BYTES_A_TOKEN
from gateway.routes.answers import StreamedAnswer, WholeAnswer
from gateway.routes.call import HttpCall
from gateway.routes.route import Route, with_and_without_v1


async def _generate(front: Front, call: HttpCall) -> None:
    request, encoder = front.decode(await call.json())
    request.size = call.size
    record, caller = call.record, call.caller
    record.stream = request.stream
    sink = StreamedAnswer(call, encoder) if request.stream else WholeAnswer(call, encoder)
    try:
        await pipeline.answer(call.runtime, caller, request, call.cache_control, record, sink)
        sink.finish()
    finally:
        if caller.limited:
            caller.spend(_tokens_used(record, call.size, sink.pieces))
        sink.close()


def _tokens_used(record: Record, size: int, pieces: int) -> int:
    """Estimated where there is no usage, or leaving before the end would get round the limit."""
    if record.usage:
        return record.usage.prompt_tokens + record.usage.completion_tokens
    was_worked_on = pieces or (record.backend and record.error is None)
    return size // BYTES_A_TOKEN + pieces if was_worked_on else 0


def _route(name: str, path: str, front: Front) -> Route:
    handler = partial(_generate, front)
    return Route(name, with_and_without_v1(path), handler, error_body=front.error_body)


def _triton_route(action: str, streams: bool) -> Route:
    async def handler(call: HttpCall) -> None:
        model, version = call.path_parameter("model"), call.path_parameter("version", "1")
        await _generate(triton.front(model, version, streams, call.runtime.config.limits), call)

    paths = (
        f"/v2/models/{{model:path}}/versions/{{version}}/{action}",
        f"/v2/models/{{model:path}}/{action}",
    )
    return Route("generate", paths, handler, error_body=triton.error_body)


ROUTES = (
    _route("chat", "/chat/completions", chat.FRONT),
    _route("completions", "/completions", completions.FRONT),
    _route("responses", "/responses", responses.FRONT),
    _route("messages", "/messages", messages.FRONT),
    _triton_route("generate", streams=False),
    _triton_route("generate_stream", streams=True),
)
