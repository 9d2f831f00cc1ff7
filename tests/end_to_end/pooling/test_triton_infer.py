"""`api: kserve`: pooling tasks over a plain Triton model. A text has one token for each byte."""

import json
import math
from pathlib import Path

import pytest

from tests.support.replicas import Fail
from tests.support.replicas.pooling import TritonInfer, vector

TOKENS = {"input_ids": ("INT64", [-1, -1]), "attention_mask": ("INT32", [-1, -1])}
TEXT = {"text": ("BYTES", [-1, 1])}
HIDDEN = {"last_hidden_state": ("FP32", [-1, -1, 2]), "pooler_output": ("FP32", [-1, 2])}
RAW = {"normalize": False}
BOS = 256


def hidden(input_ids, **_):
    """For each token, padding too: its id and its position."""
    return [[[token, place] for place, token in enumerate(row)] for row in input_ids]


def embedding(text):
    return [vector(row[0]) for row in text]


def logits(text):
    return [[row[0].count("bad"), row[0].count("good")] for row in text]


def second_side(input_ids, attention_mask, token_type_ids):
    return [[sum(row) - 3] for row in token_type_ids]


def embedder(datatype="FP32", **settings):
    return TritonInfer(TEXT, {"embedding": (datatype, [-1, 4])}, embedding, **settings)


def make_replicas():
    one_logit = {"logits": ("FP32", [-1, 1])}
    fixed = dict.fromkeys(TOKENS, ("INT64", [2, 6]))
    return {
        "tokens": TritonInfer(TOKENS, HIDDEN, hidden),
        "fixed": TritonInfer(fixed, HIDDEN, hidden, max_batch_size=0),
        "maskless": TritonInfer({"input_ids": TOKENS["input_ids"]}, HIDDEN, hidden),
        "unbatched": TritonInfer(
            dict.fromkeys(TOKENS, ("INT64", [-1])),
            {"output__0": ("FP32", [-1, 2])},
            lambda input_ids, **_: hidden([input_ids])[0],
            max_batch_size=0,
        ),
        "text": embedder(),
        "json": embedder(binary=False),
        "small": embedder(max_batch_size=2),
        **{datatype: embedder(datatype) for datatype in ("FP16", "BF16", "FP64")},
        "single": TritonInfer(
            {"text": ("BYTES", [1])},
            {"out": ("FP32", [4])},
            lambda text: vector(text[0]),
            max_batch_size=0,
        ),
        "unpooled": TritonInfer(TEXT, HIDDEN, lambda text: hidden([[1, 2]] * len(text))),
        "twins": TritonInfer(TEXT, dict.fromkeys("ab", ("FP32", [-1, 4])), embedding),
        "classifier": TritonInfer(TEXT, {"logits": ("FP32", [-1, 2])}, logits),
        "scores": TritonInfer(TEXT, {"scores": ("FP32", [-1, 2])}, lambda text: [[0.25, 0.75]]),
        "cross": TritonInfer(
            TOKENS | {"token_type_ids": ("INT64", [-1, -1])}, one_logit, second_side
        ),
        "two-texts": TritonInfer(
            {"passage": TEXT["text"], "query": TEXT["text"]},
            one_logit,
            lambda query, passage: [
                [len(p[0]) - len(q[0])] for q, p in zip(query, passage, strict=True)
            ],
        ),
        "pair-text": TritonInfer(
            {"pair": ("BYTES", [-1, 2])},
            one_logit,
            lambda pair: [[len(d) - len(q)] for q, d in pair],
        ),
        "nan": TritonInfer(TEXT, one_logit, lambda text: [[math.nan]]),
        "nan-json": TritonInfer(TEXT, one_logit, lambda text: [[math.inf]], binary=False),
        "short": TritonInfer(TEXT, one_logit, lambda text: [[1.0]]),
    }


@pytest.fixture(scope="module")
def replicas(module_stage):
    return {name: module_stage.start(replica) for name, replica in make_replicas().items()}


@pytest.fixture(scope="module")
def gateway(module_stage, transport, replicas):
    def files(config=None, pooling=None):
        folder = Path(module_stage.tokenizer(template=None, adds_bos=True))
        (folder / "config.json").write_text(json.dumps(config or {}))
        (folder / "1_Pooling").mkdir()
        (folder / "1_Pooling/config.json").write_text(json.dumps(pooling or {}))
        return {"tokenizer": str(folder)}

    models = {name: {"backends": [r.url], "kserve": RAW} for name, r in replicas.items()}
    models["untokenized"] = dict(models["tokens"])
    plain = files({"max_position_embeddings": 8, "pad_token_id": 99})
    for name in ("tokens", "fixed", "maskless", "unbatched", "cross"):
        models[name] |= plain
    tokens, classifier = models["tokens"], models["classifier"]
    models |= {
        "unit": {"backends": tokens["backends"], "api": "kserve", **plain},
        "last": tokens | {"kserve": RAW | {"pooling": "last"}},
        "cls": tokens
        | files(pooling={"pooling_mode_cls_token": True, "pooling_mode_max_tokens": False}),
        "max": tokens | files(pooling={"pooling_mode_max_tokens": True}),
        "mixed": {"backends": [replicas["text"].url, replicas["small"].url], "kserve": RAW},
        "counted": models["text"] | plain,
        "chosen": models["twins"] | {"kserve": RAW | {"output": "b"}},
        "named": classifier | files({"id2label": {"1": "POS", "0": "NEG"}}),
        "labelled": classifier | files({"id2label": {"0": "x"}}) | {"labels": ["no", "yes"]},
        "mislabelled": classifier | {"labels": ["a", "b", "c"]},
        "multi": classifier | files({"problem_type": "multi_label_classification"}),
        "regression": classifier | files({"problem_type": "regression"}),
        "forced": classifier | {"kserve": {"activation": "sigmoid"}},
        "identity": models["cross"]
        | files({"sentence_transformers": {"activation_fn": "torch.nn.modules.linear.Identity"}}),
    }
    config = {"transport": transport, "cache": {"mode": "off"}, "models": models}
    return module_stage.gateway(config)


