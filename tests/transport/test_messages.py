"""What goes out, and how what comes back is framed."""

import socket
import struct

import pytest

from gateway.core.errors import InvalidRequest, ReplicaError, ReplicaUnreachable
from gateway.core.http import Endpoint, HttpRequest
from tests.support.wire import CHUNKED, GET, LAST_CHUNK, OK, Recorder, chunk, get, then_close, until


async def test_a_request_arrives_whole(transport, serve):
    server = await serve(OK)
    endpoint = Endpoint(f"{server.url}/pool/é", headers=(("Authorization", "Bearer s"),))
    headers = (("x-request-id", "caf\xe9"), ("authorization", "the client's"), ("Connection", "x"))
    body = bytes(range(256)) * 20_000
    await get(transport, endpoint, HttpRequest("POST", "/v2/a%2Fb?x=1", body, "audio/wav", headers))

    (seen,) = server.requests
    assert seen.line == "POST /pool/%C3%A9/v2/a%2Fb?x=1 HTTP/1.1"
    assert seen.body == body
    assert seen.header("host") == [f"127.0.0.1:{server.port}"]
    assert seen.header("authorization") == ["Bearer s"]
    assert seen.header("x-request-id") == ["caf\xe9"]
    assert seen.header("content-type") == ["audio/wav"]
    assert seen.header("accept-encoding") == ["identity"]
    assert seen.header("connection") == []


@pytest.mark.parametrize(("method", "length"), [("GET", []), ("POST", ["0"])])
async def test_only_a_post_declares_an_empty_body(transport, serve, method, length):
    server = await serve(OK)
    await get(transport, server.endpoint, HttpRequest(method, "/"))
    assert server.requests[0].header("content-length") == length


async def test_an_address_is_dialled_in_place_of_the_host(transport, serve):
    server = await serve(OK)
    await get(transport, Endpoint(f"http://gpu.invalid:{server.port}", address="127.0.0.1"))
    assert server.requests[0].header("host") == [f"gpu.invalid:{server.port}"]


async def test_an_endpoint_may_set_its_host_header(transport, serve):
    server = await serve(OK)
    await get(transport, Endpoint(server.url, headers=(("Host", "llm.invalid"),)))
    assert server.requests[0].header("host") == ["llm.invalid"]


async def test_ipv6(transport, serve):
    try:
        server = await serve(OK, host="::1")
    except OSError:
        pytest.skip("no IPv6 loopback")
    await get(transport, server.endpoint)
    await get(transport, Endpoint(f"http://gpu.invalid:{server.port}", address="::1"))
    hosts = [seen.header("host") for seen in server.requests]
    assert hosts == [[f"[::1]:{server.port}"], [f"gpu.invalid:{server.port}"]]


@pytest.mark.parametrize(
    "bad",
    [
        HttpRequest("GET", "/", headers=(("x-id", "secret\r\nx-admin: 1"),)),
        HttpRequest("GET", "/", headers=(("x-id", "secret\n"),)),
        HttpRequest("GET", "/", headers=(("x-id", "secret\0"),)),
        HttpRequest("GET", "/", headers=(("x-id", "secret猫"),)),
        HttpRequest("GET", "/", headers=(("x-id: secret\r\nx", "1"),)),
        HttpRequest("POST", "/", content_type="secret\r\nx-admin: 1"),
        HttpRequest("GET", "/secret HTTP/1.1\r\nx:"),
        HttpRequest("GET", "@secret.invalid/"),
        HttpRequest("GET /secret", "/"),
    ],
)
async def test_nothing_breaks_out_of_its_line(transport, serve, bad):
    server = await serve(OK)
    with pytest.raises(InvalidRequest, match="HTTP forbids") as caught:
        await get(transport, server.endpoint, bad)
    assert "secret" not in str(caught.value)
    assert server.requests == []


async def test_an_endpoints_headers_are_checked_too(transport, serve):
    server = await serve(OK)
    with pytest.raises(InvalidRequest, match="x-key"):
        await get(transport, Endpoint(server.url, headers=(("x-key", "a\r\nb: c"),)))


async def test_an_impossible_host_name_is_unreachable(transport):
    with pytest.raises(ReplicaUnreachable, match="not valid"):
        await get(transport, Endpoint("http://gpu..invalid"))


