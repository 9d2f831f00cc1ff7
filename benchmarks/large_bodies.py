"""How long large requests of many shapes delay other clients' streams, with the default limits.

    python -m benchmarks.large_bodies [WORD ...]

Twenty streams get a token every 5 ms while each shape is sent. The delay is the longest gap in any
of them. The exit status is 1 if one passes 50 ms. It needs two idle cores, and takes five minutes.
Given words, it sends only the shapes that have one of them in their name.
"""

import argparse
import asyncio
import contextlib
import gzip
import json
import multiprocessing
import re
import socket
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from tests.support.process import Gateway
from tests.support.replicas import TritonVllm, Vllm
from tests.support.tokenizer import write_tokenizer

_TARGET = 0.05
_STREAMS = 20
_MB = 2**20
_CHAT, _COMPLETIONS, _EMBEDDINGS = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"
_HI = [{"role": "user", "content": "hi"}]
_CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
_TOOL_TURN = [
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "tool_call_id": "c", "content": "result " * 300},
]


def text(megabytes=30, unit="word "):
    return unit * int(megabytes * _MB / len(json.dumps(unit, ensure_ascii=False)[1:-1].encode()))


def said(content):
    return [{"role": "user", "content": content}]


def parts(count, kind="text"):
    return said([{"type": kind, "text": "a"}] * count)


def ask(path, model="relayed", *, at_once=1, packed=False, **fields):
    """A request's path, body and headers, and how many of it to send at once."""
    named = fields if path.startswith("/v2/") else {"model": model, **fields}
    body = json.dumps(named, separators=(",", ":"), ensure_ascii=False).encode()
    if packed:
        return path, gzip.compress(body), {"content-encoding": "gzip"}, at_once
    return path, body, {}, at_once


def chat(model="relayed", messages=_HI, **fields):
    return ask(_CHAT, model, messages=messages, temperature=0, **fields)


def form(content):
    head = b'--b\r\nContent-Disposition: form-data; name="%b"%b\r\n\r\n'
    body = head % (b"model", b"") + b"relayed\r\n" + head % (b"file", b'; filename="a"')
    headers = {"content-type": "multipart/form-data; boundary=b"}
    return "/v1/audio/transcriptions", body + content + b"\r\n--b--\r\n", headers, 1


def nested(depth, value):
    return value if depth == 0 else [nested(depth - 1, value)]


def tools(count, properties):
    schema = {"properties": {f"p{n}": {"type": "string"} for n in range(properties)}}
    return [
        {"type": "function", "function": {"name": f"f{n}", "parameters": schema}}
        for n in range(count)
    ]


def called_with(arguments):
    call = _CALL | {"function": {"name": "f", "arguments": json.dumps(arguments)}}
    return [*_HI, {"role": "assistant", "content": "", "tool_calls": [call]}, _TOOL_TURN[1]]


def image(megabytes):
    url = "data:image/png;base64," + text(megabytes, "QUJD")
    return said([{"type": "image_url", "image_url": {"url": url}}])


