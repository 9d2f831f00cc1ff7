"""lm-evaluation-harness, in its own environment, with the gateway as its server and tokenizer."""

import pytest

from tests.clients.environments import run_client
from tests.support.answers import ask_directly
from tests.support.replicas import Vllm

# The first run installs the client.
pytestmark = [pytest.mark.real, pytest.mark.timeout(900)]

PROMPTS = ["The capital of France is", "One, two, three,"]


def score_prompt(request):
    """As vLLM with `echo`. Every token has the log-probability -0.5, and the first has none."""
    [ids] = request.json["prompt"]
    scores = [None, *[-0.5] * len(ids)]
    tops = [score and {"x": score} for score in scores]
    logprobs = {"tokens": ["x"] * len(scores), "token_logprobs": scores, "top_logprobs": tops}
    choice = {"index": 0, "text": "x" * len(scores), "finish_reason": "length"}
    usage = {"prompt_tokens": len(ids), "completion_tokens": 1}
    return {"choices": [choice | {"logprobs": logprobs}], "usage": usage}


def test_local_completions(stage, llama, triton, smol_tokenizer, tmp_path):
    vllm = stage.start(Vllm())
    models = {
        "llama": {"backends": [llama.url]},
        "triton": {"backends": [triton.url], "model": "vllm", "tokenizer": smol_tokenizer},
        "vllm": {"backends": [vllm.url], "tokenizer": stage.tokenizer()},
    }
    gateway = stage.gateway({"models": models})
    vllm.route("POST", "/v1/completions", score_prompt)
    for _ in PROMPTS:
        triton.say(" yes", ".", " no")

    seen = run_client("lm_eval", tmp_path, gateway.url)

    greedy = {"temperature": 0, "max_tokens": 8, "stop": [",", "."]}
    own = [ask_directly(llama.url, "completions", "smol", prompt=p, **greedy)[0] for p in PROMPTS]
    assert seen["generated"] == [[text] for text in own]
    assert seen["on_triton"] == [[" yes"]] * 2
    assert {request["inputs"]["text_input"] for request in triton.requests} == set(PROMPTS)
    # The test tokenizer has a token for each byte.
    assert seen["likelihoods"] == [[[-3, True], [-4.5, True]], [[-2.5, True], [-4.5, True]]]
    assert seen["refused"]["param"] == "echo"
