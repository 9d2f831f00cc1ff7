"""`/metrics` after known traffic. Each test has a model of its own, so its counts are exact."""

import pytest

from tests.end_to_end.observe.watching import bearer, scrape, until_metric
from tests.support.asking import chat, content, open_stream, streamed_text
from tests.support.fleet import Fleet, preferred
from tests.support.process import wait_for
from tests.support.redis import RedisServer
from tests.support.replicas import CUT, HANG, Fail, Gate, Pause, TritonVllm, Vllm


@pytest.fixture(scope="module")
def fleet(module_stage):
    return Fleet(module_stage, {})


@pytest.fixture(scope="module")
def gateway(fleet, vllm):
    return fleet.serve(vllm).gateway


@pytest.fixture(scope="module")
def vllm(module_stage):
    return module_stage.start(Vllm())


@pytest.fixture(autouse=True)
def _tidy(fleet):
    yield
    fleet.tidy()


def test_requests_tokens_and_the_cache(fleet, gateway, vllm):
    model = fleet.serve(vllm).name
    answers = [chat(gateway, model, temperature=value).json() for value in (0, 0, 0, 1)]
    assert chat(gateway, model, n=0).status_code == 400
    gateway.http.post("/v1/completions", json={"model": model, "prompt": "12345"})
    prompt = answers[0]["usage"]["prompt_tokens"]

    metric = scrape(gateway)
    assert metric("requests_total", model=model, route="chat", status="200") == 4
    assert metric("requests_total", model=model, route="completions", status="200") == 1
    assert metric("request_duration_seconds_count", model=model, route="chat") == 4
    results = ("hit", "miss", "coalesced", "bypass")
    assert [metric("cache_requests_total", model=model, result=r) for r in results] == [2, 1, 0, 2]
    tokens = {
        (kind, source): metric("tokens_total", model=model, type=kind, source=source)
        for kind in ("prompt", "completion")
        for source in ("replica", "cache")
    }
    assert tokens == {
        ("prompt", "replica"): 2 * prompt + 5,
        ("prompt", "cache"): 2 * prompt,
        ("completion", "replica"): 12,
        ("completion", "cache"): 8,
    }
    assert metric("replica_requests_total", model=model, replica=vllm.url) == 3
    assert metric("cache_entries") >= 1
    assert metric("errors_total", model=model) is None
    assert metric("time_to_first_token_seconds_count", model=model) is None
    assert metric("queue_wait_seconds_count", model=model) is None


def test_a_streams_times_cover_the_replicas_pauses(fleet, gateway, vllm):
    model = fleet.serve(vllm).name
    gate = Gate()
    vllm.script(Pause(0.1), "a", gate, Pause(0.2), "b", "c")
    with open_stream(gateway, model) as events:
        next(events)
        gate.open()
        assert streamed_text(events).endswith("bc")
    metric = scrape(gateway)
    first, gap, whole = (
        metric(f"{name}_seconds_sum", model=model)
        for name in ("time_to_first_token", "time_between_tokens", "request_duration")
    )
    assert first > 0.09 and gap > 0.09
    assert first + 2 * gap == pytest.approx(whole)
    assert metric("tokens_total", model=model, type="completion") == 3


def test_errors_before_and_in_a_stream(fleet, gateway, vllm):
    model = fleet.serve(vllm).name
    vllm.script(Fail("Bad seed.", 400))
    assert chat(gateway, model).status_code == 400
    vllm.script(Fail())
    assert chat(gateway, model).status_code == 502
    vllm.script("He", Fail())
    assert '"error"' in chat(gateway, model, stream=True, logprobs=True).text

    metric = scrape(gateway)
    statuses = ("200", "400", "502")
    assert [metric("requests_total", model=model, status=each) for each in statuses] == [1, 1, 1]
    assert metric("errors_total", model=model, code="invalid_request_error") == 1
    assert metric("errors_total", model=model, code="replica_failed") == 2
    assert metric("replica_failures_total", model=model) == 2


