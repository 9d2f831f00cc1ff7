"""No way of naming a model, an adapter or a checked field gets round the key's rights."""

import asyncio
import json
from collections import Counter

import pytest

from gateway.core.errors import Forbidden, InvalidRequest, ModelNotFound, ReplicaError

ONLY_M = {"models": ["m"]}


async def sent(pipeline, *arguments, **fields):
    """What the replica gets, and the fields that the client is told were dropped."""
    client = pipeline.ask(*arguments, **fields)
    exchange = await pipeline.received()
    await client.leave()
    return exchange.body, client.log.all_dropped


@pytest.mark.parametrize("kind", ["text", "pooling", "audio"])
@pytest.mark.parametrize(
    ("fields", "dropped"),
    [
        ({"Model": "secret"}, "Model"),
        ({"MODEL": "secret"}, "MODEL"),
        ({"model_name": "secret"}, "model_name"),
        ({"Lora-Name": "secret"}, "Lora-Name"),
        ({"Chat_Template": "secret"}, "Chat_Template"),
        ({"extra_body": {"model": "secret"}}, "extra_body.model"),
        ({"a": {"b": {"lora_path": "secret"}}}, "a.b.lora_path"),
    ],
)
async def test_another_spelling_is_dropped_and_named(start, kind, fields, dropped):
    pipeline = await start(ONLY_M, m={})
    body, named = await sent(pipeline, kind, **json.loads(json.dumps(fields)))
    assert (body["model"], named) == ("base", (dropped,))
    assert "secret" not in json.dumps(body)


@pytest.mark.parametrize(
    "name", ["Messages", "meſſages", "N", "n_cmpl", "Max_Tokens", "n_predict", "Top_K", "input_ids"]
)
async def test_messages_limits_and_settings_cannot_come_twice(start, name):
    pipeline = await start(m={"defaults": {"top_k": 3}})
    body, dropped = await sent(pipeline, max_tokens=5, **{name: 999})
    assert (999 in body.values(), dropped) == (False, (name,))


async def test_another_servers_limit_is_kept_under_the_name_that_is_checked(start):
    pipeline = await start(m={"defaults": {"max_tokens": 100}})
    body, dropped = await sent(pipeline, n_predict=5)
    assert (body["max_tokens"], "n_predict" in body, dropped) == (5, False, ())


async def test_other_unknown_fields_and_schemas_go_on_whole(start):
    fields = {"json_schema": {"properties": {"model": {}, "n": {}}}, "mirostat": {"tau": 5}}
    body, dropped = await sent(await start(m={}), **json.loads(json.dumps(fields)))
    assert fields.items() <= body.items() and not dropped


@pytest.mark.parametrize("name", ["chat_template", "messages", "conversation"])
async def test_the_renderers_own_arguments_are_refused(start, name):
    with pytest.raises(InvalidRequest, match=f"chat_template_kwargs.{name}"):
        await (await start(m={})).ask(chat_template_kwargs={name: "x"})


@pytest.mark.parametrize("kind", ["text", "pooling", "audio"])
@pytest.mark.parametrize("bank", [{"model": "secret"}, {"defaults": {"lora_name": "secret"}}])
async def test_an_adapter_that_is_a_model_has_that_models_rights(start, kind, bank):
    pipeline = await start(ONLY_M, m={}, bank=bank)
    with pytest.raises(ModelNotFound, match=r"Available: m, open\."):
        await pipeline.ask(kind, "secret")
    for field in ("lora_name", "lora_path", "adapter_id"):
        with pytest.raises(Forbidden):
            await pipeline.ask(kind, **{field: "secret"})
    for fields in ({"lora_path": ["secret"]}, {"lora": [{"id": 1}]}, {"lora_task_id": 1}):
        with pytest.raises(Forbidden):
            await pipeline.ask(kind, **fields)
    assert (await sent(pipeline, kind, "open"))[0]["model"] == "open"
    assert (await sent(pipeline, kind, lora_name="open"))[0]["model"] == "open"


async def test_a_key_with_both_models_reaches_the_adapter_by_any_name(start):
    pipeline = await start({"models": ["m", "bank"]}, m={}, bank={"model": "secret"})
    assert (await sent(pipeline, model="secret"))[0]["model"] == "secret"
    assert (await sent(pipeline, lora_name="secret"))[0]["model"] == "secret"


@pytest.mark.parametrize("other", ["", "secret", "unlisted"])
async def test_a_key_cannot_leave_the_adapter_that_its_model_is(start, other):
    pipeline = await start(ONLY_M, m={"defaults": {"lora_name": "open"}})
    with pytest.raises(Forbidden):
        await pipeline.ask(lora_name=other)
    assert (await sent(pipeline))[0]["model"] == "open"


