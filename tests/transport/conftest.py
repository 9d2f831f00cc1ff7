"""Servers that write exactly the bytes they are told to, and both transports to talk to them."""

import asyncio
import contextlib
import os
import re
import socket
import ssl
from dataclasses import dataclass

import pytest
import trustme
import uvloop

from gateway.config.schema import Config
from gateway.core.http import Endpoint
from gateway.transport import create_transport


@dataclass
class Seen:
    head: str
    body: bytes
    connection: int

    @property
    def line(self):
        return self.head.partition("\r\n")[0]

    def header(self, name):
        return re.findall(rf"(?im)^{name}: (.*)\r$", self.head)


class Server:
    """Gives each request the next step of its script, and the last step to all that follow.

    A step is bytes to write, or an async function of the reader and the writer.
    """

    def __init__(self, script):
        self.script = script
        self.requests = []
        self.accepted = 0
        self.open = {}

    async def serve(self, reader, writer):
        self.accepted += 1
        connection = self.accepted
        self.open[asyncio.current_task()] = writer
        try:
            while not writer.is_closing():
                head = await reader.readuntil(b"\r\n\r\n")
                length = re.search(rb"(?i)\ncontent-length: (\d+)", head)
                body = await reader.readexactly(int(length[1]) if length else 0)
                step = self.script[min(len(self.requests), len(self.script) - 1)]
                self.requests.append(Seen(head.decode("latin-1"), body, connection))
                if isinstance(step, bytes):
                    writer.write(step)
                else:
                    await step(reader, writer)
        except (asyncio.IncompleteReadError, OSError):
            pass
        finally:
            writer.close()
            del self.open[asyncio.current_task()]


def pytest_asyncio_loop_factories(config, item):
    return {"asyncio": asyncio.new_event_loop, "uvloop": uvloop.new_event_loop}


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


@pytest.fixture
async def serve():
    async def start(*script, host="127.0.0.1", tls=None):
        server = Server(script)
        listener = await asyncio.start_server(server.serve, host, 0, ssl=tls, backlog=512)
        server.port = listener.sockets[0].getsockname()[1]
        name = f"[{host}]" if ":" in host else host
        server.url = f"{'https' if tls else 'http'}://{name}:{server.port}"
        server.endpoint = Endpoint(server.url, connect_timeout=30)
        started.append((listener, server))
        return server

    started = []
    yield start
    for listener, server in started:
        listener.close()
        for writer in server.open.values():
            writer.transport.abort()
        await asyncio.gather(*server.open)


@pytest.fixture
def bound_socket():
    """A port of our own that refuses connections, until it is told to listen."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield bound


@pytest.fixture(params=["native", "httpx"])
def kind(request):
    return request.param


@pytest.fixture
async def make_transport(kind):
    async with contextlib.AsyncExitStack() as stack:

        def make(**settings):
            transport = create_transport(Config.model_validate({"transport": kind} | settings))
            stack.push_async_callback(transport.close)
            return transport

        yield make


@pytest.fixture
def transport(make_transport):
    return make_transport()


@pytest.fixture(scope="session")
def authority():
    return trustme.CA()


@pytest.fixture
def trusting(make_transport, authority, tmp_path):
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    return make_transport(tls={"ca_file": tmp_path / "ca.pem"})


@pytest.fixture
def certificate(authority):
    def issue(name):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert(name).configure_cert(context)
        return context

    return issue
