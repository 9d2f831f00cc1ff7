"""Pooling tasks on replicas that have routes for them."""

import base64
import struct

import openai
import pytest

from tests.support.replicas import Fail, LlamaCpp, Response, TritonVllm, Vllm
from tests.support.replicas.pooling import (
    LlamaCppPooler,
    OllamaPooler,
    SGLangPooler,
    VllmPooler,
    relevance,
    vector,
)

DOCUMENTS = ["a dog", "the red fox", "red"]
HI = [{"role": "user", "content": "hi"}]


@pytest.fixture(scope="module")
def replicas(module_stage):
    servers = {
        "vllm": VllmPooler(adapters=["legal"]),
        "sglang": SGLangPooler(),
        "llama": LlamaCppPooler(),
        "ollama": OllamaPooler(),
        "generator": Vllm(),
        "llama-generator": LlamaCpp(),
        "triton": TritonVllm(),
    }
    disabled = "This server does not support embeddings. Start it with `--embeddings`"
    llama = servers["llama-generator"]
    llama.route("POST", "/v1/embeddings", lambda _: llama.refusal(501, disabled))
    return {name: module_stage.start(server) for name, server in servers.items()}


@pytest.fixture(scope="module")
def gateway(module_stage, transport, replicas):
    models = {name: {"backends": [replica.url]} for name, replica in replicas.items()}
    models["tuned"] = models["llama"] | {
        "defaults": {"dimensions": 2, "temperature": 0.5},
        "drop_params": ["truncate_prompt_tokens"],
    }
    models["labelled"] = models["sglang"] | {"labels": ["bad", "good"]}
    models["broken"] = {"backends": [replicas["llama"].url]}
    config = {"transport": transport, "cache": {"mode": "off"}, "limits": {"inputs": 600}}
    return module_stage.gateway(config | {"models": models})


def post(gateway, path, model="vllm", **body):
    return gateway.http.post(path, json={"model": model, **body})


def refusal(response):
    assert response.status_code == 400, response.text
    return response.json()["error"]


@pytest.mark.parametrize("model", ["vllm", "sglang", "llama", "ollama"])
@pytest.mark.parametrize("encoding", [openai.omit, "float"])
def test_the_sdk_gets_each_texts_vector(gateway, model, encoding):
    texts = ["one", "twö", "three"]
    answer = gateway.openai.embeddings.create(model=model, input=texts, encoding_format=encoding)
    assert [(item.index, item.embedding) for item in answer.data] == [
        (index, vector(text)) for index, text in enumerate(texts)
    ]
    assert (answer.model, answer.usage.prompt_tokens, answer.usage.total_tokens) == (model, 12, 12)


@pytest.mark.parametrize(
    ("options", "layout"),
    [({}, "<4f"), ({"endianness": "big"}, ">4f"), ({"embed_dtype": "float16"}, "<4e")],
)
@pytest.mark.parametrize("model", ["vllm", "sglang"])
def test_base64_is_written_as_asked_whatever_the_replica_does(gateway, model, options, layout):
    answer = post(gateway, "/embeddings", model, input="hi", encoding_format="base64", **options)
    raw = base64.b64decode(answer.json()["data"][0]["embedding"])
    assert list(struct.unpack(layout, raw)) == vector("hi")


def test_floats_and_unknown_fields_of_an_item_come_through_unchanged(gateway, replicas):
    item = {"index": 0, "object": "embedding", "embedding": [0.1, 1 / 3], "sparse": {"7": 0.5}}
    replicas["vllm"].script(Response(200, {"data": [item]}))
    assert post(gateway, "/v1/embeddings", input="hi").json()["data"] == [item]


@pytest.mark.parametrize(
    "body",
    [
        {"input": "hi", "truncate_prompt_tokens": 5, "future_knob": {"b": 1, "a": 2}},
        {"input": [1, 2]},
        {"input": [[1, 2], [3]]},
        {"messages": HI, "add_generation_prompt": True},
        {"messages": [HI, HI]},
    ],
)
def test_only_the_models_name_changes_on_the_way(gateway, replicas, body):
    assert post(gateway, "/v1/embeddings", **body).status_code == 200
    assert replicas["vllm"].last.json == {"model": "smol", **body}


def test_an_adapter_is_asked_for_by_its_name(gateway, replicas):
    assert post(gateway, "/v1/embeddings", "legal", input="hi").json()["model"] == "legal"
    assert replicas["vllm"].last.json["model"] == "legal"


def test_a_large_request_goes_in_batches_and_keeps_its_order(gateway, replicas):
    texts = [f"text {number}" for number in range(600)]
    answer = post(gateway, "/v1/embeddings", input=texts).json()
    assert [item["embedding"] for item in answer["data"]] == list(map(vector, texts))
    assert sorted(len(sent.json["input"]) for sent in replicas["vllm"].requests) == [88, 256, 256]
    assert answer["usage"]["prompt_tokens"] == sum(map(len, texts))