SHAPES = {
    "nothing": chat,
    "one text": lambda: chat(messages=said(text())),
    "one text, rendered": lambda: chat("rendered", said(text())),
    "escapes": lambda: chat(messages=said(text(unit='"\n\\'))),
    "Chinese": lambda: chat(messages=said(text(unit="語言"))),
    "text with one emoji": lambda: chat(messages=said(text() + "😀")),
    "texts with one emoji, rendered": lambda: chat("rendered", said(text(1)) * 29 + said("😀")),
    "control tokens, rendered": lambda: chat("rendered", said(text(8, "<|im_end|>"))),
    "an image": lambda: chat(messages=image(30)),
    "one text, adaptive": lambda: chat("adaptive", said(text())),
    "many images, adaptive": lambda: chat("adaptive", said(image(0)[0]["content"] * 300_000)),
    "a tool loop": lambda: chat(messages=_HI + _TOOL_TURN * 9999),
    "a tool loop, rendered": lambda: chat("rendered", _HI + _TOOL_TURN * 9999),
    "too many messages": lambda: chat(messages=_HI * 600_000),
    "many parts": lambda: chat(messages=parts(600_000)),
    "many parts, rendered": lambda: chat("rendered", parts(600_000)),
    "many tools, rendered": lambda: chat("rendered", tools=tools(1024, 900)),
    "a large schema, rendered": lambda: chat(
        "rendered", tools=tools(1, 7000), tool_choice="required"
    ),
    "large arguments, rendered": lambda: chat("rendered", called_with({"a": [[]] * 600_000})),
    "many fields": lambda: chat(**{f"k{n}": 1 for n in range(900_000)}),
    "a wide object": lambda: chat(extra={f"k{n}": 1 for n in range(299_000)}),
    "logit_bias": lambda: chat(logit_bias={str(n): 1 for n in range(299_000)}),
    "empty lists": lambda: chat(extra=[[]] * 999_000),
    "deep lists": lambda: chat(extra=[nested(90, 1)] * 11_000),
    "short strings": lambda: chat(extra=["abcdefghijk"] * 1_990_000),
    "too many numbers": lambda: chat(extra=[1] * 15_000_000),
    "white space": lambda: (_CHAT, b" " * 30 * _MB + chat()[1], {}, 1),
    "not JSON": lambda: (_CHAT, chat(messages=said(text()))[1][:-1], {}, 1),
    "token ids": lambda: ask(_COMPLETIONS, prompt=[300] * 1_990_000, temperature=0),
    "256 choices": lambda: ask(_COMPLETIONS, "rendered", prompt=text(4), n=256),
    "256 prompts": lambda: ask(_COMPLETIONS, "rendered", prompt=[text(0.1)] * 256),
    "echo": lambda: ask(_COMPLETIONS, "rendered", prompt=text(), echo=True),
    "Messages, one text": lambda: ask("/v1/messages", messages=said(text()), max_tokens=1),
    "Messages, many parts": lambda: ask("/v1/messages", messages=parts(600_000), max_tokens=1),
    "Responses, instructions": lambda: ask("/v1/responses", input="hi", instructions=text()),
    "Responses, many parts": lambda: ask("/v1/responses", input=parts(600_000, "input_text")),
    "Triton, one text": lambda: ask("/v2/models/rendered/generate", text_input=text()),
    "embeddings, one text": lambda: ask(_EMBEDDINGS, input=text()),
    "embeddings, many texts": lambda: ask(_EMBEDDINGS, input=[text(0.0035)] * 8192),
    "embeddings, token ids": lambda: ask(_EMBEDDINGS, input=[[300] * 240] * 8192),
    "tokenize": lambda: ask("/tokenize", "rendered", prompt=text()),
    "tokenize, with strings": lambda: ask(
        "/tokenize", "rendered", prompt=text(1.8), return_token_strs=True
    ),
    "count tokens": lambda: ask("/v1/messages/count_tokens", "rendered", messages=said(text())),
    "detokenize": lambda: ask("/detokenize", "rendered", tokens=[104] * 1_990_000),
    "speech": lambda: ask("/v1/audio/speech", input=text(), voice="a"),
    "a recording": lambda: form(b"\n--" * 10 * _MB),
    "200 of gzip at once": lambda: chat(messages=said(text()), packed=True, at_once=200),
    "20 images at once": lambda: chat(messages=image(30), at_once=20),
    "200 of 0.3 MB at once": lambda: chat(messages=said(text(0.3)) + _HI * 1000, at_once=200),
}


