"""Fuzzes the transport's reader of responses: cuts never matter, and h11 reads the same."""

import sys

import atheris
import h11

from fuzz.inputs import HTTP_FRAGMENTS, cuttings, damage

with atheris.instrument_imports(include=["gateway.transport.native"]):
    from gateway.transport.native import ResponseReader

SOUND = [
    b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nhello",
    b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\no\r\n1\r\nk\r\n0\r\nA: b\r\n\r\n",
    b"HTTP/1.0 500 Oops\r\nA: b\r\n\r\nhello",
    b"HTTP/1.1 103 Hints\r\nA: b\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok",
    b"HTTP/1.1 204 No Content\r\n\r\n",
]


def read(pieces: list[bytes], limit: int) -> tuple[object, bytes, bool, str]:
    """The head, the body, whether it is whole once the connection has closed, and the error."""
    reader, head, body = ResponseReader(limit), None, b""
    for piece in pieces:
        new_head, part = reader.feed(piece)
        head, body = head or new_head, body + part
        if reader.complete or reader.error:
            break
    whole = not reader.error and (reader.complete or reader.ends_at_close)
    return head, body, whole, str(reader.error or "")


def reference(response: bytes) -> tuple[int, bytes] | None:
    """The status and the body, if h11 finds a whole response."""
    client = h11.Connection(h11.CLIENT)
    client.send(h11.Request(method="GET", target="/", headers=[("Host", "x")]))
    client.receive_data(response)
    client.receive_data(b"")
    status, body = 0, b""
    try:
        while type(event := client.next_event()) is not h11.EndOfMessage:
            if type(event) is h11.Response:
                status = event.status_code
            elif type(event) is h11.Data:
                body += event.data
    except h11.RemoteProtocolError:
        return None
    return status, body


def read_one(data: bytes) -> None:
    """Four bytes choose a response, the limit on headers and two cuts. The others damage it."""
    if len(data) < 4:
        return
    response = damage(SOUND[data[0] % len(SOUND)], data[4:], HTTP_FRAGMENTS)
    limit = 100 + data[1]
    first, *others = (read(pieces, limit) for pieces in cuttings(response, data[2:4]))
    assert all(other == first for other in others), (response, limit, data[2:4])
    head, body, whole, _ = first
    assert whole or response not in SOUND, response
    # Each is strict in places where the other is not, so only what both take is compared.
    if whole and (expected := reference(response)):
        assert (head[0], body) == expected, response


if __name__ == "__main__":
    atheris.Setup(sys.argv, read_one)
    atheris.Fuzz()
