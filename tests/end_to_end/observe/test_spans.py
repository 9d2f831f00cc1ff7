"""Spans at a collector, and the trace's headers at the replica."""

import pytest

from tests.end_to_end.observe.watching import line_of
from tests.observe.collector import Collector, attributes
from tests.support.asking import chat, content
from tests.support.process import wait_for
from tests.support.replicas import Fail, Vllm

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
TRACEPARENT = f"00-{TRACE}-{PARENT}-01"


@pytest.fixture(scope="module")
def collector(module_stage):
    return module_stage.start(Collector())


@pytest.fixture(scope="module")
def vllm(module_stage):
    return module_stage.start(Vllm())


def config(vllm, endpoint):
    model = {"backends": [vllm.url]}
    models = {"m": model, "backed": model | {"fallback": ["m"]}}
    return {"tracing": {"endpoint": endpoint}, "models": models}


@pytest.fixture(scope="module")
def gateway(module_stage, collector, vllm):
    env = {"OTEL_BSP_SCHEDULE_DELAY": "10", "OTEL_SERVICE_NAME": "sidecar"}
    return module_stage.gateway(config(vllm, collector.url), env=env)


def span_of(collector, response):
    wanted = response.headers["x-request-id"]
    [span] = wait_for(
        lambda: [s for s in collector.spans if attributes(s)["gateway.request_id"] == wanted]
    )
    return span


def test_a_span_stands_between_the_clients_and_the_replicas(gateway, collector, vllm):
    headers = {"traceparent": TRACEPARENT, "x-request-id": "order-7"}
    response = chat(gateway, headers=headers, stream=True)
    span = span_of(collector, response)
    assert (span.name, span.trace_id.hex(), span.parent_span_id.hex()) == ("chat m", TRACE, PARENT)
    assert vllm.last.headers["traceparent"] == f"00-{TRACE}-{span.span_id.hex()}-01"
    assert vllm.last.headers["x-request-id"] == "order-7"
    assert line_of(gateway, response)["trace_id"] == TRACE
    assert collector.resource["service.name"] == "sidecar"
    found = attributes(span)
    assert found.pop("gen_ai.response.time_to_first_chunk") > 0
    assert found == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "inference-gateway",
        "gen_ai.request.model": "m",
        "gen_ai.request.stream": True,
        "gen_ai.response.model": "m",
        "gen_ai.response.finish_reasons": ["stop"],
        "gen_ai.usage.input_tokens": len(vllm.last.prompts[0]),
        "gen_ai.usage.output_tokens": 4,
        "http.response.status_code": 200,
        "gateway.request_id": "order-7",
        "gateway.route": "chat",
        "gateway.backend": response.headers["x-gateway-backend"],
        "gateway.cache": "bypass",
        "gateway.retries": 0,
        "gateway.resumes": 0,
        "gateway.queue_wait": 0,
    }


def test_a_cached_generation_is_under_its_leaders_span(gateway, collector, vllm):
    response = gateway.http.post(
        "/v1/completions", json={"model": "m", "prompt": "Hi", "temperature": 0}
    )
    span = span_of(collector, response)
    assert (span.name, attributes(span)["gateway.cache"]) == ("text_completion m", "miss")
    assert vllm.last.headers["traceparent"][3:52] == f"{span.trace_id.hex()}-{span.span_id.hex()}"


def test_a_fallback_is_the_responses_model(gateway, collector, vllm):
    vllm.script(Fail())
    span = span_of(collector, chat(gateway, "backed"))
    found = attributes(span)
    assert (found["gen_ai.request.model"], found["gen_ai.response.model"]) == ("backed", "m")
    assert found["gateway.fallback"] == "m"
    assert [span.span_id.hex() in each.headers["traceparent"] for each in vllm.requests] == [1, 1]


def test_a_failure_in_mid_stream_is_named_and_not_quoted(gateway, collector, vllm):
    vllm.script("my diary", Fail("Cannot read my diary"))
    span = span_of(collector, chat(gateway, stream=True))
    assert span.status.code == span.status.STATUS_CODE_ERROR
    assert attributes(span)["error.type"] == "replica_failed"
    assert "diary" not in str(span)


def test_an_edit_turns_tracing_on_and_the_last_spans_leave_at_exit(stage, collector, vllm):
    gateway = stage.gateway(config(vllm, ""), env={"OTEL_BSP_SCHEDULE_DELAY": "600000"})
    chat(gateway, headers={"traceparent": TRACEPARENT})
    assert vllm.last.headers["traceparent"] == TRACEPARENT
    chat(gateway, headers={"traceparent": "nonsense"})
    assert "traceparent" not in vllm.last.headers

    gateway.write_config(config(vllm, collector.url))
    gateway.wait_for_log(logger="gateway.config.watching")
    response = chat(gateway)
    assert gateway.stop() == 0
    assert span_of(collector, response).name == "chat m"


def test_a_collector_that_is_down_stops_nothing(stage, vllm):
    with Collector() as gone:
        gateway = stage.gateway(config(vllm, gone.url), env={"OTEL_BSP_SCHEDULE_DELAY": "10"})
    assert [content(chat(gateway)) for _ in range(3)] == ["Hello world"] * 3
    assert gateway.stop() == 0
    assert len(gateway.logs(message="request")) == 3
