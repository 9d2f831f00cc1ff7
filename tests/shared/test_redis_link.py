import asyncio
import contextlib
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
import trustme
from pydantic import ValidationError

from gateway.access import Access
from gateway.cache import Cache
from gateway.config.cache import CacheConfig, RedisConfig
from gateway.config.schema import KeyConfig
from gateway.core.errors import RateLimited
from gateway.routing.state import Fleet
from gateway.shared import redis
from gateway.shared.redis import COMMANDS, KEYLESS_COMMANDS, RedisLink, RedisUnavailable
from tests.support.cache import Client, Numbering, chat, model_of, until
from tests.support.ports import free_port
from tests.support.process import ROOT
from tests.support.redis import RedisServer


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
    await link.check()
    cache = Cache(CacheConfig(), link, None)
    model = model_of(cache)

    async def statuses():
        clients = [Client(model, Numbering(), chat(str(number))) for number in range(20)]
        return {(await client).log.cache for client in clients}

    await cache.clear(None)
    assert [await statuses(), await statuses()] == [{"miss"}, {"hit"}]
    await cache.clear("smol")
    assert await statuses() == {"miss"}


async def shares_limits(link):
    def new_worker():
        key = KeyConfig(name="team", key="k", requests_per_minute=1)
        return Access([key], link).identify({b"x-api-key": b"k"})

    await new_worker().admit()
    with pytest.raises(RateLimited):
        await new_worker().admit()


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
            await wrong.check()
        await wrong.close()
    assert "horse" not in f"{raised.value} {wrong.status()} {caplog.text}"


async def test_the_check_notices_each_command_that_is_forbidden(server):
    link = RedisLink(RedisConfig(url=server.url))
    with server.client() as db:
        for name in ["EVAL", *COMMANDS, *KEYLESS_COMMANDS]:
            db.execute_command("ACL", "SETUSER", "default", "+@all", f"-{name}")
            with pytest.raises(RedisUnavailable, match=rf"(?i)\b{name}\b"):
                await link.check()
        db.execute_command("ACL", "SETUSER", "default", "+@all", "resetkeys", "~gateway:cache:*")
        with pytest.raises(RedisUnavailable, match="keys"):
            await link.check()


def test_the_check_knows_every_command_in_the_source(server):
    with server.client() as db:
        real = {name.upper() for name in db.command()}
    used = set()
    for file in (ROOT / "gateway").rglob("*.*"):
        source = file.read_text() if file.suffix in (".py", ".lua") else ""
        if re.search(r"RedisLink|redis\.p?call", source) and file != Path(redis.__file__):
            sent = re.findall(r"(?:call|send)\(\s*[\"'](\w+)[\"']", source)
            used |= {*map(str.upper, sent), *re.findall(r"[\"']([A-Z]+)[\"']", source)}
    assert used >= {"EVAL", "GETRANGE", "TIME"}
    unknown = (used & real) - {"EVAL", *COMMANDS, *KEYLESS_COMMANDS}
    assert not unknown, "Add these to COMMANDS in shared/redis.py, and to the manual's ACL."


def documented_user():
    """The manual's ACL, as a line of redis.conf."""
    command = re.search(r"ACL SETUSER (.*?)\n```", (ROOT / "docs/caching.md").read_text(), re.S)
    return "user " + " ".join(command[1].replace("\\", "").replace("'", "").split())


async def test_the_documented_acl_works():
    with RedisServer(documented_user()) as server:
        async with linked(server.url.replace("//", "//gateway:PASSWORD@") + "/2") as link:
            await caches_and_clears(link)
            await shares_limits(link)
            await shares_load_and_places(link)
            assert link.status()["errors"] == 0


async def test_a_demoted_master_is_noticed_while_idle_and_in_a_script(server):
    async with linked(server.url) as link:
        with server.client() as db:
            db.replicaof("127.0.0.1", free_port())
            with pytest.raises(RedisUnavailable):
                await link.call("EVAL", "return redis.call('SET', KEYS[1], 1)", 1, "a")
            assert not link.up
            db.replicaof("NO", "ONE")
            await until(lambda: link.up)
            db.replicaof("127.0.0.1", free_port())
            await until(lambda: not link.up)
            errors = link.status()["errors"]
            await until(lambda: link.up or link.status()["errors"] > errors + 1)
            assert not link.up


@pytest.fixture
def tls(tmp_path):
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    files = [tmp_path / name for name in ("cert.pem", "key.pem", "ca.pem")]
    pems = (issued.cert_chain_pems[0], issued.private_key_pem, authority.cert_pem)
    for pem, file in zip(pems, files, strict=True):
        pem.write_to_path(file)
    return files


