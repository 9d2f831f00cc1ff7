"""A model of a vLLM replica, served on a socket: continuous batching, chunked prefill, and a
prefix cache. It has no preemption, and its constants are round numbers for a model of 30B.
"""

import asyncio
import time
from collections import OrderedDict
from dataclasses import dataclass

import httptools
import orjson

from benchmarks.fleet.workload import BLOCK_TOKENS, BYTES_A_TOKEN

WORD = " la"
_PREFILL_TOKENS_A_SECOND = 8000
_PREFILL_CHUNK = 2048
_STEP_SECONDS = 0.015
_STEP_SECONDS_A_CONTEXT_TOKEN = 4e-8
_MAX_RUNNING = 64
_CACHE_BLOCKS = 4000
# These two spare the machine's CPU. A first token is never held back.
_DECODE_STEPS_AT_ONCE = 4
_TOKENS_IN_AN_EVENT = 32

_PAGES = {
    b"/health": {},
    b"/version": {"version": "0.35.0"},
    b"/v1/models": {"data": [{"id": "m", "owned_by": "vllm", "max_model_len": 200_000}]},
}


@dataclass(eq=False)
class _Sequence:
    socket: asyncio.WriteTransport
    hashes: list[int]
    prompt: int
    limit: int
    unread: int = 0  # Tokens still to prefill.
    generated: int = 0
    unsent: int = 0

    def emit(self, tokens: int) -> None:
        is_first = not self.generated
        self.generated += tokens
        self.unsent += tokens
        is_last = self.generated >= self.limit
        if self.socket.is_closing() or not (
            is_first or is_last or self.unsent >= _TOKENS_IN_AN_EVENT
        ):
            return
        delta, self.unsent = {"content": WORD * self.unsent}, 0
        choice = {"index": 0, "delta": delta, "finish_reason": "length" if is_last else None}
        chunk = {"id": "c", "object": "chat.completion.chunk", "created": 0, "model": "m"}
        data = b"data: %b\n\n" % orjson.dumps({**chunk, "choices": [choice]})
        data += b"data: [DONE]\n\n" * is_last
        self.socket.write(b"%x\r\n%b\r\n" % (len(data), data) + b"0\r\n\r\n" * is_last)


