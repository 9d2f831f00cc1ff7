"""Keeping connections, losing them, and letting go of them."""

import asyncio
import gc
import itertools
import socket
import sys

import psutil
import pytest

from gateway.config.schema import Config
from gateway.core.errors import ReplicaError, ReplicaTimeout, ReplicaUnreachable
from gateway.core.http import Endpoint
from gateway.transport import create_transport, target
from tests.support.wire import CHUNKED, GET, LAST_CHUNK, OK, Recorder, chunk, get, then_close, until

HANG_UP = then_close(b"")
SILENCE = b""


@pytest.fixture
def no_collector():
    """So that a leaked socket stays open."""
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def test_a_transport_is_made_without_a_loop(kind):
    transport = create_transport(Config(transport=kind))
    assert asyncio.run(transport.close()) is None


async def test_there_is_no_cap_on_connections(transport, serve):
    async def when_all_are_here(reader, writer):
        await until(lambda: len(server.requests) == 120)
        writer.write(OK)

    server = await serve(when_all_are_here)
    responses = await asyncio.gather(*(get(transport, server.endpoint) for _ in range(120)))
    assert [response.body for response in responses] == [b"ok"] * 120


@pytest.mark.parametrize("kind", ["native"])
async def test_an_open_connection_needs_no_task(transport, serve):
    server = await serve(OK)
    await get(transport, server.endpoint)
    tasks = asyncio.all_tasks()
    exchange = transport.send(server.endpoint, GET, Recorder())
    assert asyncio.all_tasks() == tasks
    await exchange


async def test_idle_connections_and_their_endpoints_are_forgotten(transport, serve, monkeypatch):
    assert target._IDLE_TIME + target._SWEEP_INTERVAL < 5
    monkeypatch.setattr(target, "_IDLE_TIME", 0.05)
    monkeypatch.setattr(target, "_SWEEP_INTERVAL", 0.02)
    server = await serve(OK)
    endpoint = Endpoint(server.url)
    references = sys.getrefcount(endpoint)
    await get(transport, endpoint)
    await until(lambda: not server.open)
    await until(lambda: gc.collect() >= 0 and sys.getrefcount(endpoint) == references)


async def test_a_connection_closed_while_idle_is_replaced(transport, serve):
    server = await serve(then_close(OK))
    for _ in range(3):
        assert (await get(transport, server.endpoint)).body == b"ok"
        await until(lambda: not server.open)


async def test_a_stale_connection_is_retried_on_a_new_one(transport, serve):
    server = await serve(OK, OK, HANG_UP, OK)
    await asyncio.gather(get(transport, server.endpoint), get(transport, server.endpoint))
    assert (await get(transport, server.endpoint)).body == b"ok"
    stale, retry = server.requests[2:]
    assert (retry.head, retry.connection) == (stale.head, 3)


@pytest.mark.parametrize(("second", "requests"), [(HANG_UP, 3), (then_close(OK[:-1]), 2)])
async def test_one_retry_at_most_and_none_once_answered(transport, serve, second, requests):
    server = await serve(OK, second)
    await get(transport, server.endpoint)
    with pytest.raises(ReplicaError, match="closed the connection"):
        await get(transport, server.endpoint)
    assert len(server.requests) == requests


@pytest.mark.parametrize("kind", ["native"])
async def test_one_byte_of_an_answer_rules_out_a_retry(transport, serve):
    server = await serve(OK, then_close(b"H"), OK)
    await get(transport, server.endpoint)
    with pytest.raises(ReplicaError):
        await get(transport, server.endpoint)


async def test_a_refused_connection(transport, bound_socket):
    endpoint = Endpoint(f"http://127.0.0.1:{bound_socket.getsockname()[1]}")
    with pytest.raises(ReplicaUnreachable, match="connection refused"):
        await get(transport, endpoint)


async def test_a_replica_may_die_at_any_moment_of_connecting(transport):
    for turns in range(30):
        # Closing a listener resets the connections that it has not accepted.
        with socket.create_server(("127.0.0.1", 0)) as listener:
            endpoint = Endpoint(f"http://127.0.0.1:{listener.getsockname()[1]}")
            asking = asyncio.create_task(get(transport, endpoint))
            for _ in range(turns):
                await asyncio.sleep(0)
        with pytest.raises(ReplicaError):
            await asking