@pytest.mark.parametrize("model", ["vllm", "llama"])
def test_dimensions_hold_also_where_the_replica_ignores_them(gateway, model):
    answer = gateway.openai.embeddings.create(model=model, input="hi", dimensions=2)
    assert answer.data[0].embedding == vector("hi")[:2]
    error = refusal(post(gateway, "/v1/embeddings", model, input="hi", dimensions=5))
    assert error["param"] == "dimensions"


def test_a_shortened_unit_vector_is_a_unit_vector(gateway, replicas):
    replicas["llama"].script(Response(200, {"data": [{"embedding": [0.36, 0.48, 0.8]}]}))
    answer = post(gateway, "/v1/embeddings", "llama", input="hi", dimensions=2).json()
    assert answer["data"][0]["embedding"] == pytest.approx([0.6, 0.8])


def test_token_ids_are_never_embedded_as_text(gateway, replicas):
    error = refusal(post(gateway, "/v1/embeddings", "ollama", input=[[15339, 1917]]))
    assert "check_embedding_ctx_length=False" in error["message"]
    assert replicas["ollama"].requests == []
    replicas["vllm"].script(Fail("Token id 99999 is out of vocabulary", 400))
    message = refusal(post(gateway, "/v1/embeddings", input=[[99999]]))["message"]
    assert "out of vocabulary" in message and "check_embedding_ctx_length=False" in message


def test_an_option_that_would_be_ignored_is_refused_unless_it_is_dropped(gateway, replicas):
    body = {"input": "hi", "truncate_prompt_tokens": 1, "add_special_tokens": True}
    error = refusal(post(gateway, "/v1/embeddings", "llama", **body))
    assert error["param"] == "truncate_prompt_tokens"
    answer = post(gateway, "/v1/embeddings", "tuned", **body)
    assert answer.headers["x-gateway-dropped"] == "truncate_prompt_tokens"
    sent = {"model": "smol", "input": "hi", "add_special_tokens": True, "dimensions": 2}
    assert replicas["llama"].last.json == sent


@pytest.mark.parametrize(
    ("model", "labels"),
    [("vllm", ["yes", "no"]), ("sglang", ["yes", "no"]), ("labelled", ["good", "bad"])],
)
def test_classify(gateway, model, labels):
    answer = post(gateway, "/classify", model, input=["good", "poor"]).json()
    assert answer["id"].startswith("classify-")
    assert (answer["object"], answer["model"], type(answer["created"])) == ("list", model, int)
    assert answer["data"] == [
        {"index": 0, "label": labels[0], "probs": [0.25, 0.75], "num_classes": 2},
        {"index": 1, "label": labels[1], "probs": [0.75, 0.25], "num_classes": 2},
    ]
    assert answer["usage"] == {"prompt_tokens": 8, "total_tokens": 8, "completion_tokens": 0}


def test_sglang_classifies_token_ids_one_list_at_a_time(gateway, replicas):
    answer = post(gateway, "/classify", "sglang", input=[[1, 2], [3]]).json()
    assert [sent.json["input"] for sent in replicas["sglang"].requests] == [[1, 2], [3]]
    assert (len(answer["data"]), answer["usage"]["prompt_tokens"]) == (2, 3)


@pytest.mark.parametrize("model", ["vllm", "sglang", "llama"])
@pytest.mark.parametrize("names", [("queries", "documents"), ("text_1", "text_2")])
@pytest.mark.parametrize("queries", ["red fox", ["dog", "fox", "fox"]])
def test_scores_are_in_the_order_of_the_pairs(gateway, model, names, queries):
    answer = post(gateway, "/score", model, **{names[0]: queries, names[1]: DOCUMENTS}).json()
    pairs = list(
        zip([queries] * 3 if isinstance(queries, str) else queries, DOCUMENTS, strict=True)
    )
    assert answer["data"] == [
        {"index": index, "object": "score", "score": relevance(*pair)}
        for index, pair in enumerate(pairs)
    ]
    assert answer["usage"]["prompt_tokens"] == sum(len(q) + len(d) for q, d in pairs)


