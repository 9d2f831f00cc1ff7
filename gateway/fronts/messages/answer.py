"""An answer, or an error, in the shape of the Messages API."""

import contextlib
import os

import orjson
from pydantic_core import from_json, to_json

from gateway.core.errors import ContextOverflow, GatewayError
from gateway.core.parameters import Json
from gateway.core.requests import TextRequest
from gateway.core.sse import encode_event
from gateway.fronts.blocks import Block, BlockEncoder, is_object, usage_detail

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}
_CUT_REASONS = {"length": "max_tokens", "content_filter": "refusal"}
# Clients send thinking back only if it has a signature. The gateway never reads it.
_SIGNATURE = "unsigned"
_DELTA = (
    b"event: content_block_delta\n"
    b'data: {"type":"content_block_delta","index":%d,"delta":{%b:%b}}\n\n'
)
_DELTA_FIELDS = {
    "text": b'"type":"text_delta","text"',
    "reasoning": b'"type":"thinking_delta","thinking"',
    "call": b'"type":"input_json_delta","partial_json"',
    "signature": b'"type":"signature_delta","signature"',
}


def error_body(error: GatewayError) -> Json:
    """An error in Anthropic's shape."""
    general = "invalid_request_error" if error.status < 500 else "api_error"
    message = error.message
    if isinstance(error, ContextOverflow):
        # Claude Code compacts the conversation when it reads these words.
        message = f"prompt is too long: {message}"
    return {
        "type": "error",
        "error": {"type": _ERROR_TYPES.get(error.status, general), "message": message},
    }


class MessagesEncoder(BlockEncoder):
    """Writes one message, whole or as a stream of content blocks."""

    def __init__(self, request: TextRequest) -> None:
        super().__init__()
        self._model = request.model
        self._call_ids = {c["id"] for m in request.messages for c in m.get("tool_calls", ())}
        # The first character of the open call's arguments. Only an object may be streamed.
        self._input_start = ""

    def _own_id(self, call_id: str) -> str:
        """Some servers number each answer's calls afresh, and Claude Code forgets a repeated id."""
        if call_id in self._call_ids:
            call_id = f"call_{os.urandom(12).hex()}"
        self._call_ids.add(call_id)
        return call_id

    def _whole(self) -> bytes:
        return orjson.dumps(self._message([_content(b) for b in self._blocks], self._stop()))

    def _begin(self) -> bytes:
        stop = {"stop_reason": None, "stop_sequence": None}
        return _event("message_start", message=self._message([], stop))

    def _open(self, block: Block) -> bytes:
        self._input_start = ""
        empty = _content(Block(block.kind, [], block.call_id, block.name), signature="")
        return _event("content_block_start", index=block.index, content_block=empty)

    def _delta(self, block: Block, text: str) -> bytes:
        if block.kind == "call":
            if not self._input_start:
                text = text.lstrip()
                self._input_start = text[:1]
            if self._input_start != "{":
                return b""
        return _DELTA % (block.index, _DELTA_FIELDS[block.kind], orjson.dumps(text))

    def _close(self, block: Block) -> bytes:
        last = b""
        if block.kind == "reasoning":
            last = _DELTA % (block.index, _DELTA_FIELDS["signature"], orjson.dumps(_SIGNATURE))
        elif block.kind == "call" and self._input_start != "{":
            last = _DELTA % (block.index, _DELTA_FIELDS["call"], orjson.dumps(_input(block)))
        return last + _event("content_block_stop", index=block.index)

    def _ping(self) -> bytes:
        return _event("ping")

    def _end(self) -> bytes:
        delta = _event("message_delta", delta=self._stop(), usage=self._counts())
        return delta + _event("message_stop")

    def _error(self, error: GatewayError) -> bytes:
        return encode_event(orjson.dumps(error_body(error)), b"error")

    def _message(self, content: list[Json], stop: Json) -> Json:
        return {
            "id": f"msg_{os.urandom(12).hex()}",
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": content,
            **stop,
            "usage": self._counts(),
        }

    def _stop(self) -> Json:
        ending = self._ending
        if ending.reason in _CUT_REASONS:
            return {"stop_reason": _CUT_REASONS[ending.reason], "stop_sequence": None}
        if any(block.kind == "call" for block in self._blocks):
            return {"stop_reason": "tool_use", "stop_sequence": None}
        if isinstance(ending.matched, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": ending.matched}
        return {"stop_reason": "end_turn", "stop_sequence": None}

    def _counts(self) -> Json:
        """Here the cached tokens are not a part of the input tokens, but come on top."""
        usage = self._usage
        cached = usage_detail(usage, "prompt_tokens_details", "cached_tokens")
        cached = min(cached, usage.prompt_tokens)
        return {
            "input_tokens": usage.prompt_tokens - cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached,
            "output_tokens": usage.completion_tokens,
        }


def _event(name: str, **fields: object) -> bytes:
    return encode_event(orjson.dumps({"type": name, **fields}), name.encode())


def _content(block: Block, signature: str = _SIGNATURE) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": signature}
    arguments = orjson.Fragment(_input(block))
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}


def _input(call: Block) -> str:
    """The arguments as the text of a JSON object, which is all that this API can carry."""
    text = call.text.strip() or "{}"
    if is_object(text):
        return text
    if call.cut and text.startswith("{"):
        # The finished members, which is also what the SDKs make of the stream.
        with contextlib.suppress(ValueError):
            return to_json(from_json(text, allow_partial=True, allow_inf_nan=False)).decode()
    return orjson.dumps({"INVALID_JSON": text}).decode()