async def test_the_connect_timeout_covers_the_handshake(transport, bound_socket):
    bound_socket.listen()
    endpoint = Endpoint(f"https://127.0.0.1:{bound_socket.getsockname()[1]}", connect_timeout=0.1)
    with pytest.raises(ReplicaUnreachable, match=r"within 0\.1 s"):
        await get(transport, endpoint)


async def test_the_connect_timeout_does_not_cover_the_answer(transport, serve):
    async def slowly(reader, writer):
        await asyncio.sleep(0.7)
        writer.write(OK)

    server = await serve(slowly)
    assert (await get(transport, Endpoint(server.url, connect_timeout=0.5))).body == b"ok"


@pytest.mark.parametrize("sent", [SILENCE, CHUNKED, CHUNKED + chunk(b"a")])
async def test_cancelling_the_waiter_closes_the_connection(transport, serve, sent):
    server = await serve(sent)
    waiter = asyncio.create_task(get(transport, server.endpoint))
    await until(lambda: server.requests)
    waiter.cancel()
    await until(lambda: not server.open)
    assert waiter.cancelled()
    assert len(server.requests) == 1


@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.usefixtures("no_collector")
async def test_cancelling_at_any_moment_leaks_nothing(trusting, bound_socket, serve, scheme):
    bound_socket.listen(512)
    silent = Endpoint(f"{scheme}://127.0.0.1:{bound_socket.getsockname()[1]}", connect_timeout=60)
    # With its first socket, uvloop opens a spare descriptor that it keeps.
    server = await serve(OK)
    descriptors, tasks = psutil.Process().num_fds(), asyncio.all_tasks()
    for attempt in range(200):
        waiter = asyncio.create_task(get(trusting, silent))
        for _ in range(attempt % 25):
            await asyncio.sleep(0)
        waiter.cancel()
    await until(lambda: asyncio.all_tasks() == tasks)
    await until(lambda: psutil.Process().num_fds() <= descriptors)
    assert (await get(trusting, server.endpoint)).body == b"ok"


async def test_abort_gives_the_waiter_its_first_error(transport, serve):
    server = await serve(SILENCE)
    exchange = transport.send(server.endpoint, GET, Recorder())
    await until(lambda: server.requests)
    exchange.abort(ReplicaTimeout("first"))
    exchange.abort(ReplicaTimeout("second"))
    with pytest.raises(ReplicaTimeout, match="first"):
        await exchange
    await until(lambda: not server.open)


async def test_abort_before_connecting_sends_nothing(transport, serve):
    server = await serve(OK)
    exchange = transport.send(server.endpoint, GET, Recorder())
    exchange.abort()
    await exchange
    await get(transport, server.endpoint)
    assert len(server.requests) == 1


async def test_abort_from_on_head_is_the_receivers_last_call(transport, serve):
    server = await serve(CHUNKED + chunk(b"a"))
    receiver = Recorder()
    receiver.on_head = lambda *head: exchange.abort()
    exchange = transport.send(server.endpoint, GET, receiver)
    await exchange
    await until(lambda: not server.open)
    assert receiver.pieces == []


async def test_a_receivers_error_reaches_the_waiter(transport, serve):
    def fail():
        raise ConnectionError("the receiver's own")

    server = await serve(CHUNKED + chunk(b"a"))
    with pytest.raises(ConnectionError, match="own"):
        await transport.send(server.endpoint, GET, Recorder(fail))
    await until(lambda: not server.open)


async def test_a_late_abort_leaves_the_next_request_alone(transport, serve):
    server = await serve(OK)
    first = transport.send(server.endpoint, GET, Recorder())
    await first
    second = transport.send(server.endpoint, GET, receiver := Recorder())
    first.abort(ReplicaTimeout("late"))
    await second
    await first
    assert (receiver.pieces, server.accepted) == ([b"ok"], 1)


