"""The gateway in front of the real vLLM server, whose tokens are scripted.

vLLM takes 2.5 GB and minutes to start, so no script runs this. Name the file:
`.venv/bin/pytest tests/real/check_vllm.py`. `servers/vllm_executor.py` says how a prompt dictates.
"""

import json
import re
from pathlib import Path

import httpx
import openai
import pytest

from tests.real.installed import serving
from tests.support.answers import FRONTS, ask, ask_directly
from tests.support.ports import free_port
from tests.support.process import wait_for

pytestmark = [pytest.mark.real, pytest.mark.timeout(3600)]

HERE = Path(__file__).parent
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HELLO = "Hello world é€😀!"
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}

streamed_and_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def start_vllm(stage, folder, model, *flags):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    command = [HERE / "servers/serve-vllm", port, model, *flags]
    stage.start(serving(command, f"{url}/health", folder / "vllm.log", patience=1800))
    return url


@pytest.fixture(scope="module")
def vllm(module_stage, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm")
    adapter = {"r": 8, "lora_alpha": 8, "target_modules": ["q_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(adapter))
    tools = ("--enable-auto-tool-choice", "--tool-call-parser=hermes")
    lora = ("--enable-lora", "--lora-modules", f"pirate={folder}")
    return start_vllm(module_stage, folder, SMOL, *tools, *lora)


@pytest.fixture(scope="module")
def vllm_without_template(module_stage, tmp_path_factory):
    return start_vllm(module_stage, tmp_path_factory.mktemp("vllm"), "distilbert/distilgpt2")


@pytest.fixture(scope="module")
def gateway(module_stage, transport, vllm, vllm_without_template, smol_tokenizer):
    own = {"backends": [vllm], "model": "smol"}
    raw = own | {"api": "completions", "tokenizer": smol_tokenizer}
    hermes = {"chat_template": str(HERE / "hermes.jinja")}
    base = {"backends": [vllm_without_template], "model": "smol"}
    models = {
        "auto": own,
        "chat": own | {"api": "chat"},
        "raw": raw,
        "raw-tools": raw | hermes,
        "base": base,
        "base-with-template": base | {"tokenizer": smol_tokenizer},
    }
    return module_stage.gateway(
        {"transport": transport, "cache": {"mode": "off"}, "models": models}
    )


def metric(url, name):
    text = httpx.get(f"{url}/metrics").text
    return sum(map(float, re.findall(rf"^vllm:{name}{{.*}} (\S+)$", text, re.MULTILINE)))


@streamed_and_not
@pytest.mark.parametrize("model", ["auto", "chat", "raw"])
@pytest.mark.parametrize("options", [{}, {"max_tokens": 2}, {"stop": ["rld"]}], ids=str)
def test_chat_equals_the_servers_own(gateway, vllm, model, stream, options):
    expected = ask_directly(vllm, "chat", "smol", **options)
    assert expected[0].startswith("Hello")
    assert ask(gateway, "chat", model, stream, **options).summary == expected


@streamed_and_not
@pytest.mark.parametrize("front", ["completions", "triton"])
@pytest.mark.parametrize(("model", "route"), [("auto", "completions"), ("chat", "chat")])
def test_a_prompt_gives_the_servers_own_answer(gateway, vllm, model, route, front, stream):
    expected = ask_directly(vllm, route, "smol", max_tokens=20)
    assert expected[0] == HELLO
    assert ask(gateway, front, model, stream, max_tokens=20).summary == expected


@streamed_and_not
def test_rendered_chat_is_not_cut_at_16_tokens(gateway, stream):
    answer = ask(gateway, "chat", "raw", stream, f"SAY[[{'word ' * 30}end]]")
    assert answer.outcome == ("word " * 30 + "end", "stop")


@streamed_and_not
def test_a_server_without_a_template_is_found_out(gateway, stream):
    rendered = ask(gateway, "chat", "base-with-template", stream)
    refused = ask(gateway, "chat", "base", stream)
    assert rendered.outcome == (HELLO, "stop")
    assert refused.status == 400
    assert "tokenizer" in refused.error
    assert ask(gateway, "completions", "base", stream).text == HELLO


@pytest.mark.parametrize("model", ["auto", "raw-tools"])
def test_a_tool_call_arrives_whoever_parses_it(gateway, model):
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Zürich"}}\n</tool_call>'
    messages = [{"role": "user", "content": f"SAYHEX[[{call.encode().hex()}]]"}]
    request = {"model": model, "messages": messages, "tools": [WEATHER]}
    with gateway.openai.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion()

    for answer in (streamed, gateway.openai.chat.completions.create(**request)):
        (choice,) = answer.choices
        (found,) = choice.message.tool_calls
        assert (choice.finish_reason, found.function.name) == ("tool_calls", "weather")
        assert json.loads(found.function.arguments) == {"city": "Zürich"}


def test_choices_of_a_prompt_list_keep_their_order(gateway):
    body = {"model": "auto", "prompt": ["SAY[[a]]", "SAY[[b]]"], "n": 2}
    choices = gateway.http.post("/v1/completions", json=body).json()["choices"]
    assert {choice["index"]: choice["text"] for choice in choices} == dict(enumerate("aabb"))


@pytest.mark.parametrize("front", FRONTS)
def test_a_lora_adapter_becomes_a_model(module_stage, vllm, front):
    gateway = module_stage.gateway(None, "--backend", vllm)
    assert {model.id for model in gateway.openai.models.list()} == {"smol", "pirate"}
    assert ask(gateway, front, "pirate", False, "!adapter").text == "pirate"
    assert ask(gateway, front, "smol", False, "!adapter").text == "none"


@streamed_and_not
@pytest.mark.parametrize("model", ["auto", "raw"])
def test_a_prompt_past_the_context_has_openais_code(gateway, model, stream):
    messages = [{"role": "user", "content": "word " * 600}]
    with pytest.raises(openai.BadRequestError) as refusal:
        gateway.openai.chat.completions.create(model=model, messages=messages, stream=stream)
    assert refusal.value.code == "context_length_exceeded"


def test_a_client_that_leaves_aborts_the_generation(gateway, vllm):
    before = metric(vllm, "generation_tokens_total")
    body = {"model": "auto", "prompt": "!slow", "max_tokens": 400, "stream": True}
    with gateway.http.stream("POST", "/v1/completions", json=body) as response:
        lines = response.iter_lines()
        next(lines)
        wait_for(lambda: metric(vllm, "num_requests_running") == 1)
    wait_for(lambda: metric(vllm, "num_requests_running") == 0)
    assert metric(vllm, "generation_tokens_total") - before < 400
