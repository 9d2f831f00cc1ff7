"""Load figures and progress counters, read off each engine's metrics page."""

import pytest

from gateway.backends.probing import ReplicaProber
from gateway.backends.probing.examiner import parse_metrics
from gateway.config.models import ModelConfig
from gateway.config.schema import Config
from gateway.core.engines import ENGINES, EngineMetrics
from gateway.core.errors import ReplicaError
from gateway.core.http import Endpoint
from gateway.transport import create_transport
from tests.support.replicas import Response, Server, TritonEnsemble, Vllm

VLLM = b"""vllm:num_requests_running{engine="0",model_name="m"} 3.0
# HELP vllm:num_requests_waiting Number of requests waiting.
vllm:num_requests_running{engine="1",model_name="m"} 4.0 1700000000
vllm:num_requests_waiting{engine="0",model_name="m"} 2.0
vllm:num_requests_waiting_by_reason{engine="0",model_name="m",reason="capacity"} 2.0
vllm:generation_tokens_total{engine="0",model_name="m"} 1e3
vllm:generation_tokens_total{engine="0",model_name="other"} 77
vllm:prompt_tokens_total{engine="0",model_name="m"} 5
vllm:cache_config_info{mamba_block_size="None",block_size="16",num_gpu_blocks="100"} 1.0"""
TRTLLM = b"""nv_trt_llm_request_metrics{model="tensorrt_llm",request_type="max"} 64
nv_trt_llm_request_metrics{model="tensorrt_llm",request_type="active"} 5
nv_trt_llm_request_metrics{model="tensorrt_llm",request_type="waiting"} 1
nv_trt_llm_general_metrics{general_type="timestamp",model="tensorrt_llm"} 1700000000
nv_trt_llm_general_metrics{general_type="iteration_counter",model="tensorrt_llm"} 9
"""
LLAMA = b"llamacpp:n_decode_total 8\r\nllamacpp:requests_processing 1\r\n"
NONSENSE = b"""vllm:num_requests_running NaN
vllm:num_requests_waiting{a="b"}
vllm:cache_config_info{block_size="16",num_gpu_blocks="None"} 1
vllm:prompt_tokens_total"""


@pytest.mark.parametrize(
    ("engine", "page", "expected"),
    [
        ("vllm", VLLM, EngineMetrics(waiting=2, running=7, progress=1005, cache_tokens=1600)),
        ("triton-trtllm", TRTLLM, EngineMetrics(waiting=1, running=5, progress=9)),
        ("llama.cpp", LLAMA, EngineMetrics(running=1, progress=8)),
        ("vllm", NONSENSE, None),
        ("sglang", b"<html>", None),
    ],
)
def test_pages(engine, page, expected):
    assert parse_metrics(page, ENGINES[engine].metrics, "m") == expected


async def test_a_missing_page_is_not_asked_for_again_until_the_replica_restarts(stage):
    server, answers = Vllm(), [Response(404, b""), Response(500, b""), Response(200, VLLM)]
    server.route("GET", "/metrics", lambda request: answers.pop(0))
    model, transport = ModelConfig(backends=[stage.start(server).url]), create_transport(Config())
    prober = ReplicaProber(transport, "m", model, Endpoint(server.url), model.backends[0])
    known = await prober.identify()
    assert [await prober.read_metrics(known) for _ in range(3)] == [None] * 3
    await prober.identify()
    with pytest.raises(ReplicaError, match="500"):
        await prober.read_metrics(known)
    assert (await prober.read_metrics(known)).waiting == 2
    await transport.close()


async def test_tritons_metrics_are_read_from_their_own_port(stage):
    triton, exporter = stage.start(TritonEnsemble()), Server()
    exporter.route("GET", "/metrics", lambda request: Response(200, TRTLLM))
    model = ModelConfig(backends=[{"url": triton.url, "metrics_port": stage.start(exporter).port}])
    transport = create_transport(Config())
    prober = ReplicaProber(transport, triton.model, model, Endpoint(triton.url), model.backends[0])
    assert (await prober.read_metrics(await prober.identify())).running == 5
    await transport.close()