class Deployment(contextlib.ExitStack):
    """Servers that know one another's password, and all speak TLS or none."""

    def __init__(self, tls):
        super().__init__()
        self._tls = tls
        self.trust = {"ca_file": tls[2]} if tls else {}

    def server(self, *settings, password="secret", sentinel=False):
        if not sentinel:
            settings += (documented_user(), "masterauth secret", "repl-diskless-sync-delay 0")
        if self._tls:
            settings += ("tls-replication yes", "tls-cluster yes")
        server = RedisServer(*settings, password=password, tls=self._tls, sentinel=sentinel)
        self.enter_context(server)
        server.db = self.enter_context(server.client())
        return server

    def node(self, meeting=None):
        bus = free_port()
        node = self.server("cluster-enabled yes", f"cluster-port {bus}")
        node.bus = bus
        if meeting:
            node.db.execute_command("CLUSTER", "MEET", "127.0.0.1", meeting.port, meeting.bus)
        return node

    async def cluster(self):
        one = self.node()
        two = self.node(meeting=one)
        one.db.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 8191)
        two.db.execute_command("CLUSTER", "ADDSLOTSRANGE", 8192, 16383)
        await until(lambda: is_whole(one) and is_whole(two))
        return one, two


def is_whole(node):
    return node.db.cluster("info")["cluster_state"] == "ok"


@pytest.fixture(params=["plain", "tls"])
def deployment(request, tls):
    with Deployment(tls if request.param == "tls" else None) as deployment:
        yield deployment


async def test_tls_with_a_custom_ca(tls):
    with RedisServer(tls=tls) as server:
        async with linked(server.url, ca_file=tls[2]) as link:
            await caches_and_clears(link)
            await shares_limits(link)
        with pytest.raises(RedisUnavailable, match="certificate verify failed"):
            await RedisLink(RedisConfig(url=server.url)).check()


async def test_sentinel_leads_to_the_new_master(deployment):
    master = deployment.server()
    replica = deployment.server(f"replicaof 127.0.0.1 {master.port}")
    await until(lambda: replica.db.info()["master_link_status"] == "up")
    watching = deployment.server(
        f"sentinel monitor Main 127.0.0.1 {master.port} 1",
        "sentinel auth-pass Main secret",
        "sentinel down-after-milliseconds Main 2000",
        "sentinel failover-timeout Main 3000",
        password="other",
        sentinel=True,
    )
    sentinel = {"master": "Main", "peers": [f"127.0.0.1:{watching.port}"], "password": "other"}
    dead_sentinel = deployment.server()
    dead_sentinel.kill()
    url = dead_sentinel.url.replace(":secret@", "gateway:PASSWORD@")
    async with linked(url, sentinel=sentinel, **deployment.trust) as link:
        await caches_and_clears(link)
        master.kill()
        await until(lambda: not link.up)
        await until(lambda: link.up, timeout=90)
        await caches_and_clears(link)
        await shares_limits(link)
        assert replica.db.info()["role"] == "master"


async def shares_load_and_places(link):
    one, other = fleets = Fleet(), Fleet()
    for fleet in fleets:
        fleet.connect(link, adaptive=True)
    one.places["key"].take(), other.places["key"].take()
    assert [await fleet.places["key"].confirm(1) for fleet in fleets] == [True, False]
    await until(lambda: one.peers.has_peers and other.peers.has_peers)
    for fleet in fleets:
        fleet.places["key"].give_back()
        await fleet.peers.close()


async def test_cluster(deployment):
    one, two = await deployment.cluster()
    with pytest.raises(RedisUnavailable, match=r"set redis\.cluster"):
        await RedisLink(RedisConfig(url=one.url, **deployment.trust)).check()
    url = one.url.replace(":secret@", "gateway:PASSWORD@")
    async with linked(url, cluster=True, **deployment.trust) as link:
        await caches_and_clears(link)
        await shares_limits(link)
        await shares_load_and_places(link)
        assert one.db.dbsize() and two.db.dbsize()
        two.freeze()
        calls = [link.call("GET", f"key {number}") for number in range(20)]
        await asyncio.gather(*calls, return_exceptions=True)
        assert not link.up
        two.thaw()
        await until(lambda: link.up)
        await caches_and_clears(link)


@pytest.mark.parametrize("deployment", ["plain"], indirect=True)
async def test_a_cluster_outlives_the_node_in_the_url(deployment):
    named, other = await deployment.cluster()
    heir = deployment.node(meeting=named)
    await until(lambda: is_whole(heir))
    heir.db.execute_command("CLUSTER", "REPLICATE", named.db.execute_command("CLUSTER", "MYID"))
    await until(lambda: heir.db.info().get("master_link_status") == "up")
    await until(lambda: f"127.0.0.1:{heir.port}" in other.db.cluster("nodes"))
    async with linked(named.url, cluster=True) as link:
        await caches_and_clears(link)
        named.kill()
        calls = [link.call("GET", f"key {number}") for number in range(20)]
        await asyncio.gather(*calls, return_exceptions=True)
        assert not link.up
        heir.db.execute_command("CLUSTER", "FAILOVER", "TAKEOVER")
        await until(lambda: link.up)
        await caches_and_clears(link)


@pytest.mark.parametrize("deployment", ["plain"], indirect=True)
async def test_the_url_is_asked_again_when_all_known_nodes_are_gone(deployment):
    holder = deployment.node()
    named = deployment.node(meeting=holder)
    holder.db.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
    await until(lambda: is_whole(holder) and is_whole(named))
    async with linked(named.url, cluster=True) as link:
        holder.kill()
        await until(lambda: not link.up)
        named.db.execute_command("CLUSTER", "RESET", "HARD")
        named.db.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
        await until(lambda: is_whole(named) and link.up)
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
