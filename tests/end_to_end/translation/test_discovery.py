"""`api: auto`, model names, LoRA adapters, and the routes that describe the models."""

import pytest

from tests.end_to_end.translation.models import EVERY, served_by
from tests.support.answers import ask
from tests.support.process import wait_for
from tests.support.replicas import Fail, LlamaCpp, Response, TritonVllm, Vllm


def hiding_its_lack():
    """Only a real chat request shows that it has no template."""
    replica = Vllm(has_template=False)
    replica.route("POST", "/tokenize", lambda _: Response(404))
    return replica


MODELS = EVERY | {
    "lora": served_by(
        lambda: [Vllm(adapters=["sql", "law"]), Vllm(adapters=["sql"]), Vllm(), TritonVllm()],
        health={"interval": 0.1},
    ),
    "hiding": served_by(hiding_its_lack),
    "org/name": served_by(lambda: TritonVllm("name")),
}


@pytest.mark.parametrize(
    ("model", "chat", "completions"),
    [
        ("vllm", "/v1/chat/completions", "/v1/completions"),
        ("vllm-base", "/v1/completions", "/v1/completions"),
        ("chat-only", "/v1/chat/completions", "/v1/chat/completions"),
        ("completions-only", "/v1/completions", "/v1/completions"),
        ("ensemble", "/v2/models/ensemble/generate_stream", "/v2/models/ensemble/generate_stream"),
    ],
)
def test_each_request_takes_the_nearest_route_and_probes_generate_nothing(
    gateway, replicas, model, chat, completions
):
    ask(gateway, "chat", model)
    ask(gateway, "completions", model)
    assert [request.path for request in replicas[model].requests] == [chat, completions]


def test_a_chat_route_that_turns_out_to_lack_a_template_is_tried_once(gateway, replicas):
    assert [ask(gateway, "chat", "hiding").text for _ in range(2)] == ["Hello world"] * 2
    paths = [request.path for request in replicas["hiding"].requests]
    assert paths == ["/v1/chat/completions", "/v1/completions", "/v1/completions"]


def test_a_replicas_broken_template_leaves_completions_working(stage):
    replica = LlamaCpp(template="{% if %}")
    stage.start(replica).stop()
    model = {"backends": [replica.url], "api": "completions"}
    gateway = stage.gateway({"models": {"m": model}})
    replica.start()
    wait_for(lambda: gateway.http.get("/admin/status").json()["models"]["m"]["error"])

    assert ask(gateway, "completions", "m").text == "Hello world"
    refused = ask(gateway, "chat", "m")
    assert (refused.status, "chat_template" in refused.error) == (400, True)


def test_an_error_that_quotes_the_request_does_not_close_the_chat_route(gateway, replicas):
    replicas["vllm"].script(Fail("Unknown role: no chat template", 400))
    assert ask(gateway, "chat", "vllm", messages=[{"role": "no chat template"}]).status == 400
    assert ask(gateway, "chat", "vllm").text == "Hello world"
    assert {request.path for request in replicas["vllm"].requests} == {"/v1/chat/completions"}


def test_models_and_their_adapters_are_listed(gateway):
    assert {model.id for model in gateway.openai.models.list()} == {*MODELS, "sql", "law"}
    assert gateway.openai.models.retrieve("org/name").id == "org/name"


@pytest.mark.parametrize(("adapter", "shares"), [("sql", [2, 2, 0, 0]), ("law", [4, 0, 0, 0])])
def test_an_adapter_goes_only_to_the_replicas_that_hold_it(gateway, pools, front, adapter, shares):
    assert {ask(gateway, front, adapter).text for _ in range(4)} == {"Hello world"}
    assert [len(replica.requests) for replica in pools["lora"]] == shares
    assert pools["lora"][0].last.json["model"] == adapter


def test_an_adapter_that_is_loaded_later_comes_and_goes(gateway, pools):
    late = pools["lora"][2]
    late.adapters.append("new")
    wait_for(lambda: ask(gateway, "chat", "new").status == 200)
    assert late.last.json["model"] == "new"
    late.adapters.clear()
    wait_for(lambda: "new" not in {model.id for model in gateway.openai.models.list()})
    assert ask(gateway, "chat", "new").code == "model_not_found"


def test_tritons_lora_name_finds_an_adapter_on_either_kind_of_server(gateway, pools):
    vllm, *_, triton = pools["lora"]
    ask(gateway, "triton", "lora", parameters={"lora_name": "law"})
    ask(gateway, "triton", "lora", parameters={"lora_name": "unlisted"})
    refused = ask(gateway, "triton", "vllm", parameters={"lora_name": "unlisted"})

    assert (vllm.last.json["model"], "lora_name" in vllm.last.json) == ("law", False)
    assert triton.last.options["lora_name"] == "unlisted"
    assert (refused.status, "unlisted" in refused.error) == (400, True)


def test_an_unknown_model_is_a_404_that_names_it(gateway, front, stream):
    answer = ask(gateway, front, "nope", stream)
    assert (answer.status, "nope" in answer.error) == (404, True)


@pytest.mark.parametrize(
    "path", ["/v1/chat/completions", "/v1/completions", "/v2/models/vllm/generate"]
)
@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"{}", b'{"model": "vllm"}', b"\xff"])
def test_a_body_that_is_no_request_is_a_400(gateway, path, body):
    response = gateway.http.post(path, content=body)
    assert (response.status_code, "error" in response.json()) == (400, True)


def test_a_wrong_type_is_a_400_that_names_the_field(gateway, front, stream):
    answer = ask(gateway, front, "vllm", stream, temperature="warm")
    assert (answer.status, "'temperature'" in answer.error) == (400, True)


@pytest.mark.parametrize(
    "path", ["/health", "/ready", "/v2/health/live", "/v2/health/ready", "/v2/models/vllm/ready"]
)
def test_the_health_routes_answer(gateway, path):
    assert gateway.http.get(path).status_code == 200


def test_a_gateway_can_be_the_triton_behind_another(gateway, replicas, stage):
    model = {"backends": [gateway.url], "api": "triton", "tokenizer": stage.tokenizer()}
    outer = stage.gateway({"models": {"vllm": model}})
    answer = ask(outer, "chat", "vllm", stream=True, max_tokens=2)
    assert (answer.outcome, answer.usage[1]) == (("Hello", "length"), 2)
