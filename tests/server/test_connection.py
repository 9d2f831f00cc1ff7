"""The gateway's own HTTP server, spoken to byte by byte."""

import http.client
import json
import socket
import time
from contextlib import ExitStack, closing

import pytest

from tests.support.asking import HI
from tests.support.process import wait_for
from tests.support.replicas import HANG, Gate, Vllm

BODY = json.dumps({"model": "m", "messages": HI}).encode()
STREAM = json.dumps({"model": "m", "messages": HI, "stream": True}).encode()
HEALTH = b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n"


def head(*lines, version=b"1.1"):
    return b"\r\n".join([b"POST /v1/chat/completions HTTP/" + version, b"Host: x", *lines, b"\r\n"])


def post(body=BODY, *lines, **settings):
    return head(b"Content-Length: %d" % len(body), *lines, **settings) + body


class Client:
    def __init__(self, port):
        self.socket = socket.create_connection(("127.0.0.1", port), timeout=30)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.send = self.socket.sendall
        self.file = self.socket.makefile("rb")

    def makefile(self, _):
        return _KeptOpen(self.file)

    def response(self, method="POST"):
        response = http.client.HTTPResponse(self, method=method)
        response.begin()
        response.body = response.read()
        return response

    def is_closed(self):
        return self.file.read() == b""

    def close(self):
        self.file.close()
        self.socket.close()


class _KeptOpen:
    """`HTTPResponse` closes its file, which holds the next response."""

    def __init__(self, file):
        self.read, self.readline, self.readinto = file.read, file.readline, file.readinto
        self.close = self.flush = lambda: None


@pytest.fixture(scope="module")
def replica(module_stage):
    return module_stage.start(Vllm())


@pytest.fixture(scope="module")
def gateway(module_stage, replica):
    config = {
        "server": {"max_body": "2MB"},
        "limits": {"request_time": 2},
        "models": {"m": {"backends": [replica.url]}},
    }
    gateway = module_stage.gateway(config)
    yield gateway
    assert "Traceback" not in gateway.output


@pytest.fixture
def client(gateway):
    client = Client(gateway.port)
    yield client
    client.close()


def test_a_connection_serves_one_request_after_another(client):
    for body in (BODY, STREAM, b"{", BODY):
        client.send(post(body))
        assert client.response().status == (400 if body == b"{" else 200)


def test_a_request_may_arrive_in_any_pieces(client):
    for byte in post():
        client.send(bytes([byte]))
    assert b"Hello world" in client.response().body


def test_a_chunked_body_with_trailers(client, replica):
    chunks = b"".join(b"%x\r\n%b\r\n" % (len(part), part) for part in (BODY[:9], BODY[9:]))
    client.send(head(b"Transfer-Encoding: chunked") + chunks + b"0\r\nX-Request-Id: late\r\n\r\n")
    response = client.response()
    assert (response.status, replica.last.json["messages"]) == (200, HI)
    assert response.headers["x-request-id"] != "late"


def test_pipelined_requests_are_answered_in_order(client):
    names = [b"r%d" % number for number in range(20)]
    client.send(b"".join(post(STREAM, b"X-Request-Id: " + name) for name in names))
    assert [client.response().headers["x-request-id"].encode() for _ in names] == names


def test_requests_before_a_malformed_one_are_answered(client):
    client.send(post() + post() + b"\x00nonsense\r\n\r\n")
    assert [client.response().status for _ in range(2)] == [200, 200]
    assert client.is_closed()


def test_a_body_is_asked_for_when_the_client_waits_for_that(client):
    client.send(head(b"Content-Length: %d" % len(BODY), b"Expect: 100-continue"))
    assert client.file.readline() + client.file.readline() == b"HTTP/1.1 100 Continue\r\n\r\n"
    client.send(BODY)
    assert client.response().status == 200


def test_a_body_that_would_be_refused_is_not_asked_for(client):
    client.send(head(b"Content-Length: 9000000", b"Expect: 100-continue"))
    assert client.file.peek().startswith(b"HTTP/1.1 413")
    assert client.response().headers["connection"] == "close"
    assert client.is_closed()


def test_a_client_that_sends_all_before_it_reads_gets_its_refusal(client):
    client.send(post(b" " * 20_000_000))
    assert client.response().status == 413
    client.send(HEALTH)
    assert client.response().status == 200


def test_a_chunked_body_is_refused_as_soon_as_it_is_too_large(client):
    client.send(head(b"Transfer-Encoding: chunked") + b"10000\r\n%b\r\n" % (b" " * 2**16) * 40)
    response = client.response()
    assert response.status == 413
    assert b"server.max_body" in response.body


def test_an_offer_of_http2_is_declined_and_the_body_is_read(client):
    offer = (b"Connection: Upgrade, HTTP2-Settings", b"Upgrade: h2c", b"HTTP2-Settings: AAMAAABk")
    for _ in range(2):
        client.send(post(BODY, *offer))
        assert b"Hello world" in client.response().body


def test_every_one_of_many_pipelined_offers_is_declined(client):
    client.send(HEALTH.replace(b"Host", b"Connection: upgrade\r\nUpgrade: h2c\r\nHost") * 1200)
    assert {client.response().status for _ in range(1200)} == {200}


