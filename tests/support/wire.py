"""Pieces of HTTP conversations, for the tests of the transports."""

import asyncio
import time

from gateway.core.http import HttpRequest, fetch

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
LAST_CHUNK = b"0\r\n\r\n"
GET = HttpRequest("GET", "/")


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def then_close(data):
    async def step(reader, writer):
        writer.write(data)
        await writer.drain()
        writer.close()

    return step


async def get(transport, endpoint, request=GET):
    return await fetch(transport, endpoint, request, timeout=60, max_size=2**30)


async def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        await asyncio.sleep(0.005)


class Recorder:
    """A receiver that keeps each call, and answers with whatever `react` returns."""

    def __init__(self, react=lambda: None):
        self.status = None
        self.pieces = []
        self.react = react

    def on_head(self, status, headers):
        self.status = status

    def on_body(self, data):
        self.pieces.append(data)
        return self.react()
