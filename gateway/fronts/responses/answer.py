"""An answer in the shape of the Responses API."""

import os
import time

import orjson

from gateway.core.errors import ContextOverflow, GatewayError
from gateway.core.parameters import Json
from gateway.core.sse import encode_event
from gateway.fronts import openai
from gateway.fronts.blocks import Block, BlockEncoder, is_object, usage_detail
from gateway.fronts.chat_body import custom_input
from gateway.fronts.responses.tools import SEARCH, Toolbox

_INCOMPLETE_REASONS = {"length": "max_output_tokens", "content_filter": "content_filter"}
_CALL_TYPES = {
    "function": "function_call",
    "custom": "custom_tool_call",
    "tool_search": "tool_search_call",
}
_ECHOED = (
    "instructions",
    "max_output_tokens",
    "metadata",
    "previous_response_id",
    "reasoning",
    "temperature",
    "text",
    "top_logprobs",
    "top_p",
)
# For each type of item: the start of its id, its events' name, and its text's field in the last.
_SPELLING = {
    "message": ("msg", "response.output_text", "text"),
    "reasoning": ("rs", "response.reasoning_text", "text"),
    "function_call": ("fc", "response.function_call_arguments", "arguments"),
    "tool_search_call": ("ts", "", "arguments"),
    "custom_tool_call": ("ctc", "response.custom_tool_call_input", "input"),
}
# Later stages see a chat request, and name its fields.
_OWN_NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
    "logprobs": "top_logprobs",
}


def error_body(error: GatewayError) -> Json:
    """OpenAI's error, with `param` as this API names it."""
    body = openai.error_body(error)
    if error.param:
        body["error"]["param"] = _OWN_NAMES.get(error.param.partition("[")[0], error.param)
    return body