def test_space_after_a_header_is_not_part_of_its_value(client):
    client.send(head(b"Content-Length: %d" % len(BODY), b"Expect: 100-continue \t"))
    assert client.file.readline() == b"HTTP/1.1 100 Continue\r\n"


def test_http_1_0_is_never_told_to_continue(client):
    client.send(post(BODY, b"Expect: 100-continue", version=b"1.0")[: -len(BODY)])
    assert client.file.readline().startswith(b"HTTP/1.1 408")


def test_http_1_0_gets_a_stream_that_ends_with_the_connection(client):
    client.send(post(STREAM, version=b"1.0"))
    response = client.response()
    assert "transfer-encoding" not in response.headers
    assert response.body.startswith(b"data: {")
    assert response.body.endswith(b"data: [DONE]\n\n")


def test_head_gets_no_body(client):
    client.send(HEALTH.replace(b"GET", b"HEAD") + HEALTH)
    assert client.response("HEAD").status == 200
    assert json.loads(client.response().body) == {"status": "ok"}


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (b"\x16\x03\x01\x02\x00\x01", 400),
        (head(b"Content-Length: -1"), 400),
        (head(b"Content-Length: 2", b"Transfer-Encoding: chunked"), 400),
        (head(b"Transfer-Encoding: chunked") + b"zz\r\n", 400),
        (head(b"Transfer-Encoding: gzip, chunked") + b"0\r\n\r\n", 501),
        (post(version=b"2.0"), 505),
        (b"CONNECT localhost:1 HTTP/1.1\r\n\r\n", 405),
        (head(b"X-Large: " + b"a" * 70_000), 431),
        (head()[:-2] + b"X-Endless: " + b"a" * 70_000, 431),
        (head()[:-2], 408),
        (head(*[b"A: b"] * 500), 431),
        (b"GET /health HTTP/1.1\r\n\r\n", 400),
        (post(BODY, b"Host: y"), 400),
        (post(BODY, b"Host: x", version=b"1.0"), 400),
    ],
    ids=[
        "tls",
        "length",
        "two lengths",
        "chunk",
        "coding",
        "version",
        "connect",
        "large",
        "endless",
        "slow",
        "many headers",
        "no host",
        "two hosts",
        "two hosts in 1.0",
    ],
)
def test_what_is_not_a_request_gets_an_error_and_the_connection_closes(client, sent, status):
    client.send(sent)
    response = client.response()
    assert response.status == status
    assert json.loads(response.body)["error"]["message"]
    assert client.is_closed()


def test_a_body_that_never_arrives_times_out(client):
    client.send(post()[:-5])
    response = client.response()
    assert response.status == 408
    assert b"limits.request_time" in response.body
    assert client.is_closed()


def test_leaving_in_mid_body_is_logged_and_reaches_no_replica(client, gateway, replica):
    client.send(post(BODY, b"X-Request-Id: half")[:-5])
    client.close()
    assert gateway.wait_for_log(request_id="half")["status"] == 499
    assert not replica.requests


def test_leaving_closes_the_upstream_request(client, gateway, replica):
    replica.script(HANG)
    client.send(post(BODY, b"X-Request-Id: gone"))
    wait_for(lambda: replica.in_flight)
    client.close()
    wait_for(lambda: not replica.in_flight)
    assert gateway.wait_for_log(request_id="gone")["status"] == 499


def test_http_1_0_needs_no_host(client):
    client.send(b"GET /health HTTP/1.0\r\n\r\n")
    assert client.response().status == 200


def test_a_body_in_tiny_chunks_arrives_whole_and_in_order(client, replica):
    numbers = list(range(20_000))
    body = json.dumps({"model": "m", "messages": HI, "numbers": numbers}).encode()
    chunks = b"".join(b"1\r\n%c\r\n" % byte for byte in body)
    client.send(head(b"Transfer-Encoding: chunked") + chunks + b"0\r\n\r\n" + HEALTH)
    assert [client.response().status for _ in range(2)] == [200, 200]
    assert replica.last.json["numbers"] == numbers


def test_at_the_limit_of_connections_only_idle_and_slow_ones_give_way(stage):
    def connect(sent):
        client = stack.enter_context(closing(Client(gateway.port)))
        client.send(sent)
        return client

    replica, gate = stage.start(Vllm()), Gate()
    replica.always(gate, "done")
    config = {"limits": {"connections": 3}, "models": {"m": {"backends": [replica.url]}}}
    gateway = stage.gateway(config)
    with ExitStack() as stack:
        time.sleep(1.1)
        idle, slow_head, slow_body = connect(b""), connect(head()[:-2]), connect(post()[:-5])
        time.sleep(2.2)
        busy = [connect(post()) for _ in range(3)]
        wait_for(lambda: replica.in_flight == 3)
        assert idle.is_closed()
        assert [slow_head.response().status, slow_body.response().status] == [503, 503]

        refusal = connect(post(b" " * 1_000_000)).response()
        assert (refusal.status, refusal.headers["retry-after"]) == (503, "1")
        assert b"limits.connections" in refusal.body
        assert connect(HEALTH).response().status == 200
        gate.open()
        assert [client.response().status for client in busy] == [200] * 3
