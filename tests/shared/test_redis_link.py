import asyncio
import contextlib
import subprocess
import sys
import time

import pytest
import trustme
from pydantic import ValidationError

from gateway.cache import Cache
from gateway.config.cache import CacheConfig, RedisConfig
from gateway.shared.redis import RedisLink, RedisUnavailable
from tests.support.cache import Client, Numbering, chat, model_of, until
from tests.support.redis import RedisServer, free_port


@contextlib.asynccontextmanager
async def linked(url, **settings):
    link = RedisLink(RedisConfig(url=url, **{"timeout": 1, **settings}))
    await link.start()
    try:
        await until(lambda: link.up)
        yield link
    finally:
        await link.close()


async def caches_and_clears(link):
    await link.ping()
    cache = Cache(CacheConfig(), link, None)
    model = model_of(cache)

    async def statuses():
        clients = [Client(model, Numbering(), chat(str(number))) for number in range(20)]
        return {(await client).record.cache for client in clients}

    await cache.clear(None)
    assert [await statuses(), await statuses()] == [{"miss"}, {"hit"}]
    await cache.clear("smol")
    assert await statuses() == {"miss"}


@pytest.fixture
def server():
    with RedisServer() as server:
        yield server


async def test_replies_find_their_callers_and_a_refusal_harms_no_other(server):
    async with linked(server.url) as link:
        calls = [link.call("INCR", "n") for _ in range(1000)]
        refused, last = link.call("LPOP", "n"), link.call("GET", "n")
        calls.pop(0).cancel()
        assert await asyncio.gather(*calls) == list(range(2, 1001))
        with pytest.raises(RedisUnavailable, match="WRONGTYPE"):
            await refused
        assert await last == b"1000"
        assert link.up and link.status()["errors"] == 1


async def test_closing_sends_the_last_writes(server):
    async with linked(server.url) as link:
        link.send("SET", "a", "b")
    with server.client() as db:
        assert db.get("a") == b"b"


async def test_a_busy_loop_is_not_taken_for_a_dead_redis(server):
    async with linked(server.url, timeout=0.08) as link:
        errors = link.status()["errors"]
        reply = link.call("SET", "a", "b")
        while not reply.done():
            time.sleep(0.1)
            await asyncio.sleep(0)
        assert reply.result() and link.status()["errors"] == errors


async def test_a_frozen_redis_lets_callers_go_and_is_then_skipped(server):
    async with linked(server.url, timeout=0.08) as link:
        server.freeze()
        with pytest.raises(RedisUnavailable, match=r"no reply within 0\.08 s"):
            await link.call("GET", "a")
        assert isinstance(link.call("GET", "a").exception(), RedisUnavailable)
        server.thaw()
        await until(lambda: link.up)


async def test_it_starts_without_redis_and_notices_its_coming_and_going(server):
    server.kill()
    link = RedisLink(RedisConfig(url=server.url))
    await link.start()
    assert link.status()["configured"] and not link.up
    assert str(server.port) in link.status()["last_error"]
    server.start()
    await until(lambda: link.up)
    server.stop()
    await until(lambda: not link.up)
    await link.close()


