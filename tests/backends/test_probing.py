"""What the probes learn from each kind of server, and what they say when the config is wrong."""

import pytest

from gateway.backends.probing import ReplicaProber, held_models
from gateway.config.models import ModelConfig
from gateway.config.schema import Config
from gateway.core.errors import ReplicaError, ReplicaLoading
from gateway.core.http import Endpoint
from gateway.transport import create_transport
from tests.support.replicas import (
    ChatOnly,
    CompletionsOnly,
    Generic,
    LlamaCpp,
    LlamaCppRouter,
    Ollama,
    Response,
    Server,
    SGLang,
    Tei,
    Tgi,
    Triton,
    TritonEnsemble,
    TritonLlmApi,
    TritonOpenAI,
    TritonTensorRT,
    TritonVllm,
    TrtllmServe,
    Vllm,
)

BOTH = {"chat", "completions"}


@pytest.fixture
async def network():
    transport = create_transport(Config())
    yield transport
    await transport.close()


@pytest.fixture
def prober(stage, network):
    def make(server, name="smol", **settings):
        model = ModelConfig(backends=[stage.start(server).url], **settings)
        return ReplicaProber(network, name, model, Endpoint(server.url), model.backends[0])

    return make


@pytest.mark.parametrize(
    ("make", "engine", "apis", "model"),
    [
        (Vllm, "vllm", BOTH, "smol"),
        (lambda: Vllm("org/name", has_template=False), "vllm", {"completions"}, "org/name"),
        (lambda: Vllm(routes=()), "vllm", set(), "smol"),
        (LlamaCpp, "llama.cpp", BOTH, "smol"),
        (SGLang, "sglang", BOTH, "smol"),
        (Ollama, "ollama", BOTH, "smol:latest"),
        (lambda: Ollama("hf.co/vllm/x:Q4"), "ollama", BOTH, "hf.co/vllm/x:Q4"),
        (lambda: LlamaCppRouter("other", "smol"), "llama.cpp", BOTH, "smol"),
        (Tgi, "tgi", BOTH, "org/smol"),
        (TrtllmServe, "trtllm-serve", BOTH, "smol"),
        (TritonOpenAI, "triton-openai", BOTH, "smol"),
        (Tei, "tei", set(), "smol"),
        (Generic, "generic", BOTH, "smol"),
        (ChatOnly, "generic", {"chat"}, "smol"),
        (CompletionsOnly, "generic", {"completions"}, "smol"),
        (TritonVllm, "triton-vllm", {"triton"}, "smol"),
        (TritonEnsemble, "triton-trtllm", {"triton"}, "ensemble"),
        (TritonLlmApi, "triton-llmapi", {"triton"}, "tensorrt_llm"),
        (lambda: Triton(inputs={"input_ids": "INT64"}), "triton", {"kserve"}, "smol"),
    ],
)
async def test_a_server_is_recognised_without_generating(
    prober, network, make, engine, apis, model
):
    server = make()
    probe = prober(server)
    known = await probe.identify()

    assert (known.engine, known.apis, known.model) == (engine, apis, model)
    assert await probe.check(known) is known
    assert model in await held_models(network, Endpoint(server.url), 30)
    await probe.read_metrics(known)
    assert server.requests == []
    assert not getattr(server, "loaded", None)


async def test_no_post_names_a_model_to_an_unknown_server(prober):
    """It may be a proxy that swaps in whichever model is named."""
    server = Generic()
    await prober(server).identify()
    assert {probe.body for probe in server.probes} == {b"", b"{}"}


async def test_a_route_that_hangs_up_on_an_empty_request_exists(prober):
    server = ChatOnly()
    server.route("POST", "/v1/chat/completions", lambda request: request.cut())
    assert (await prober(server).identify()).apis == {"chat"}


async def test_a_server_that_imitates_ollamas_page_is_not_ollama(prober):
    server = Generic()
    server.route("GET", "/api/version", lambda _: {"version": "0.7.0"})
    assert (await prober(server).identify()).engine == "generic"


async def test_a_routers_model_is_described_once_something_else_has_loaded_it(prober):
    server = LlamaCppRouter("smol", "other", template="T", context=99, adds_bos=True)
    probe = prober(server)
    known = await probe.identify()
    server.loaded.add("smol")
    known = await probe.check(known)
    assert (known.template.source, known.context_length, known.adds_bos) == ("T", 99, True)

    server.loaded.clear()
    await probe.read_metrics(known)
    assert (await probe.check(known)).template == known.template
    assert not server.loaded


async def test_a_sleeping_llama_cpp_is_not_woken(prober):
    server, props = LlamaCpp(adds_bos=True), {"is_sleeping": True}
    server.route("GET", "/props", lambda _: props)
    probe = prober(server)
    known = await probe.check(await probe.identify())
    await probe.read_metrics(known)
    assert {asked.path for asked in server.probes} == {"/v1/models", "/health", "/props"}
    props.clear()
    assert (await probe.check(known)).adds_bos


async def test_the_only_model_goes_on_answering_when_a_second_is_added(prober):
    server = Ollama("first")
    probe = prober(server)
    known = await probe.identify()
    [entry] = server.listing()
    server.listing = lambda: [entry | {"id": "second:latest"}, entry]
    assert await probe.check(known) is known


