"""Embeddings, classes and scores over the real Triton binary's `infer`, with real models."""

import math

import openai
import pytest

from tests.real.installed import installed
from tests.real.triton import embed_directly

pytestmark = pytest.mark.real

# More than two batches, of very different lengths.
TEXTS = [
    "The cat sits on the mat.",
    "Hi",
    "A kitten rests on a rug.",
    "Interest rates rose again, and so did the price of nearly everything else. " * 5,
    "",
    "Grüße aus Köln 😀",
    "東京は日本の首都です",
    "line one\nline two\ttabbed",
    "[CLS] typed markers [SEP]",
]
# The example on the model card of cross-encoder/ms-marco-MiniLM-L6-v2, with its published scores.
QUESTION = "How many people live in Berlin?"
PUBLISHED = {
    "Berlin is well known for its museums.": -4.320078,
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square "
    "kilometers.": 8.607138,
}


@pytest.fixture(scope="module")
def gateway(module_stage, triton_server, minilm_tokenizer):
    triton = {"backends": [triton_server.url]}
    reranker = triton | {"model": "reranker", "tokenizer": str(installed("models/reranker"))}
    models = {
        "minilm_tokens": triton | {"tokenizer": minilm_tokenizer},
        "minilm_text": triton | {"api": "kserve"},
        "minilm_half": triton,
        "classifier": triton | {"labels": ["negative", "positive"]},
        "reranker": reranker,
        "squashed": reranker | {"kserve": {"activation": "sigmoid"}},
    }
    return module_stage.gateway({"cache": {"mode": "off"}, "models": models})


@pytest.fixture(scope="module")
def direct():
    return embed_directly(TEXTS)


def post(gateway, path, **body):
    response = gateway.http.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


@pytest.mark.parametrize("encoding", [openai.omit, "float"], ids=["base64", "float"])
@pytest.mark.parametrize(
    ("model", "tolerance"), [("minilm_tokens", 1e-6), ("minilm_text", 1e-6), ("minilm_half", 2e-4)]
)
def test_vectors_match_the_model_run_directly(gateway, direct, model, tolerance, encoding):
    answer = gateway.openai.embeddings.create(model=model, input=TEXTS, encoding_format=encoding)
    for item, expected in zip(answer.data, direct, strict=True):
        assert item.embedding == pytest.approx(expected, abs=tolerance)


def test_the_context_length_is_that_of_the_models_files(gateway):
    def embed(words, **options):
        request = {"model": "minilm_tokens", "input": "word " * words, "extra_body": options}
        return gateway.openai.embeddings.create(**request)

    longest = embed(510)
    assert longest.usage.prompt_tokens == 512
    with pytest.raises(openai.BadRequestError, match="512 tokens, and 'input' makes 513"):
        embed(511)
    assert embed(900, truncate_prompt_tokens=-1).data == longest.data


def test_an_embedding_model_ranks_by_cosine(gateway, direct):
    answer = post(gateway, "/rerank", model="minilm_tokens", query=TEXTS[0], documents=TEXTS[1:])
    best = answer["results"][0]
    assert best["document"]["text"] == "A kitten rests on a rug."
    cosine = sum(x * y for x, y in zip(direct[0], direct[2], strict=True))
    assert best["relevance_score"] == pytest.approx(cosine, abs=1e-5)


def test_a_cross_encoder_gives_its_published_scores(gateway):
    documents = list(PUBLISHED) * 3
    answer = post(gateway, "/score", model="reranker", queries=QUESTION, documents=documents)
    scores = [item["score"] for item in answer["data"]]
    assert scores == pytest.approx([PUBLISHED[text] for text in documents], abs=1e-4)

    answer = post(gateway, "/rerank", model="squashed", query=QUESTION, documents=list(PUBLISHED))
    assert [(result["index"], result["relevance_score"]) for result in answer["results"]] == [
        (index, pytest.approx(1 / (1 + math.exp(-scores[index])), abs=1e-5)) for index in (1, 0)
    ]


def test_a_classifier_gives_labels_and_probabilities(gateway):
    answer = post(gateway, "/classify", model="classifier", input=["good", "bad, bad"] * 3)
    assert [item["label"] for item in answer["data"]] == ["positive", "negative"] * 3
    likelier = math.e / (1 + math.e)
    assert answer["data"][0]["probs"] == pytest.approx([1 - likelier, likelier])