class Engine:
    """Runs `speed` times as fast as the GPU that it stands for."""

    def __init__(self, speed: float) -> None:
        self.prompt_tokens = self.cached_tokens = 0
        self._generated = 0
        self._speed = speed
        self._waiting: list[_Sequence] = []
        self._running: list[_Sequence] = []
        self._cache: OrderedDict[int, None] = OrderedDict()
        self._has_work = asyncio.Event()

    def submit(self, socket: asyncio.WriteTransport, text: str, limit: int) -> None:
        size, hashes = BLOCK_TOKENS * BYTES_A_TOKEN, [0]
        for start in range(0, len(text) - size + 1, size):
            hashes.append(hash((hashes[-1], text[start : start + size])))
        self._waiting.append(_Sequence(socket, hashes[1:], len(text) // BYTES_A_TOKEN + 1, limit))
        self._has_work.set()

    async def run(self) -> None:
        while await self._has_work.wait():
            clock = time.monotonic()  # Its own, so that a late wake-up costs no throughput.
            while self._running or self._waiting:
                prefilled = self._prefill()
                ready = [each for each in self._running if not each.unread]
                left = (each.limit - each.generated for each in ready)
                steps = 1 if prefilled else min([_DECODE_STEPS_AT_ONCE, *left])
                step = _STEP_SECONDS + _STEP_SECONDS_A_CONTEXT_TOKEN * sum(s.prompt for s in ready)
                clock += (steps * step + prefilled / _PREFILL_TOKENS_A_SECOND) / self._speed
                await asyncio.sleep(clock - time.monotonic())
                for each in ready:
                    each.emit(steps)
                self._generated += steps * len(ready)
                self._running = list(filter(_is_wanted, self._running))
            self._has_work.clear()

    def metrics(self) -> bytes:
        in_use = sum(each.prompt for each in self._running) / (_CACHE_BLOCKS * BLOCK_TOKENS)
        cache = f'block_size="{BLOCK_TOKENS}",num_gpu_blocks="{_CACHE_BLOCKS}"'
        return (
            f'vllm:num_requests_waiting{{model_name="m"}} {len(self._waiting)}\n'
            f'vllm:num_requests_running{{model_name="m"}} {len(self._running)}\n'
            f'vllm:kv_cache_usage_perc{{model_name="m"}} {in_use}\n'
            f'vllm:generation_tokens_total{{model_name="m"}} {self._generated}\n'
            f'vllm:prompt_tokens_total{{model_name="m"}} {self.prompt_tokens}\n'
            f'vllm:prefix_cache_queries_total{{model_name="m"}} {self.prompt_tokens}\n'
            f'vllm:prefix_cache_hits_total{{model_name="m"}} {self.cached_tokens}\n'
            f"vllm:cache_config_info{{{cache}}} 1\n"
        ).encode()

    def _prefill(self) -> int:
        """Spend one step's budget on prompts, in order of arrival. Returns the tokens spent."""
        budget = _PREFILL_CHUNK
        while budget:
            sequence = next((each for each in self._running if each.unread), None) or self._admit()
            if sequence is None:
                break
            spent = min(budget, sequence.unread)
            sequence.unread -= spent
            budget -= spent
        return _PREFILL_CHUNK - budget

    def _admit(self) -> _Sequence | None:
        if not self._waiting or len(self._running) >= _MAX_RUNNING:
            return None
        self._running.append(sequence := self._waiting.pop(0))
        # A prompt's later blocks leave the cache first, so what is left of it is a prefix.
        cached = BLOCK_TOKENS * sum(digest in self._cache for digest in sequence.hashes)
        for digest in reversed(sequence.hashes):
            self._cache[digest] = None
            self._cache.move_to_end(digest)
        while len(self._cache) > _CACHE_BLOCKS:
            self._cache.popitem(last=False)
        sequence.unread = sequence.prompt - cached
        self.prompt_tokens += sequence.prompt
        self.cached_tokens += cached
        return sequence


def _is_wanted(sequence: _Sequence) -> bool:
    return sequence.generated < sequence.limit and not sequence.socket.is_closing()


class Connection(asyncio.Protocol):
    """The HTTP side of an engine."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._parser = httptools.HttpRequestParser(self)
        self._path, self._body = b"", bytearray()

    def connection_made(self, transport: asyncio.WriteTransport) -> None:
        self._socket = transport

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_url(self, url: bytes) -> None:
        self._path += url

    def on_body(self, data: bytes) -> None:
        self._body += data

    def on_message_complete(self) -> None:
        path, request = self._path, orjson.loads(self._body or b"{}")
        self._path, self._body = b"", bytearray()
        if path == b"/metrics":
            self._reply(200, self._engine.metrics(), b"text/plain")
        elif path in _PAGES:
            self._reply(200, orjson.dumps(_PAGES[path]))
        elif path != b"/v1/chat/completions":
            self._reply(404, b'{"detail": "Not Found"}')
        elif not request.get("stream"):
            self._reply(400, b'{"error": {"message": "Only streams are served."}}')
        else:
            head = b"content-type: text/event-stream\r\ntransfer-encoding: chunked"
            self._socket.write(b"HTTP/1.1 200 OK\r\n%b\r\n\r\n" % head)
            text = "".join(message["content"] for message in request["messages"])
            limit = request.get("max_tokens") or request["max_completion_tokens"]
            self._engine.submit(self._socket, text, limit)

    def _reply(self, status: int, body: bytes, kind: bytes = b"application/json") -> None:
        head = b"content-type: %b\r\ncontent-length: %d" % (kind, len(body))
        self._socket.write(b"HTTP/1.1 %d X\r\n%b\r\n\r\n%b" % (status, head, body))
