"""Fuzzes the server's connection, without a socket: cuts never matter, and h11 reads the same."""

import asyncio
import sys
from types import SimpleNamespace

import atheris
import h11
from uvicorn.server import ServerState

from fuzz.inputs import HTTP_FRAGMENTS, cuttings, damage
from gateway.config.schema import Limits

with atheris.instrument_imports(include=["gateway.server"]):
    from gateway.server.connection import Connections, HttpConnection

_POST = b"POST /a?b HTTP/1.1\r\nHost: x\r\n"
SOUND = [
    b"GET /a HTTP/1.1\r\nHost: x\r\nA: b \r\n\r\n",
    _POST + b"Content-Length: 5\r\n\r\nhello",
    _POST + b"Transfer-Encoding: chunked\r\n\r\n2\r\nhe\r\n3\r\nllo\r\n0\r\nA: b\r\n\r\n",
    _POST + b"Expect: 100-continue\r\nContent-Length: 2\r\n\r\nok",
    _POST + b"Connection: upgrade\r\nUpgrade: h2c\r\nContent-Length: 2\r\n\r\nok",
]
LIMITS = Limits()
LOOP = asyncio.new_event_loop()


class Socket(asyncio.Transport):
    def __init__(self) -> None:
        super().__init__()
        self.closed = self.paused = False

    def write(self, data: bytes) -> None:
        assert not self.closed

    def close(self) -> None:
        self.closed = True

    def is_closing(self) -> bool:
        return self.closed

    def get_write_buffer_size(self) -> int:
        return 0

    def pause_reading(self) -> None:
        self.paused = True

    def resume_reading(self) -> None:
        self.paused = False


def comparable(method: bytes, headers: list[tuple[bytes, bytes]], body: bytes) -> tuple:
    """Upgrades are declined, and h11 rewrites the headers that frame a body."""
    ignored = (b"upgrade", b"content-length", b"transfer-encoding")
    return method, [header for header in headers if header[0] not in ignored], body


async def serve(pieces: list[bytes]) -> list[tuple]:
    """The requests that reach an application whole."""
    requests, socket, state = [], Socket(), ServerState()

    async def app(scope, receive, send) -> None:
        body = b""
        while (message := await receive())["type"] == "http.request":
            body += message["body"]
            if not message["more_body"]:
                requests.append(comparable(scope["method"].encode(), scope["headers"], body))
                await send({"type": "http.response.start", "status": 200})
                await send({"type": "http.response.body", "body": b"ok"})

    connection = HttpConnection(
        SimpleNamespace(loaded_app=app), state, {}, connections=Connections(lambda: LIMITS)
    )
    connection.connection_made(socket)
    for piece in pieces:
        if socket.closed:
            break
        assert not socket.paused, f"it has stopped reading: {pieces}"
        connection.data_received(piece)
        answered = None
        while answered != len(requests):
            answered = len(requests)
            await asyncio.sleep(0)
    socket.close()
    connection.connection_lost(None)
    await asyncio.gather(*state.tasks)
    return requests


def reference(sent: bytes) -> list[tuple]:
    server, requests = h11.Connection(h11.SERVER), []
    server.receive_data(sent)
    try:
        while type(head := server.next_event()) is h11.Request:
            body = b""
            while type(event := server.next_event()) is h11.Data:
                body += event.data
            if type(event) is not h11.EndOfMessage:
                break
            requests.append(comparable(head.method, list(head.headers), body))
            server.send(h11.Response(status_code=404, headers=[("Content-Length", "0")]))
            server.send(h11.EndOfMessage())
            server.start_next_cycle()
    except h11.ProtocolError:
        pass
    return requests


def read_one(data: bytes) -> None:
    """Two bytes choose two pipelined requests, and two are cuts. The others damage them."""
    if len(data) < 4:
        return
    sound = b"".join(SOUND[byte % len(SOUND)] for byte in data[:2])
    sent = damage(sound, data[4:], HTTP_FRAGMENTS)
    first, *others = (LOOP.run_until_complete(serve(each)) for each in cuttings(sent, data[2:4]))
    assert all(other == first for other in others), (sent, data[2:4])
    assert len(first) == 2 or sent != sound, sent
    # Each is strict in places where the other is not, so only what both take is compared.
    for ours, expected in zip(first, reference(sent), strict=False):
        assert ours == expected, (sent, ours, expected)


if __name__ == "__main__":
    atheris.Setup(sys.argv, read_one)
    atheris.Fuzz()
