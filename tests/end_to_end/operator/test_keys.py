import base64
from concurrent.futures import ThreadPoolExecutor

import pytest

from gateway.routes import ROUTES
from tests.end_to_end.observe.watching import scrape
from tests.support.asking import HI, chat, content, open_stream
from tests.support.process import wait_for
from tests.support.redis import RedisServer
from tests.support.replicas import HANG, Fail, Gate, Vllm

OPEN = {"/health", "/ready", "/v2/health/live", "/v2/health/ready", "/admin/", "/admin"}
NAMES = ("all", "some", "ops", "few", "thrifty", "leaver")


def key(name):
    return {"authorization": f"Bearer secret-of-{name}"}


@pytest.fixture(scope="module")
def replica(module_stage):
    return module_stage.start(Vllm(api_key="secret-of-the-replica", adapters=["tuned"]))


@pytest.fixture(scope="module")
def gateway(module_stage, replica):
    settings = {
        "some": {"models": ["m"]},
        "ops": {"admin": True},
        "few": {"requests_per_minute": 2},
        "thrifty": {"tokens_per_minute": 5},
        "leaver": {"tokens_per_minute": 5},
    }
    keys = [{"name": name, "key": f"secret-of-{name}", **settings.get(name, {})} for name in NAMES]
    backend = {"url": replica.url, "api_key": "${KEY}", "headers": {"x-token": "secret-of-proxy"}}
    config = {
        "server": {"cors_origins": ["https://app.example"]},
        "keys": keys,
        "models": {"m": {"backends": [backend]}, "private": {"backends": [backend]}},
    }
    return module_stage.gateway(config, env={"KEY": "secret-of-the-replica"})


def test_every_route_but_the_open_ones_needs_a_key(gateway):
    answers = {}
    for route in ROUTES:
        for path in route.paths:
            concrete = path.replace("{model:path}", "m").replace("{version}", "1")
            answers[path] = gateway.http.request(route.methods[0], concrete).status_code
    assert {path for path, status in answers.items() if status != 401} == OPEN
    assert gateway.http.get("/nothing").status_code == 401


def test_a_key_opens_its_models_and_their_adapters_only(gateway):
    assert content(chat(gateway, "m", key("some"))) == "Hello world"
    assert content(chat(gateway, "tuned", key("some"))) == "Hello world"
    assert chat(gateway, "private", key("some")).status_code == 403
    assert chat(gateway, "m", key("nobody")).json()["error"]["code"] == "invalid_api_key"
    listed = gateway.http.get("/v1/models", headers=key("some")).json()["data"]
    assert [model["id"] for model in listed] == ["m", "tuned"]
    assert "private" not in chat(gateway, "unknown", key("some")).text


def test_the_replica_gets_its_own_key_and_never_the_clients(gateway, replica):
    content(chat(gateway, headers=key("all") | {"x-api-key": "secret-of-all", "cookie": "a=b"}))
    assert replica.last.headers["authorization"] == "Bearer secret-of-the-replica"
    assert "secret-of-all" not in str(replica.last.headers)
    assert "cookie" not in replica.last.headers


def test_admin_routes_need_an_admin_key(gateway):
    assert gateway.http.get("/admin/status", headers=key("all")).status_code == 403
    assert gateway.http.delete("/admin/cache", headers=key("all")).status_code == 403
    assert gateway.http.get("/admin/status", headers=key("ops")).status_code == 200
    assert gateway.http.get("/metrics", headers=key("all")).status_code == 200


def test_cache_entries_are_private_to_a_key(gateway):
    results = [chat(gateway, "m", key(name), temperature=0) for name in ("all", "some", "all")]
    assert [result.headers["x-gateway-cache"] for result in results] == ["miss", "miss", "hit"]


@pytest.mark.parametrize(("name", "admitted"), [("few", 2), ("thrifty", 1)])
def test_a_key_over_its_limit_is_told_when_to_return(gateway, replica, name, admitted):
    results = [chat(gateway, headers=key(name)) for _ in range(3)]
    assert [result.status_code for result in results] == [200] * admitted + [429] * (3 - admitted)
    assert 1 <= int(results[-1].headers["retry-after"]) <= 61
    assert len(replica.requests) == admitted


def test_leaving_before_the_end_still_spends_tokens(gateway, replica):
    replica.script("one", HANG)
    gateway.http.headers.update(key("leaver"))
    try:
        with open_stream(gateway) as events:
            next(events)
        gateway.wait_for_log(key="leaver", status=499)
        assert chat(gateway).status_code == 429
    finally:
        del gateway.http.headers["authorization"]


def test_a_file_that_the_model_never_saw_costs_nothing(gateway, replica):
    replica.script("Hello", HANG)
    data = base64.b64encode(b"%PDF" * 100_000).decode()
    source = {"type": "base64", "media_type": "application/pdf", "data": data}
    messages = [
        {"role": "user", "content": [{"type": "document", "source": source}]},
        {"role": "assistant", "content": "I cannot read it."},
        *HI,
    ]
    body = {"model": "m", "messages": messages, "max_tokens": 9, "stream": True}
    with gateway.http.stream("POST", "/v1/messages", json=body, headers=key("all")) as response:
        assert response.status_code == 200
    assert 0 < gateway.wait_for_log(route="messages", status=499)["prompt_tokens"] < 100


