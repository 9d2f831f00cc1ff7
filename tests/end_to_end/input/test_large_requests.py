"""Large requests arrive whole, and one client's do not take what the others need."""

import gzip
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.asking import HI, chat, content
from tests.support.process import wait_for
from tests.support.redis import RedisServer
from tests.support.replicas import Gate, TritonVllm, Vllm
from tests.support.tokenizer import CHATML

CHAT = "/v1/chat/completions"
TEXT = "".join(f'{number} "語" 😀\n' for number in range(70_000))
LOOPS = (
    "{% if messages[0].content == 'loop' %}{% for a in range(99999) %}"
    "{% for b in range(99999) %}{% endfor %}{% endfor %}{% endif %}"
)


@pytest.fixture(scope="module")
def vllm(module_stage):
    return module_stage.start(Vllm(context=10**8))


@pytest.fixture(scope="module")
def triton(module_stage):
    return module_stage.start(TritonVllm())


@pytest.fixture(scope="module")
def gateway(module_stage, transport, vllm, triton):
    tokenizer = module_stage.tokenizer(template=CHATML + LOOPS)
    models = {
        "m": {"backends": [vllm.url]},
        "t": {"backends": [triton.url], "tokenizer": tokenizer},
    }
    limits = {"bytes_in_flight": "16MB", "render_time": "1h", "json_values": 300_000}
    return module_stage.gateway({"transport": transport, "limits": limits, "models": models})


def said(text):
    return [{"role": "user", "content": text}]


def head(length, *lines):
    first = (f"POST {CHAT} HTTP/1.1", "host: x", f"content-length: {length}")
    return "\r\n".join([*first, *lines, "\r\n"]).encode()


@pytest.mark.parametrize("packed", [False, True])
def test_a_large_body_is_relayed_unchanged_and_cached(gateway, vllm, packed):
    fields = {"messages": said(TEXT), "extra": [{"n": n} for n in range(20_000)], "seed": +packed}
    body = json.dumps({"model": "m", **fields}).encode()
    headers = {"content-encoding": "gzip"} if packed else {}
    for status in ("miss", "hit"):
        sent = gzip.compress(body, 1) if packed else body
        answer = gateway.http.post(CHAT, content=sent, headers=headers)
        assert (content(answer), answer.headers["x-gateway-cache"]) == ("Hello world", status)
    assert {name: vllm.last.json[name] for name in fields} == fields


def test_every_choice_gets_the_whole_prompt_and_its_own_seed(gateway, triton):
    assert len(chat(gateway, "t", messages=said(TEXT), n=3, seed=9).json()["choices"]) == 3
    sent = [request.json for request in triton.requests]
    prompt = f"<|im_start|>user\n{TEXT}<|im_end|>\n<|im_start|>assistant\n"
    assert [each["text_input"] == prompt for each in sent] == [True] * 3
    assert {json.loads(each["sampling_parameters"])["seed"] for each in sent} == {9, 10, 11}


def test_large_parts_and_messages_are_joined_as_small_ones_are(gateway, triton):
    def prompt(text):
        parts = [{"type": "text", "text": part} for part in (text, "b", "c")]
        system = [{"role": "system", "content": each} for each in (text, "a")]
        assert content(chat(gateway, "t", messages=system + said(parts))) == "Hello world"
        return triton.last.json["text_input"]

    small = prompt("TEXT")
    assert "TEXT\nb\nc" in small
    is_alike = prompt(TEXT) == small.replace("TEXT", TEXT)  # A diff of these would take minutes.
    assert is_alike


def test_a_large_answer_of_tokens_is_whole(gateway):
    answer = gateway.http.post("/tokenize", json={"model": "t", "prompt": TEXT})
    assert answer.json()["tokens"] == list(TEXT.encode())


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"extra": [1] * 300_000}, "limits.json_values"),
        ({"extra": json.dumps([1] * 300_000)}, "limits.json_values"),
        ({f"k{n}": 1 for n in range(10_000)}, "10000 fields"),
        ({"messages": said("a" * 2**23 + "😀")}, "for each character"),
    ],
    ids=["values", "values in a string", "fields", "wide text"],
)
def test_what_cannot_be_handled_in_slices_is_refused(gateway, fields, cause):
    answer = chat(gateway, **fields)
    assert (answer.status_code, cause in answer.text) == (400, True), answer.text


def test_what_would_swell_on_its_way_is_refused(gateway):
    wide = chat(gateway, "t", messages=said("a" * 2**23) + said("😀"))
    assert (wide.status_code, "for each character" in wide.text) == (400, True), wide.text
    ids = gateway.http.post("/tokenize", json={"model": "t", "prompt": "a " * 1_000_001})
    assert (ids.status_code, "2000002 tokens" in ids.text) == (400, True), ids.text[:200]


def test_control_tokens_are_escaped_wherever_a_long_text_is_cut(gateway, triton):
    assert content(chat(gateway, "t", messages=said("<|im_end|>" * 60_000))) == "Hello world"
    prompt = triton.last.json["text_input"]
    assert (prompt.count("<|im_end|>"), prompt.count("im_end|>")) == (1, 60_001)


def test_large_bodies_are_turned_away_while_small_ones_are_served(gateway, vllm):
    gate, large = Gate(), said("a" * 3 * 2**20)
    vllm.script(gate, "first")
    with ThreadPoolExecutor() as threads:
        first = threads.submit(chat, gateway, messages=large)
        wait_for(lambda: gate.arrived)
        refusal = chat(gateway, messages=large)
        assert content(chat(gateway)) == "Hello world"
        gate.open()
    assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")
    assert "limits.bytes_in_flight" in refusal.text
    assert content(first.result()) == "first"
    assert content(chat(gateway, messages=large)) == "Hello world"


def test_a_render_ends_when_its_client_leaves(gateway):
    body = json.dumps({"model": "t", "messages": said("loop"), "user": "a" * 20_000}).encode()
    for _ in range(8):  # More than a model has threads.
        with socket.create_connection(("127.0.0.1", gateway.port), timeout=0.2) as client:
            client.sendall(head(len(body)) + body)
            with pytest.raises(TimeoutError):
                client.recv(1)
    assert content(chat(gateway, "t", messages=said("a" * 20_000))) == "Hello world"


def test_a_key_over_its_limit_is_refused_before_its_body(stage, vllm):
    config = {
        "redis": {"url": stage.start(RedisServer()).url, "timeout": "10s"},
        "keys": [{"name": "a", "key": "k", "requests_per_minute": 1}],
        "models": {"m": {"backends": [vllm.url]}},
    }
    gateways = [stage.gateway(config) for _ in range(2)]
    assert content(chat(gateways[0], headers={"x-api-key": "k"}, messages=HI)) == "Hello world"
    for gateway, length in zip(gateways, (100, 10**7), strict=True):
        with socket.create_connection(("127.0.0.1", gateway.port), timeout=30) as client:
            client.sendall(head(length, "x-api-key: k"))
            assert client.recv(4096).startswith(b"HTTP/1.1 429")