@pytest.mark.parametrize(
    ("step", "status", "body", "connections"),
    [
        (OK, 200, b"ok", 1),
        (CHUNKED + chunk(b"a") + chunk(b"bc") + LAST_CHUNK, 200, b"abc", 1),
        (CHUNKED + b"1;x=y\r\na\r\n0\r\nTrailer: 1\r\n\r\n", 200, b"a", 1),
        (then_close(b"HTTP/1.1 200 OK\r\n\r\nto the end"), 200, b"to the end", 2),
        (b"HTTP/1.0 200 OK\r\nContent-Length: 2\r\n\r\nok", 200, b"ok", 2),
        (b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 2\r\n\r\nok", 200, b"ok", 2),
        (b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Hints\r\nLink: x\r\n\r\n" + OK, 200, b"ok", 1),
        (b"HTTP/1.1 204 No Content\r\n\r\n", 204, b"", 1),
        (b"HTTP/1.1 302 Found\r\nLocation: /x\r\nContent-Length: 0\r\n\r\n", 302, b"", 1),
        (
            b"HTTP/1.1 503 \r\nContent-Encoding: identity\r\nContent-Length: 1\r\n\r\n!",
            503,
            b"!",
            1,
        ),
    ],
)
async def test_framing(transport, serve, step, status, body, connections):
    server = await serve(step)
    for _ in range(2):
        response = await get(transport, server.endpoint)
        assert (response.status, response.body) == (status, body)
        assert not {b"link", b"trailer"} & set(response.headers)
    assert (len(server.requests), server.accepted) == (2, connections)


async def test_header_names_are_lowered_and_repeats_joined(transport, serve):
    server = await serve(b"HTTP/1.1 204 OK\r\nVary: a \r\nX-Empty:\r\nVARY: B\r\n\r\n")
    response = await get(transport, server.endpoint)
    assert response.headers == {b"vary": b"a, B", b"x-empty": b""}


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (then_close(b""), "without answering"),
        (then_close(OK[:20]), "without answering"),
        (then_close(OK[:-1]), "before the end"),
        (then_close(CHUNKED + chunk(b"a")), "before the end"),
        (then_close(CHUNKED + chunk(b"abc")[:-3]), "before the end"),
        (then_close(CHUNKED + chunk(b"a") + b"1"), "before the end"),
        (b"SSH-2.0-secret\r\n\r\n", "not valid HTTP"),
        (CHUNKED + b"secret\r\n", "not valid HTTP"),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\nok", "not valid HTTP"),
        (b"HTTP/1.1 101 Go\r\nConnection: upgrade\r\nUpgrade: h2c\r\n\r\n", "not valid HTTP"),
        (b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\nContent-Length: 1\r\n\r\n!", "compressed"),
        (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: gzip, chunked\r\n\r\n", "compressed"),
        pytest.param(b"HTTP/1.1 200 OK\r\nX: " + b"a" * 2**20, "max_headers", id="endless header"),
        pytest.param(CHUNKED + b"0\r\nX: " + b"a" * 2**20, "max_headers", id="endless trailer"),
    ],
)
async def test_a_broken_answer_is_the_replicas_failure(transport, serve, step, message):
    server = await serve(step)
    with pytest.raises(ReplicaError, match=message) as caught:
        await get(transport, server.endpoint)
    assert type(caught.value) is ReplicaError
    assert "secret" not in str(caught.value)
    await until(lambda: not server.open)
    assert len(server.requests) == 1


async def test_a_reset_does_not_pass_for_the_end_of_a_body(transport, serve):
    receiver = Recorder()

    async def reset(reader, writer):
        writer.write(b"HTTP/1.1 200 OK\r\n\r\npart")
        await until(lambda: receiver.pieces)
        linger = struct.pack("ii", 1, 0)
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
        writer.transport.abort()

    server = await serve(reset)
    with pytest.raises(ReplicaError, match="before the end"):
        await transport.send(server.endpoint, GET, receiver)


async def test_the_header_limit_is_exact(make_transport, serve):
    head = b"HTTP/1.1 204 OK\r\nX: " + b"a" * 100 + b"\r\n\r\n"
    server = await serve(head)
    roomy = make_transport(limits={"max_headers": len(head)})
    assert (await get(roomy, server.endpoint)).status == 204
    with pytest.raises(ReplicaError, match=r"limits\.max_headers"):
        await get(make_transport(limits={"max_headers": len(head) - 1}), server.endpoint)


@pytest.mark.parametrize("kind", ["native"])
async def test_all_that_a_read_brought_is_one_call(transport, serve):
    server = await serve(CHUNKED + chunk(b"a") + chunk(b"b") + chunk(b"c") + LAST_CHUNK)
    receiver = Recorder()
    await transport.send(server.endpoint, GET, receiver)
    assert receiver.pieces == [b"abc"]


async def test_a_second_answer_never_reaches_the_next_request(transport, serve):
    server = await serve(OK + OK.replace(b"ok", b"no"), OK)
    assert (await get(transport, server.endpoint)).body == b"ok"
    assert (await get(transport, server.endpoint)).body == b"ok"
