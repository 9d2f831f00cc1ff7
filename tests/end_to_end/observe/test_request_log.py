"""One line for each request, and no prompt, answer or secret anywhere in the output."""

import json
import re
from collections import Counter

import pytest

from tests.end_to_end.observe.watching import bearer, line_of, scrape
from tests.support.asking import chat
from tests.support.fleet import status
from tests.support.process import wait_for
from tests.support.replicas import Fail, Raw, Response, TritonVllm, Vllm

PROMPT, ANSWER = "private-question", "private-answer"
KEY, REPLICA_KEY = "private-key", "private-replica-key"
DIARY = [{"role": "user", "content": PROMPT}]
ROUTES = {
    "chat": ("/v1/chat/completions", {"messages": DIARY}),
    "completions": ("/v1/completions", {"prompt": PROMPT}),
    "responses": ("/v1/responses", {"input": PROMPT}),
    "messages": ("/v1/messages", {"messages": DIARY, "max_tokens": 9}),
}
QUOTING_TEMPLATE = (
    "{% for m in messages %}{% if 'private' in m.content %}"
    "{{ raise_exception('Not this: ' + m.content) }}{% endif %}{{ m.content }}{% endfor %}"
)


@pytest.fixture(scope="module")
def replicas(module_stage):
    kinds = {"vllm": Vllm(api_key=REPLICA_KEY), "triton": TritonVllm(), "spare": Vllm()}
    return {name: module_stage.start(replica) for name, replica in kinds.items()}


@pytest.fixture(scope="module")
def gateway(module_stage, transport, replicas):
    vllm = {"backends": [{"url": replicas["vllm"].url, "api_key": REPLICA_KEY}]}
    triton = {"backends": [replicas["triton"].url], "tokenizer": module_stage.tokenizer()}
    models = {
        "m": vllm,
        "vllm": vllm,
        "triton": triton,
        "picky": triton | {"tokenizer": module_stage.tokenizer(template=QUOTING_TEMPLATE)},
        "backed": vllm | {"fallback": ["spare"]},
        "spare": {"backends": [replicas["spare"].url]},
    }
    keys = [{"name": "team", "key": KEY, "admin": True}]
    gateway = module_stage.gateway(
        {"transport": transport, "log": {"level": "debug"}, "keys": keys, "models": models}
    )
    gateway.http.headers.update(bearer(KEY))
    return gateway


@pytest.fixture(autouse=True)
def _nothing_private_is_told(gateway):
    yield
    line_of(gateway, gateway.http.get("/last"))  # Lines are written in order.
    assert "private" not in gateway.output
    assert "private" not in gateway.http.get("/metrics").text
    assert all(json.loads(line)["level"] for line in gateway.output.splitlines())
    ids = Counter(line["request_id"] for line in gateway.logs(message="request"))
    assert set(ids.values()) == {1}
    assert ids.total() == scrape(gateway)("requests_total")


def ask(gateway, route, stream):
    if route == "generate":
        path = f"/v2/models/m/generate{'_stream' if stream else ''}"
        return gateway.http.post(path, json={"text_input": PROMPT})
    path, body = ROUTES[route]
    return gateway.http.post(path, json={"model": "m", "stream": stream, **body})


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", [*ROUTES, "generate"])
def test_an_answers_line(gateway, replicas, route, stream):
    replicas["vllm"].script(ANSWER, "!")
    response = ask(gateway, route, stream)
    assert ANSWER in response.text
    line = line_of(gateway, response)
    if stream:
        assert 0 < line.pop("first_token_ms") <= line["duration_ms"]
    assert line == {name: line[name] for name in ("time", "request_id", "duration_ms")} | {
        "level": "info",
        "message": "request",
        "route": route,
        "model": "m",
        "key": "team",
        "status": 200,
        "stream": stream,
        "backend": response.headers["x-gateway-backend"],
        "cache": "bypass",
        "prompt_tokens": len(replicas["vllm"].last.prompts[0]),
        "completion_tokens": 2,
        "finish_reason": "stop",
    }


def test_a_fallback_is_named(gateway, replicas):
    replicas["vllm"].script(Fail())
    line = line_of(gateway, chat(gateway, "backed"))
    assert (line["model"], line["fallback"], line["status"]) == ("backed", "spare", 200)


def test_probes_and_scrapes_leave_no_line(gateway):
    before = len(gateway.logs(message="request"))
    for path in ("/health", "/ready", "/metrics", "/admin/", "/admin/status", "/v1/models"):
        gateway.http.get(path).raise_for_status()
    line_of(gateway, chat(gateway))
    assert len(gateway.logs(message="request")) == before + 1


@pytest.mark.parametrize("kind", ["vllm", "triton"])
def test_a_replica_that_quotes_the_prompt_until_it_is_ejected(gateway, replicas, kind):
    quoting = f"No kernel for {PROMPT}"
    for steps in (
        [Fail(f"Invalid input {PROMPT}", 400)],
        [Response(200, quoting.encode())],
        [ANSWER, Raw(f"data: {quoting}\n\n".encode())],
        [ANSWER, Fail(quoting)],
        *[[Fail(quoting)]] * 3,
    ):
        replicas[kind].always(*steps)
        response = chat(gateway, kind, messages=DIARY, stream=True)
        assert line_of(gateway, response)["error"]
    assert PROMPT in response.text  # Its own client does hear why.
    wait_for(lambda: re.search(f'{replicas[kind].url}[^"]* is ejected', gateway.output))
    [replica] = status(gateway)["models"][kind]["replicas"]
    assert replica["last_error"].startswith("The replica failed")
    assert PROMPT not in replica["last_error"]


@pytest.mark.parametrize(
    "fields",
    [
        {"model": PROMPT},
        {"model": "picky"},
        {"messages": PROMPT},
        {"messages": [{"role": PROMPT, "content": 1}], "model": "triton"},
        {"messages": [{"role": "user", "content": [{"type": PROMPT}]}], "model": "triton"},
        {"temperature": PROMPT},
        {"tool_choice": PROMPT},
    ],
)
def test_a_refusal_that_may_quote_the_request(gateway, fields):
    response = chat(gateway, **{"messages": DIARY} | fields)
    assert response.is_client_error
    line = line_of(gateway, response)
    assert (line["status"], line["level"]) == (response.status_code, "info") and line["error"]


def test_broken_bodies_wrong_keys_and_wrong_paths(gateway):
    for expected, response in (
        (400, gateway.http.post("/v1/chat/completions", content=f'{{"messages": "{PROMPT}')),
        (401, chat(gateway, headers=bearer("private-wrong-key"))),
        (404, gateway.http.get(f"/{PROMPT}?key={KEY}")),
        (405, gateway.http.get(f"/v1/completions?prompt={PROMPT}")),
    ):
        assert line_of(gateway, response)["status"] == response.status_code == expected