def test_redis_py_is_not_imported_without_a_url():
    program = """
import asyncio, sys, gateway.access, gateway.cache
from gateway.config.cache import RedisConfig
from gateway.shared.redis import RedisLink
asyncio.run(RedisLink(RedisConfig()).start())
assert "redis" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


async def test_passwords(caplog):
    with RedisServer(password="right-horse") as server:
        async with linked(f"{server.url}/2") as link:
            await caches_and_clears(link)
        wrong = RedisLink(RedisConfig(url=server.url.replace("right", "wrong")))
        await wrong.start()
        await until(lambda: wrong.status()["errors"])
        with pytest.raises(RedisUnavailable, match="invalid username-password") as raised:
            await wrong.ping()
        await wrong.close()
    assert "horse" not in f"{raised.value} {wrong.status()} {caplog.text}"


async def test_ping_notices_that_scripts_are_forbidden():
    server = RedisServer("user default on nopass ~* +@all -eval")
    with server, pytest.raises(RedisUnavailable, match="eval"):
        await RedisLink(RedisConfig(url=server.url)).ping()


async def test_tls_with_a_custom_ca(tmp_path):
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    files = [tmp_path / name for name in ("cert.pem", "key.pem", "ca.pem")]
    pems = (issued.cert_chain_pems[0], issued.private_key_pem, authority.cert_pem)
    for pem, file in zip(pems, files, strict=True):
        pem.write_to_path(file)
    with RedisServer(tls=files) as server:
        async with linked(server.url, ca_file=files[2]) as link:
            await caches_and_clears(link)
        with pytest.raises(RedisUnavailable, match="certificate verify failed"):
            await RedisLink(RedisConfig(url=server.url)).ping()


async def test_sentinel_leads_to_the_new_master():
    with contextlib.ExitStack() as servers:
        common = ("masterauth secret", "repl-diskless-sync-delay 0")
        master = servers.enter_context(RedisServer(*common, password="secret"))
        following = f"replicaof 127.0.0.1 {master.port}"
        replica = servers.enter_context(RedisServer(*common, following, password="secret"))
        await until(lambda: replica.client().info()["master_link_status"] == "up")
        watching = RedisServer(
            f"sentinel monitor Main 127.0.0.1 {master.port} 1",
            "sentinel auth-pass Main secret",
            "sentinel down-after-milliseconds Main 2000",
            "sentinel failover-timeout Main 3000",
            password="other",
            sentinel=True,
        )
        servers.enter_context(watching)
        sentinel = {"master": "Main", "peers": [f"127.0.0.1:{watching.port}"], "password": "other"}
        dead_sentinel = servers.enter_context(RedisServer(password="secret"))
        dead_sentinel.kill()
        async with linked(dead_sentinel.url, sentinel=sentinel) as link:
            await caches_and_clears(link)
            master.kill()
            await until(lambda: not link.up)
            await until(lambda: link.up, timeout=90)
            await caches_and_clears(link)
            assert replica.client().info()["role"] == "master"


async def test_cluster():
    with contextlib.ExitStack() as servers:
        buses = [free_port(), free_port()]
        nodes = [
            servers.enter_context(RedisServer("cluster-enabled yes", f"cluster-port {bus}"))
            for bus in buses
        ]
        one, two = (servers.enter_context(node.client()) for node in nodes)
        one.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 8191)
        two.execute_command("CLUSTER", "ADDSLOTSRANGE", 8192, 16383)
        one.execute_command("CLUSTER", "MEET", "127.0.0.1", nodes[1].port, buses[1])
        await until(lambda: all(db.cluster("info")["cluster_state"] == "ok" for db in (one, two)))
        with pytest.raises(RedisUnavailable, match=r"set redis\.cluster"):
            await RedisLink(RedisConfig(url=nodes[0].url)).ping()
        async with linked(nodes[0].url, cluster=True) as link:
            await caches_and_clears(link)
            assert one.dbsize() and two.dbsize()
            nodes[1].freeze()
            calls = [link.call("GET", f"key {number}") for number in range(20)]
            await asyncio.gather(*calls, return_exceptions=True)
            assert not link.up
            nodes[1].thaw()
            await until(lambda: link.up)
            await caches_and_clears(link)


@pytest.mark.parametrize(
    "settings",
    [
        {"url": "http://:hunter2@redis"},
        {"url": "redis://:hunter2/x@redis"},
        {"url": "redis://:hunter2@redis/first"},
        {"url": "redis://:hunter2@redis", "ca_file": "ca.pem"},
        {"url": "redis://redis", "cluster": True, "sentinel": {"master": "m"}},
        {"url": "redis://redis", "sentinel": {"master": "m", "peers": ["no-port"]}},
        {"prefix": "a*"},
    ],
)
def test_mistakes_in_the_settings_are_refused_without_the_password(settings):
    with pytest.raises(ValidationError, match="expected") as raised:
        RedisConfig(**settings)
    assert "hunter2" not in str(raised.value)


def test_a_url_may_lack_its_scheme_or_be_absent():
    assert RedisConfig(url="redis:6379").url.get_secret_value() == "redis://redis:6379"
    assert not RedisLink(RedisConfig(url=None)).configured
