"""What happens to a field or an input that a replica cannot honour."""

from collections.abc import Collection, Iterable

from gateway.core.errors import Unsupported
from gateway.core.parameters import HINTS, KNOWN, PREFERENCES, Json, is_neutral
from gateway.core.pooling import PoolingRequest

_DISPENSABLE = HINTS | PREFERENCES
_IDLE_WHEN_GREEDY = frozenset({"seed", "top_p", "top_k", "min_p"})


def drop_or_refuse(fields: Json, unhonoured: Iterable[str], engine: str) -> tuple[str, ...]:
    """Name those that may be dropped, and refuse the first that would change the answer."""
    dropped = []
    for name in unhonoured:
        value = fields[name]
        if value is None or (name in KNOWN and is_neutral(name, value)):
            continue
        idle = name in _IDLE_WHEN_GREEDY and fields.get("temperature") == 0
        if name in KNOWN and name not in _DISPENSABLE and not idle:
            raise refusal(name, f"{engine} cannot honour it")
        dropped.append(name)
    return tuple(dropped)


def refusal(name: str, reason: str) -> Unsupported:
    """The error for a field that a request could do without."""
    return Unsupported(
        f"'{name}' is not supported for this model: {reason}. "
        "Leave it out, or list it in the model's `drop_params`.",
        param=name,
    )


def json_schema(response_format: Json, name: str) -> Json | None:
    """The schema that a `response_format` asks for; None for any JSON object."""
    if response_format["type"] == "json_object":
        # llama.cpp lets a schema stand beside this type.
        schema = response_format.get("schema")
        return schema if schema and isinstance(schema, dict) else None
    schema = (response_format.get("json_schema") or {}).get("schema")
    if response_format["type"] != "json_schema" or not isinstance(schema, dict):
        raise Unsupported(
            f"'{name}' must have the type json_object, or json_schema with a "
            "`json_schema.schema` object.",
            param=name,
        )
    return schema


def is_guided(fields: Json) -> bool:
    """Whether a `response_format` constrains the answer."""
    return not is_neutral("response_format", fields.get("response_format"))


# Embeddings, classes and scores.

TOKEN_IDS_ADVICE = (
    "LangChain's OpenAIEmbeddings sends OpenAI's token ids in place of the text, "
    "unless it is given check_embedding_ctx_length=False."
)

# vLLM's options that change a result, each with the value that does not.
_SHAPING: Json = {
    "truncate_prompt_tokens": None,
    "truncation_side": "right",
    "padding": "do_not_pad",
    "add_special_tokens": True,
    "use_activation": True,
    "normalize": True,
    "activation": True,
    "softmax": True,
    "max_tokens_per_query": 0,
    "max_tokens_per_doc": 0,
    "instruction": "",
    "chat_template_kwargs": {},
    "mm_processor_kwargs": {},
}
_WORK = {
    "embed": "embeddings",
    "classify": "classification",
    "score": "scoring",
    "rerank": "reranking",
    "pooling": "/pooling",
}


def screen_options(fields: Json, honoured: Collection[str], server: str) -> list[str]:
    """Refuse an option that the server would ignore. Returns the names that are not options."""
    for name, value in fields.items():
        if name in _SHAPING and name not in honoured and value not in (None, _SHAPING[name]):
            raise refusal(name, f"{server} cannot honour it")
    return [name for name in fields if name not in _SHAPING and name not in honoured]


def wrong_task(request: PoolingRequest, reason: str) -> Unsupported:
    """The error for a model that does another task."""
    return Unsupported(
        f"The model '{request.model}' does not serve {_WORK[request.task]}: {reason}.",
        param="model",
    )


def wrong_form(request: PoolingRequest) -> Unsupported:
    """The error for inputs of a kind that the replica does not take."""
    name = request.names[-1]
    if request.form == "tokens":
        message = f"This model takes '{name}' as text, not token ids. {TOKEN_IDS_ADVICE}"
    else:
        message = f"This model's replicas take plain text, not messages or images, in '{name}'."
    return Unsupported(message, param=name)
