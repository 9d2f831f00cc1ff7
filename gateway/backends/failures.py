"""Whose fault a replica's error is. Statuses alone mislead, so the message counts too."""

import re
from itertools import dropwhile

from gateway.backends.documents import excerpt, parse
from gateway.core.capabilities import Capabilities
from gateway.core.errors import (
    AdapterGone,
    ContextOverflow,
    GatewayError,
    HistoryRefused,
    InvalidRequest,
    KeyRefused,
    NoChatTemplate,
    ReplicaBusy,
    ReplicaError,
    ReplicaLoading,
    UnreadableAttachment,
    Unsupported,
)
from gateway.core.parameters import Json
from gateway.core.redaction import shorten

NO_GUIDED_DECODER = "set `guided_decoding_backend` to xgrammar in TensorRT-LLM's core model"
ABSENT = (404, 405, 501)
_MESSAGE_LENGTH = 2000


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


_OVERFLOW = _any_of(
    r"context_length_exceeded|exceed_context_size",
    r"maximum context length|exceeds the available context size",
    r"longer than the (maximum model|model's context) length",
    r"exceeds maximum input length|(prompt|input) (length|is) .{0,60}(exceed|too long)",
    r"should not exceed max_(num_tokens|seq_len)",
    r"`inputs` (tokens \+|must have less than)",
    r"too large to process",
)
_NO_TEMPLATE = _any_of(
    r"default chat template|provide a chat template",
    r"no chat template|tokenizer\.chat_template is not set",
)
_TEXT_ONLY = _any_of(
    r"is not a multimodal model|at most 0 (image|audio|video)|(image|audio) input is not supported",
    r"does not support (image input|vision|multimodal)",
)
# What the templates of many model families say, which servers pass on.
_STRICT_TEMPLATE = _any_of(
    r"roles must alternate|no user query found|single tool-calls? at once|unexpected role",
    r"system message must be at the beginning|conversation must start with|first user message",
    r"no previous assistant message|no matching tool_call_id|assistant message must have",
    r"not the same number of function calls",
)
_UNKNOWN_MODEL = _any_of(
    r"unknown (model|lora)|model\b.{0,300}(does not exist|not found)|has never been loaded"
)
# llama.cpp and Ollama answer these with status 500.
_MISTAKE_UNDER_500 = _any_of(
    r"json\.exception|jinja exception|unsupported param|input is not supp",
    r"^(failed|unable) to (parse|convert) (tools|messages|(the )?grammar|json schema)",
    r"^invalid (json schema|format|image|tool|message)|^json schema conversion failed",
    r"^(assistant response prefill|cannot have 2 or more assistant|tools param requires)",
    r"^(failed to (load|process|decode) (image|audio)|image: unknown format)",
    r"does not support (tools|thinking|embeddings|insert|vision|generate|chat)",
)
# TGI gives every error in a stream the same `http_status_code`, so only these tell them apart.
_MISTAKE_IN_STREAM = _any_of(r"^(input validation|template|tool) error|^missing template")
_OVERLOADED = _any_of(r"^model is overloaded|^server busy")
# Errors of validation quote the request, so their words prove nothing about the server.
_QUOTES_INPUT = _any_of(r"^\W*\[|validation error|input_value|'loc'")
_TRITON_MISTAKE = _any_of(
    r"unable to parse|failed to parse the request|attempt to access json",
    r"expected number of inputs|unexpected (inference input|shape)|has invalid type",
    r"lora_name|lora .{0,80} is not supported",
    r"must be (in|at least|non-negative|greater|less|between|an? |positive)",
    r"invalid (arg|value|param|request|input|json|schema)|cannot be empty|validation ?error",
    r"grammar error|(sample|more than \d+) logprobs|out-of-vocab",
    r"cannot identify image",
    # TensorRT-LLM's checks of a request's options.
    r"assertion failed: (mMaxNewTokens|\w+\.value\(\)) [<>]|does not support with beam search",
)
# What Triton's Python backend and TensorRT-LLM's C++ put after a message.
_STACK = re.compile(r"\s+At:\n.*| \(\S+\.(?:cpp|cu|h):\d+\).*", re.DOTALL)
# Its own faults, which it may report under status 400 even on `infer`.
_TRITON_FAULT = _any_of(
    r"unknown model|not ready|cuda|out of memory|stub process|failed to process"
)
_TRITON_BUSY = _any_of(r"maximum queue size|request timeout expired|too many requests")
# The log leaves a replica's own text out, so it tells the usual causes in these words.
_CAUSES = (
    (_any_of(r"out of memory|outofmemory|\boom\b|failed to allocate"), "it ran out of memory"),
    (_UNKNOWN_MODEL, "it does not have the model"),
    (_any_of(r"engine\w* ?(is )?(dead|died|encountered)|stub process"), "its engine has died"),
    (_any_of(r"cuda|cublas|nccl"), "its GPU reported an error"),
)


