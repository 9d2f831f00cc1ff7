"""Every kind of request has the same attempts, deadlines and fallback."""

import asyncio

import pytest

from gateway.core.errors import ReplicaError, ReplicaTimeout

ANSWERS = {
    "text": {"choices": [{"index": 0, "message": {"content": "x"}, "finish_reason": "stop"}]},
    "pooling": {"data": [{"embedding": [1.0]}]},
    "audio": {"text": "x"},
    "tokens": {"prompt": "x"},
}
KINDS = pytest.mark.parametrize("kind", ANSWERS)
STREAMS = pytest.mark.parametrize("kind", ["text", "audio"])


def begin(kind, exchange):
    if kind == "text":
        return exchange.head().token("He")
    return exchange.head("audio/mpeg").write(b"sound")


@KINDS
async def test_a_failure_moves_to_another_replica_and_both_attempts_are_listed(start, kind):
    pipeline = await start(m={"backends": "ab"})
    client = pipeline.ask(kind)
    (first := await pipeline.received()).fail()
    (second := await pipeline.received()).respond(ANSWERS[kind])
    await client
    attempts = client.log.generation.attempts
    assert [(each.replica, each.status) for each in attempts] == [
        (f"https://{first.replica}", 500),
        (f"https://{second.replica}", 200),
    ]
    assert first.replica != second.replica
    assert "It broke." in attempts[0].detail and "It broke." not in attempts[0].error
    assert pipeline.metrics.retries.total() == 1


@KINDS
async def test_the_total_deadline_holds(start, kind):
    pipeline = await start(m={"timeouts": {"total": 0.05}})
    with pytest.raises(ReplicaTimeout, match=r"timeouts\.total"):
        await pipeline.ask(kind)


@KINDS
async def test_only_text_and_audio_fall_back(start, kind):
    pipeline = await start(m={"fallback": ["other"]}, other={"backends": "b"})
    client = pipeline.ask(kind)
    (await pipeline.received()).fail()
    if kind in ("text", "audio"):
        (await pipeline.received()).respond(ANSWERS[kind])
        await client
        assert client.log.generation.fallback == "other"
    else:
        with pytest.raises(ReplicaError):
            await client
        assert pipeline.is_quiet


async def test_the_client_hears_its_own_models_error_if_every_fallback_fails(start):
    pipeline = await start(m={"fallback": ["x", "y"]}, x={"backends": "b"}, y={"backends": "c"})
    client = pipeline.ask()
    for status in (500, 502, 400):
        (await pipeline.received()).fail(status)
    with pytest.raises(ReplicaError, match="500"):
        await client
    stats = client.log.generation
    assert (stats.backend, stats.fallback) == ("https://a", "")
    assert [attempt.model for attempt in stats.attempts] == ["m", "x", "y"]


@pytest.mark.parametrize("stream", [True, False])
async def test_audio_is_not_asked_for_again_once_bytes_have_gone_out(start, stream):
    pipeline = await start(m={"backends": "ab", "fallback": ["other"]}, other={"backends": "c"})
    client = pipeline.ask("audio", stream=stream)
    begin("audio", exchange := await pipeline.received())
    exchange.cut()
    await asyncio.wait([client.task], timeout=5)
    assert pipeline.is_quiet
    assert isinstance(client.task.exception(), ReplicaError)
    assert client.received == [b"sound"]


@STREAMS
async def test_the_idle_timer_rests_under_backpressure_and_runs_again_after_it(start, kind):
    pipeline = await start(m={"timeouts": {"idle": 0.03}})
    client = pipeline.ask(kind, stream=True, seed=None, presence_penalty=1)
    client.backpressure = asyncio.get_running_loop().create_future()
    assert begin(kind, await pipeline.received()) is client.backpressure
    await asyncio.sleep(0.2)
    assert not client.task.done()
    client.backpressure.set_result(None)
    with pytest.raises(ReplicaTimeout, match=r"timeouts\.idle"):
        await asyncio.wait_for(client.task, 20)


@STREAMS
async def test_only_a_stream_owes_an_early_first_token(start, kind):
    pipeline = await start(m={"timeouts": {"first_token": 0.03}})
    whole = pipeline.ask(kind)
    exchange = await pipeline.received()
    with pytest.raises(ReplicaTimeout, match=r"timeouts\.first_token"):
        await pipeline.ask(kind, stream=True)
    exchange.respond(ANSWERS[kind])
    await whole


async def test_a_stream_interval_pauses_reading_after_each_read_of_tokens(start):
    pipeline = await start(m={})
    pipeline.runtime.models["m"].stream_interval = 0.01
    client = pipeline.ask(stream=True)
    exchange = (await pipeline.received()).head()
    assert exchange.write(b": keep-alive\n\n") is None
    pause = exchange.token("He")
    assert len(client.received) == 1 and not pause.done()
    await asyncio.wait_for(pause, 20)
    await client.leave()