def post(gateway, path, model, **body):
    return gateway.http.post(path, json={"model": model, **body})


def answer(gateway, path, model, **body):
    response = post(gateway, path, model, **body)
    assert response.status_code == 200, response.text
    return response.json()


def embed(gateway, model, texts, **options):
    data = answer(gateway, "/v1/embeddings", model, input=texts, **options)["data"]
    return [item["embedding"] for item in data]


def mean(text):
    ids = [BOS, *text.encode()]
    return pytest.approx([sum(ids) / len(ids), (len(ids) - 1) / 2])


def sigmoid(logit):
    return pytest.approx(1 / (1 + math.exp(-logit)))


@pytest.mark.parametrize("model", ["tokens", "fixed", "maskless", "unbatched"])
def test_padding_stays_out_of_the_mean(gateway, model):
    texts = ["a", "hello", "", "xyz", "ab"]
    assert embed(gateway, model, texts) == list(map(mean, texts))


def test_tokens_are_padded_and_masked(gateway, replicas):
    usage = answer(gateway, "/v1/embeddings", "tokens", input=["a", "bc"])["usage"]
    assert usage == {"prompt_tokens": 5, "total_tokens": 5}
    assert replicas["tokens"].last.tensors == {
        "input_ids": [[BOS, 97, 99], [BOS, 98, 99]],
        "attention_mask": [[1, 1, 0], [1, 1, 1]],
    }


def test_batches_are_cut_to_the_models_size(gateway, replicas):
    texts = [f"text {number}" for number in range(9)]
    assert embed(gateway, "text", texts) == list(map(vector, texts))
    assert sorted(len(sent.tensors["text"]) for sent in replicas["text"].requests) == [1, 4, 4]


def test_batches_are_spread_over_the_replicas_and_retried_alone(gateway, replicas):
    replicas["text"].script(Fail("CUDA error", 500))
    texts = [f"text {number}" for number in range(12)]
    assert embed(gateway, "mixed", texts) == list(map(vector, texts))
    counts = [len(replicas[name].requests) for name in ("text", "small")]
    assert sum(counts) == 7 and min(counts) > 1


def test_other_poolings(gateway):
    assert embed(gateway, "cls", ["a", "bc"]) == [[BOS, 0], [BOS, 0]]
    assert embed(gateway, "last", ["a", "bd"]) == [[97, 1], [100, 2]]


def test_vectors_have_length_one_unless_asked_otherwise(gateway):
    x, y = (BOS + 97) / 2, 0.5
    length = math.hypot(x, y)
    [item] = gateway.openai.embeddings.create(model="unit", input="a").data
    assert item.embedding == pytest.approx([x / length, y / length])
    assert embed(gateway, "unit", "a", use_activation=False) == [[x, y]]
    assert embed(gateway, "unit", "a", dimensions=1) == [[1.0]]


@pytest.mark.parametrize("model", ["json", "FP16", "BF16", "FP64", "single", "chosen"])
def test_every_form_of_output_is_read(gateway, model):
    assert embed(gateway, model, ["a", "bb"]) == [vector("a"), vector("bb")]


def test_a_text_models_tokens_are_counted_only_with_a_tokenizer(gateway):
    for model, tokens in (("counted", 3), ("text", 0)):
        assert answer(gateway, "/embeddings", model, input="hi")["usage"]["prompt_tokens"] == tokens


def test_a_long_text_is_refused_or_cut_on_request(gateway):
    texts = ["a"] * 5 + ["0123456789"]
    error = post(gateway, "/v1/embeddings", "tokens", input=texts).json()["error"]
    assert (error["code"], error["param"]) == ("context_length_exceeded", "input[5]")
    assert embed(gateway, "tokens", texts, truncate_prompt_tokens=-1)[5] == mean("0123456")
    assert embed(gateway, "tokens", texts, truncate_prompt_tokens=3)[5] == mean("01")
    assert embed(gateway, "fixed", texts, truncate_prompt_tokens=-1)[5] == mean("01234")