def engine_failure(capabilities: Capabilities, status: int, body: bytes) -> GatewayError:
    """The error for an answer of an OpenAI server whose engine and adapters are known."""
    error = openai_failure(status, body)
    message = error.message
    is_missing = status in (400, 404) and _UNKNOWN_MODEL.search(message)
    for adapter in capabilities.adapters if is_missing else ():
        if re.search(rf"(?<![\w./-]){re.escape(adapter)}(?![\w/-])", message):
            return AdapterGone(f"The replica no longer has the adapter '{adapter}'.")
    own = capabilities.traits.fails_under_400
    may_be_own = type(error) is InvalidRequest and not _QUOTES_INPUT.search(message)
    if own and may_be_own and re.search(own, message, re.IGNORECASE):
        return _failed("The replica failed", message)
    return error


def openai_failure(status: int, body: bytes) -> GatewayError:
    """The error for an answer of any OpenAI server. Status 200 stands for an event in a stream."""
    if status in (401, 403):
        # The message may quote our key.
        return KeyRefused(f"The replica refused the gateway ({status}): check its `api_key`.")
    error = _error_object(body)
    message = _message(error, body)
    if status == 200:
        code = error.get("code")
        status = code if isinstance(code, int) else 500
        if _MISTAKE_IN_STREAM.search(message):
            status = 400
    if _OVERLOADED.search(message):
        status = 429
    if _OVERFLOW.search(f"{message} {error.get('type')} {error.get('code')}"):
        return ContextOverflow(message, param=_param(error))
    if status == 400 and _NO_TEMPLATE.search(message):
        return NoChatTemplate(message, param="messages")
    if status in (400, 413, 415, 422, 501) or _MISTAKE_UNDER_500.search(message):
        mistake = _kind_of_mistake(message)(message, param=_param(error))
        mistake.code = error["code"] if isinstance(error.get("code"), str) else None
        return mistake
    if status in (429, 503):
        busy = ReplicaBusy if status == 429 else ReplicaLoading
        return busy(f"The replica is busy ({status})", quoting=message, retry_after=1)
    return _failed(f"The replica failed ({status})", message)


def lacks_route(status: int, body: bytes) -> bool:
    """Whether the server has no such route, as opposed to no such model."""
    return status in ABSENT and not _UNKNOWN_MODEL.search(body[:2000].decode(errors="replace"))


def mentions_missing_template(fields: Json) -> bool:
    """Servers quote bad input, so a request with these words proves nothing by its error."""
    return bool(_NO_TEMPLATE.search(repr(fields)))


def triton_failure(status: int, body: bytes) -> GatewayError:
    """Triton answers 500 to a client's mistakes, and 400 or 200 to its own failures."""
    if status not in (200, 400, 500):
        return openai_failure(status, body)
    body = body.strip().removeprefix(b"data:")
    error = _error_object(body)
    if isinstance(error.get("message"), str):
        error["message"] = _without_traceback(error["message"])
    message = _message(error, body)
    if _OVERFLOW.search(message):
        return ContextOverflow(message)
    if _TEXT_ONLY.search(message):
        return UnreadableAttachment(message)
    if "GuidedDecoder is not setup" in message:
        return Unsupported(f"This model cannot constrain its output: {NO_GUIDED_DECODER}.")
    if "'NoneType' object has no attribute 'lora_name'" in message:
        return InvalidRequest(
            "Triton's vLLM backend refused a sampling option or a schema. Only its log says which."
        )
    if _TRITON_BUSY.search(message):
        return ReplicaBusy("The replica is busy", quoting=message, retry_after=1)
    if _TRITON_MISTAKE.search(message) and "cuda" not in message.lower():
        return InvalidRequest(message)
    return _failed("The replica failed", message)


def infer_failure(status: int, body: bytes) -> GatewayError:
    """On `infer`, unlike `generate`, Triton's 400 means that it has refused the tensors."""
    error = triton_failure(status, body)
    message = _without_traceback(_message(_error_object(body), body))
    if status == 400 and type(error) is ReplicaError and not _TRITON_FAULT.search(message):
        return InvalidRequest(message)
    return error


def _failed(summary: str, message: str) -> ReplicaError:
    error = ReplicaError(summary, quoting=message)
    if cause := next((words for pattern, words in _CAUSES if pattern.search(message)), None):
        error.summary = f"{summary}: {cause}."
    return error


def _without_traceback(message: str) -> str:
    """The cause alone. A BLS model's error is a whole traceback, with the server's paths."""
    if "Traceback (most recent call last):" in message:
        last = message.rpartition("Traceback (most recent call last):")[2]
        message = "\n".join(dropwhile(lambda line: line[:1] in ("", " "), last.split("\n")))
    return _STACK.sub("", message).strip()


def _kind_of_mistake(message: str) -> type[InvalidRequest]:
    if _TEXT_ONLY.search(message):
        return UnreadableAttachment
    return HistoryRefused if _STRICT_TEMPLATE.search(message) else InvalidRequest


def _error_object(body: bytes) -> Json:
    """Servers nest the error under `error`, or spread it over the top level."""
    try:
        document = parse(body)
    except ReplicaError:
        return {}
    error = document.get("error") or document
    return error if isinstance(error, dict) else document | {"message": error}


def _message(error: Json, body: bytes) -> str:
    message = error.get("message") or error.get("detail")
    return shorten(str(message), _MESSAGE_LENGTH) if message else excerpt(body)


def _param(error: Json) -> str | None:
    return error["param"] if isinstance(error.get("param"), str) else None
