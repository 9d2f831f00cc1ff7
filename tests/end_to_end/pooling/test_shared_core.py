"""The cache, failover, the queue and rate limits, as pooling tasks meet them."""

import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest

from tests.support.process import wait_for
from tests.support.redis import RedisServer
from tests.support.replicas import HANG, Fail, Gate, Vllm
from tests.support.replicas.pooling import VllmPooler, vector

KEYS = [
    {"name": "one", "key": "key-one", "admin": True},
    {"name": "two", "key": "key-two"},
    {"name": "thrifty", "key": "key-thrifty", "tokens_per_minute": 20},
    {"name": "hasty", "key": "key-hasty", "tokens_per_minute": 20},
    {"name": "narrow", "key": "key-narrow", "models": ["counted"]},
]


@pytest.fixture(scope="module")
def first(module_stage):
    return module_stage.start(VllmPooler(adapters=["legal"]))


@pytest.fixture(scope="module")
def second(module_stage):
    return module_stage.start(VllmPooler())


@pytest.fixture(scope="module", params=["memory", "redis"])
def gateway(request, module_stage, first, second):
    generator = module_stage.start(Vllm())
    alone = {"backends": [first.url]}
    models = {
        "alone": alone,
        "counted": alone | {"tokenizer": module_stage.tokenizer(adds_bos=True)},
        "metered": alone,
        "halting": alone | {"max_concurrency": 1},
        "pair": {"backends": [first.url, second.url]},
        "mixed": {"backends": [generator.url, second.url]},
        "slow": alone | {"timeouts": {"total": "200ms"}},
        "narrow": alone | {"max_concurrency": 1, "queue": {"size": 0}},
        "backed": alone | {"fallback": ["other"]},
        "other": {"backends": [second.url]},
    }
    config = {"keys": KEYS, "models": models}
    if request.param == "redis":
        redis = module_stage.start(RedisServer())
        config["redis"] = {"url": redis.url, "timeout": "10s"}
    return module_stage.gateway(config)


def post(gateway, path, body, key="one", **headers):
    return gateway.http.post(path, json=body, headers={"x-api-key": f"key-{key}", **headers})


def embed(gateway, texts, model="alone", key="one", control="", **options):
    body = {"model": model, "input": texts, **options}
    return post(gateway, "/v1/embeddings", body, key, **{"cache-control": control})


def cache(response):
    assert response.status_code == 200, response.text
    return response.headers["x-gateway-cache"]


def vectors(response):
    return [item["embedding"] for item in response.json()["data"]]


def test_a_batch_sends_only_its_misses(gateway, first):
    assert cache(embed(gateway, ["a", "bbb"])) == "miss"
    texts = ["bbb", "new", "a", "newer"]
    mixed, again = embed(gateway, texts), embed(gateway, texts)
    assert (cache(mixed), cache(again)) == ("miss", "hit")
    assert [sent.json["input"] for sent in first.requests] == [["a", "bbb"], ["new", "newer"]]
    assert vectors(mixed) == vectors(again) == list(map(vector, texts))
    assert mixed.json()["usage"]["prompt_tokens"] == again.json()["usage"]["prompt_tokens"] == 12


def test_with_a_tokenizer_each_input_keeps_its_own_count(gateway, first):
    # With their BOS the texts have 2 and 22 tokens, which is not the ratio of their lengths.
    data = [{"embedding": [1.0]}, {"embedding": [2.0]}]
    first.route("POST", "/v1/embeddings", lambda _: {"data": data, "usage": {"prompt_tokens": 24}})
    try:
        embed(gateway, ["a", "b" * 21], "counted")
    finally:
        first.serve("/v1/embeddings", first.embed)
    hit = embed(gateway, "a", "counted")
    assert (cache(hit), hit.json()["usage"]["prompt_tokens"]) == ("hit", 2)


def test_the_metrics_tell_cached_tokens_from_computed_ones(gateway):
    embed(gateway, ["four"], "metered")
    embed(gateway, ["four", "sixsix"], "metered")
    metrics = gateway.http.get("/metrics", headers={"x-api-key": "key-one"}).text
    lines = [line for line in metrics.splitlines() if line.startswith("gateway_tokens_total")]
    counts = {'"cache"' in x: float(x.split()[-1]) for x in lines if 'model="metered"' in x}
    assert counts == {True: 4, False: 10}


def test_the_encoding_and_the_user_share_an_entry(gateway):
    embed(gateway, "shared", encoding_format="base64", user="ann")
    hit = embed(gateway, ["shared"], user="bob")
    assert (cache(hit), vectors(hit)) == ("hit", [vector("shared")])


