import asyncio
import base64
import contextlib
import ssl

import pytest

from gateway.core.errors import ReplicaUnreachable
from gateway.core.http import Endpoint, HttpRequest
from tests.support.wire import OK, get, then_close

through_httpx = pytest.mark.parametrize("kind", ["httpx"])


async def test_the_name_is_verified_when_an_address_is_dialled(trusting, serve, certificate):
    context, names = certificate("gpu.invalid"), []
    context.sni_callback = lambda _socket, name, _context: names.append(name)
    server = await serve(OK, tls=context)
    endpoint = Endpoint(f"https://gpu.invalid:{server.port}", address="127.0.0.1")
    assert (await get(trusting, endpoint)).body == b"ok"
    assert (await get(trusting, endpoint)).body == b"ok"
    assert names == ["gpu.invalid"]


async def test_an_unknown_authority_is_refused(transport, serve, certificate):
    server = await serve(OK, tls=certificate("127.0.0.1"))
    with pytest.raises(ReplicaUnreachable, match=r"certificate was refused.*tls\.ca_file"):
        await get(transport, server.endpoint)


async def test_another_hosts_certificate_is_refused(trusting, serve, certificate):
    server = await serve(OK, tls=certificate("other.invalid"))
    with pytest.raises(ReplicaUnreachable, match="mismatch"):
        await get(trusting, server.endpoint)


@pytest.mark.parametrize("form", ["one file", "two files", "none"])
async def test_a_client_certificate(
    make_transport, bound_socket, authority, certificate, tmp_path, form
):
    context = certificate("127.0.0.1")
    context.verify_mode = ssl.CERT_REQUIRED
    authority.configure_trust(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    own, tls = authority.issue_cert("gateway.invalid"), {"ca_file": tmp_path / "ca.pem"}
    if form == "one file":
        own.private_key_and_cert_chain_pem.write_to_path(tmp_path / "own.pem")
        tls["cert_file"] = tmp_path / "own.pem"
    elif form == "two files":
        own.cert_chain_pems[0].write_to_path(tmp_path / "own.pem")
        own.private_key_pem.write_to_path(tmp_path / "own.key")
        tls |= {"cert_file": tmp_path / "own.pem", "key_file": tmp_path / "own.key"}

    def answer():  # asyncio's server would close without sending its alert.
        with (raw := bound_socket.accept()[0]), contextlib.suppress(OSError):
            with contextlib.suppress(OSError), context.wrap_socket(raw.dup(), True) as client:
                client.recv(4096)
                client.sendall(OK)
                return
            while raw.recv(4096):
                pass

    bound_socket.listen()
    answering = asyncio.create_task(asyncio.to_thread(answer))
    endpoint = Endpoint(f"https://127.0.0.1:{bound_socket.getsockname()[1]}", connect_timeout=30)
    if form == "none":
        with pytest.raises(ReplicaUnreachable, match=r"client certificate.*tls\.cert_file"):
            await get(make_transport(tls=tls), endpoint)
    else:
        assert (await get(make_transport(tls=tls), endpoint)).body == b"ok"
    await answering


async def test_https_to_a_plain_server(transport):
    async def refuse(reader, writer):
        writer.write(b"HTTP/1.1 400 Bad Request\r\n\r\n")
        await reader.read()
        writer.close()

    async with await asyncio.start_server(refuse, "127.0.0.1", 0) as listener:
        endpoint = Endpoint(f"https://127.0.0.1:{listener.sockets[0].getsockname()[1]}")
        with pytest.raises(ReplicaUnreachable, match="check that it serves https"):
            await get(transport, endpoint)


async def test_certificates_are_read_only_for_https(make_transport, serve, tmp_path):
    transport = make_transport(tls={"ca_file": tmp_path / "gone.pem"})
    server = await serve(OK)
    assert (await get(transport, server.endpoint)).body == b"ok"
    with pytest.raises(ReplicaUnreachable, match=r"tls\.ca_file"):
        await get(transport, Endpoint(server.url.replace("http", "https")))


async def test_only_httpx_goes_through_a_proxy(transport, kind, serve, monkeypatch):
    proxy, server = await serve(OK), await serve(OK)
    monkeypatch.setenv("HTTP_PROXY", f"http://user:pass@127.0.0.1:{proxy.port}")
    endpoint = Endpoint(f"http://gpu.invalid:{server.port}/a", address="127.0.0.1")
    await get(transport, endpoint, HttpRequest("GET", "/b"))
    if kind == "native":
        assert (len(proxy.requests), len(server.requests)) == (0, 1)
    else:
        (seen,) = proxy.requests
        assert seen.line == f"GET http://gpu.invalid:{server.port}/a/b HTTP/1.1"
        assert seen.header("proxy-authorization") == [
            f"Basic {base64.b64encode(b'user:pass').decode()}"
        ]


@through_httpx
async def test_no_proxy_goes_by_the_host_name(transport, serve, monkeypatch):
    proxy, server = await serve(OK), await serve(OK)
    monkeypatch.setenv("HTTP_PROXY", proxy.url)
    monkeypatch.setenv("NO_PROXY", "localhost, .cluster.invalid")
    await get(transport, Endpoint(f"http://gpu.cluster.invalid:{server.port}", address="127.0.0.1"))
    assert (len(proxy.requests), len(server.requests)) == (0, 1)


@through_httpx
async def test_https_is_tunnelled(trusting, serve, certificate, monkeypatch):
    async def tunnel(reader, writer):
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await writer.start_tls(certificate("gpu.invalid"))

    proxy = await serve(tunnel, OK)
    monkeypatch.setenv("HTTPS_PROXY", proxy.url)
    assert (await get(trusting, Endpoint("https://gpu.invalid"))).body == b"ok"
    lines = [seen.line for seen in proxy.requests]
    assert lines == ["CONNECT gpu.invalid:443 HTTP/1.1", "GET / HTTP/1.1"]


@through_httpx
@pytest.mark.parametrize(
    ("scheme", "step", "message"),
    [
        ("http", then_close(b"HTTP/1.1 407 Who\r\nContent-Length: 0\r\n\r\n"), "407"),
        ("http", b"", "timeouts.connect"),
        ("ftp", OK, "HTTPS_PROXY"),
    ],
)
async def test_a_failing_proxy(transport, serve, monkeypatch, scheme, step, message):
    proxy = await serve(step)
    monkeypatch.setenv("HTTPS_PROXY", f"{scheme}://user:secret@127.0.0.1:{proxy.port}")
    with pytest.raises(ReplicaUnreachable, match=message) as caught:
        await get(transport, Endpoint("https://gpu.invalid", connect_timeout=30 if step else 0.1))
    assert "secret" not in str(caught.value)