@pytest.mark.parametrize("adds_bos", [False, True])
async def test_llama_cpp_tells_its_template_its_context_and_its_bos(prober, adds_bos):
    known = await prober(LlamaCpp(template="T", context=99, adds_bos=adds_bos)).identify()
    assert (known.template.source, known.context_length, known.adds_bos) == ("T", 99, adds_bos)


async def test_an_adapter_may_be_the_configured_model(prober):
    known = await prober(Vllm(adapters=["sql", "law"], context=99), name="sql").identify()
    assert (known.model, known.adapters, known.context_length) == ("sql", set(), 99)


async def test_a_server_without_a_model_list_is_known_by_its_routes(prober):
    server = ChatOnly()
    server.route("GET", "/v1/models", server.not_found)
    assert (await prober(server).identify()).apis == {"chat"}


async def test_a_triton_without_metadata_needs_its_engine_set(prober):
    with pytest.raises(ReplicaError, match="`engine`"):
        await prober(Server(), api="triton").identify()
    assert (await prober(Server(), engine="triton-vllm").identify()).apis == {"triton"}


async def test_the_steps_of_an_ensemble_are_not_models(prober, network):
    server, names = TritonEnsemble("whole"), ["preprocessing", "whole"]
    server.index = lambda: [{"name": name, "state": "READY"} for name in names]
    server.config = lambda: {"ensemble_scheduling": {"step": [{"model_name": names[0]}]}}

    known = await prober(server).identify()
    assert (known.model, known.decoupled) == ("whole", False)
    assert await held_models(network, Endpoint(server.url), 30) == ["whole"]


@pytest.mark.parametrize(
    ("make", "settings", "advice"),
    [
        (Vllm, {"model": "other"}, "holds smol, but not other"),
        (TritonVllm, {"model": "other"}, "holds smol, but not other"),
        (lambda: Vllm(api_key="k"), {}, "`api_key`"),
        (lambda: Triton(inputs={"x": "FP32"}), {"api": "triton"}, "`api: kserve`"),
        (lambda: LlamaCppRouter("a"), {"model": "other"}, "holds a, but not other"),
        (lambda: Vllm(api_key="k"), {"api": "chat"}, "`api_key`"),
        (Server, {}, "Check the URL"),
    ],
)
async def test_a_mismatch_is_explained(prober, make, settings, advice):
    with pytest.raises(ReplicaError, match=advice):
        await prober(make(), **settings).identify()


@pytest.mark.parametrize(
    "listing", [{"data": [1]}, {"data": 5}, {"data": [{"id": "a", "meta": 1}]}]
)
async def test_an_odd_model_list_is_the_replicas_error(prober, listing):
    server = Generic()
    server.route("GET", "/v1/models", lambda _: Response(200, listing))
    with pytest.raises(ReplicaError, match="unknown way"):
        await prober(server).identify()


@pytest.mark.parametrize(
    ("make", "error"), [(LlamaCpp, ReplicaLoading), (TritonVllm, ReplicaError)]
)
async def test_a_check_notices_ill_health(prober, make, error):
    server = make()
    probe = prober(server)
    known = await probe.identify()
    server.healthy = False
    with pytest.raises(error):
        await probe.check(known)


async def test_an_unloaded_triton_model_is_not_replaced_by_the_one_that_is_left(prober):
    server = TritonTensorRT()
    known = await prober(server, "ensemble").identify()
    server.unloaded = {"ensemble"}
    # As after a restart of the gateway, which has then never seen the model.
    probe = prober(server, "ensemble")
    with pytest.raises(ReplicaError, match="not ready"):
        await probe.check(known)
    with pytest.raises(ReplicaError, match="ensemble is not loaded"):
        await probe.identify()
    server.unloaded = set()
    assert await probe.identify() == known


async def test_a_bls_model_is_ill_without_its_core(prober):
    server = TritonTensorRT()
    probe = prober(server, "tensorrt_llm_bls")
    known = await probe.identify()
    server.unloaded = {"tensorrt_llm"}
    with pytest.raises(ReplicaError, match="tensorrt_llm is not ready"):
        await probe.check(known)


async def test_a_triton_model_that_was_loaded_anew_is_described_anew(prober):
    server = TritonEnsemble()
    probe = prober(server)
    known = await probe.identify()
    assert await probe.check(known) is known
    server.decoupled = False
    assert not (await probe.check(known)).decoupled


@pytest.mark.parametrize(
    ("others", "models"),
    [
        (["preprocessing", "postprocessing", "ensemble"], ["ensemble"]),
        (
            ["tensorrt_llm_bls", "preprocessing", "postprocessing", "ensemble"],
            ["tensorrt_llm_bls", "ensemble"],
        ),
        ([], ["tensorrt_llm"]),  # The LLM API model has the core's name.
    ],
)
async def test_tritons_openai_frontend_lists_steps_that_are_not_models(
    prober, network, others, models
):
    server = TritonOpenAI("tensorrt_llm")
    [entry] = server.listing()
    server.listing = lambda: [entry, *(entry | {"id": name} for name in others)]

    assert (await prober(server).identify()).model == models[-1]
    assert await held_models(network, Endpoint(server.url), 30) == models


async def test_the_steps_of_a_bls_model_are_not_models(stage, network):
    server = stage.start(TritonTensorRT())
    server.unloaded = {"ensemble"}
    assert await held_models(network, Endpoint(server.url), 30) == ["tensorrt_llm_bls"]
