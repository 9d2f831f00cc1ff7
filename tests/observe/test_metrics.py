import re
from pathlib import Path

import pytest

from gateway.core.errors import InvalidRequest, ModelNotFound, ReplicaTimeout
from gateway.core.events import Usage
from gateway.observe import Observer
from tests.observe.samples import config, observe, record, scrape, status


@pytest.fixture
async def observer():
    observer = Observer(config(), status, None)
    await observer.start()
    yield observer
    await observer.close()


async def test_requests_and_errors_are_counted_at_once(observer):
    observe(
        observer,
        record(key="team-a"),
        record(error=ReplicaTimeout("in mid-stream")),
        record(status=400, error=InvalidRequest("no")),
        record(model="", status=404, error=ModelNotFound("no")),
        record(status=499),
    )
    metric = await scrape(observer)
    assert metric("requests_total") == 5
    assert metric("requests_total", model="smol", route="chat", key="team-a", status="200") == 1
    assert metric("errors_total") == 3
    assert metric("errors_total", model="smol", code="replica_timeout") == 1
    assert metric("errors_total", code="invalid_request_error") == 1
    assert metric("errors_total", model="", code="model_not_found") == 1


async def test_an_error_code_from_outside_makes_no_new_series(observer):
    error = InvalidRequest("no")
    error.code = "whatever the replica wrote"
    observe(observer, record(error=error))
    assert (await scrape(observer))("errors_total", code="invalid_request_error") == 1


async def test_a_stream_is_timed(observer):
    observe(observer, record(duration=0.7, first_token_after=0.3, usage=Usage(5, 11), queued=0.1))
    metric = await scrape(observer)
    assert metric("time_to_first_token_seconds_sum") == pytest.approx(0.3)
    assert metric("time_between_tokens_seconds_sum") == pytest.approx(0.04)
    assert metric("request_duration_seconds_sum") == pytest.approx(0.7)
    buckets = [metric("request_duration_seconds_bucket", le=le) for le in ("0.5", "1.0", "+Inf")]
    assert buckets == [0, 1, 1]
    assert metric("queue_wait_seconds_bucket", le="0.1") == 1


async def test_a_duration_beyond_the_last_bucket_is_counted(observer):
    observe(observer, record(duration=4000))
    metric = await scrape(observer)
    assert metric("request_duration_seconds_bucket", le="600.0") == 0
    assert metric("request_duration_seconds_count") == 1


@pytest.mark.parametrize(
    "fields",
    [
        {"usage": None},
        {"usage": Usage(5, 1)},
        {"stream": False},
        {"cache": "hit"},
        {"error": ReplicaTimeout("stalled")},
    ],
)
async def test_what_shows_no_pace_is_left_out_of_the_time_between_tokens(observer, fields):
    observe(observer, record(first_token_after=0.1, **{"usage": Usage(5, 9)} | fields))
    assert (await scrape(observer))("time_between_tokens_seconds_count") is None


async def test_tokens_from_the_cache_are_told_apart(observer):
    results = ("miss", "hit", "coalesced")
    observe(observer, *(record(cache=result, usage=Usage(10, 3)) for result in results))
    observe(observer, record(usage=Usage(-1, -1)))
    metric = await scrape(observer)
    assert metric("tokens_total", type="prompt", source="replica") == 10
    assert metric("tokens_total", type="completion", source="cache") == 6
    assert [metric("cache_requests_total", result=result) for result in results] == [1, 1, 1]


async def test_rare_events_start_at_zero_and_survive_a_reload(observer):
    names = ("retries_total", "resumes_total", "fallbacks_total", "damaged_streams_total")
    metric = await scrape(observer)
    assert [metric(name, model="smol") for name in names] == [0, 0, 0, 0]
    observe(observer, record(retries=4, resumes=3), record(unstorable="damaged"))
    observe(observer, record(unstorable="fallback"), record(unstorable="fallback"))
    observer.configure(config())
    metric = await scrape(observer)
    assert [metric(name, model="smol") for name in names] == [4, 3, 2, 1]


async def test_requests_in_flight(observer):
    request = record()
    observer.started(request)
    assert (await scrape(observer))("requests_in_flight") == 1
    observer.finished(request)
    assert (await scrape(observer))("requests_in_flight") == 0


async def test_the_state_is_exposed():
    state = status(
        queued=7,
        config={"error": "line 3", "failures": 2, "reloads": 5, "needs_restart": ["server.port"]},
        redis={"configured": True, "errors": 9},
        healthy=False,
        in_flight=4,
    )
    metric = await scrape(Observer(config(), lambda: state, None))
    assert metric("queue_depth", model="smol") == 7
    assert metric("replica_healthy", model="smol", replica="gpu-1:8000") == 0
    assert metric("replica_in_flight") == 4
    assert (metric("config_valid"), metric("config_needs_restart")) == (0, 1)
    assert (metric("config_reloads_total"), metric("config_reload_failures_total")) == (5, 2)
    assert (metric("redis_up"), metric("redis_errors_total")) == (0, 9)


async def test_redis_is_not_reported_down_where_there_is_none(observer):
    assert (await scrape(observer))("redis_up") is None


async def test_labels_stay_text():
    name = 'org/模型"} 1\ngateway_workers 99\\'
    observer = Observer(config(), lambda: status(model=name, name=name), None)
    observe(observer, record(model=name, key=name))
    metric = await scrape(observer)
    assert metric("requests_total", model=name, key=name) == 1
    assert metric("replica_healthy", model=name, replica=name) == 1
    assert metric("workers") == 1


async def test_the_overview_has_the_totals_to_plot(observer):
    observe(observer, record(0.2, 0.03, usage=Usage(10, 3), cache="hit"), record(model="other"))
    totals = (await observer.overview())["totals"]
    assert (totals["requests"], totals["prompt_tokens"], totals["completion_tokens"]) == (2, 10, 3)
    assert totals["cache"] == {"hit": 1, "miss": 0, "coalesced": 0, "bypass": 1}
    assert totals["duration"]["counts"][totals["duration"]["bounds"].index(0.25)] == 2
    assert sum(totals["first_token"]["counts"]) == 1


async def test_the_manual_lists_exactly_the_metrics_there_are():
    observer = Observer(config(), lambda: status(redis={"configured": True}), None)
    exposed = re.findall(r"^# TYPE (\w+)", (await observer.metrics())[0].decode(), re.MULTILINE)
    manual = (Path(__file__).parents[2] / "docs/observability.md").read_text("utf-8")
    assert set(re.findall(r"^\| `(gateway_\w+)`", manual, re.MULTILINE)) == set(exposed)
