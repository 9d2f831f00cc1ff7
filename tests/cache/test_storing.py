import asyncio

import pytest

from gateway.cache import Cache, CacheControl
from gateway.config.cache import CacheConfig
from gateway.core.errors import ReplicaError
from gateway.core.events import Extra, Finish, Text
from tests.support.cache import END, Backend, Client, Numbering, chat, model_of


@pytest.mark.parametrize("first_streams", [True, False])
@pytest.mark.parametrize("second_streams", [True, False])
async def test_an_immediate_repeat_hits(cache, first_streams, second_streams):
    model, backend = model_of(cache), Numbering()
    assert (await Client(model, backend, stream=first_streams)).result == ("miss", "answer 1")
    assert (await Client(model, backend, stream=second_streams)).result == ("hit", "answer 1")
    assert (await Client(model, backend, chat(made_up=1))).result == ("miss", "answer 2")


async def test_a_hit_names_the_backends_dropped_fields_and_its_own_fronts(cache):
    async def produce(stats, sink):
        stats.dropped += ("top_a",)
        sink.write([Text(0, "x"), *END])

    model = model_of(cache)
    await Client(model, produce, dropped=("thinking",))
    assert (await Client(model, produce, dropped=("include",))).headers.dropped == (
        "include",
        "top_a",
    )


async def test_a_hit_does_not_repeat_the_id(cache):
    envelope = {"id": "a", "created": 1, "system_fingerprint": "fp"}
    model, backend = model_of(cache), Numbering([Extra(0, "chat", "envelope", envelope), *END])
    assert (await Client(model, backend)).events[0].fields == envelope
    assert (await Client(model, backend)).events[0].fields == {"system_fingerprint": "fp"}


async def test_a_cut_stream_is_not_stored(cache):
    async def produce(stats, sink):
        sink.write([Text(0, "par")])
        raise ReplicaError("cut")

    model = model_of(cache)
    with pytest.raises(ReplicaError, match="cut"):
        await Client(model, produce)
    assert (await Client(model, Numbering())).result == ("miss", "answer 1")


@pytest.mark.parametrize("events", [[Text(0, "par")], [Text(0, "par"), Finish(0, "abort")]])
async def test_an_unfinished_answer_is_not_stored(cache, events):
    model = model_of(cache)
    await Client(model, Numbering(events))
    assert (await Client(model, Numbering())).result == ("miss", "answer 1")


@pytest.mark.parametrize("reason", ["resumed", "fallback", "damaged"])
async def test_an_unstorable_answer_is_not_stored(cache, reason):
    async def produce(stats, sink):
        sink.write([Text(0, "x"), *END])
        stats.unstorable = reason

    model = model_of(cache)
    assert (await Client(model, produce)).text == "x"
    assert (await Client(model, Numbering(), stream=False)).result == ("miss", "answer 1")


@pytest.mark.parametrize("events", [[Text(0, "x" * 2000)], [Text(0, "x" * 10)] * 200])
async def test_a_large_answer_is_served_but_not_stored(new_worker, events):
    model, backend = model_of(await new_worker(max_entry=1000)), Numbering(events + END)
    for _ in range(2):
        assert (await Client(model, backend)).result == ("miss", "x" * 2000)


async def test_entries_expire_by_the_models_ttl(cache):
    brief, lasting = model_of(cache, cache={"ttl": "50ms"}), model_of(cache, "other")
    await Client(brief, Numbering())
    await Client(lasting, Numbering())
    while (await Client(brief, Numbering())).log.cache == "hit":
        await asyncio.sleep(0.02)
    assert (await Client(lasting, Numbering())).log.cache == "hit"


async def test_cache_control(cache):
    model, backend = model_of(cache), Numbering()
    for control, expected in [
        (b"no-store", ("bypass", "answer 1")),
        (b"no-cache", ("miss", "answer 2")),
        (None, ("hit", "answer 2")),
        (b"private, No-Cache", ("miss", "answer 3")),
        (b"no-cache,no-store", ("bypass", "answer 4")),
        (b"no-transform", ("hit", "answer 3")),
    ]:
        assert (await Client(model, backend, control=control)).result == expected


async def test_clearing_reaches_every_worker(new_worker):
    one, two = await new_worker(), await new_worker()
    smol, other = model_of(two), model_of(two, "other")

    async def statuses():
        return [(await Client(model, Numbering())).log.cache for model in (smol, other)]

    await statuses()
    assert await statuses() == ["hit", "hit"]
    await one.clear("smol")
    assert await statuses() == ["miss", "hit"]
    await one.clear(None)
    assert await statuses() == ["miss", "miss"]
    assert await statuses() == ["hit", "hit"]


async def test_an_answer_begun_before_a_clear_is_neither_joined_nor_stored(cache, new_worker):
    model, backend = model_of(cache), Backend()
    early = Client(model, backend)
    old = await backend.started()
    await (await new_worker()).clear("smol")
    late = Client(model, backend)
    (await backend.started(2)).finish("new")
    await late
    old.finish("old")
    assert (await early).text == "old"
    assert (await Client(model, backend)).result == ("hit", "new")


async def test_a_reload_keeps_entries_and_generations(store):
    link = await store() if store else None
    cache, backend = Cache(CacheConfig(), link, None), Backend()
    await Client(model_of(cache), Numbering(), chat("earlier"))
    leader = Client(model_of(cache), backend)
    generation = await backend.started()
    cache.configure(CacheConfig(ttl=60))
    model = model_of(cache)
    follower = await Client(model, backend).joined()
    generation.finish("x")
    assert [(await leader).text, (await follower).text] == ["x", "x"]
    assert (await Client(model, backend)).result == ("hit", "x")
    assert (await Client(model, backend, chat("earlier"))).result == ("hit", "answer 1")


async def test_memory_drops_the_least_recently_used():
    cache = Cache(CacheConfig(max_memory=5000), None, None)
    model = model_of(cache)
    for number in range(50):
        await Client(model, Numbering(), chat("favourite"))
        await Client(model, Numbering(), chat(str(number)))
    assert 4000 < cache.status()["bytes"] <= 5000
    assert (await Client(model, Numbering(), chat("favourite"))).log.cache == "hit"
    assert (await Client(model, Numbering(), chat("0"))).log.cache == "miss"
    await cache.clear(None)
    assert cache.status() == {"store": "memory", "entries": 0, "bytes": 0, "in_flight": 0}


def input_keys(model, texts):
    return [model.input_key("", "", text) for text in texts]


async def test_inputs_are_cached_one_by_one(cache):
    model = model_of(cache)
    keys = input_keys(model, range(600))
    assert await model.get_many(keys) == [None] * 600
    values = [b"lease:%d" % number if number % 2 else None for number in range(600)]
    values[1] = b""
    for key, value in zip(keys, values, strict=True):
        if value is not None:
            model.put(key, value)
    assert await model.get_many(input_keys(model, range(600))) == values


async def test_inputs_obey_cache_control_and_clears(cache):
    model = model_of(cache)

    async def exchange(value, control=None, clear=False):
        (key,) = input_keys(model, ["a"])
        (found,) = await model.get_many([key], CacheControl.parse(control))
        if clear:
            await cache.clear("smol")
        if found is None:
            model.put(key, value)
        return found

    assert await exchange(b"1", clear=True) is None
    assert await exchange(b"2") is None
    assert await exchange(b"3", b"no-store") is None
    assert await exchange(b"4") == b"2"
    assert await exchange(b"5", b"no-cache") is None
    assert await exchange(b"6") == b"5"
