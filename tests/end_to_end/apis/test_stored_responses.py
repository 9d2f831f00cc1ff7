"""Stored responses, through OpenAI's SDK: on two instances with one Redis, and without Redis."""

import base64
import random
from contextlib import ExitStack

import openai
import pytest

from tests.support.process import wait_for
from tests.support.redis import RedisServer
from tests.support.replicas import CUT, Call, Think, Vllm

KEYS = {"ann": "a" * 24, "bob": "b" * 24}
WEATHER = {"type": "function", "name": "weather", "parameters": {}, "strict": False}


@pytest.fixture(scope="module")
def replica(module_stage):
    return module_stage.start(Vllm(context=10**7))


@pytest.fixture(scope="module")
def redis():
    with RedisServer() as server:
        yield server


@pytest.fixture(scope="module")
def config(module_stage, replica):
    return {
        "responses": {"store": True},
        "keys": [{"name": name, "key": key} for name, key in KEYS.items()],
        "models": {"m": {"backends": [replica.url], "tokenizer": module_stage.tokenizer()}},
    }


@pytest.fixture(scope="module")
def sdk():
    with ExitStack() as stack:

        def responses(gateway, name="ann"):
            # Each request on a connection of its own, so that any worker may get it.
            client = openai.OpenAI(
                base_url=f"{gateway.url}/v1",
                api_key=KEYS[name],
                max_retries=0,
                default_headers={"connection": "close"},
                _strict_response_validation=True,
            )
            return stack.enter_context(client).responses

        yield responses


@pytest.fixture(scope="module")
def shared(module_stage, config, redis):
    return [module_stage.gateway(config | {"redis": {"url": redis.url}}) for _ in range(2)]


@pytest.fixture(scope="module", params=["two instances", "one worker", "two workers"])
def gateways(request, module_stage, config):
    if request.param == "two instances":
        return request.getfixturevalue("shared")
    workers = "1" if request.param == "one worker" else "2"
    return [module_stage.gateway(config, "--workers", workers)] * 2


@pytest.fixture
def one(sdk, gateways):
    return sdk(gateways[0])


@pytest.fixture
def other(sdk, gateways):
    return sdk(gateways[1])


def sent(replica):
    return [(message["role"], message["content"]) for message in replica.last.json["messages"]]


