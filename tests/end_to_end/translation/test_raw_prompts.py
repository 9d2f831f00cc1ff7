"""`suffix`, and prompts of token ids, on every kind of raw route."""

import pytest

from tests.end_to_end.translation.models import options, served_by
from tests.support.answers import ask
from tests.support.replicas import (
    ChatOnly,
    LlamaCpp,
    Ollama,
    SGLang,
    TritonEnsemble,
    TritonLlmApi,
    TritonTensorRT,
    TritonVllm,
    Vllm,
)
from tests.support.tokenizer import BOS, SPECIAL_IDS, tokenizer_json

VOCABULARY = tokenizer_json(ordinary=["<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<file_sep>"])
CODER = {"vocabulary": VOCABULARY}
FILLED = "<fim_prefix>a = <fim_suffix>\nb = 2<fim_middle>"
RAW = {"vllm": Vllm, "sglang": SGLang, "llama": LlamaCpp, "triton": TritonVllm}
RAW |= {"ensemble": TritonEnsemble, "llmapi": TritonLlmApi}
MODELS = {name: served_by(make, tokenizer=CODER) for name, make in RAW.items()} | {
    "core": served_by(lambda: TritonTensorRT(VOCABULARY), tokenizer=CODER, model="ensemble"),
    "ollama": served_by(Ollama, tokenizer=CODER),
    "chat-only": served_by(ChatOnly, tokenizer=CODER),
    "no-coder": served_by(LlamaCpp),
    "adds-bos": served_by(lambda: TritonVllm(adds_bos=True), tokenizer={"adds_bos": True}),
    "no-tokenizer": served_by(TritonVllm, tokenizer=None),
}


def fill(gateway, model, stream=False, prompt="a = ", **given):
    return ask(gateway, "completions", model, stream, prompt, **{"suffix": "\nb = 2"} | given)


@pytest.mark.parametrize("model", RAW)
def test_a_suffix_becomes_a_prompt_whose_answer_ends_with_the_middle(
    gateway, replicas, model, stream
):
    replicas[model].script("1", "<file_sep>", "other.py")
    assert fill(gateway, model, stream).outcome == ("1", "stop")
    sent = replicas[model].last.json
    assert (sent.get("prompt") or sent["text_input"], "suffix" in sent) == (FILLED, False)


def test_the_middles_end_tokens_go_as_ids_where_they_can(gateway, replicas):
    for model in ("vllm", "triton"):
        fill(gateway, model)
        sent = options(replicas[model].last)
        assert (262 in sent["stop_token_ids"], sent.get("stop")) == (True, None)
    replicas["core"].script("1<file_sep>other.py")
    assert fill(gateway, "core").summary == ("1", "stop", (13, 2))


def test_each_prompt_of_a_list_is_filled_and_counted(gateway, replicas):
    answer = fill(gateway, "ensemble", prompt=["a = ", "c = "])
    assert (len(answer.texts), answer.usage[0]) == (2, 26)
    assert all(r.json["text_input"].endswith("<fim_middle>") for r in replicas["ensemble"].requests)


def test_an_empty_suffix_is_a_plain_completion(gateway, replicas):
    fill(gateway, "vllm", suffix="")
    sent = replicas["vllm"].last.json
    assert (sent["prompt"], "suffix" in sent) == ("a = ", False)


def test_a_route_with_a_template_of_its_own_gets_the_suffix_as_it_is(gateway, replicas):
    fill(gateway, "ollama")
    assert replicas["ollama"].last.json["suffix"] == "\nb = 2"


def test_a_suffix_that_cannot_be_honoured_is_refused(gateway):
    assert "fill-in-the-middle" in fill(gateway, "no-coder").error
    assert fill(gateway, "chat-only").param == "suffix"
    assert fill(gateway, "vllm", echo=True).param == "echo"


@pytest.mark.parametrize("model", ["triton", "ensemble", "llmapi", "adds-bos"])
def test_a_replica_that_takes_text_gets_the_same_tokens(gateway, replicas, model):
    start = [SPECIAL_IDS[BOS]] if model == "adds-bos" else []
    prompts = [[*start, *"猫".encode(), 258], [*start, 97]]
    assert len(ask(gateway, "completions", model, prompt=prompts).texts) == 2
    assert sorted(r.prompts[0] for r in replicas[model].requests) == sorted(prompts)


@pytest.mark.parametrize(
    ("model", "ids", "cause"),
    [
        ("triton", [97, 0xE7], "tokenised otherwise"),
        ("adds-bos", [97], "get a <s> before it"),
        ("no-tokenizer", [97], "`tokenizer`"),
        ("ollama", [97], "not token ids"),
    ],
)
def test_ids_that_text_cannot_stand_for_are_refused(gateway, replicas, model, ids, cause):
    refused = ask(gateway, "completions", model, prompt=ids)
    assert (refused.param, cause in refused.error, replicas[model].requests) == ("prompt", True, [])


def test_a_base_url_can_name_the_model_for_a_remote_tokenizer(gateway):
    base = "/models/adds-bos"
    info = gateway.http.get(f"{base}/tokenizer_info").json()
    assert info == {"bos_token": BOS, "eos_token": "<|im_end|>", "pad_token": None}
    assert gateway.http.get("/tokenizer_info?model=adds-bos").json() == info
    ids = gateway.http.post(f"{base}/tokenize", json={"prompt": "a"}).json()["tokens"]
    assert gateway.http.post(f"{base}/detokenize", json={"tokens": ids}).json()["prompt"] == "<s>a"
    answer = gateway.http.post(f"{base}/v1/completions", json={"prompt": ids}).json()
    assert (answer["model"], answer["usage"]["prompt_tokens"]) == ("adds-bos", 2)
    other = gateway.http.post(f"{base}/v1/completions", json={"model": "vllm", "prompt": ids})
    assert (other.status_code, gateway.http.get("/tokenizer_info").status_code) == (400, 400)
