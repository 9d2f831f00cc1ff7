import asyncio

import pytest

from gateway.cache import Cache, redis
from gateway.config.cache import CacheConfig
from gateway.core.errors import ReplicaError, Unavailable
from gateway.core.events import Text
from tests.support.cache import Backend, Client, Numbering, chat, model_of, until


def model_on(link):
    return model_of(Cache(CacheConfig(), link, None))


@pytest.fixture
def short_locks(monkeypatch):
    monkeypatch.setattr(redis, "_LOCK_MS", 1000)
    monkeypatch.setattr(redis, "_RENEWAL_PAUSE", 0.05)


async def test_instances_make_one_generation_however_long(connect, short_locks):
    one, two, backend = model_on(await connect()), model_on(await connect()), Backend()
    leader = Client(one, backend)
    generation = await backend.started()
    followers = [await Client(two, backend).joined() for _ in range(5)]
    await asyncio.sleep(1.3)
    generation.finish("x")
    assert (await leader).result == ("miss", "x")
    assert [(await client).result for client in followers] == [("coalesced", "x")] * 5
    assert len(backend.generations) == 1


@pytest.mark.parametrize("fate", ["dies", "fails", "is left", "is stuck"])
async def test_a_leader_is_replaced(connect, short_locks, fate):
    link, backend = await connect(), Backend()
    leader = Client(model_on(link), backend)
    generation = await backend.started()
    other = model_on(await connect())
    followers = [await Client(other, backend).joined() for _ in range(3)]
    if fate == "dies":
        await link.close()
    elif fate == "fails":
        generation.fail(ReplicaError("cut"))
    elif fate == "is left":
        await leader.leave()
    else:
        leader.stall()
        generation.write([Text(0, "par")])
    (await backend.started(2)).finish("x")
    assert [(await client).text for client in followers] == ["x"] * 3
    assert len(backend.generations) == 2
    leader.task.cancel()
    await asyncio.gather(leader.task, return_exceptions=True)


@pytest.mark.parametrize(
    "damage",
    [
        lambda db, key: db.set(key, b"\xff garbage"),
        lambda db, key: db.set(key, b""),
        lambda db, key: db.set(key, db.get(key)[:-1]),
        lambda db, key: db.setrange(key, 0, "v9"),
        lambda db, key: db.set(key, b"lease:for ever"),
        lambda db, key: db.set(key, b"lease:for long", ex=3600),
        lambda db, key: (db.delete(key), db.rpush(key, "a list")),
    ],
)
async def test_a_damaged_entry_is_a_miss_and_is_replaced(server, connect, damage):
    model, backend = model_on(await connect()), Numbering()
    await Client(model, backend)
    await Client(model, backend)
    with server.client() as db:
        (key,) = db.keys()
        assert 0 < db.ttl(key) <= 3600
        damage(db, key)
    assert (await Client(model, backend)).result == ("miss", "answer 2")
    assert (await Client(model, backend)).result == ("hit", "answer 2")


@pytest.mark.parametrize(("fault", "cure"), [("freeze", "thaw"), ("kill", "start")])
async def test_an_outage_fails_no_request_and_ends_by_itself(server, connect, fault, cure):
    link = await connect(timeout=0.08)
    cache = Cache(CacheConfig(), link, None)
    model, backend = model_of(cache), Backend()
    getattr(server, fault)()
    for number in range(50):
        client = await Client(model, Numbering(), chat(str(number)))
        assert client.result == ("bypass", "answer 1")
    assert not link.up
    assert await model.get_many([model.input_key("", "", "a")]) == [None]
    leader, follower = Client(model, backend), await Client(model, backend).joined()
    (await backend.started()).finish("x")
    assert (await leader).text == (await follower).text == "x"
    with pytest.raises(Unavailable, match="Redis failed"):
        await cache.clear(None)
    getattr(server, cure)()
    while (await Client(model, Numbering())).log.cache != "hit":
        await asyncio.sleep(0.02)


async def test_an_answer_that_ends_during_a_freeze_is_stored_after_it(server, connect):
    link, backend = await connect(timeout=0.5), Backend()
    model = model_on(link)
    client = Client(model, backend)
    generation = await backend.started()
    server.freeze()
    await until(lambda: not link.up)
    generation.finish("x")
    await client
    server.thaw()
    await until(lambda: link.up)
    assert (await Client(model, Numbering())).result == ("hit", "x")


async def test_a_full_redis_still_serves_hits_and_can_be_cleared(server, connect):
    link, backend = await connect(), Backend()
    cache = Cache(CacheConfig(), link, None)
    model = model_of(cache)
    await Client(model, Numbering(), chat("earlier"))
    client = Client(model, backend)
    generation = await backend.started()
    with server.client() as db:
        db.config_set("maxmemory", 1)
        generation.finish("x")
        await client
        assert (await Client(model, Numbering())).result == ("bypass", "answer 1")
        assert (await Client(model, Numbering(), chat("earlier"))).log.cache == "hit"
        assert link.up and "maxmemory" in link.status()["last_error"]
        db.config_set("maxmemory", 0)
        db.set("someone else's", "x")
        db.config_set("maxmemory", 1)
        await cache.clear(None)
        assert db.keys() == [b"someone else's"]