def test_a_retry_and_a_resume_are_told_apart(fleet, gateway, stage):
    first, second = stage.start(TritonVllm()), stage.start(TritonVllm())
    model = fleet.serve(preferred(first), second).name
    first.script(Fail())
    assert content(chat(gateway, model)) == "Hello world"
    metric = scrape(gateway)
    assert (metric("retries_total", model=model), metric("resumes_total", model=model)) == (1, 0)

    gate = Gate()
    first.script("Oh ", gate, CUT)
    with open_stream(gateway, model) as events:
        next(events)
        gate.open()
        assert streamed_text(events).endswith("Hello world")
    metric = scrape(gateway)
    assert (metric("retries_total", model=model), metric("resumes_total", model=model)) == (1, 1)
    assert metric("replica_failures_total", model=model, replica=first.url) == 2
    assert metric("replica_requests_total", model=model, replica=second.url) == 2
    assert metric("errors_total", model=model) is None


def test_a_dead_replica_and_its_fallback(fleet, gateway, stage, vllm):
    replica = stage.start(Vllm())
    spare = fleet.serve(vllm).name
    model = fleet.serve(replica, fallback=[spare], health={"interval": 0.05}).name
    assert scrape(gateway)("replica_healthy", model=model, replica=replica.url) == 1
    replica.stop()
    until_metric(gateway, 0, "replica_healthy", model=model)
    assert content(chat(gateway, model)) == "Hello world"
    metric = scrape(gateway)
    assert metric("fallbacks_total", model=model) == 1
    assert metric("requests_total", model=model, status="200") == 1
    assert metric("requests_total", model=spare) is None
    replica.start()
    until_metric(gateway, 1, "replica_healthy", model=model)


def test_a_request_that_no_replica_can_take_has_not_queued(fleet, gateway, vllm):
    model = fleet.serve(vllm, api="chat", tokenizer=None).name
    assert gateway.http.post("/completions", json={"model": model, "prompt": [1]}).is_client_error
    assert scrape(gateway)("queue_wait_seconds_count", model=model) is None


def test_the_queue_and_a_client_that_leaves(fleet, gateway, vllm):
    model = fleet.serve(vllm, max_concurrency=1)
    vllm.script(HANG)
    leaver = model.send()
    wait_for(lambda: vllm.in_flight)
    waiting = [model.send(), model.send()]
    metric = until_metric(gateway, 2, "queue_depth", model=model.name)
    assert (metric("requests_in_flight"), metric("replica_in_flight", model=model.name)) == (3, 1)

    leaver.leave()
    assert [pending.read_all().status_code for pending in waiting] == [200, 200]
    metric = until_metric(gateway, 0, "requests_in_flight")
    assert metric("queue_depth", model=model.name) == 0
    assert metric("queue_wait_seconds_count", model=model.name) == 2
    assert metric("requests_total", model=model.name, status="499") == 1
    assert metric("errors_total", model=model.name) is None


def test_clients_cannot_add_series(fleet, gateway, vllm):
    model = fleet.serve(vllm).name

    def series_after(word):
        vllm.script(Fail(word, 400))
        chat(gateway, model)
        chat(gateway, word)
        chat(gateway, model, {"x-request-id": "id", **bearer("any")}, **{word: 1})
        gateway.http.post(f"/v2/models/{len(word)}/generate", json={"text_input": word})
        gateway.http.request("PUT", f"/path-{len(word)}")
        gateway.http.post("/v1/embeddings", json={"model": word, "input": word})
        families = scrape(gateway).families
        return {(s.name, *s.labels.values()) for family in families for s in family.samples}

    series = series_after("first")
    for word in ('a"b\\c\nd', "模型", "x" * 5000, "} 1"):
        assert series_after(word) == series
    assert scrape(gateway)("errors_total", model="", route="chat", code="model_not_found") == 5


def test_keys_odd_names_and_redis(stage, vllm):
    redis = stage.start(RedisServer())
    model, team = 'org/模型 "v2" \\n', "équipe {a}"
    gateway = stage.gateway(
        {
            "redis": {"url": redis.url},
            "keys": [{"name": team, "key": "secret"}],
            "models": {model: {"backends": [vllm.url]}},
        }
    )
    key = bearer("secret")
    assert gateway.http.get("/metrics").status_code == 401
    assert chat(gateway, model, bearer("wrong")).status_code == 401
    assert content(chat(gateway, model, key))
    metric = wait_for(lambda: (seen := scrape(gateway, key))("redis_up") and seen)
    assert metric("requests_total", model=model, key=team, status="200") == 1
    assert metric("requests_total", model="", key="", status="401") == 1
    assert metric("requests_total") == 2

    redis.kill()
    assert content(chat(gateway, model, key, temperature=0))
    metric = wait_for(lambda: (seen := scrape(gateway, key))("redis_up") == 0 and seen)
    assert metric("redis_errors_total") >= 1
