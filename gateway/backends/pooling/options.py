"""What becomes of the options and inputs that only some servers take."""

from collections.abc import Collection

from gateway.backends.screening import refusal
from gateway.core.errors import Unsupported
from gateway.core.parameters import Json
from gateway.core.pooling import PoolingRequest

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
    return Unsupported(
        f"The model '{request.model}' does not serve {_WORK[request.task]}: {reason}.",
        param="model",
    )


def wrong_form(request: PoolingRequest) -> Unsupported:
    name = request.names[-1]
    if request.form == "tokens":
        message = f"This model takes '{name}' as text, not token ids. {TOKEN_IDS_ADVICE}"
    else:
        message = f"This model's replicas take plain text, not messages or images, in '{name}'."
    return Unsupported(message, param=name)
