import asyncio

import pytest

from gateway.core.errors import ContextOverflow, GatewayError, ReplicaError
from gateway.core.events import Extra, Text
from tests.support.cache import Backend, Client, model_of, until


@pytest.fixture
def backend():
    return Backend()


@pytest.fixture
def ask(cache, backend):
    model = model_of(cache)
    return lambda **options: Client(model, backend, **options)


async def test_fifty_requests_make_one_generation(ask, backend):
    clients = [ask(stream=number % 2 == 0) for number in range(50)]
    for follower in clients[1:]:
        await follower.joined()
    generation = await backend.started()
    generation.stats.dropped = ("top_a",)
    generation.finish("Hello")
    results = [(await client).result for client in clients]
    assert results == [("miss", "Hello")] + [("coalesced", "Hello")] * 49
    assert {(c.headers.backend, c.headers.dropped) for c in clients} == {("gpu-1", ("top_a",))}
    assert len(backend.generations) == 1


async def test_a_late_follower_gets_it_live_from_the_first_token(ask, backend):
    leader = ask()
    generation = await backend.started()
    generation.write([Extra(0, "chat", "envelope", {"id": "the leader's"})])
    for number in range(100):
        generation.write([Text(0, f"{number} ")])
    follower = ask()
    await until(lambda: follower.text == leader.text)
    generation.write([Text(0, "live")])
    assert follower.text.endswith("99 live")
    generation.finish()
    assert (await follower).text == (await leader).text
    assert not any(isinstance(event, Extra) for event in follower.events)


async def test_a_streaming_follower_gets_an_unstreamed_answer_in_pieces(ask, backend):
    leader = ask(stream=False)
    generation = await backend.started()
    follower = await ask().joined()
    generation.finish("x" * 100_000)
    assert (await follower).text == (await leader).text == "x" * 100_000
    assert len(follower.batches) > 10


async def test_it_goes_on_while_anyone_listens(ask, backend):
    leader = ask()
    generation = await backend.started()
    follower = await ask().joined()
    generation.write([Text(0, "He")])
    await leader.leave()
    generation.finish("llo")
    assert (leader.text, (await follower).text) == ("He", "Hello")
    assert (await ask()).result == ("hit", "Hello")


async def test_it_is_cancelled_when_nobody_listens(ask, backend):
    leader = ask()
    generation = await backend.started()
    follower = await ask().joined()
    await leader.leave()
    await follower.leave()
    assert generation.outcome.cancelled()
    again = ask()
    (await backend.started(2)).finish("x")
    assert (await again).result == ("miss", "x")


@pytest.mark.parametrize("turns", range(8))
async def test_leaving_at_any_moment_leaves_nothing_behind(ask, backend, turns):
    client = ask()
    for _ in range(turns):
        await asyncio.sleep(0)
    await client.leave()
    assert all(generation.outcome.cancelled() for generation in backend.generations)
    number = len(backend.generations) + 1
    again = ask()
    generation = await backend.started(number)
    generation.finish("x")
    assert (await again).result == ("miss", "x")


async def test_no_cache_does_not_join(ask, backend):
    leader = ask()
    first = await backend.started()
    fresh = ask(control=b"no-cache")
    (await backend.started(2)).finish("two")
    first.finish("one")
    assert [(await leader).text, (await fresh).text] == ["one", "two"]


async def test_a_lone_slow_reader_slows_the_upstream(ask, backend):
    client = ask()
    client.stall()
    generation = await backend.started()
    pause = generation.write([Text(0, "a")])
    assert generation.write([Text(0, "b")]) is pause
    await asyncio.sleep(0.02)
    assert not pause.done()
    client.resume()
    await pause
    assert generation.write([Text(0, "c")]) is None
    generation.finish()
    assert (await client).text == "abc"


async def test_a_stuck_leader_does_not_stall_a_follower(ask, backend):
    leader = ask()
    leader.stall()
    generation = await backend.started()
    pause = generation.write([Text(0, "a")])
    follower = ask()
    await pause
    await until(lambda: follower.text == "a")
    assert [generation.write([Text(0, "b")]) for _ in range(100)] == [None] * 100
    generation.finish()
    assert ((await follower).text, leader.text) == ("a" + "b" * 100, "a")
    leader.resume()
    assert (await leader).text == follower.text


async def test_a_follower_that_falls_far_behind_gets_an_error(ask, backend):
    leader = ask()
    generation = await backend.started()
    stuck = await ask().joined()
    stuck.stall()
    for _ in range(1100):
        assert generation.write([Text(0, "x" * 10_000)]) is None
    generation.finish()
    assert len((await leader).text) == 11_000_000
    stuck.resume()
    with pytest.raises(GatewayError, match="too slowly"):
        await stuck
    assert len(stuck.text) == 10_000


async def test_nobody_joins_an_answer_that_has_outgrown_an_entry(ask, backend):
    leader = ask()
    first = await backend.started()
    first.write([Text(0, "x" * 20_000)] * 64)
    late = ask()
    (await backend.started(2)).finish("own")
    first.finish()
    assert (await late).result == ("miss", "own")
    assert len((await leader).text) == 1_280_000


async def test_after_a_failure_those_who_have_had_nothing_elect_a_leader(ask, backend):
    leader = ask()
    first = await backend.started()
    streaming = await ask().joined()
    whole = [await ask(stream=False).joined() for _ in range(3)]
    first.write([Text(0, "par")])
    first.fail(ReplicaError("cut"))
    for client in (leader, streaming):
        with pytest.raises(ReplicaError, match="cut"):
            await client
    (await backend.started(2)).finish("whole")
    assert [(await client).text for client in whole] == ["whole"] * 3
    assert len(backend.generations) == 2


@pytest.mark.parametrize(("error", "tries"), [(ContextOverflow("no"), 1), (ReplicaError("no"), 2)])
async def test_a_failure_is_not_repeated_for_every_follower(ask, backend, error, tries):
    clients = [ask() for _ in range(10)]
    for number in range(1, tries + 1):
        generation = await backend.started(number)
        await clients[-1].joined()
        generation.fail(error)
    outcomes = await asyncio.gather(*(client.task for client in clients), return_exceptions=True)
    assert outcomes == [error] * 10
    assert len(backend.generations) == tries


@pytest.mark.parametrize("noticed_early", [True, False])
async def test_damaged_text_never_reaches_an_unstreamed_follower(ask, backend, noticed_early):
    leader = ask()
    first = await backend.started()
    streaming = await ask().joined()
    whole = [await ask(stream=False).joined() for _ in range(3)]
    first.stats.unstorable = "damaged" if noticed_early else None
    first.write([Text(0, "x\ufffd\ufffdy")])
    first.finish()
    first.stats.unstorable = "damaged"
    (await backend.started(2)).finish("x猫y")
    assert (await leader).text == (await streaming).text == "x\ufffd\ufffdy"
    assert [(await client).text for client in whole] == ["x猫y"] * 3
    assert (await ask()).result == ("hit", "x猫y")


async def test_a_follower_counts_as_queued_while_its_leader_is(ask, backend):
    leader = ask()
    generation = await backend.started()
    generation.stats.waiting = True
    follower = ask()
    await until(lambda: follower.log.generation and follower.log.generation.waiting)
    generation.stats.waiting = False
    assert not follower.log.generation.waiting
    generation.finish("x")
    assert (await follower).text == (await leader).text == "x"