def test_all_that_shapes_a_result_has_entries_of_its_own(gateway):
    variants = [
        lambda: embed(gateway, "apart"),
        lambda: embed(gateway, "apart", dimensions=2),
        lambda: embed(gateway, "apart", future_knob=1),
        lambda: embed(gateway, "apart", model="legal"),
        lambda: embed(gateway, "apart", key="two"),
        lambda: embed(gateway, "[1]"),
        lambda: embed(gateway, [1]),
        lambda: post(gateway, "/classify", {"model": "alone", "input": "apart"}),
        lambda: post(gateway, "/pooling", {"model": "alone", "input": "apart"}),
    ]
    misses, hits = [ask() for ask in variants], [ask() for ask in variants]
    assert ({*map(cache, misses)}, {*map(cache, hits)}) == ({"miss"}, {"hit"})
    assert [hit.json()["data"] for hit in hits] == [miss.json()["data"] for miss in misses]


def test_cache_control_is_obeyed(gateway, first):
    controls = ["no-store", "no-cache", "", "no-cache"]
    statuses = [cache(embed(gateway, "control", control=control)) for control in controls]
    assert statuses == ["bypass", "miss", "hit", "miss"]
    assert len(first.requests) == 3


def test_documents_are_cached_together(gateway, first):
    body = {"model": "alone", "query": "red", "documents": ["blue", "red"]}
    whole = post(gateway, "/rerank", body)
    best = post(gateway, "/rerank", body | {"top_n": 1})
    assert (cache(best), best.json()["usage"]) == ("hit", whole.json()["usage"])
    assert best.json()["results"] == whole.json()["results"][:1]
    assert cache(post(gateway, "/rerank", body | {"documents": ["red", "green"]})) == "miss"
    assert first.last.json["documents"] == ["red", "green"]


def test_after_a_failure_a_retry_sends_only_what_is_left(gateway, first):
    texts = [str(number) for number in range(300)]
    first.script()
    first.script(Fail("out of memory", 500))
    assert embed(gateway, texts, "halting").status_code == 502
    assert vectors(embed(gateway, texts, "halting")) == list(map(vector, texts))
    assert first.last.json["input"] == texts[256:]


def test_another_replica_takes_over(gateway, first, second):
    first.always(Fail("out of memory", 500))
    for text in ("turn one", "turn two"):
        assert vectors(embed(gateway, text, "pair")) == [vector(text)]
    assert (len(first.requests), len(second.requests)) == (1, 2)


def test_a_replica_without_the_route_is_passed_over(gateway, second):
    for number in range(30):
        assert cache(embed(gateway, f"mixed {number}", "mixed")) == "miss"
    assert len(second.requests) == 30


def test_no_other_model_answers_in_a_failed_ones_place(gateway, first, second):
    first.always(Fail("out of memory", 500))
    assert embed(gateway, "hi", "backed").status_code == 502
    assert second.requests == []


def test_a_silent_replica_times_out(gateway, first):
    first.script(HANG)
    response = embed(gateway, "hi", "slow")
    assert response.status_code == 504
    assert "timeouts.total" in response.json()["error"]["message"]


def test_a_full_pool_refuses_others_but_not_a_requests_own_batches(gateway, first):
    first.script(gate := Gate())
    with ThreadPoolExecutor() as threads:
        large = threads.submit(embed, gateway, [str(n) for n in range(600)], "narrow")
        wait_for(lambda: gate.arrived)
        assert embed(gateway, "hi", "narrow").status_code == 429
        gate.open()
        assert len(vectors(large.result())) == 600


def test_tokens_count_against_the_keys_limit(gateway):
    assert embed(gateway, "x" * 15, key="thrifty").status_code == 200
    assert embed(gateway, "y" * 15, key="thrifty").status_code == 200
    assert embed(gateway, "z", key="thrifty").status_code == 429


def test_a_key_is_held_to_its_models(gateway):
    assert embed(gateway, "hi", key="narrow").status_code == 403


def test_a_client_that_leaves_frees_the_replica_and_still_pays(gateway, first):
    first.script(HANG)
    body = b'{"model": "alone", "input": "%b"}' % (b"long " * 40)
    head = b"POST /v1/embeddings HTTP/1.1\r\nhost: x\r\nx-api-key: key-hasty\r\n"
    with socket.create_connection(("127.0.0.1", urlsplit(gateway.url).port)) as client:
        client.sendall(b"%bcontent-length: %d\r\n\r\n%b" % (head, len(body), body))
        wait_for(lambda: first.in_flight)
    wait_for(lambda: first.disconnects)
    gateway.wait_for_log(key="hasty", status=499)
    assert embed(gateway, "hi", key="hasty").status_code == 429