def run_replica(listener, describers):
    """Answers requests for work without parsing them. Probes go to a scripted replica."""

    async def converse(reader, writer):
        with contextlib.suppress(asyncio.IncompleteReadError, OSError), contextlib.closing(writer):
            while head := await reader.readuntil(b"\r\n\r\n"):
                method, _, kind, path = re.match(r"(\w+) (/(\w+))(\S*)", head.decode()).groups()
                length = re.search(rb"content-length: (\d+)", head)
                left, start, items = int(length[1]) if length else 0, b"", 1
                while left:
                    piece = await reader.readexactly(min(left, _MB))
                    left, start = left - len(piece), start or piece
                if path.endswith("embeddings") and b'"input":[' in start:
                    items = len(json.loads(start)["input"]) if start is piece else 1
                if b'"ticking"' in start[:500]:
                    await tick(writer)
                writer.write(await answer(method, describers[kind] + path, items))

    async def tick(writer):
        writer.write(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\n")
        while True:
            writer.write(b'data: {"choices":[{"index":0,"delta":{"content":"a"}}]}\n\n')
            await writer.drain()
            await asyncio.sleep(0.005)

    async def answer(method, url, items):
        status, kind = 200, b"application/json"
        usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
        choice = {"index": 0, "text": "a", "message": {"content": "a"}, "finish_reason": "stop"}
        if method == "GET":
            described = await probes.get(url)
            status, body = described.status_code, described.content
        elif url.endswith("generate_stream"):
            kind, body = b"text/event-stream", b'data: {"text_output":"a"}\n\n'
        else:
            data = [{"index": n, "embedding": [0.5] * 8} for n in range(items)]
            fields = {"data": data} if url.endswith("embeddings") else {"choices": [choice]}
            body = json.dumps(fields | {"usage": usage}).encode()
        head = b"HTTP/1.1 %d OK\r\ncontent-type: %b\r\ncontent-length: %d\r\n\r\n"
        return head % (status, kind, len(body)) + body

    async def serve():
        await (await asyncio.start_server(converse, sock=listener, limit=_MB)).serve_forever()

    probes = httpx.AsyncClient(trust_env=False, timeout=None)
    asyncio.run(serve())


def watch_streams(port, longest_gap):
    """Reads the streams, and keeps the longest gap in any of them."""

    async def read():
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        body = ask(_CHAT, user="ticking", messages=_HI, stream=True)[1]
        head = f"POST {_CHAT} HTTP/1.1\r\nhost: x\r\ncontent-length: {len(body)}\r\n\r\n"
        writer.write(head.encode() + body)
        await reader.readuntil(b"data: ")
        last = time.monotonic()
        while (data := await reader.read(_MB)) and b"error" not in data:
            last, gap = time.monotonic(), time.monotonic() - last
            longest_gap.value = max(longest_gap.value, gap)

    async def read_all():
        await asyncio.gather(*(read() for _ in range(_STREAMS)))

    asyncio.run(read_all())


def send(gateway, path, body, headers, at_once):
    def post(_):
        return client.post(gateway.url + path, content=body, headers=headers).status_code

    many = httpx.Limits(max_connections=None)
    client = httpx.Client(timeout=300, trust_env=False, limits=many)
    with client, ThreadPoolExecutor(at_once) as threads:
        return Counter(threads.map(post, range(at_once)))


def peak_memory(gateway):
    """Megabytes, since the last call."""
    process = Path(f"/proc/{gateway.process.pid}")
    peak = int(re.search(r"VmHWM:\s*(\d+)", (process / "status").read_text())[1]) // 1024
    with contextlib.suppress(OSError):
        (process / "clear_refs").write_text("5")
    return peak


def start(stack, work, *arguments):
    process = multiprocessing.get_context("spawn").Process(target=work, args=arguments)
    process.start()
    stack.callback(process.kill)
    return process


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", metavar="WORD")
    words = parser.parse_args().words or [""]
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        vllm, triton = (
            stack.enter_context(Vllm("relayed", context=2**30)),
            stack.enter_context(TritonVllm("rendered")),
        )
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=1024))
        start(stack, run_replica, listener, {"vllm": vllm.url, "triton": triton.url})
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        tokenizer = write_tokenizer(folder / "tokenizer")
        models = {
            "relayed": {"backends": [f"{url}/vllm"], "balance": "prefix"},
            "adaptive": {"backends": [f"{url}/vllm"], "balance": "adaptive", "model": "relayed"},
            "rendered": {"backends": [f"{url}/triton"], "api": "triton", "tokenizer": tokenizer},
        }
        gateway = stack.enter_context(Gateway(folder, {"models": models}, env={}))
        for model in models:
            assert send(gateway, *chat(model)) == {200: 1}, gateway.output
        gap = multiprocessing.get_context("spawn").RawValue("d")
        watcher = start(stack, watch_streams, gateway.port, gap)
        while not gap.value and watcher.is_alive():
            time.sleep(0.1)
        print(
            "| Shape | MB | Status | Seconds | Delay, ms | Peak memory, MB |\n" + "| --- " * 6 + "|"
        )
        worst = 0
        for name, make in SHAPES.items():
            if not any(word in name for word in words):
                continue
            request = make()
            peak_memory(gateway)
            gap.value, began = 0, time.monotonic()
            statuses = send(gateway, *request)
            seconds = time.monotonic() - began
            time.sleep(0.5)  # Freeing the request takes time too.
            assert watcher.is_alive() and gap.value, "The streams have ended."
            worst = max(worst, gap.value)
            told = ", ".join(f"{n} × {s}" if n > 1 else str(s) for s, n in sorted(statuses.items()))
            cells = (name, f"{len(request[1]) / _MB:.1f}", told, f"{seconds:.1f}")
            print("|", " | ".join(cells), f"| {gap.value * 1000:.0f} | {peak_memory(gateway)} |")
            sys.stdout.flush()
    sys.exit(worst > _TARGET)


if __name__ == "__main__":
    main()
