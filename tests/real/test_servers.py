"""The servers themselves, without the gateway: do they behave as the other tests assume?"""

import json
import math

import httpx
import pytest

from tests.real.triton import DEFAULT_TEXT, embed_directly

pytestmark = pytest.mark.real

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}


def post(url, body):
    return httpx.post(url, json=body, timeout=120)


def generate(triton, model, **body):
    return post(f"{triton.url}/v2/models/{model}/generate", {"text_input": "Say: ", **body})


def stream(triton, model, **body):
    url = f"{triton.url}/v2/models/{model}/generate_stream"
    lines = post(url, {"text_input": "Say: ", **body}).text.splitlines()
    return [json.loads(line.removeprefix("data: ")) for line in lines if line]


def infer(triton, model, texts):
    tensor = {"name": "text", "datatype": "BYTES", "shape": [len(texts), 1], "data": texts}
    return post(f"{triton.url}/v2/models/{model}/infer", {"inputs": [tensor]})


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("vllm", {}),
        ("ensemble", {"max_tokens": 9}),
        ("ensemble_unary", {"max_tokens": 9}),
        ("llmapi", {}),
        ("llmapi_unary", {}),
    ],
)
def test_triton_models_echo_the_prompt_by_default(triton, model, options):
    assert generate(triton, model, **options).json()["text_output"] == "Say: " + DEFAULT_TEXT


@pytest.mark.parametrize(
    ("model", "options", "texts"),
    [
        ("vllm", {"stream": True}, ["a", "b"]),
        ("ensemble", {"stream": True, "max_tokens": 9}, ["a", "b"]),
        ("trtllm_bls", {"stream": True, "max_tokens": 9}, ["a", "ab"]),
        (
            "llmapi",
            {"streaming": True, "sampling_param_exclude_input_from_output": True},
            ["a", "ab"],
        ),
    ],
)
def test_triton_streams_are_deltas_or_cumulative(triton, model, options, texts):
    triton.say("a", "b")
    assert [event["text_output"] for event in stream(triton, model, **options)] == texts


def test_vllm_dialect_stops_at_16_tokens_and_says_none_until_then(triton):
    triton.say(*"x" * 20)
    events = stream(triton, "vllm", stream=True, return_finish_reason=True)
    assert [event["finish_reason"] for event in events] == ["None"] * 15 + ["length"]


def test_vllm_dialect_fails_on_an_unknown_option(triton):
    response = generate(triton, "vllm", sampling_parameters='{"user": "me"}')
    assert response.status_code == 400
    assert "lora_name" in response.json()["error"]


def test_trtllm_dialect_keeps_the_stop_word(triton):
    triton.say("a", "END", "b")
    options = {"max_tokens": 9, "stop_words": ["END"], "exclude_input_in_output": True}
    assert generate(triton, "ensemble", **options).json()["text_output"] == "aEND"


def test_triton_takes_a_misspelt_input_as_a_parameter(triton):
    assert generate(triton, "trtllm", max_tokens=9, temprature=1).status_code == 200
    (request,) = triton.requests
    assert request["inputs"] == {"text_input": "Say: ", "max_tokens": 9}
    assert request["parameters"] == {"temprature": 1}


def test_triton_ends_a_stream_with_the_models_error(triton):
    triton.say("a", "b", fail_after=1)
    first, last = stream(triton, "vllm", stream=True)
    assert (first["text_output"], last) == ("a", {"error": "scripted failure"})


def test_minilm_in_triton_is_the_model_run_directly(triton):
    texts = ["A cat sits on the mat.", "A kitten rests on a rug.", "Interest rates rose."]
    cat, kitten, rates = embed_directly(texts)
    vector = infer(triton, "minilm_text", texts[:1]).json()["outputs"][0]["data"]
    assert [value / math.hypot(*vector) for value in vector] == pytest.approx(cat, abs=1e-5)
    assert math.dist(cat, kitten) < math.dist(cat, rates)


def test_triton_refuses_a_batch_above_the_models_size(triton):
    logits = infer(triton, "classifier", ["good", "bad bad"]).json()["outputs"][0]["data"]
    assert logits == [0, 1, 2, 0]
    assert infer(triton, "classifier", ["good"] * 5).status_code == 400


def test_llama_cpp_runs_a_model_that_makes_sense(llama):
    body = {"prompt": "The capital of France is", "temperature": 0, "max_tokens": 2}
    assert "Paris" in post(f"{llama.url}/v1/completions", body).json()["choices"][0]["text"]


def test_only_the_bos_model_doubles_the_start_of_a_rendered_prompt(llama, llama_with_bos):
    def prompt_tokens(server, route, body):
        return post(f"{server.url}/v1/{route}", body).json()["usage"]["prompt_tokens"]

    prompt = post(f"{llama.url}/apply-template", CHAT).json()["prompt"]
    rendered = {"prompt": prompt, "max_tokens": 1}
    count = prompt_tokens(llama, "chat/completions", CHAT)
    assert prompt_tokens(llama, "completions", rendered) == count
    assert prompt_tokens(llama_with_bos, "chat/completions", CHAT) == count
    assert prompt_tokens(llama_with_bos, "completions", rendered) == count + 1


def test_llama_cpp_embeds_only_in_embedding_mode(llama, llama_embeddings):
    answer = post(f"{llama_embeddings.url}/v1/embeddings", {"input": "Hi"}).json()
    assert len(answer["data"][0]["embedding"]) == 576
    assert post(f"{llama.url}/v1/embeddings", {"input": "Hi"}).status_code == 501
