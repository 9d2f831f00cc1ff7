"""A gateway whose models play their part in each client's program."""

import pytest

from tests.end_to_end.apis.models import TEMPLATE, saying, shown
from tests.support.replicas import TritonVllm, Vllm
from tests.support.replicas.pooling import TritonInfer, vector

CONTEXT = 5000


def _act(request):
    prompt = shown(request)
    if "Capital of France?" in prompt:
        return ["<answer>\n", "Paris", "\n</answer>"]
    if "21 degrees in Paris" in prompt:
        return ["It is", " 21", " degrees."]
    return saying(reasoning="I must look.", calls=[("get_weather", {"city": "Paris"})])(request)


@pytest.fixture(scope="module")
def replicas(module_stage):
    return {
        "triton": module_stage.start(TritonVllm()),
        "vllm": module_stage.start(Vllm(context=CONTEXT)),
    }


@pytest.fixture(scope="module")
def gateway(module_stage, replicas):
    settings = {"tokenizer": module_stage.tokenizer(template=TEMPLATE), "context_length": CONTEXT}
    models = {name: {"backends": [r.url], **settings} for name, r in replicas.items()}
    embedder = TritonInfer(
        {"text": ("BYTES", [-1, 1])},
        {"embedding": ("FP32", [-1, 4])},
        lambda text: [vector(row[0]) for row in text],
    )
    url = module_stage.start(embedder).url
    models["embedder"] = {"backends": [url], "api": "kserve", "kserve": {"normalize": False}}
    return module_stage.gateway({"models": models})


@pytest.fixture(params=["triton", "vllm"])
def model(request, replicas):
    replicas[request.param].always(_act)
    return request.param
