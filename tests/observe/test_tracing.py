import sys
import time

import pytest
from pydantic import ValidationError

from gateway.config.schema import TracingConfig
from gateway.core.errors import ReplicaTimeout
from gateway.core.events import Usage
from gateway.observe import Observer, TracingUnavailable
from tests.observe.collector import Collector, attributes
from tests.observe.samples import config, observe, record, status

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


@pytest.fixture
def collector():
    with Collector() as collector:
        yield collector


def traced(collector):
    return config(tracing={"endpoint": collector.url})


async def spans_of(collector, *records):
    observer = Observer(traced(collector), status, None)
    observe(observer, *records)
    await observer.close()
    return collector.spans


async def test_a_span_joins_the_clients_trace_and_is_the_replicas_parent(collector):
    request = record(0.5, 0.1, traceparent=f"00-{TRACE}-{PARENT}-01", usage=Usage(12, 0))
    request.finish_reason = "stop"
    [span] = await spans_of(collector, request)
    assert (span.name, span.kind) == ("chat smol", span.SPAN_KIND_CLIENT)
    assert (span.trace_id.hex(), span.parent_span_id.hex()) == (TRACE, PARENT)
    assert request.traceparent == f"00-{TRACE}-{span.span_id.hex()}-01"
    assert span.end_time_unix_nano / 1e9 == pytest.approx(time.time(), abs=60)
    assert span.end_time_unix_nano - span.start_time_unix_nano == pytest.approx(5e8, rel=0.2)
    assert collector.resource["service.name"] == "inference-gateway"
    assert {name: value for name, value in attributes(span).items() if "gen_ai" in name} == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "inference-gateway",
        "gen_ai.request.model": "smol",
        "gen_ai.request.stream": True,
        "gen_ai.response.model": "smol",
        "gen_ai.response.finish_reasons": ["stop"],
        "gen_ai.response.time_to_first_chunk": pytest.approx(0.1),
        "gen_ai.usage.input_tokens": 12,
        "gen_ai.usage.output_tokens": 0,
    }


@pytest.mark.parametrize("traceparent", [None, "nonsense", f"00-{'0' * 32}-{PARENT}-01"])
async def test_without_a_valid_parent_a_trace_begins(collector, traceparent):
    request = record(route="completions", traceparent=traceparent)
    [span] = await spans_of(collector, request)
    assert (span.name, span.parent_span_id) == ("text_completion smol", b"")
    assert request.traceparent.startswith(f"00-{span.trace_id.hex()}-{span.span_id.hex()}-")


async def test_a_trace_that_the_client_does_not_sample_is_only_passed_on(collector):
    request = record(traceparent=f"00-{TRACE}-{PARENT}-00")
    assert await spans_of(collector, request) == []
    assert request.traceparent.split("-")[1::2] == [TRACE, "00"]


async def test_a_failure_is_named_and_not_quoted(collector):
    [span] = await spans_of(collector, record(id="\ud800", error=ReplicaTimeout("my diary")))
    assert span.status.code == span.status.STATUS_CODE_ERROR
    assert attributes(span)["error.type"] == "replica_timeout"
    assert "diary" not in str(span)


async def test_the_service_is_named_by_the_usual_variable(collector, monkeypatch):
    monkeypatch.setenv("OTEL_SERVICE_NAME", "edge")
    await spans_of(collector, record())
    assert collector.resource["service.name"] == "edge"


async def test_reloads_turn_tracing_on_move_it_and_turn_it_off(collector):
    before, during, after = record(id="before"), record(id="during"), record(id="after")
    observer = Observer(config(), status, None)
    observer.started(before)
    with Collector() as former:
        observer.configure(traced(former))
        observer.started(during)
        observer.configure(traced(collector))
        observer.configure(config())
        observer.started(after)
        for request in (before, during, after):
            observer.finished(request)
        await observer.close()
    assert former.spans == []
    assert [attributes(span)["gateway.request_id"] for span in collector.spans] == ["during"]
    assert (before.traceparent, after.traceparent) == (None, None)


def test_a_missing_extra_is_explained(collector, monkeypatch):
    monkeypatch.delitem(sys.modules, "gateway.observe.tracing", raising=False)
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.trace", None)
    observer = Observer(config(), status, None)
    with pytest.raises(TracingUnavailable, match=r"tracing\.endpoint .* `otel` extra"):
        observer.configure(traced(collector))


@pytest.mark.parametrize("written", ["otel:4318", "http://otel:4318/", "otel:4318/v1/traces"])
def test_endpoints_as_people_write_them(written):
    assert TracingConfig(endpoint=written).endpoint == "http://otel:4318"


@pytest.mark.parametrize("written", ["grpc://otel:4317", "otel:port", "http://me:hush@otel"])
def test_a_wrong_endpoint_is_refused(written):
    with pytest.raises(ValidationError) as refusal:
        TracingConfig(endpoint=written)
    assert "hush" not in str(refusal.value)
