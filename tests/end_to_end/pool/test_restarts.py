"""Requests are held while a model has no replica up."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.asking import chat, content
from tests.support.fleet import preferred, status
from tests.support.process import wait_for
from tests.support.replicas import HANG, Fail, Vllm

PATIENT = {"queue": {"wait_for_replica": "60s"}}


def queued(gateway):
    return status(gateway)["models"]["m"]["queued"]


@pytest.mark.parametrize("settings", [{"max_concurrency": 1}, {"balance": "adaptive"}])
def test_running_queued_and_new_requests_outlast_a_restart(stage, settings):
    only = stage.start(Vllm())
    only.always(HANG)
    gateway = stage.gateway({"models": {"m": {"backends": [only.url], **settings, **PATIENT}}})
    with ThreadPoolExecutor(4) as threads:
        answers = [threads.submit(chat, gateway) for _ in range(3)]
        wait_for(lambda: only.in_flight + queued(gateway) == 3)
        only.stop()
        answers.append(threads.submit(chat, gateway))
        wait_for(lambda: queued(gateway) == 4)
        only.always("back")
        only.start()
        assert [content(answer.result()) for answer in answers] == ["back"] * 4


def test_a_pools_restart_does_not_need_the_retry_budget(stage):
    first, last = stage.start(Vllm()), stage.start(Vllm())
    last.always(HANG)
    model = {"backends": [first.url, last.url], "retry": {"floor": 0, "budget": 0}, **PATIENT}
    gateway = stage.gateway({"models": {"m": model | {"health": {"interval": "50ms"}}}})
    first.stop()
    wait_for(lambda: status(gateway)["models"]["m"]["replicas"][0]["state"] == "down")
    with ThreadPoolExecutor(4) as threads:
        answers = [threads.submit(chat, gateway) for _ in range(4)]
        wait_for(lambda: last.in_flight == 4)
        last.stop()
        wait_for(lambda: queued(gateway) + sum(answer.done() for answer in answers) == 4)
        first.start()
        assert [content(answer.result()) for answer in answers] == ["Hello world"] * 4


@pytest.mark.parametrize("spares", [0, 1])
def test_a_request_waits_though_a_replica_that_it_left_has_died_unseen(stage, spares):
    first, second, *rest = replicas = [stage.start(Vllm()) for _ in range(2 + spares)]
    first.always(Fail())
    second.always(HANG)
    backends = [preferred(first), {"url": second.url, "weight": 1000}, *(r.url for r in rest)]
    model = {"backends": backends, "health": {"interval": "1h"}, **PATIENT}
    gateway = stage.gateway({"models": {"m": model}})
    with ThreadPoolExecutor() as threads:
        answer = threads.submit(chat, gateway)
        wait_for(lambda: second.in_flight)
        for replica in (first, *rest, second):
            replica.stop()
        wait_for(lambda: queued(gateway) or answer.done())
        for replica in replicas:
            replica.always("back")
            replica.start()
        assert content(answer.result()) == "back"


def test_a_503_without_a_wait_says_when_to_come_back_too(stage):
    only = stage.start(Vllm())
    model = {"backends": [only.url], "queue": {"wait_for_replica": "0s"}}
    gateway = stage.gateway({"models": {"m": model}})
    only.stop()
    refusal = chat(gateway)
    assert (refusal.status_code, refusal.headers.get("retry-after")) == (503, "1")


def test_a_model_scales_from_zero(stage):
    gateway = stage.gateway({"models": {"m": {"backends": [], **PATIENT}}})
    with ThreadPoolExecutor() as threads:
        answer = threads.submit(chat, gateway)
        wait_for(lambda: 'gateway_queue_depth{model="m"} 1' in gateway.http.get("/metrics").text)
        first = stage.start(Vllm())
        gateway.write_config({"models": {"m": {"backends": [first.url], **PATIENT}}})
        assert content(answer.result()) == "Hello world"


def test_the_wait_ends_in_a_503_or_is_skipped_for_a_fallback(stage):
    dead, spare = Vllm(), stage.start(Vllm())
    models = {
        "brief": {"backends": [dead.url], "queue": {"wait_for_replica": "300ms"}},
        "m": {"backends": [dead.url], "fallback": ["spare"], "queue": {"wait_for_replica": "1h"}},
        "spare": {"backends": [spare.url]},
    }
    gateway = stage.gateway({"models": models})
    refusal = chat(gateway, "brief")
    assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "5")
    assert dead.url in refusal.text
    assert content(chat(gateway)) == "Hello world"
