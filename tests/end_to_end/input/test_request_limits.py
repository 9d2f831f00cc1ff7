"""A request past a limit is refused on every route, by a gateway with little memory."""

import json
import socket
import zlib

import pytest

from tests.end_to_end.input.routes import (
    BODIES,
    CHAT,
    COMPLETIONS,
    COUNT,
    GENERATE,
    MESSAGES,
    RESPONSES,
    Omnivore,
    capped,
    message,
    request,
    send,
)
from tests.support.asking import HI, chat, content
from tests.support.replicas import TritonVllm
from tests.support.tokenizer import CHATML

PATHS = [*(request(route)[0] for route in BODIES), "/v1/audio/transcriptions", "/admin/explain"]
TURNS = [*HI, {"role": "assistant", "content": "ho"}] * 25 + HI
TOOLS = [{"type": "function", "name": f"f{number}", "parameters": {}} for number in range(6)]
CHAT_TOOLS = [{"type": "function", "function": {"name": tool["name"]}} for tool in TOOLS]
MESSAGES_TOOLS = [{"name": tool["name"], "input_schema": {"type": "object"}} for tool in TOOLS]
STOPS = list(map(str, range(65)))
DEEP = '{"a":' * 300 + "1" + "}" * 300
MANY = 99_999
RUNAWAYS = {
    "loops": f"{{% for a in range({MANY}) %}}{{% for b in range({MANY}) %}}"
    "{% endfor %}{% endfor %}",
    "prints": f"{{% for a in range({MANY}) %}}{{{{ 'x' * {MANY} }}}}{{% endfor %}}",
    "doubles": "{% set n = namespace(s='x') %}{% for a in range(99) %}{% set n.s = n.s ~ n.s %}"
    "{% endfor %}",
    "multiplies": "{{ 'x' * 10**12 }}",
    "recurses": "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}",
}
TEMPLATE = CHATML + "".join(
    f"{{% if messages[-1].content == '{word}' %}}{source}{{% endif %}}"
    for word, source in RUNAWAYS.items()
)


@pytest.fixture(scope="module")
def replica(module_stage):
    return module_stage.start(Omnivore())


@pytest.fixture(scope="module")
def gateway(module_stage, replica):
    triton = [module_stage.start(TritonVllm()).url]
    config = {
        "limits": {"messages": 50, "tools": 5, "choices": 8, "inputs": 4, "render_time": "1s"},
        "models": {
            "m": {"backends": [replica.url]},
            "plain": {"backends": triton, "tokenizer": module_stage.tokenizer()},
            "wild": {"backends": triton, "tokenizer": module_stage.tokenizer(template=TEMPLATE)},
        },
    }
    yield from capped(module_stage.gateway(config))


@pytest.fixture(scope="module")
def bomb():
    """2 GB of spaces, in 2 MB."""
    packer = zlib.compressobj(wbits=31)
    first, other = (
        packer.compress(b" " * 2**20) + packer.flush(zlib.Z_FULL_FLUSH) for _ in range(2)
    )
    return first + other * 2047


@pytest.mark.parametrize("path", PATHS)
def test_a_body_that_swells(gateway, bomb, path):
    chunks = iter([bomb[:9], bomb[9:]])
    answer = gateway.http.post(path, content=chunks, headers={"content-encoding": "gzip"})
    assert (answer.status_code, "server.max_body" in message(answer)) == (413, True)


@pytest.mark.parametrize("path", [CHAT, "/v1/embeddings", "/v1/audio/transcriptions"])
def test_a_chunked_body_that_outgrows_the_memory(gateway, path):
    piece = b" " * 2**20
    answer = gateway.http.post(path, content=(piece for _ in range(1200)))
    assert (answer.status_code, "server.max_body" in message(answer)) == (413, True)


def test_a_declared_size_is_refused_before_the_body_is_sent(gateway):
    with socket.create_connection(("127.0.0.1", gateway.port), timeout=30) as client:
        client.sendall(
            b"POST /v1/messages HTTP/1.1\r\nhost: x\r\ncontent-length: 99999999999\r\n\r\n"
        )
        assert client.recv(4096).startswith(b"HTTP/1.1 413")


@pytest.mark.parametrize("path", PATHS)
def test_deep_json(gateway, path):
    answer = gateway.http.post(path, content=DEEP)
    assert (answer.status_code, "limits.json_depth" in message(answer)) == (400, True)


@pytest.mark.parametrize(
    ("route", "field", "item", "count", "cause"),
    [
        (CHAT, "messages", "[]", 10_000_000, "limits.json_containers"),
        (CHAT, "messages", "1", 15_000_000, "messages[0]"),
        (CHAT, "messages", "{}", 900_000, "messages[0]"),
        (CHAT, "stop", "1", 15_000_000, "stop[0]"),
        (COMPLETIONS, "prompt", "true", 6_000_000, "prompt"),
        (RESPONSES, "input", "1", 15_000_000, "input[0]"),
        (MESSAGES, "messages", "1", 15_000_000, "messages[0]"),
        ("/detokenize", "tokens", "-1", 10_000_000, "tokens[0]"),
    ],
)
def test_a_body_of_millions_of_mistakes(gateway, route, field, item, count, cause):
    path, body = request(route, **{field: "@"})
    text = json.dumps(body).replace('"@"', f"[{f'{item},' * count}{item}]")
    answer = gateway.http.post(path, content=text)
    assert (answer.status_code, cause in message(answer)) == (400, True), answer.text


