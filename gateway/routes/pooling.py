"""Embeddings, classification, scoring, reranking and pooling.

None of them falls back: another model's vectors, labels or scores would pass for this one's.
"""

from functools import partial

from gateway.core.parameters import KNOWN
from gateway.core.pooling import Task
from gateway.fronts import pooling
from gateway.generation.concurrency import off_loop_if_large
from gateway.generation.pooling import Pooling
from gateway.routes.admission import BYTES_A_TOKEN, admit, model_name, settle
from gateway.routes.call import HttpCall
from gateway.routes.route import Route, with_and_without_v1

_FOR_GENERATING = KNOWN - {
    "truncate_prompt_tokens",
    "add_special_tokens",
    "priority",
    "cache_salt",
    "user",
}
# The defaults that only some tasks take.
_TASKS_OF = {
    "dimensions": ("embed", "pooling"),
    "encoding_format": ("embed", "pooling"),
    "top_n": ("rerank",),
}


def _suits(task: Task, name: str) -> bool:
    return name not in _FOR_GENERATING and task in _TASKS_OF.get(name, (task,))


async def _serve(task: Task, call: HttpCall) -> None:
    body = await call.json()
    name = model_name(call, body.pop("model", None))
    model, adapter = await admit(call, name)
    body = settle(call, model, body, partial(_suits, task))
    limits, record = call.runtime.config.limits, call.record
    request, presentation = await off_loop_if_large(
        call.size, lambda: pooling.decode(task, name, body, limits)
    )
    work = Pooling(model, adapter, request, call.size, record)
    refused = False
    try:
        results = await work.run(call.caller.name, call.cache_control)
    except Exception:
        refused = True
        raise
    finally:
        tokens = record.usage.prompt_tokens if record.usage else 0
        # Estimated where there is no count, or leaving before the end would get round the limit.
        is_counted = record.usage and len(work.results) == len(request.inputs)
        if record.backend and not (refused or is_counted):
            tokens = max(tokens, call.size // BYTES_A_TOKEN)
        call.caller.spend(tokens)
    size = work.size + sum(len(result.vector or ()) for result in results)
    call.respond(
        await off_loop_if_large(size, lambda: pooling.encode(request, presentation, results))
    )


def _route(name: str, task: Task, *more_paths: str) -> Route:
    return Route(name, (*with_and_without_v1(f"/{name}"), *more_paths), partial(_serve, task))


ROUTES = (
    _route("embeddings", "embed"),
    _route("classify", "classify"),
    _route("score", "score"),
    _route("rerank", "rerank", "/v2/rerank"),
    _route("pooling", "pooling"),
)
