"""Embeddings, classification, scoring and pooling, in OpenAI's and vLLM's shapes."""

import base64
import random
import struct
import time
from array import array
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import orjson
from pydantic import Field
from typing_extensions import TypedDict

from gateway.config.schema import Limits
from gateway.core.errors import InvalidRequest
from gateway.core.parameters import Json
from gateway.core.pooling import Form, PoolingRequest, Result, Task
from gateway.fronts.validation import Shape, check_limit, refuse_template


class _Options(TypedDict, total=False):
    truncate_prompt_tokens: Annotated[int, Field(ge=-1, lt=2**31)] | None
    add_special_tokens: bool | None
    use_activation: bool | None


class _Pooling(_Options, total=False):
    encoding_format: Literal["float", "base64"] | None
    dimensions: Annotated[int, Field(ge=1, lt=2**31)] | None


class _Embed(_Pooling, total=False):
    embed_dtype: Literal["float32", "float16"] | None
    endianness: Literal["native", "little", "big"] | None


class _Rerank(_Options, total=False):
    top_n: Annotated[int, Field(ge=0)] | None
    return_documents: bool | None


_SHAPES: dict[Task, Shape] = {
    "embed": Shape(_Embed),
    "classify": Shape(_Options),
    "score": Shape(_Options),
    "rerank": Shape(_Rerank),
    "pooling": Shape(_Pooling),
}
_ID_PREFIXES = {"embed": "embd", "rerank": "score"}
# The names that vLLM's releases have had for the two sides of a score.
_SIDES = (
    ("queries", "documents"),
    ("queries", "items"),
    ("text_1", "text_2"),
    ("data_1", "data_2"),
)


@dataclass(slots=True)
class Presentation:
    """The options that the gateway applies itself, so that they share cache entries."""

    packing: tuple[str, str] | None = None  # For base64: `struct`'s byte order and type.
    top_n: int | None = None
    with_documents: bool = True


def decode(
    task: Task, model: str, body: Json, limits: Limits
) -> tuple[PoolingRequest, Presentation]:
    """`body` is without its `model`, and is changed."""
    _SHAPES[task].check(body)
    refuse_template(body)
    presentation = Presentation()
    if task == "rerank":
        presentation.top_n = body.pop("top_n", None) or None
        presentation.with_documents = body.pop("return_documents", None) is not False
    elif task == "embed":
        order = ">" if body.pop("endianness", None) == "big" else "<"
        code = "e" if body.pop("embed_dtype", None) == "float16" else "f"
        presentation.packing = (order, code) if body.get("encoding_format") == "base64" else None
    read = _with_pairs if task in ("score", "rerank") else _with_inputs
    return read(task, model, body, limits), presentation


def _with_inputs(task: Task, model: str, body: Json, limits: Limits) -> PoolingRequest:
    name = "input" if body.get("messages") is None else "messages"
    if name == "messages" and body.get("input") is not None:
        raise InvalidRequest("Send either 'input' or 'messages', not both.", param="messages")
    value = _take(body, name)
    bare = not isinstance(value, list) or _is_token_ids(value) or _is_conversation(value)
    inputs = [value] if bare else value
    check_limit(name, len(inputs), limits.inputs, "inputs")
    form = _form(inputs[0], name)
    for index, item in enumerate(inputs):
        if form is None or _form(item, name) != form:
            where = name if bare else f"{name}[{index}]"
            wanted = "a text or a list of token ids" if name == "input" else "a conversation"
            raise InvalidRequest(
                f"Invalid '{where}': expected {wanted}, or a list of one such kind; "
                f"got {repr(item)[:60]}.",
                param=where,
            )
        if form == "rich" and isinstance(item, list):
            check_limit(name, len(item), limits.messages, "messages")
    assert form
    return PoolingRequest(model, task, inputs, form, (name,), body, bare)


def _with_pairs(task: Task, model: str, body: Json, limits: Limits) -> PoolingRequest:
    names = ("query", "documents")
    if task == "score":
        given = [sides for sides in _SIDES if sides[0] in body]
        names = next((sides for sides in given if sides[1] in body), (given or _SIDES)[0])
    queries, documents = (_side(body, name, limits) for name in names)
    if len(queries) > 1 and (task == "rerank" or len(queries) != len(documents)):
        choice = "" if task == "rerank" else f", or one for each of the {len(documents)} documents"
        raise InvalidRequest(
            f"'{names[0]}' must be one query{choice}; got {len(queries)}.", param=names[0]
        )
    if len(queries) == 1:
        queries *= len(documents)
    texts = [text for text in (*queries, *documents) if isinstance(text, str)]
    # One long query counts once in the body, and is read with every document.
    check_limit(names[0], sum(map(len, texts)), limits.max_prompt, "max_prompt")
    form: Form = "text" if len(texts) == 2 * len(documents) else "rich"
    pairs = list(zip(queries, documents, strict=True))
    return PoolingRequest(model, task, pairs, form, names, body)


