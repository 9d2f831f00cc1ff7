"""Requests with one cache key ask a replica the same thing, streaming and spelling aside."""

import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.end_to_end.properties.fronts import FRONTS, UNSHRUNK, hear, request_in
from tests.end_to_end.properties.fronts import MODELS as EVERY

MODELS = {
    name: EVERY[name]
    for name in ("triton-vllm", "ensemble", "llmapi", "vllm-base", "chat-only", "vllm", "llama")
}
HI = ("user", "Hi")
# Each setting's values, among which some are equal and some only look so. None leaves it out.
VALUES = {
    "turns": [
        [HI],
        [("user", "Hi ")],
        [HI, HI],
        [("system", "Be brief."), HI],
        [HI, ("system", "Be brief.")],
        [HI, ("assistant", "Yes?"), HI],
        [HI, ("thinker", "Yes?"), HI],
    ],
    "tools": [None, True],
    "temperature": [0, 0.0, None, 1],
    "seed": [None, 0, 1],
    "max_tokens": [None, 5, 6],
    "max_completion_tokens": [None, 5, 6],
    "top_p": [None, 1, 1.0, 0.5],
    "top_k": [None, 1],
    "stop": [None, ["x"], ["x", "y"]],
    "logprobs": [None, 0, 1],
    "chat_template_kwargs": [None, {"enable_thinking": False}, {"enable_thinking": 0}],
    "made_up": [None, 1, True, "1", {"a": 1, "b": 2}, {"b": 2, "a": 1}],
}
PLAIN = {"turns": [HI], "temperature": 0, "max_tokens": 5}

change = st.sampled_from([(name, value) for name in VALUES for value in VALUES[name]])


def explain(gateway, front, model, stream, settings):
    """The key and the upstream requests. There is no key if it is refused or not cached."""
    given = {name: value for name, value in settings.items() if value is not None}
    _, body = request_in(front, model, stream, **given)
    body |= {"model": model, "stream": stream}
    response = gateway.http.post("/admin/explain", params={"api": front}, json=body)
    assert response.status_code in (200, 400), response.text
    plan = response.json()
    return plan.get("cache_key"), [
        (sent["url"], meaning(sent["body"], sent["api"])) for sent in plan.get("requests", ())
    ]


def meaning(body, api):
    """Only at the top level do the order of fields and the spelling of numbers mean nothing."""
    body = body | json.loads(body.pop("sampling_parameters", "{}"))
    if api == "chat" and "max_completion_tokens" in body:
        body["max_tokens"] = body.pop("max_completion_tokens")
    return {
        name: json.dumps(float(value) if type(value) is int else value)
        for name, value in body.items()
        if name not in ("stream", "stream_options", "sampling_parameters")
    }


@pytest.mark.parametrize("model", MODELS)
@settings(max_examples=10, phases=UNSHRUNK)
@given(shared=st.lists(change, max_size=3), changes=st.lists(change, min_size=3, max_size=3))
@example(shared=[], changes=[("turns", turns) for turns in VALUES["turns"]])
@example(shared=[], changes=[("made_up", value) for value in VALUES["made_up"]])
@example(shared=[("max_tokens", None)], changes=[("max_completion_tokens", 5), ("max_tokens", 5)])
@example(shared=[("seed", 1)], changes=[("temperature", None), ("stop", ["x"])])
def test_equal_keys_mean_equal_upstream_requests(gateway, model, shared, changes):
    base = PLAIN | dict(shared)
    neighbours = [dict(reversed(base.items())), *(base | dict([one]) for one in changes)]
    seen = {}
    for front in FRONTS:
        for stream, asked in [(False, base), *((True, other) for other in neighbours)]:
            key, upstream = explain(gateway, front, model, stream, asked)
            if key:
                earlier, earlier_upstream = seen.setdefault(key, ((front, asked), upstream))
                assert upstream == earlier_upstream, (earlier, (front, asked))


@pytest.mark.parametrize("model", MODELS)
def test_keys_are_equal_across_apis_and_streaming(gateway, model):
    """Without this, the property could hold because no two keys are ever equal."""
    plans = [
        explain(gateway, front, model, stream, PLAIN)
        for front in ("chat", "responses", "messages")
        for stream in (False, True)
    ]
    assert all(key and upstream for key, upstream in plans)
    assert len({key for key, _ in plans}) == 1


def ask(gateway, front, model, **options):
    path, body = request_in(front, model, False, [HI], temperature=0, **options)
    return hear(front, gateway.http.post(path, json=body), False)


def test_a_servers_default_limit_does_not_cut_a_triton_clients_answer(gateway, replicas):
    replicas["vllm"].always(*"x" * 40)
    assert ask(gateway, "completions", "vllm").text == "x" * 16
    assert ask(gateway, "triton", "vllm").text == "x" * 40


def test_messages_names_its_stop_sequence_though_chat_asked_first(gateway, replicas):
    replicas["triton-vllm"].always("one ", "END", " two")
    options = {"max_tokens": 9, "stop": ["END"]}
    assert ask(gateway, "chat", "triton-vllm", **options).text == "one "
    assert ask(gateway, "messages", "triton-vllm", **options).ending == ("stop_sequence", "END")