def test_brackets_in_a_prompt_are_not_counted(gateway):
    assert send(gateway, "/v1/embeddings", input='"[{\\,' * 2_000_000).status_code == 200


@pytest.mark.parametrize(
    ("route", "fields", "setting"),
    [
        (RESPONSES, {"input": TURNS}, "messages"),
        (RESPONSES, {"tools": TOOLS}, "tools"),
        *[(r, {"messages": TURNS}, "messages") for r in (MESSAGES, COUNT, "/tokenize")],
        *[(r, {"tools": MESSAGES_TOOLS}, "tools") for r in (MESSAGES, COUNT)],
        ("/tokenize", {"tools": CHAT_TOOLS}, "tools"),
        (MESSAGES, {"stop_sequences": STOPS}, "stop_strings"),
        (MESSAGES, {"stop_sequences": ["x" * 1025]}, "stop_length"),
        (COMPLETIONS, {"prompt": ["a"] * 3, "n": 3}, "choices"),
        (COMPLETIONS, {"best_of": 9}, "choices"),
        (COMPLETIONS, {"prompt": "x" * 2**23, "n": 8, "echo": True}, "max_prompt"),
        (COMPLETIONS, {"prompt": None, "prompt_embeds": "AA==", "n": 9}, "choices"),
        (COMPLETIONS, {"prompt_embeds": ["AA=="] * 8}, "choices"),
        (GENERATE, {"text_input": ["a"] * 9}, "choices"),
        (GENERATE, {"parameters": {"num_return_sequences": 9}}, "choices"),
        (GENERATE, {"stop_words": STOPS}, "stop_strings"),
        (GENERATE, {"sampling_parameters": json.dumps({"stop": "x" * 1025})}, "stop_length"),
        *[(r, {"input": ["a"] * 5}, "inputs") for r in ("/v1/embeddings", "/classify", "/pooling")],
        ("/v1/embeddings", {"input": None, "messages": TURNS}, "messages"),
        ("/score", {"text_2": ["a"] * 5}, "inputs"),
        ("/rerank", {"documents": ["a"] * 5}, "inputs"),
        ("/rerank", {"query": "x" * 2**24, "documents": ["a"] * 4}, "max_prompt"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_front_names_the_limit(gateway, replica, route, fields, setting):
    probes = len(replica.requests)  # The first probe of `/tokenize` is recorded as work.
    answer = send(gateway, route, **fields)
    assert (answer.status_code, f"limits.{setting}" in answer.text) == (400, True), answer.text
    assert len(replica.requests) == probes


@pytest.mark.parametrize("model", ["m", "plain"])
@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        (DEEP, "nests deeper"),
        (json.dumps({"structured_outputs": DEEP}), "nests deeper"),
        ('{"x": 99999999999999999999999}', "64 bits"),
    ],
    ids=["deep", "deep twice quoted", "huge integer"],
)
def test_json_inside_a_string_is_held_to_the_same_rules(gateway, model, parameters, cause):
    answer = send(gateway, GENERATE, model, sampling_parameters=parameters)
    assert (answer.status_code, cause in answer.text) == (400, True), answer.text


@pytest.mark.parametrize(
    ("word", "cause"),
    [
        ("loops", "limits.render_time"),
        ("prints", "limits.max_prompt"),
        ("doubles", "limits.max_prompt"),
        ("multiplies", "limits.max_prompt"),
        ("recurses", "recursed too deeply"),
    ],
)
@pytest.mark.parametrize("route", [CHAT, COUNT])
def test_a_template_that_runs_away(gateway, route, word, cause):
    answer = send(gateway, route, "wild", messages=[{"role": "user", "content": word}])
    assert (answer.status_code, cause in message(answer)) == (400, True), answer.text
    assert content(chat(gateway, "wild")) == "Hello world"


def test_looping_templates_hold_up_no_other_model(stage):
    triton = [stage.start(TritonVllm()).url]
    models = {
        "wild": {"backends": triton, "tokenizer": stage.tokenizer(template=TEMPLATE)},
        "plain": {"backends": triton, "tokenizer": stage.tokenizer(), "context_length": 10**6},
    }
    gateway = stage.gateway({"limits": {"render_time": "1h"}, "models": models})
    body = json.dumps({"model": "wild", "messages": [{"role": "user", "content": "loops"}]})
    head = f"POST {CHAT} HTTP/1.1\r\nhost: x\r\ncontent-length: {len(body)}\r\n\r\n"
    for _ in range(40):  # More than Python's shared pool ever has threads.
        client = stage.start(socket.create_connection(("127.0.0.1", gateway.port)))
        client.sendall((head + body).encode())
    long = [{"role": "user", "content": "x" * 20_000}]
    assert content(chat(gateway, "plain")) == "Hello world"
    assert content(chat(gateway, "plain", messages=long)) == "Hello world"
    assert gateway.http.get("/metrics").status_code == 200