def test_a_shared_generation_does_not_bring_a_key_a_fallback_that_it_was_refused(stage):
    own, hosted, gate = stage.start(Vllm()), stage.start(Vllm()), Gate()
    own.always(Fail())
    hosted.always(gate, "hosted")
    keys = [{"name": name, "key": f"secret-of-{name}"} for name in ("all", "some")]
    keys[1] |= {"models": ["m"], "fallback": "listed"}
    models = {"m": {"backends": [own.url], "fallback": ["x"]}, "x": {"backends": [hosted.url]}}
    gateway = stage.gateway({"keys": keys, "models": models, "cache": {"share_between_keys": True}})
    gateway.http.headers.update(key("all"))
    with ThreadPoolExecutor() as pool:
        first = pool.submit(chat, gateway, temperature=0)
        wait_for(lambda: gate.arrived)
        second = pool.submit(chat, gateway, headers=key("some"), temperature=0)
        wait_for(lambda: second.done() or scrape(gateway)("requests_in_flight") == 2)
        gate.open()
        assert (content(first.result()), second.result().status_code) == ("hosted", 502)


def test_no_secret_or_prompt_is_shown(gateway):
    private = [{"role": "user", "content": "a private question"}]
    shown = [
        chat(gateway, headers=key("wrong")).text,
        chat(gateway, headers=key("all") | {"x-request-id": "last"}, messages=private).text,
        gateway.http.get("/admin/status", headers=key("ops")).text,
        gateway.http.get("/metrics", headers=key("ops")).text,
    ]
    body = {"model": "m", "messages": HI}
    explained = gateway.http.post("/admin/explain", json=body, headers=key("ops"))
    assert explained.json()["requests"]
    gateway.wait_for_log(request_id="last")
    for text in (*shown, explained.text, gateway.output):
        assert "secret-of" not in text
        assert "private question" not in text


def test_cors_is_for_the_configured_origins(gateway):
    def preflight(origin):
        asked = {"access-control-request-method": "POST"}
        asked |= {"origin": origin, "access-control-request-headers": "authorization"}
        return gateway.http.options("/v1/chat/completions", headers=asked)

    assert preflight("https://app.example").status_code == 200
    assert "access-control-allow-origin" not in preflight("https://other.example").headers
    for fields in ({}, {"stream": True}):
        answer = chat(gateway, headers=key("all") | {"origin": "https://app.example"}, **fields)
        assert answer.headers["access-control-allow-origin"] == "https://app.example"
        assert "x-gateway-cache" in answer.headers["access-control-expose-headers"]
        assert "ld" in answer.text


def test_without_keys_cors_is_off_and_admin_is_for_local_clients(stage):
    gateway = stage.gateway({"models": {"m": {"backends": [stage.start(Vllm()).url]}}})
    answer = chat(gateway, headers={"origin": "https://app.example"})
    assert "access-control-allow-origin" not in answer.headers
    assert gateway.http.get("/admin/status").status_code == 200
    forwarded = {"x-forwarded-for": "127.0.0.1"}
    assert gateway.http.get("/admin/status", headers=forwarded).status_code == 403
    assert not gateway.logs(level="warning")


def test_instances_share_a_limit_through_redis(stage):
    config = {
        "redis": {"url": stage.start(RedisServer()).url, "timeout": 5},
        "keys": [{"name": "few", "key": "secret-of-few", "requests_per_minute": 3, "admin": True}],
        "models": {"m": {"backends": [stage.start(Vllm()).url]}},
    }
    both = [stage.gateway(config) for _ in range(2)]

    def has_redis(gateway):
        return gateway.http.get("/admin/status", headers=key("few")).json()["redis"]["up"]

    wait_for(lambda: all(map(has_redis, both)))
    statuses = [chat(each, headers=key("few")).status_code for each in both * 3]
    assert statuses == [200] * 3 + [429] * 3


def test_a_deleted_key_file_revokes_its_secret_and_blocks_nothing(stage, tmp_path):
    def status(secret):
        return gateway.http.get("/v1/models", headers={"x-api-key": secret}).status_code

    files = [tmp_path / "one", tmp_path / "two"]
    for file in files:
        file.write_text(file.name)
    config = {
        "keys": [{"name": "team", "key_file": files}],
        "models": {"m": {"backends": [stage.start(Vllm()).url]}},
    }
    gateway = stage.gateway(config)
    assert [status("one"), status("two")] == [200, 200]
    gateway.write_config(config | {"mistake": 1})
    files[0].unlink()
    wait_for(lambda: status("one") == 401)
    config["keys"].append({"name": "new", "key": "three"})
    gateway.write_config(config)
    wait_for(lambda: status("three") == 200)
    assert "key_file[0] of 'team' is missing" in gateway.output
    gateway.stop()
    gateway.start()
    assert [status("one"), status("two")] == [401, 200]
