"""Models for a module's `MODELS`."""

from tests.support.replicas import (
    ChatOnly,
    CompletionsOnly,
    LlamaCpp,
    Ollama,
    SGLang,
    TritonEnsemble,
    TritonLlmApi,
    TritonVllm,
    Vllm,
)


def served_by(make, **settings):
    """`make` gives a replica or a list. `tokenizer` holds `write_tokenizer`'s settings, or None."""
    return make, settings


TRITON = {
    "triton-vllm": served_by(TritonVllm),
    "ensemble": served_by(TritonEnsemble),
    "ensemble-coupled": served_by(lambda: TritonEnsemble(decoupled=False)),
    "ensemble-counting": served_by(lambda: TritonEnsemble(counts=True)),
    "bls": served_by(lambda: TritonEnsemble("bls", parameters={"accumulate_tokens": "true"})),
    "llmapi": served_by(TritonLlmApi),
    "llmapi-coupled": served_by(lambda: TritonLlmApi(decoupled=False)),
}
# The gateway renders chat for these.
RAW = TRITON | {
    "completions-only": served_by(CompletionsOnly),
    "vllm-base": served_by(lambda: Vllm(has_template=False)),
    "llama-raw": served_by(LlamaCpp, api="completions"),
    "sglang-raw": served_by(SGLang, api="completions"),
}
WITH_CHAT = {
    "chat-only": served_by(ChatOnly),
    "vllm": served_by(Vllm),
    "llama": served_by(LlamaCpp),
    "sglang": served_by(SGLang),
    "ollama": served_by(Ollama),
}
EVERY = RAW | WITH_CHAT


def options(request):
    """The sampling options that took effect on a replica, under OpenAI's names."""
    return getattr(request, "options", None) or request.json


def prompt(request):
    return request.json.get("text_input") or request.json["prompt"]