@pytest.mark.parametrize("kind", ["native"])
async def test_abort_in_the_last_read_keeps_the_connection(transport, serve):
    server = await serve(CHUNKED + chunk(b"done") + LAST_CHUNK)
    exchange = transport.send(server.endpoint, GET, Recorder(lambda: exchange.abort()))
    await exchange
    await get(transport, server.endpoint)
    assert server.accepted == 1


@pytest.mark.parametrize("tls", [False, True])
async def test_a_backlog_holds_the_replica_back(trusting, serve, certificate, tls):
    blocks, block = 512, bytes(range(256)) * 256
    written = 0

    async def flood(reader, writer):
        nonlocal written
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**16)
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        for _ in range(blocks):
            writer.write(block)
            await writer.drain()
            written += 1
        writer.close()

    server = await serve(flood, tls=certificate("127.0.0.1") if tls else None)
    backlog = asyncio.Future()
    receiver = Recorder(lambda: None if backlog.done() else backlog)
    exchange = trusting.send(server.endpoint, GET, receiver)
    await until(lambda: receiver.pieces)
    await asyncio.sleep(0.1)
    assert len(receiver.pieces) == 1
    assert written < blocks
    backlog.set_result(None)
    await exchange
    assert b"".join(receiver.pieces) == block * blocks


@pytest.mark.parametrize("tls", [False, True])
async def test_nothing_is_lost_to_a_close_during_a_backlog(trusting, serve, certificate, tls):
    backlog = asyncio.Future()
    receiver = Recorder(lambda: None if backlog.done() else backlog)

    async def end_while_paused(reader, writer):
        writer.write(CHUNKED + chunk(b"a"))
        await until(lambda: receiver.pieces)
        writer.write(chunk(b"b") + LAST_CHUNK)
        writer.close()

    server = await serve(end_while_paused, tls=certificate("127.0.0.1") if tls else None)
    exchange = trusting.send(server.endpoint, GET, receiver)
    await until(lambda: receiver.pieces and not server.open)
    await asyncio.sleep(0.05)
    backlog.set_result(None)
    await exchange
    assert receiver.pieces == [b"a", b"b"]


@pytest.mark.parametrize("tls", [False, True])
@pytest.mark.parametrize("ending", ["counted", "counted and closed", "closed"])
async def test_a_flood_leaves_turns_to_others(trusting, serve, certificate, tls, ending):
    body = b"".join(b"%07d," % number for number in range(250_000))
    length = b"" if ending == "closed" else b"content-length: %d\r\n" % len(body)

    async def flood(reader, writer):
        writer.write(b"HTTP/1.1 200 OK\r\n%b\r\n%b" % (length, body))
        if "closed" in ending:
            writer.close()

    server = await serve(flood, tls=certificate("127.0.0.1") if tls else None)
    for _ in range(2):
        receiver = Recorder()
        exchange = asyncio.ensure_future(trusting.send(server.endpoint, GET, receiver))
        sizes = [0]
        while not exchange.done():
            await asyncio.sleep(0)
            sizes.append(sum(map(len, receiver.pieces)))
        await exchange
        assert b"".join(receiver.pieces) == body
        if ending == "counted":
            assert max(b - a for a, b in itertools.pairwise(sizes)) <= 128 * 2**10
            assert server.accepted == 1


async def test_abort_during_a_backlog_leaves_the_backlog_alone(transport, serve):
    server = await serve(CHUNKED + chunk(b"a"))
    backlog = asyncio.Future()
    exchange = transport.send(server.endpoint, GET, receiver := Recorder(lambda: backlog))
    await until(lambda: receiver.pieces)
    exchange.abort()
    await until(lambda: not server.open)
    assert not backlog.done()


async def test_close_drops_idle_connections_and_lets_answers_finish(transport, serve):
    async def when_alone(reader, writer):
        await until(lambda: len(server.requests) == 2 and len(server.open) == 1)
        writer.write(OK)

    server = await serve(when_alone, OK)
    under_way = asyncio.create_task(get(transport, server.endpoint))
    await until(lambda: server.requests)
    await get(transport, server.endpoint)
    await transport.close()
    assert (await under_way).body == b"ok"
    await until(lambda: not server.open)
