"""The routes that read text and generate none: embeddings, classes, scores and tokens."""

from functools import partial

from gateway.core.concurrency import off_loop_if_heavy
from gateway.core.parameters import Json
from gateway.core.pooling import Task
from gateway.core.requests import TextRequest
from gateway.fronts import messages, tokens
from gateway.pipeline.pooling import PoolingOperation
from gateway.pipeline.tokens import DetokenizeOperation, TokenizeOperation
from gateway.routes.models import for_one_model, implied_name
from gateway.routes.route import GET, HttpCall, Route, with_and_without_v1


async def _pool(task: Task, call: HttpCall) -> None:
    body = await call.json()
    model = call.model_name(body.pop("model", None))
    operation = PoolingOperation(task, model, body, call.size, call.cache_control)
    await call.serve(operation)
    call.respond(await operation.answer())


async def tokenize_request(call: HttpCall, request: TextRequest) -> TokenizeOperation:
    """Find the tokens that the model would get for a text request."""
    call.log.dropped = request.dropped
    operation = TokenizeOperation(request, call.runtime.config.limits)
    await call.serve(operation)
    return operation


async def _tokenize(call: HttpCall) -> None:
    body = await call.json()
    model = implied_name(call, body.pop("model", None))
    others = await off_loop_if_heavy(partial(tokens.check_tokenize, body))
    for field in others:
        del body[field]
    request = TextRequest(model, "chat" if "messages" in body else "completion", body)
    request.dropped = others
    done = await tokenize_request(call, request)
    await call.respond_large_json(tokens.tokenize_answer(done.tokens, done.context_length))


async def _detokenize(call: HttpCall) -> None:
    def checked(body: Json) -> tuple[str, list[int]]:
        model = implied_name(call, body.pop("model", None))
        call.log.dropped = tokens.check_detokenize(body)
        return model, body["tokens"]

    operation = DetokenizeOperation(*await call.decoded(checked))
    await call.serve(operation)
    await call.respond_large_json({"prompt": operation.text})


async def _tokenizer_info(call: HttpCall) -> None:
    """The special tokens, as lm-eval reads them from vLLM. One that nobody tells is null."""
    name = implied_name(call, call.query().get("model"))
    model = (await call.runtime.catalog.find(name, call.caller)).model
    await model.until_usable()
    special = dict.fromkeys(("bos_token", "eos_token", "pad_token"))
    if served := next(
        (capabilities.template for capabilities in model.capabilities() if capabilities.template),
        None,
    ):
        special |= {"bos_token": served.bos_token or None, "eos_token": served.eos_token or None}
    call.respond_json(special | (model.files.special_tokens if model.files else {}))


async def _count(call: HttpCall) -> None:
    done = await tokenize_request(call, await call.decoded(messages.decode_count))
    call.respond_json({"input_tokens": len(done.tokens.ids)})


def _pooling_route(name: str, task: Task, *more_paths: str) -> Route:
    return Route(name, (*with_and_without_v1(f"/{name}"), *more_paths), partial(_pool, task))


def _token_paths(path: str) -> tuple[str, ...]:
    return *with_and_without_v1(path), *for_one_model(path)


ROUTES = (
    _pooling_route("embeddings", "embed"),
    _pooling_route("classify", "classify"),
    _pooling_route("score", "score"),
    _pooling_route("rerank", "rerank", "/v2/rerank"),
    _pooling_route("pooling", "pooling"),
    Route("tokenize", _token_paths("/tokenize"), _tokenize),
    Route("detokenize", _token_paths("/detokenize"), _detokenize),
    Route("models", _token_paths("/tokenizer_info"), _tokenizer_info, GET, observed=False),
    Route(
        "count_tokens",
        with_and_without_v1("/messages/count_tokens"),
        _count,
        error_body=messages.FRONT.error_body,
    ),
)
