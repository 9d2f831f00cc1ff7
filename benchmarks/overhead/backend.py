"""A model server that does no work, so that the proxy in front of it is the bottleneck.

    python -m benchmarks.overhead.backend PORT

It speaks chat, completions and Triton's generate. An answer is `TOKENS` tokens; a stream sends each
in a write of its own, `PACE` seconds apart. A marker in the prompt asks for another answer:

    #tokens:N#  N tokens, unpaced     #arguments:N#  a tool call with N tokens of arguments
    #hold:N#    one token, and the other N - 1 after GET /release

GET /sent tells how many paced tokens have been sent.
"""

import asyncio
import re
import sys
from collections.abc import Iterator
from functools import cache

import httptools
import orjson
import uvloop

TOKENS = 100
PACE = 0.01
WORD = " word"

_MARKER = re.compile(rb"#(tokens|arguments|hold):(\d+)#")
_STREAMS = re.compile(rb'"stream": ?true')
_STREAM_HEAD = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
)
_APIS = {
    b"/v1/chat/completions": "chat",
    b"/v1/completions": "completions",
    b"/v2/models/m/generate_stream": "triton",
}
_INPUTS = {
    "text_input": "BYTES",
    "sampling_parameters": "BYTES",
    "stream": "BOOL",
    "exclude_input_in_output": "BOOL",
}
_DESCRIPTIONS = {
    b"/health": {},
    b"/v2/health/ready": {},
    b"/v2/models/m/ready": {},
    b"/v1/models": {"object": "list", "data": [{"id": "m", "object": "model"}]},
    b"/v2/models/m": {
        "name": "m",
        "inputs": [{"name": n, "datatype": kind, "shape": [1]} for n, kind in _INPUTS.items()],
        "outputs": [{"name": "text_output", "datatype": "BYTES", "shape": [-1]}],
    },
}


def _response(document: object, status: bytes = b"200 OK") -> bytes:
    body = orjson.dumps(document)
    head = b"HTTP/1.1 %b\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
    return head % (status, len(body)) + body


def _chunk(data: bytes) -> bytes:
    return b"%x\r\ndata: %b\n\n\r\n" % (len(data) + 8, data)


def _document(api: str, text: str, *, streamed: bool, total: int | None = None) -> object:
    if api == "triton":
        return {"model_name": "m", "model_version": "1", "text_output": text}
    if api == "completions":
        kind, content = "text_completion", {"text": text}
    elif streamed:
        kind, content = "chat.completion.chunk", {"delta": {"content": text}}
    else:
        kind, content = "chat.completion", {"message": {"role": "assistant", "content": text}}
    choice = {"index": 0, **content, "logprobs": None, "finish_reason": total and "stop"}
    document = {"id": "cmpl-1", "object": kind, "created": 1, "model": "m", "choices": [choice]}
    if total is None:
        return document
    usage = {"prompt_tokens": 250, "completion_tokens": total, "total_tokens": 250 + total}
    return document | {"usage": usage}


@cache
def _whole(api: str) -> bytes:
    return _response(_document(api, WORD * TOKENS, streamed=False, total=TOKENS))


@cache
def _token(api: str, text: str = WORD) -> bytes:
    return _chunk(orjson.dumps(_document(api, text, streamed=True)))


@cache
def _end(api: str, total: int) -> bytes:
    last = _chunk(orjson.dumps(_document(api, "", streamed=True, total=total))) + _chunk(b"[DONE]")
    return (b"" if api == "triton" else last) + b"0\r\n\r\n"


class Backend:
    def __init__(self) -> None:
        self.sent = 0
        self.held: list[tuple[asyncio.WriteTransport, bytes]] = []

    def answer(self, path: bytes, body: bytes, transport: asyncio.WriteTransport) -> None:
        if path.startswith(b"/replica-"):  # So that it can stand for a whole pool.
            path = path[path.index(b"/", 1) :]
        api = _APIS.get(path)
        if api is None:
            transport.write(self._describe(path))
        elif api != "triton" and not _STREAMS.search(body):
            transport.write(_whole(api))
        elif marker := _MARKER.search(body):
            self._obey(api, marker[1], int(marker[2]), transport)
        else:
            transport.write(_STREAM_HEAD)
            self._pace(transport, iter([_token(api)] * TOKENS + [_end(api, TOKENS)]))

    def _describe(self, path: bytes) -> bytes:
        if path == b"/release":
            while self.held:
                transport, rest = self.held.pop()
                transport.write(rest)
        if path in (b"/sent", b"/release"):
            return _response(self.sent)
        if path in _DESCRIPTIONS:
            return _response(_DESCRIPTIONS[path])
        return _response({"error": "Not Found"}, b"404 Not Found")

    def _obey(self, api: str, order: bytes, count: int, transport: asyncio.WriteTransport) -> None:
        token = _token(api)
        if order == b"hold":
            transport.write(_STREAM_HEAD + token)
            self.held.append((transport, token * (count - 1) + _end(api, count)))
            return
        tokens = token * count
        if order == b"arguments":
            opening = _token(api, '<tool_call>\n{"name": "write", "arguments": {"text": "')
            tokens = opening + tokens + _token(api, '"}}\n</tool_call>')
        transport.write(_STREAM_HEAD + tokens + _end(api, count))

    def _pace(self, transport: asyncio.WriteTransport, writes: Iterator[bytes]) -> None:
        if transport.is_closing():
            return
        data = next(writes)
        transport.write(data)
        if not data.endswith(b"0\r\n\r\n"):
            self.sent += 1
            asyncio.get_running_loop().call_later(PACE, self._pace, transport, writes)


class _Connection(asyncio.Protocol):
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._parser = httptools.HttpRequestParser(self)
        self._path, self._body = b"", []
        self.data_received = self._parser.feed_data

    def connection_made(self, transport: asyncio.WriteTransport) -> None:
        self._transport = transport

    def on_url(self, url: bytes) -> None:
        self._path += url

    def on_body(self, data: bytes) -> None:
        self._body.append(data)

    def on_message_complete(self) -> None:
        self._backend.answer(self._path, b"".join(self._body), self._transport)
        self._path, self._body = b"", []


async def _serve(port: int) -> None:
    backend, loop = Backend(), asyncio.get_running_loop()
    server = await loop.create_server(lambda: _Connection(backend), "127.0.0.1", port, backlog=8192)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(_serve(int(sys.argv[1])))
