"""Real Ollama and llama.cpp's router behind the gateway, and `check --live` on real servers."""

import re

import pytest
import yaml

from tests.real.llama_cpp import CONTEXT_LENGTH
from tests.real.on_demand import run_ollama, run_router
from tests.support.answers import ask, user
from tests.support.process import run_command, wait_for

pytestmark = pytest.mark.real

QUESTION = {"prompt": "What is the capital of France?", "temperature": 0}


def serve_all(stage, server):
    """A gateway that has probed both of the server's models several times, and loaded neither."""
    health = {"interval": "100ms", "timeout": "30s"}
    models = {name: {"backends": [server.url], "health": health} for name in server.models}
    gateway = stage.gateway({"models": models})
    listed = stage.gateway(None, "--backend", server.url).openai.models.list()
    assert {model.id for model in listed} == set(server.models)
    assert server.loaded() == set()
    return gateway


def replica(gateway, model):
    return gateway.http.get("/admin/status").json()["models"][model]["replicas"][0]


def test_ollama(stage, tmp_path):
    with run_ollama(tmp_path) as server:
        gateway, model = serve_all(stage, server), server.models[0]
        found = replica(gateway, model)
        assert (found["engine"], found["context_length"]) == ("ollama", CONTEXT_LENGTH)

        answer = ask(gateway, "chat", model, True, max_completion_tokens=3, **QUESTION)
        assert (answer.outcome, answer.usage[1]) == (("The capital of", "length"), 3)
        assert server.loaded() == {model}

        assert ask(gateway, "chat", model, max_tokens=0).outcome == ("", "length")
        assert ask(gateway, "completions", model, prompt="").outcome == ("", "stop")
        too_long = ask(gateway, "chat", model, prompt="word " * CONTEXT_LENGTH, max_tokens=1)
        assert (too_long.status, too_long.code) == (400, "context_length_exceeded")

        as_claude_code = {"thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}}
        body = {"model": model, "max_tokens": 1, "messages": [user("Hi")], **as_claude_code}
        assert gateway.http.post("/v1/messages", json=body).status_code == 200
        tools = [{"type": "function", "function": {"name": "now"}}]
        assert ask(gateway, "chat", model, tools=tools).status == 400
        assert ask(gateway, "chat", model, tools=tools, tool_choice="none", max_tokens=1).text
        assert replica(gateway, model)["failures"] == 0


def test_llama_cpps_router(stage, tmp_path):
    with run_router(tmp_path) as server:
        gateway, model = serve_all(stage, server), "smol-bos"
        turns = [user(QUESTION["prompt"]), {"role": "assistant", "content": "The capital"}]
        gateway.http.headers["cache-control"] = "no-store"
        for stream in (False, True):
            options = {"messages": turns, "max_tokens": 2, "temperature": 0}
            assert ask(gateway, "chat", model, stream, **options).text == " of France"

        wait_for(lambda: replica(gateway, model)["context_length"] == CONTEXT_LENGTH)
        tools = [{"type": "function", "function": {"name": "now"}}]
        answer = ask(gateway, "chat", model, tools=tools, max_tokens=1)
        assert answer.headers["x-gateway-dropped"] == "tools"  # Its template has no place for them.
        assert ask(gateway, "completions", model, logprobs=0, max_tokens=1).only.logprobs
        assert ask(gateway, "completions", model, max_tokens=0).outcome == ("", "length")
        guide = {"type": "json_schema", "json_schema": {"name": "any", "schema": {}}}
        answer = ask(gateway, "chat", model, response_format=guide, max_tokens=3, **QUESTION)
        assert answer.text.lstrip().startswith(("{", "```"))  # Its grammar allows a code fence.
        assert server.loaded() == {model}


def check_live(folder, server, **settings):
    model = {"backends": [server.url], "api": "completions", **settings}
    (folder / "config.yaml").write_text(yaml.safe_dump({"models": {"smol": model}}))
    return run_command(folder, "check", "--live")


def test_the_live_check_passes_a_weak_model_on_a_sound_server(llama_with_bos, tmp_path):
    result = check_live(tmp_path, llama_with_bos, tokenizer=llama_with_bos.tokenizer)
    assert result.returncode == 0, result.stdout
    passed = re.findall(r"^  ok +(\S.*?)  ", result.stdout, re.MULTILINE)
    assert {"spaces", "one BOS", "template", "usage", "guided output"} <= set(passed)


@pytest.mark.parametrize("model", ["vllm", "vllm_old"])
def test_the_live_check_passes_each_release_of_tritons_vllm_backend(
    triton, smol_tokenizer, tmp_path, model
):
    sample = ("The", " quick", " brown", " fox", ":", " café", " 🦊")
    # In the order of the check's questions. SmolLM2's template refuses the one with a tool.
    for reply in (sample, sample, ["Paris"], sample, sample, ['{"k": "zx"}']):
        triton.say(*reply)
    triton.say(*[" 4"] * 99, delay=0.05)
    result = check_live(tmp_path, triton, api="auto", model=model, tokenizer=smol_tokenizer)

    assert result.returncode == 0, result.stdout
    doubts = re.findall(r"^  (?:warning|skipped) +(\S.*?)  ", result.stdout, re.MULTILINE)
    assert doubts == ["tool call"], result.stdout