def noise(size, seed):
    return base64.b64encode(random.Random(seed).randbytes(size * 3 // 4)).decode()


def test_a_tool_loop_goes_on_wherever_its_next_turn_arrives(one, other, replica):
    replica.script(Think("Hm."), Call("weather", "{}"))
    with one.stream(model="m", instructions="Once.", input="Rain?", tools=[WEATHER]) as events:
        first = next(event.response for event in events if event.type == "response.completed")
    result = {"type": "function_call_output", "call_id": first.output[1].call_id, "output": "Dry"}
    second = other.create(model="m", previous_response_id=first.id, input=[result])
    assert (second.previous_response_id, second.store) == (first.id, True)
    assert sent(replica) == [("user", "Rain?"), ("assistant", None), ("tool", "Dry")]
    assert replica.last.json["messages"][1]["reasoning_content"] == "Hm."
    assert one.retrieve(second.id) == second

    one.create(model="m", previous_response_id=second.id, input="Thanks")
    assert sent(replica)[3:] == [("assistant", "Hello world"), ("user", "Thanks")]
    one.create(model="m", previous_response_id=first.id, input=[result | {"output": "Wet"}])
    assert sent(replica)[2:] == [("tool", "Wet")]


def test_a_long_conversation_is_whole_and_its_items_come_in_pages(one, other, replica):
    previous = None
    for turn in range(40):
        replica.script(f"a{turn}")
        previous = one.create(model="m", previous_response_id=previous, input=f"q{turn}").id
    texts = [f"{kind}{turn}" for turn in range(40) for kind in "qa"][:-1]
    assert [text for _, text in sent(replica)] == texts
    listed = other.input_items.list(previous, order="asc", limit=30)
    assert [item.content[0].text for item in listed] == texts
    assert other.input_items.list(previous).data[0].content[0].text == "q39"


def test_references_name_output_and_input_items(one, other, replica):
    first = one.create(model="m", input="Hi")
    [asked] = one.input_items.list(first.id)
    references = [{"id": asked.id}, {"type": "item_reference", "id": first.output[0].id}]
    other.create(model="m", input=[*references, {"role": "user", "content": "More"}])
    assert sent(replica) == [("user", "Hi"), ("assistant", "Hello world"), ("user", "More")]
    with pytest.raises(openai.NotFoundError, match="not among"):
        other.create(model="m", input=[{"id": first.output[0].id + "1"}])


def test_another_key_finds_nothing(sdk, gateways, one):
    made, bob = one.create(model="m", input="Secret"), sdk(gateways[0], "bob")
    for attempt in (bob.retrieve, bob.delete, bob.input_items.list):
        with pytest.raises(openai.NotFoundError):
            attempt(made.id)
    with pytest.raises(openai.NotFoundError):
        bob.create(model="m", input=[{"id": made.output[0].id}])
    with pytest.raises(openai.BadRequestError, match="not stored for this key") as refusal:
        bob.create(model="m", input="?", previous_response_id=made.id)
    assert refusal.value.code == "previous_response_not_found"
    assert one.retrieve(made.id) == made


def test_deleting_a_response_leaves_those_that_follow_it_whole(one, other, replica):
    first = one.create(model="m", input="One")
    second = one.create(model="m", input="Two", previous_response_id=first.id)
    other.delete(first.id)
    with pytest.raises(openai.NotFoundError):
        one.retrieve(first.id)
    one.create(model="m", input="Three", previous_response_id=second.id)
    assert [text for _, text in sent(replica)][::2] == ["One", "Two", "Three"]


def test_what_is_not_kept_says_so(one, replica):
    unwanted = one.create(model="m", input="Hi", store=False)
    replica.script("He", CUT)
    *_, failed = one.create(model="m", input="Hi", stream=True, extra_body={"seed": 1})
    assert failed.type == "response.failed"
    for response in (unwanted, failed.response):
        assert response.store is False
        with pytest.raises(openai.NotFoundError):
            one.retrieve(response.id)


def test_the_count_of_tokens_includes_the_history(one):
    first = one.create(model="m", input="Hi")
    said = [("user", "Hi"), ("assistant", "Hello world"), ("user", "More")]
    whole = one.input_tokens.count(input=[{"role": r, "content": text} for r, text in said])
    continued = one.input_tokens.count(model="m", input="More", previous_response_id=first.id)
    assert continued == whole
    assert whole.input_tokens > one.input_tokens.count(input="More").input_tokens + len(
        "Hello world"
    )


@pytest.mark.parametrize("resends", [False, True])
def test_space_grows_with_the_conversation_and_deleting_frees_it(sdk, shared, redis, resends):
    responses, items, ids = sdk(shared[0]), [], []
    with redis.client() as client:
        client.flushall()
        for turn in range(30):
            items.append({"role": "user", "content": noise(10_000, turn)})
            continuing = {"input": items[-1:], "previous_response_id": ids[-1] if ids else None}
            made = responses.create(model="m", **({"input": items} if resends else continuing))
            items += [item.model_dump() for item in made.output]
            ids.append(made.id)
        keys = client.keys("*responses:*")
        assert sum(client.hstrlen(key, "data") for key in keys) < 30 * 10_000
        assert all(0 < client.ttl(key) <= 86_400 for key in keys)
        for response_id in random.Random(0).sample(ids, len(ids)):
            responses.delete(response_id)
        assert client.keys("*responses:*") == []


def test_a_history_that_is_not_whole_is_never_used(sdk, shared, redis):
    responses = sdk(shared[0])
    with redis.client() as client:
        client.flushall()
        first = responses.create(model="m", input="One")
        [turn] = client.keys("*:turn:*")
        client.expire(turn, 5)
        second = responses.create(model="m", input="Two", previous_response_id=first.id)
        assert client.ttl(turn) > 5
        for data, cause in ((b"\x02", "cannot read"), (b"\x01x", "damaged"), (None, "dropped")):
            client.hset(turn, "data", data) if data else client.delete(turn)
            with pytest.raises(openai.APIStatusError, match=cause):
                responses.create(model="m", input="Three", previous_response_id=second.id)


def test_without_redis_the_answer_comes_and_says_that_it_is_not_stored(sdk, stage, config):
    with RedisServer() as redis:
        responses = sdk(stage.gateway(config | {"redis": {"url": redis.url}}))
        first = responses.create(model="m", input="Hi")
        redis.kill()
        raw = responses.with_raw_response.create(model="m", input="Hi")
        assert (raw.parse().store, raw.headers["x-gateway-dropped"]) == (False, "store")
        events = list(responses.create(model="m", input="Hi", stream=True))
        assert (events[-1].response.output_text, events[-1].response.store) == (
            "Hello world",
            False,
        )
        assert [event.sequence_number for event in events] == list(range(len(events)))
        with pytest.raises(openai.InternalServerError, match="out of reach"):
            responses.create(model="m", input="More", previous_response_id=first.id)


def test_the_local_store_is_bounded_and_follows_the_config(sdk, stage, config):
    small = config | {"cache": {"max_memory": "200kB"}, "server": {"max_body": "500kB"}}
    gateway = stage.gateway(small)
    responses = sdk(gateway)
    first, *_, last = (responses.create(model="m", input=noise(50_000, n)) for n in range(8))
    assert responses.create(model="m", input=noise(400_000, 0)).store is False
    assert responses.retrieve(last.id) == last
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(first.id)

    long = responses.create(model="m", input="a" * 300_000)
    longer = responses.create(model="m", input="b" * 300_000, previous_response_id=long.id)
    with pytest.raises(openai.APIStatusError, match=r"server\.max_body"):
        responses.create(model="m", input="c", previous_response_id=longer.id)

    def status(response):
        headers = {"authorization": f"Bearer {KEYS['ann']}"}
        return gateway.http.get(f"/v1/responses/{response.id}", headers=headers).status_code

    gateway.write_config(small | {"responses": {"store": True, "ttl": "0.2s"}})
    wait_for(lambda: "Reloaded" in gateway.output)
    brief = responses.create(model="m", input="Hi")
    wait_for(lambda: status(brief) == 404)
    assert status(last) == 200

    gateway.write_config(small | {"responses": {"store": False}})
    wait_for(lambda: status(last) == 400)
    with pytest.raises(openai.BadRequestError, match=r"responses\.store"):
        responses.create(model="m", input="Hi", previous_response_id=last.id)
