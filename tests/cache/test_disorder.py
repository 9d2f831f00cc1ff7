"""Clients that come, stall and leave at random, while generations fail and the cache is cleared."""

import asyncio
import random

import pytest

from gateway.core.errors import ReplicaError
from gateway.core.events import Text
from tests.support.cache import END, Client, chat, model_of, until


@pytest.mark.parametrize("seed", range(3))
async def test_every_answer_is_whole_and_nothing_is_left(new_worker, seed):
    chance = random.Random(seed)
    caches = [await new_worker(), await new_worker()]
    models = [model_of(cache) for cache in caches]
    running = set()

    def words(topic):
        return [f"{topic}.{number} " for number in range(70)]

    async def request():
        topic = str(chance.randrange(12))

        async def produce(stats, sink):
            running.add(sink)
            try:
                for word in words(topic):
                    if chance.random() < 0.003:
                        raise ReplicaError("cut")
                    await (sink.write([Text(0, word)]) or asyncio.sleep(0))
                sink.write(END)
            finally:
                running.remove(sink)

        await asyncio.sleep(chance.random() * 0.2)
        if chance.random() < 0.1:
            await caches[0].clear(None)
        control = chance.choice([None] * 8 + [b"no-cache"])
        client = Client(chance.choice(models), produce, chat(topic), chance.random() < 0.7, control)
        client.stall()
        await asyncio.sleep(chance.choice([0, 0, 0.002, 0.02]))
        client.resume()
        if chance.random() < 0.3:
            await asyncio.sleep(chance.random() * 0.005)
            client.task.cancel()
        (outcome,) = await asyncio.gather(client.task, return_exceptions=True)
        if outcome is None:
            assert (client.text, client.events[-2:]) == ("".join(words(topic)), END)
            return client.log.cache
        assert isinstance(outcome, ReplicaError | asyncio.CancelledError)
        assert "".join(words(topic)).startswith(client.text)
        return None

    statuses = await asyncio.gather(*(request() for _ in range(300)))
    assert {"miss", "coalesced"} <= set(statuses)
    await until(lambda: not running)
    for cache in caches:
        assert cache.status()["in_flight"] == 0
        assert not cache.status().get("leases")