def _side(body: Json, name: str, limits: Limits) -> list[str | Json]:
    value = _take(body, name)
    items = value if isinstance(value, list) else [value]
    check_limit(name, len(items), limits.inputs, "inputs")
    # Cohere's and Jina's clients wrap a text in an object.
    items = [i["text"] if isinstance(i, dict) and i.keys() == {"text"} else i for i in items]
    for item in items:
        if not isinstance(item, str) and not (isinstance(item, dict) and "content" in item):
            raise InvalidRequest(
                f"Invalid '{name}': expected text, or an object with 'content'; "
                f"got {repr(item)[:60]}.",
                param=name,
            )
    return items


def _take(body: Json, name: str) -> Any:
    value = body.pop(name, None)
    if value is None or value == []:
        problem = "is required" if value is None else "must not be empty"
        raise InvalidRequest(f"'{name}' {problem}.", param=name)
    return value


def _form(item: object, name: str) -> Form | None:
    if isinstance(item, list) and _is_conversation(item):
        return "rich"
    if name == "messages":
        return None
    if isinstance(item, list):
        return "tokens" if _is_token_ids(item) else None
    return "text" if isinstance(item, str) else "rich" if isinstance(item, dict) else None


def _is_token_ids(items: list[Any]) -> bool:
    return set(map(type, items)) == {int} and min(items) >= 0


def _is_conversation(items: list[Any]) -> bool:
    return bool(items) and all(isinstance(item, dict) and "role" in item for item in items)


def encode(request: PoolingRequest, presentation: Presentation, results: list[Result]) -> bytes:
    """The answer's body, in the shape of the request's task."""
    task = request.task
    tokens = sum(result.tokens or 0 for result in results)
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    answer: Json = {"id": f"{_ID_PREFIXES.get(task, task)}-{random.getrandbits(64):016x}"}
    if task == "rerank":
        ranking = _ranking(request, presentation, results)
        return orjson.dumps(answer | {"model": request.model, "usage": usage, "results": ranking})
    # Item by item: one call for a large answer would keep the GIL from the event loop.
    data = [
        orjson.Fragment(orjson.dumps(_item(task, index, result, presentation)))
        for index, result in enumerate(results)
    ]
    if task != "embed":
        usage["completion_tokens"] = 0
    answer |= {"object": "list", "created": int(time.time()), "model": request.model}
    return orjson.dumps(answer | {"data": data, "usage": usage})


def _item(task: Task, index: int, result: Result, presentation: Presentation) -> Json:
    if task == "classify":
        return {"index": index, **result.fields}
    if result.vector is None:
        return {"index": index, "object": task, **result.fields}
    embedding = _written(result.vector, presentation.packing)
    return {"index": index, "object": "embedding", "embedding": embedding, **result.fields}


def _written(vector: "array[float]", packing: tuple[str, str] | None) -> list[float] | str:
    if packing is None:
        return vector.tolist()
    if packing == ("<", vector.typecode):
        return base64.b64encode(vector).decode()
    order, code = packing
    try:
        return base64.b64encode(struct.pack(f"{order}{len(vector)}{code}", *vector)).decode()
    except OverflowError:
        raise InvalidRequest(
            "The embedding has values that are too large for 'embed_dtype'.", param="embed_dtype"
        ) from None


def _ranking(
    request: PoolingRequest, presentation: Presentation, results: list[Result]
) -> list[Json]:
    scores = [result.fields["score"] for result in results]
    best = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)[: presentation.top_n]
    ranking = []
    for index in best:
        item: Json = {"index": index}
        if presentation.with_documents:
            document = request.inputs[index][1]
            is_text = isinstance(document, str)
            item["document"] = {
                "text": document if is_text else None,
                "multi_modal": None if is_text else document["content"],
            }
        ranking.append(item | {"relevance_score": scores[index]})
    return ranking
