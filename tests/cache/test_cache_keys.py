import re
import time
from dataclasses import replace

import pytest

from gateway.cache import Cache
from gateway.config.cache import CacheConfig
from gateway.config.models import ModelConfig
from tests.support.cache import chat, key_in, model_of


def key(request=None, scope="", served="", **settings):
    return key_in(model_of(**settings), request or chat(), scope, served)


def test_a_key_stays_the_same_in_every_release():
    assert key(chat(top_p=0.5), "team-a", "org/smol", digest="d", revision="2") == (
        "ec2b18d8ea94:c7bc85c2519743e08c01539f98b1929055c62f71acb1d36b41d727f0a68bba41"
    )


def test_a_new_setting_keeps_keys_until_it_is_set():
    class Later(ModelConfig):
        novelty: int = 7

    def later_key(**settings):
        config = Later(backends=["http://gpu-1:8000"], **settings)
        return key_in(Cache(CacheConfig(), None, None).for_model("smol", config, "", False), chat())

    assert later_key() == key() != later_key(novelty=8)


def test_every_field_counts_known_or_not():
    requests = [
        chat(),
        chat("ho"),
        chat(top_k=1),
        chat(top_k=50),
        chat(cache_salt="a"),
        chat(made_up=1),
        chat(made_up=True),
        chat(made_up="1"),
        chat(made_up={"a": 1, "b": 2}),
        chat(made_up={"b": 2, "a": 1}),
        chat(made_up=[1]),
        chat(made_up=[1.0]),
        chat(made_up=2**70),
        chat(made_up=2**70 + 1),
        chat("\ud800"),
        chat("\ud801"),
        replace(chat(made_up=1), api="messages"),
        replace(chat(), model="a-lora"),
        replace(chat(), kind="completion"),
    ]
    keys = [key(request) for request in requests]
    assert len(set(keys)) == len(requests)
    assert all(re.fullmatch(r"[0-9a-f]{12}:[0-9a-f]{64}", each) for each in keys)


def test_spelling_streaming_and_the_front_do_not_count():
    assert key(chat(top_k=1, top_p=1)) == key(chat(top_p=1.0, top_k=1, temperature=0.0))
    assert key(replace(chat(stream=True), stream=True, api="messages")) == key()


@pytest.mark.parametrize(
    "change",
    [
        {"scope": "team-a"},
        {"served": "other"},
        {"name": "other"},
        {"digest": "another template"},
        {"model": "other"},
        {"api": "completions"},
        {"engine": "vllm"},
        {"backends": [{"url": "http://gpu-1:8000", "model": "other"}]},
        {"tokenizer": "org/other"},
        {"revision": "2"},
        {"system_prompt": "Be brief."},
        {"tool_format": "prompt"},
        {"control_tokens": "allow"},
        {"defaults": {"top_k": 3}},
        {"drop_params": ["logit_bias"]},
        {"default_max_tokens": 5},
        {"context_length": 512},
        {"labels": ["a"]},
        {"triton": {"text": "cumulative"}},
        {"kserve": {"pooling": "cls"}},
    ],
    ids=str,
)
def test_what_shapes_the_answer_counts(change):
    assert key(**change) != key()


@pytest.mark.parametrize(
    "change",
    [
        {"backends": ["http://gpu-2:8000", {"url": "gpu-3:1", "weight": 2, "api_key": "k"}]},
        {"balance": "prefix", "max_concurrency": 3, "fallback": ["other"]},
        {"timeouts": {"idle": 5}, "queue": {"size": 1}, "cache": {"ttl": 5}},
        {"tokenizer": "/models/smol", "chat_template": "elsewhere.jinja"},
        {"control_tokens": "escape"},
    ],
    ids=str,
)
def test_where_and_how_it_is_served_does_not_count(change):
    assert key(**change) == key()


def test_keys_can_share():
    model = model_of(Cache(CacheConfig(share_between_keys=True), None, None))
    assert key_in(model, chat(), "a") == key_in(model, chat(), "b")
    assert model.input_key("a", "", "x") == model.input_key("b", "", "x")


def test_the_date_counts_if_the_template_prints_it(monkeypatch):
    dated, undated = key(prints_date=True), key()
    monkeypatch.setattr(time, "strftime", lambda _: "1999-12-31")
    assert key(prints_date=True) != dated
    assert key() == undated


@pytest.mark.parametrize(
    ("mode", "fields", "cached"),
    [
        ("deterministic", {"temperature": 0.0}, True),
        ("deterministic", {"temperature": None}, False),
        ("deterministic", {"temperature": 0.7}, False),
        ("deterministic", {"temperature": 0.7, "seed": 0}, True),
        ("deterministic", {"temperature": 0.7, "seed": -1}, False),
        ("always", {"temperature": 0.7}, True),
        ("off", {}, False),
    ],
)
def test_modes(mode, fields, cached):
    assert (key(chat(**fields), cache={"mode": mode}) is not None) == cached


def test_input_keys():
    model = model_of()
    parts = [("ab", "c"), ("a", "bc"), ([1, 2],), ("[1,2]",), (b"ab", "c")]
    assert len({model.input_key("", "", *each) for each in parts}) == len(parts)
    assert model.input_key("a", "", "x") != model.input_key("b", "", "x")
    assert model_of(cache={"mode": "off"}).input_key("", "", "x") is None
