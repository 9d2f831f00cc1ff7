"""One rule for what a request costs."""

import asyncio

import pytest

from gateway.core.errors import GatewayError

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "QUJD" * 250_000}}


async def test_the_limit_is_reserved_and_the_usage_charged(start):
    pipeline = await start(m={"defaults": {"max_tokens": 200}})
    client = pipeline.ask(n=1)
    (await pipeline.received()).answer(usage=(7, 3))
    await client
    [bill] = pipeline.bills
    assert 200 < bill.reserved < 230
    assert bill.charged == [10]


async def test_a_small_limit_does_not_hide_a_large_one(start):
    pipeline = await start(m={})
    client = pipeline.ask(max_tokens=4000, max_completion_tokens=1)
    await pipeline.received()
    await client.leave()
    assert pipeline.bills[0].reserved > 4000


@pytest.mark.parametrize("kind", ["text", "pooling", "audio", "tokens"])
@pytest.mark.parametrize("status", [400, 500])
async def test_a_refusal_or_a_failure_costs_nothing(start, kind, status):
    pipeline = await start(m={})
    client = pipeline.ask(kind)
    (await pipeline.received()).fail(status)
    with pytest.raises(GatewayError):
        await client
    assert pipeline.bills[0].charged == [0]


async def test_waiting_in_the_queue_costs_nothing(start):
    pipeline = await start(m={"max_concurrency": 1})
    first = pipeline.ask()
    await pipeline.received()
    second = pipeline.ask()
    while not pipeline.runtime.models["m"].pool.queued:
        await asyncio.sleep(0)
    await second.leave()
    await first.leave()
    assert [bill.charged[0] > 0 for bill in pipeline.bills] == [True, False]


async def test_an_answer_from_the_cache_costs_nothing(start):
    pipeline = await start(m={})
    first = pipeline.ask(temperature=0)
    (await pipeline.received()).answer()
    await first
    await pipeline.ask(temperature=0)
    assert [bill.charged for bill in pipeline.bills] == [[10], [0]]


async def test_who_starts_a_shared_generation_pays_for_it_even_after_leaving(start):
    pipeline = await start(m={"backends": "ab"})
    leader = pipeline.ask(temperature=0)
    exchange = await pipeline.received()
    follower = pipeline.ask(temperature=0)
    while follower.log.cache != "coalesced":
        await asyncio.sleep(0)
    await leader.leave()
    exchange.fail()
    (await pipeline.received()).answer()
    await follower
    assert [bill.charged for bill in pipeline.bills] == [[10], [0]]
    assert pipeline.metrics.retries.total() == 1


async def test_an_answer_without_usage_is_charged_by_its_length_and_an_image_is_not(start):
    pipeline = await start(m={})
    client = pipeline.ask(messages=[{"role": "user", "content": [IMAGE]}], max_tokens=5000)
    (await pipeline.received()).answer("word " * 4000, usage=None)
    await client
    [bill] = pipeline.bills
    assert 5500 <= bill.reserved < 5600 and 5500 <= bill.charged[0] < 5600
    assert client.log.generation.estimated


async def test_a_streams_tokens_count_as_they_come_and_when_it_is_abandoned(start):
    pipeline = await start(m={})
    client = pipeline.ask(stream=True)
    exchange = (await pipeline.received()).head()
    for _ in range(40):
        exchange.token("word ")
    pipeline.metrics.dump()
    assert pipeline.metrics.tokens.total(type="completion") == 40
    await client.leave()
    assert pipeline.metrics.tokens.total(type="completion") == client.log.tokens.completion_tokens
    assert pipeline.bills[0].charged == [40 + client.log.tokens.prompt_tokens]


async def test_tokens_are_booked_to_the_model_that_produced_them(start):
    pipeline = await start(m={"fallback": ["other"]}, other={"backends": "b"})
    client = pipeline.ask()
    (await pipeline.received()).fail()
    (await pipeline.received()).answer()
    await client
    tokens = pipeline.metrics.tokens
    assert (tokens.total(model="m"), tokens.total(model="other")) == (0, 10)
