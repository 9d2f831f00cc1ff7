"""Whatever happens to Redis, no request fails, and caching resumes by itself."""

import itertools

import pytest

from tests.support.fleet import Fleet, status
from tests.support.process import wait_for
from tests.support.redis import RedisServer
from tests.support.replicas import Gate

_PROMPTS = map(str, itertools.count())


@pytest.fixture(scope="module")
def redis(module_stage):
    return module_stage.start(RedisServer(password="secret"))


@pytest.fixture(scope="module")
def impatient(module_stage, redis):
    return Fleet(module_stage, {"redis": {"url": redis.url}})


@pytest.fixture
def fleet(impatient):
    yield impatient
    impatient.tidy()


def until_caching(model):
    def repeat_hits():
        prompt = next(_PROMPTS)
        first, second = model.ask(prompt=prompt), model.ask(prompt=prompt)
        return second.headers["x-gateway-cache"] == "hit" and second.text == first.text

    wait_for(repeat_hits)


@pytest.mark.parametrize(("fault", "cure"), [("freeze", "thaw"), ("kill", "start")])
def test_an_outage_is_bypassed(model, redis, fault, cure):
    until_caching(model)
    getattr(redis, fault)()
    try:
        burst = [model.send(number % 2 == 0, f"Burst {number}") for number in range(50)]
        answers = [pending.answer() for pending in burst]
        assert len({answer.text for answer in answers}) == 50
        assert {answer.headers["x-gateway-cache"] for answer in answers} == {"bypass"}
        assert not status(model.gateway)["redis"]["up"]
        assert model.gateway.http.get("/ready").status_code == 200
    finally:
        getattr(redis, cure)()
    until_caching(model)
    assert "secret" not in model.gateway.output


@pytest.mark.parametrize(("fault", "cure"), [("freeze", "thaw"), ("kill", "start")])
def test_answers_under_way_are_finished_and_still_shared(model, replica, redis, fault, cure):
    until_caching(model)
    gate = Gate()
    replica.script("one ", gate, "answer")
    leader = model.send(True).read_until("one")
    getattr(redis, fault)()
    try:
        follower = model.send(True).read_until("one")
        gate.open()
        assert leader.answer().text == follower.answer().text == "one answer"
    finally:
        getattr(redis, cure)()
    until_caching(model)


def test_a_clear_that_cannot_reach_redis_says_so(model, redis):
    redis.kill()
    try:
        assert model.gateway.http.delete("/admin/cache").status_code == 503
    finally:
        redis.start()


def test_a_full_redis_fails_no_request(model, redis):
    until_caching(model)
    with redis.client() as client:
        client.config_set("maxmemory", 1)
        try:
            assert len({model.ask(number % 2 == 0).text for number in range(4)}) == 4
        finally:
            client.config_set("maxmemory", 0)
    until_caching(model)


@pytest.mark.parametrize(
    "damage",
    [
        lambda client, key: client.set(key, client.get(key)[:-9]),
        lambda client, key: client.set(key, client.get(key).replace(b"right", b"wrong")),
        lambda client, key: client.pipeline().delete(key).rpush(key, "list").execute(),
        lambda client, key: client.set(key, "lease:for ever"),
    ],
    ids=["cut", "altered", "list", "lease"],
)
def test_a_damaged_entry_is_replaced(model, replica, redis, damage):
    def hits(text):
        answer = model.ask()
        assert answer.text == text
        return answer.headers["x-gateway-cache"] == "hit"

    with redis.client() as client:
        client.flushall()
        replica.always("right")
        wait_for(lambda: hits("right"))
        [key] = client.keys("*cache:*")
        damage(client, key)
    replica.always("afresh")
    wait_for(lambda: hits("afresh"))


def test_the_gateway_starts_before_redis(stage, replica):
    redis = stage.start(RedisServer())
    redis.kill()
    model = Fleet(stage, {"redis": {"url": redis.url}}).serve(replica, cache={"mode": "always"})
    assert model.ask().headers["x-gateway-cache"] == "bypass"
    redis.start()
    until_caching(model)