def test_unknown_fields_are_named_as_dropped(gateway):
    response = post(gateway, "/v1/embeddings", "text", input="a", future_knob=1)
    assert (response.status_code, response.headers["x-gateway-dropped"]) == (200, "future_knob")


@pytest.mark.parametrize(
    ("model", "labels"),
    [
        ("classifier", ["LABEL_1", "LABEL_0"]),
        ("named", ["POS", "NEG"]),
        ("labelled", ["yes", "no"]),
    ],
)
def test_classify(gateway, model, labels):
    result = answer(gateway, "/classify", model, input=["good", "bad bad"])
    assert result.keys() == {"id", "object", "created", "model", "data", "usage"}
    assert result["data"] == [
        {"index": 0, "label": labels[0], "probs": [sigmoid(-1), sigmoid(1)], "num_classes": 2},
        {"index": 1, "label": labels[1], "probs": [sigmoid(2), sigmoid(-2)], "num_classes": 2},
    ]


@pytest.mark.parametrize(
    ("model", "options", "probs"),
    [
        ("multi", {}, [0.5, sigmoid(2)]),
        ("forced", {}, [0.5, sigmoid(2)]),
        ("regression", {}, [0, 2]),
        ("classifier", {"use_activation": False}, [0, 2]),
        ("scores", {}, [0.25, 0.75]),
    ],
)
def test_activations(gateway, model, options, probs):
    data = answer(gateway, "/classify", model, input="good good", **options)["data"]
    assert data[0]["probs"] == probs


def test_large_logits_do_not_overflow(gateway):
    for model, probs in (("classifier", [1, 0]), ("forced", [1, 0.5])):
        assert answer(gateway, "/classify", model, input="bad" * 999)["data"][0]["probs"] == probs


@pytest.mark.parametrize("model", ["cross", "two-texts", "pair-text"])
def test_a_cross_encoder_gets_each_pair(gateway, model):
    documents = ["aa", "aaaa", "a", "aaa", "aa"]
    data = answer(gateway, "/score", model, queries="who", documents=documents)["data"]
    assert [item["score"] for item in data] == [sigmoid(len(text) - 3) for text in documents]
    results = answer(gateway, "/rerank", model, query="who", documents=documents)["results"]
    assert [result["index"] for result in results] == [1, 3, 0, 4, 2]


def test_a_cross_encoder_that_asks_for_raw_logits_gets_them(gateway):
    result = answer(gateway, "/score", "identity", text_1="q", text_2="aaaaa")
    assert (result["data"][0]["score"], result["usage"]["prompt_tokens"]) == (2, 7)


def test_an_embedding_model_scores_by_cosine(gateway):
    queries, documents = ["a", "bb", "ccc", "a"], ["a", "~~~~", "!", "bb"]
    data = answer(gateway, "/score", "text", queries=queries, documents=documents)["data"]
    for item, *pair in zip(data, map(vector, queries), map(vector, documents), strict=True):
        dot = sum(x * y for x, y in zip(*pair, strict=True))
        assert item["score"] == pytest.approx(dot / math.hypot(*pair[0]) / math.hypot(*pair[1]))


@pytest.mark.parametrize(
    ("path", "model", "body", "cause"),
    [
        ("/embeddings", "tokens", {"input": [[15339, 1917]]}, "check_embedding_ctx_length=False"),
        ("/embeddings", "text", {"input": [15339, 1917]}, "check_embedding_ctx_length=False"),
        ("/embeddings", "untokenized", {"input": "a"}, "`tokenizer`"),
        ("/embeddings", "twins", {"input": "a"}, "`kserve.output`"),
        ("/embeddings", "max", {"input": "a"}, "`kserve.pooling`"),
        ("/embeddings", "unpooled", {"input": "a"}, "padding"),
        ("/embeddings", "classifier", {"input": "a"}, "holds logits"),
        ("/embeddings", "text", {"input": "a", "truncate_prompt_tokens": 1}, "drop_params"),
        ("/embeddings", "tokens", {"input": "a", "add_special_tokens": False}, "drop_params"),
        ("/embeddings", "tokens", {"input": "a", "truncate_prompt_tokens": 0}, "positive"),
        ("/classify", "tokens", {"input": "a"}, "holds vectors"),
        ("/classify", "mislabelled", {"input": "a"}, "2 classes, and has 3 labels"),
        ("/classify", "pair-text", {"input": "a"}, "one text input"),
        ("/score", "classifier", {"text_1": "a", "text_2": "b"}, "two text inputs"),
        ("/pooling", "text", {"input": "a"}, "only vLLM"),
        ("/v1/completions", "text", {"prompt": "a"}, "does not generate text"),
    ],
)
def test_what_cannot_be_done_right_is_refused(gateway, path, model, body, cause):
    response = post(gateway, path, model, **body)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("model", "texts", "cause"),
    [("nan", ["a"], "NaN"), ("nan-json", ["a"], "infinity"), ("short", ["a", "b"], "for 2 inputs")],
)
def test_a_faulty_output_is_an_error(gateway, model, texts, cause):
    response = post(gateway, "/classify", model, input=texts)
    assert response.status_code == 502
    assert cause in response.json()["error"]["message"]