@pytest.mark.parametrize(("key", "replicas"), [({}, "abc"), ({"fallback": "listed"}, "ac")])
async def test_a_key_can_keep_its_prompts_on_its_own_models(start, key, replicas):
    others = {"hosted": {"backends": "b"}, "small": {"backends": "c"}}
    pipeline = await start({"models": ["m", "small"], **key}, m={"fallback": [*others]}, **others)
    client = pipeline.ask()
    for replica in replicas:
        (exchange := await pipeline.received()).fail()
        assert exchange.replica == replica
    with pytest.raises(ReplicaError):
        await client


@pytest.mark.parametrize("kind", ["text", "pooling", "audio"])
async def test_a_model_that_is_an_adapter_does_not_lead_to_its_siblings(start, kind):
    models = {"bank": {"defaults": {"lora_name": "secret"}}, "m": {}}
    with pytest.raises(ModelNotFound):
        await asyncio.wait_for((await start({"models": ["bank"]}, **models)).ask(kind, "open"), 5)
    body, _ = await sent(await start(**models), kind, "open")
    assert (body["model"], "secret" in body.values()) == ("open", False)


@pytest.mark.parametrize("kind", ["text", "audio"])
async def test_an_adapter_that_one_model_drops_does_not_reach_its_fallback(start, kind):
    pipeline = await start(
        ONLY_M,
        m={"drop_params": ["lora_path"], "fallback": ["takes", "drops"]},
        takes={"backends": "b"},
        drops={"backends": "c", "drop_params": ["lora_path"]},
        bank={"backends": "b", "model": "secret"},
    )
    client = pipeline.ask(kind, lora_path="secret")
    (await pipeline.received()).fail()
    exchange = await pipeline.received()
    await client.leave()
    assert (exchange.replica, "secret" in exchange.body.values()) == ("c", False)


async def test_an_object_is_screened_even_if_the_model_has_a_default_for_it(start):
    pipeline = await start(m={"defaults": {"options": {"num_ctx": 9}}})
    body, dropped = await sent(pipeline, options={"num_ctx": 5, "model": "secret"})
    assert (body["options"], dropped) == ({"num_ctx": 5}, ("options.model",))


async def test_a_listed_name_that_no_server_holds_does_not_open_a_pattern(start):
    pipeline = await start({"models": ["unloaded"]}, {"*": "m"}, m={})
    with pytest.raises(Forbidden):
        await asyncio.wait_for(pipeline.ask(model="unloaded"), 5)


async def side(pipeline, model, *texts):
    roles = ["user", "assistant"] * len(texts)
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    client = pipeline.ask(model=model, messages=messages)
    (await pipeline.received()).answer()
    await client
    return client.log.model


async def test_own_names_win_over_aliases_and_long_patterns_over_short_ones(start):
    aliases = {"*": "x", "claude-*": "y", "claude-*-haiku*": "m", "y": "x", "gpt-4o": "y"}
    pipeline = await start(aliases=aliases, m={}, x={}, y={})
    names = ("y", "gpt-4o", "claude-opus", "claude-3-haiku-1", "other", "open")
    assert [await side(pipeline, name, "hi") for name in names] == list("yyymxm")


async def test_a_split_keeps_its_shares_and_its_conversations(start):
    async def sides(weight):
        pipeline = await start(aliases={"chat": {"m": 9, "next": weight}}, m={}, next={})
        first = [await side(pipeline, "chat", f"hi {n}") for n in range(400)]
        later = [await side(pipeline, "chat", f"hi {n}", "yes?", "more") for n in range(50)]
        assert later == first[:50]
        return first

    small, large = await sides(1), await sides(9)
    assert 25 <= Counter(small)["next"] <= 55 and 170 <= Counter(large)["next"] <= 230
    assert all(now == "next" for then, now in zip(small, large, strict=True) if then == "next")
    assert set(await sides(0)) == {"m"}


@pytest.mark.parametrize(
    ("listed", "allowed"),
    [(["c*"], True), (["m", "next"], True), (["m"], False), (["m", "off"], False)],
)
async def test_a_key_needs_the_alias_or_every_model_that_it_leads_to(start, listed, allowed):
    aliases = {"c*": {"m": 1, "next": 1, "off": 0}}
    pipeline = await start({"models": listed}, aliases, m={}, next={}, off={})
    if allowed:
        assert await side(pipeline, "chat", "hi") in ("m", "next")
    else:
        with pytest.raises(Forbidden):
            await pipeline.ask(model="chat")
