"""Why did this request fail? The log's line, and `/admin/requests`."""

import httpx
import pytest

from gateway.core.errors import InvalidRequest, ReplicaError
from gateway.observe.recent import KEPT, RecentRequests
from tests.end_to_end.observe.watching import line_of
from tests.observe.samples import record
from tests.support.asking import HI, chat
from tests.support.fleet import preferred
from tests.support.replicas import Fail, Vllm

TROUBLE = "CUDA out of memory while reading 'my diary' with sk-replica-secret"


@pytest.mark.parametrize("replica_errors", [False, True])
def test_every_attempt_is_listed_and_the_replicas_text_only_where_allowed(stage, replica_errors):
    broken, sound = stage.start(Vllm()), stage.start(Vllm())
    backends = [preferred(broken) | {"api_key": "sk-replica-secret"}, sound.url]
    log = {"replica_errors": replica_errors}
    gateway = stage.gateway({"log": log, "models": {"m": {"backends": backends}}})
    broken.script(Fail(TROUBLE))
    answer = chat(gateway)
    entry = gateway.http.get(f"/admin/requests/{answer.headers['x-request-id']}").json()
    for told in (line_of(gateway, answer), entry):
        attempts = [(each["replica"], each["status"]) for each in told["attempts"]]
        assert attempts == [(broken.url, 500), (sound.url, 200)]
    assert entry["attempts"][0]["error"].endswith("reading 'my diary' with ***")
    assert ("my diary" in gateway.output) == replica_errors
    assert "sk-replica-secret" not in gateway.output


def test_any_worker_finds_the_requests_of_all(stage):
    replica = stage.start(Vllm())
    gateway = stage.gateway({"models": {"m": {"backends": [replica.url]}}}, "--workers", 2)

    def anew(method, path, **options):
        return httpx.request(method, gateway.url + path, trust_env=False, timeout=60, **options)

    for number in range(20):
        body = {"model": "m" if number % 4 else "absent", "messages": HI}
        anew("POST", "/v1/chat/completions", json=body, headers={"x-request-id": f"r/{number}"})
    for _ in range(4):
        everything = anew("GET", "/admin/requests").json()["data"]
        assert {entry["id"] for entry in everything} == {f"r/{number}" for number in range(20)}
        failed = anew("GET", "/admin/requests?failed=true&limit=3").json()["data"]
        assert [entry["id"] for entry in failed] == ["r/16", "r/12", "r/8"]
    [group] = anew("GET", "/admin/requests?failed=true&grouped=true").json()["data"]
    assert (group["id"], group["count"]) == ("r/16", 5)
    one = anew("GET", "/admin/requests/r/1").json()
    assert (one["model"], one["status"], one["error"]) == ("m", 200, None)
    assert [(each["replica"], each["error"]) for each in one["attempts"]] == [(replica.url, None)]
    assert anew("GET", "/admin/requests/none").status_code == 404
    assert anew("GET", "/admin/requests?failde=true").status_code == 400


def test_a_failure_outlasts_floods_of_good_and_of_refused_requests():
    recent = RecentRequests()
    recent.add(record(id="failure", status=502, error=ReplicaError("It broke.")))
    for _ in range(3 * KEPT):
        recent.add(record())
        recent.add(record(status=400, error=InvalidRequest("word " * 10_000)))
    entries = recent.entries(failed=False)
    assert len(entries) == 2 * KEPT + 1
    assert max(len(str(entry)) for entry in entries) < 3000
    assert "failure" in [entry["id"] for entry in recent.entries(failed=True)]