class ResponsesEncoder(BlockEncoder):
    """Writes one response. With `store`, it says that it is stored, until `unstored` is called."""

    def __init__(self, body: Json, toolbox: Toolbox, store: bool = False) -> None:
        super().__init__()
        self.response: Json | None = None  # Once it has ended without an error.
        self._store = store
        self._last = b""  # The event that holds that response.
        self._body = body
        self._toolbox = toolbox
        self._id = os.urandom(12).hex()
        self._created = int(time.time())
        self._sequence = -1
        self._scores: dict[int, list[Json]] = {}  # Each text block's log-probabilities.
        # Of the open item: its type, the fields that point at it, and how its deltas begin.
        self._type = ""
        self._place: Json = {}
        self._delta_head = b""

    def unstored(self, ending: bytes) -> bytes:
        """What `whole` or `finish` returned, for a response that could not be stored after all."""
        assert self.response is not None
        self.response["store"] = False
        if not self._started:
            return orjson.dumps(self.response)
        self._sequence -= 1
        start = ending.removesuffix(self._last)
        return start + self._event(f"response.{self.response['status']}", response=self.response)

    def _whole(self) -> bytes:
        self.response = self._ended()
        return orjson.dumps(self.response)

    def _begin(self) -> bytes:
        return self._event("response.created", response=self._response()) + self._ping()

    def _ping(self) -> bytes:
        # An SSE comment would not reset Codex's idle timer.
        return self._event("response.in_progress", response=self._response())

    def _open(self, block: Block) -> bytes:
        item = self._item(block, "", "in_progress")
        self._type = item["type"]
        self._place = {"item_id": item["id"], "output_index": block.index}
        parts = item.get("content")
        if parts:
            item["content"] = []
            self._place["content_index"] = 0
        name = f"{_SPELLING[self._type][1]}.delta"
        fields = orjson.dumps({"type": name, **self._place})
        self._delta_head = b"event: %b\ndata: %b" % (name.encode(), fields[:-1])
        out = self._event("response.output_item.added", output_index=block.index, item=item)
        if parts:
            out += self._event("response.content_part.added", **self._place, part=parts[0])
        return out

    def _delta(self, block: Block, text: str) -> bytes:
        if self._type == "message":
            scores = orjson.dumps(self._take_scores(block)) if self._logprobs else b"[]"
            return self._piece(text, b',"logprobs":%b' % scores)
        # A custom tool's input is known only when the JSON around it has been read.
        return self._piece(text) if self._type in ("reasoning", "function_call") else b""

    def _piece(self, text: str, more: bytes = b"") -> bytes:
        self._sequence += 1
        return b'%b,"delta":%b%b,"sequence_number":%d}\n\n' % (
            self._delta_head,
            orjson.dumps(text),
            more,
            self._sequence,
        )

    def _close(self, block: Block) -> bytes:
        text = self._text(block)
        out = [] if self._type == "tool_search_call" else [self._end_text(block, text)]
        item = self._item(block, text, _status(block))
        for part in item.get("content", ()):
            out.append(self._event("response.content_part.done", **self._place, part=part))
        out.append(self._event("response.output_item.done", output_index=block.index, item=item))
        return b"".join(out)

    def _end_text(self, block: Block, text: str) -> bytes:
        _, name, field = _SPELLING[self._type]
        done: Json = {field: text}
        if self._type == "message":
            self._take_scores(block)
            done["logprobs"] = self._scores[block.index]
        elif self._type == "function_call":
            done["name"] = self._toolbox.origin(block.name).name
        is_unsent = self._type == "custom_tool_call" or not any(block.pieces)
        rest = self._piece(text) if text and is_unsent else b""
        return rest + self._event(f"{name}.done", **self._place, **done)

    def _end(self) -> bytes:
        self.response = response = self._ended()
        self._last = self._event(f"response.{response['status']}", response=response)
        return self._last

    def _error(self, error: GatewayError) -> bytes:
        failure = {"code": _error_code(error), "message": error.message}
        response = self._response(
            status="failed", error=failure, output=self._output(), store=False
        )
        return self._event("response.failed", response=response)

    def _event(self, kind: str, /, **fields: object) -> bytes:
        self._sequence += 1
        data = orjson.dumps({"type": kind, **fields, "sequence_number": self._sequence})
        return encode_event(data, kind.encode())

    def _response(self, **outcome: object) -> Json:
        body = self._body
        return {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._created,
            "model": body["model"],
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "store": self._store,
            "tools": self._toolbox.offered,
            "tool_choice": body.get("tool_choice") or "auto",
            "parallel_tool_calls": body.get("parallel_tool_calls") is not False,
            **{name: body.get(name) for name in _ECHOED},
            **outcome,
        }

    def _ended(self) -> Json:
        texts = [block for block in self._blocks if block.kind == "text"]
        if texts:
            self._take_scores(texts[-1])
        response = self._response(output=self._output(), usage=self._counts())
        if reason := _INCOMPLETE_REASONS.get(self._ending.reason):
            response.update(status="incomplete", incomplete_details={"reason": reason})
        else:
            response.update(status="completed", completed_at=int(time.time()))
        return response

    def _output(self) -> list[Json]:
        return [self._item(block, self._text(block), _status(block)) for block in self._blocks]

    def _text(self, block: Block) -> str:
        if block.kind != "call":
            return block.text
        if self._toolbox.origin(block.name).type == "custom":
            return custom_input(block.text, block.cut)
        return block.text or ("" if block.cut else "{}")

    def _item(self, block: Block, text: str, status: str) -> Json:
        item: Json
        if block.kind == "text":
            scores = self._scores.get(block.index, [])
            part = {"type": "output_text", "text": text, "annotations": [], "logprobs": scores}
            item = {"type": "message", "role": "assistant", "content": [part]}
        elif block.kind == "reasoning":
            part = {"type": "reasoning_text", "text": text}
            item = {"type": "reasoning", "summary": [], "content": [part]}
        else:
            item = self._call_item(block, text)
        prefix = _SPELLING[item["type"]][0]
        return {"id": f"{prefix}_{self._id}{block.index:02x}", **item, "status": status}

    def _call_item(self, block: Block, text: str) -> Json:
        origin = self._toolbox.origin(block.name)
        item: Json = {"type": _CALL_TYPES[origin.type], "call_id": block.call_id}
        if origin.type == SEARCH:
            # An event is one line. In valid JSON, line breaks stand only between the values.
            line = text.replace("\n", " ").replace("\r", " ")
            arguments = orjson.Fragment(line) if is_object(text) else {}
            return item | {"execution": "client", "arguments": arguments}
        if origin.namespace:
            item["namespace"] = origin.namespace
        return item | {"name": origin.name, _SPELLING[item["type"]][2]: text}

    def _take_scores(self, block: Block) -> list[Json]:
        """Give the block the log-probabilities that have arrived since the last text."""
        scores = [
            _score(token) | {"top_logprobs": [_score(t) for t in token.get("top_logprobs") or ()]}
            for token in self._logprobs
        ]
        self._logprobs = []
        self._scores.setdefault(block.index, []).extend(scores)
        return scores

    def _counts(self) -> Json:
        usage = self._usage
        cached = usage_detail(usage, "prompt_tokens_details", "cached_tokens")
        reasoning = usage_detail(usage, "completion_tokens_details", "reasoning_tokens")
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": reasoning},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }


def _status(block: Block) -> str:
    return "incomplete" if block.cut else "completed"


def _score(token: Json) -> Json:
    encoded = token.get("bytes") or list(token["token"].encode())
    return {"token": token["token"], "logprob": token["logprob"], "bytes": encoded}


def _error_code(error: GatewayError) -> str:
    """Clients decide by these few codes whether to retry, compact or give up."""
    if isinstance(error, ContextOverflow):
        return "context_length_exceeded"
    if error.status == 429:
        return "rate_limit_exceeded"
    return "invalid_prompt" if error.status < 500 else "server_error"