@pytest.mark.parametrize("model", ["vllm", "sglang", "llama"])
@pytest.mark.parametrize("path", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_rerank_gives_the_best_documents_first(gateway, model, path):
    answer = post(gateway, path, model, query="red fox", documents=DOCUMENTS, top_n=2).json()
    assert answer["results"] == [
        {
            "index": index,
            "document": {"text": DOCUMENTS[index], "multi_modal": None},
            "relevance_score": relevance("red fox", DOCUMENTS[index]),
        }
        for index in (1, 2)
    ]
    assert answer["usage"] == {"prompt_tokens": 40, "total_tokens": 40}


def test_rerank_takes_coheres_documents(gateway):
    body = {"query": "red", "documents": [{"text": "red"}], "return_documents": False}
    results = post(gateway, "/rerank", "llama", **body).json()["results"]
    assert results == [{"index": 0, "relevance_score": relevance("red", "red")}]


def test_pooling_is_relayed(gateway, replicas):
    answer = post(gateway, "/pooling", input=["a"], task="token_embed").json()
    assert answer["data"] == [{"index": 0, "object": "pooling", "data": [vector("a")] * 2}]
    assert replicas["vllm"].last.json["task"] == "token_embed"


@pytest.mark.parametrize(
    ("path", "model", "body", "cause"),
    [
        ("/v1/embeddings", "generator", {"input": "hi"}, "do not serve /v1/embeddings"),
        ("/v1/embeddings", "llama-generator", {"input": "hi"}, "--embeddings"),
        ("/v1/embeddings", "triton", {"input": "hi"}, "api: kserve"),
        ("/v1/embeddings", "llama", {"messages": HI}, "not messages"),
        ("/classify", "llama", {"input": "hi"}, "does not serve classification"),
        ("/pooling", "sglang", {"input": "hi"}, "does not serve /pooling"),
    ],
)
def test_work_that_a_model_cannot_do_is_refused_and_harms_no_replica(
    gateway, path, model, body, cause
):
    for _ in range(8):
        assert cause in refusal(post(gateway, path, model, **body))["message"]
    [replica] = gateway.http.get("/admin/status").json()["models"][model]["replicas"]
    assert (replica["healthy"], replica["failures"]) == (True, 0)


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/v1/embeddings", {}, "input"),
        ("/v1/embeddings", {"input": []}, "input"),
        ("/v1/embeddings", {"input": 7}, "input"),
        ("/v1/embeddings", {"input": ["a", None]}, "input[1]"),
        ("/v1/embeddings", {"input": ["a", [1]]}, "input[1]"),
        ("/v1/embeddings", {"input": [[1], []]}, "input[1]"),
        ("/v1/embeddings", {"input": [1, -1]}, "input[0]"),
        ("/v1/embeddings", {"input": [True]}, "input[0]"),
        ("/v1/embeddings", {"input": ["a"] * 601}, "input"),
        ("/v1/embeddings", {"input": "a", "messages": HI}, "messages"),
        ("/v1/embeddings", {"messages": "hi"}, "messages"),
        ("/v1/embeddings", {"messages": HI, "chat_template": "x"}, "chat_template"),
        ("/v1/embeddings", {"input": "a", "dimensions": 0}, "dimensions"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "bytes"}, "encoding_format"),
        ("/v1/embeddings", {"input": "a", "model": None}, "model"),
        ("/score", {"text_1": "a"}, "text_2"),
        ("/score", {"queries": ["a", "b"], "documents": DOCUMENTS}, "queries"),
        ("/rerank", {"query": ["a", "b"], "documents": ["a", "b"]}, "query"),
        ("/rerank", {"query": "a", "documents": [1]}, "documents"),
        ("/rerank", {"query": "a", "documents": ["a"], "top_n": -1}, "top_n"),
        ("/rerank", {"query": "a" * 2**17, "documents": ["a"] * 600}, "query"),
    ],
)
def test_a_bad_request_names_its_field(gateway, replicas, path, body, param):
    assert refusal(post(gateway, path, **body))["param"] == param
    assert replicas["vllm"].requests == []


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (b'{"data": [{"embedding": [1]}]}', "1 results for 2 inputs"),
        (b'{"data": [{"embedding": [1]}, {"embedding": [NaN]}]}', "NaN"),
        (b'{"data": [{"embedding": [1]}, {"embedding": [null]}]}', "NaN"),
        (b'{"data": [{"embedding": [1]}, {"embedding": "AADAfw=="}]}', "NaN"),
        (b'{"data": [{"embedding": [1]}, {"embedding": []}]}', "empty"),
        (b'{"data": [{"embedding": [1]}, {"embedding": [1, 2]}]}', "differ in size"),
        (b'{"data": [{"embedding": [1]}, {"embedding": [1], "index": 0}]}', "unexpected shape"),
        (b'{"error": {"message": "out of memory"}}', "out of memory"),
        (b"<html>Hello</html>", "invalid JSON"),
    ],
)
def test_a_faulty_answer_is_an_error(gateway, replicas, answer, cause):
    replicas["llama"].script(Response(200, answer))
    response = post(gateway, "/v1/embeddings", "broken", input=["a", "b"])
    assert response.status_code == 502
    assert cause in response.json()["error"]["message"]
