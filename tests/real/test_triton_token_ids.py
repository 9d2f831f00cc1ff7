"""A stock TensorRT-LLM repository in the real Triton binary, whose core repeats its prompt."""

import pytest

from tests.real.triton import run_triton
from tests.real.triton_repository import TENSORRT_MODELS
from tests.support.answers import ask

pytestmark = pytest.mark.real

TEXT = "The café 🦊 你好 fox"
streamed_and_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def gateway(module_stage, tmp_path_factory, smol_tokenizer):
    server = module_stage.start(run_triton(tmp_path_factory.mktemp("triton"), TENSORRT_MODELS))
    ids = {"backends": [server.url], "tokenizer": smol_tokenizer}
    models = {
        "ids": ids,
        "core": ids | {"model": "tensorrt_llm"},
        "text": ids | {"triton": {"token_ids": False}},
    }
    return module_stage.gateway({"models": models})


@streamed_and_not
@pytest.mark.parametrize("model", ["ids", "core", "text"])
def test_characters_that_span_tokens_arrive_whole(gateway, model, stream):
    assert ask(gateway, "completions", model, stream, TEXT).outcome == (TEXT, "stop")


def test_the_probe_finds_that_the_steps_can_be_bypassed(gateway):
    for model, called in (("ids", "tensorrt_llm"), ("text", "stock")):
        explained = gateway.http.post("/admin/explain", json={"model": model, "prompt": TEXT})
        [request] = explained.json()["requests"]
        assert request["url"].endswith(f"/v2/models/{called}/generate_stream")


@streamed_and_not
def test_one_id_and_lists_of_words_get_their_shapes(gateway, stream):
    def summary(prompt, **options):
        return ask(gateway, "completions", "ids", stream, prompt, **options).summary

    assert summary("The", max_tokens=1) == ("The", "length", (1, 1))
    assert summary("The quick fox", bad_words=["quick"]) == ("The fox", "stop", (3, 2))
