import json
import socket
from pathlib import Path

import pytest

from tests.support.asking import HI, chat, content
from tests.support.ports import free_port
from tests.support.process import ROOT, Gateway, run_command, wait_for
from tests.support.redis import RedisServer
from tests.support.replicas import (
    LlamaCpp,
    Ollama,
    TritonEnsemble,
    TritonTensorRT,
    TritonVllm,
    Vllm,
)
from tests.support.tokenizer import SPECIAL_IDS, sentencepiece_json, tokenizer_json


@pytest.fixture
def run(tmp_path):
    def run(*arguments, config=None, request=None):
        if config is not None:
            text = config if isinstance(config, str) else json.dumps(config)
            (tmp_path / "config.yaml").write_text(text)
        (tmp_path / "request.json").write_text(json.dumps(request))
        result = run_command(tmp_path, *arguments)
        result.output = result.stdout + result.stderr
        assert "Traceback" not in result.output
        return result

    return run


def one_model(*urls, **settings):
    return {"models": {"m": {"backends": list(urls), **settings}}}


def test_backends_alone_are_enough_to_serve(stage):
    twins = [stage.start(Vllm(model="org/big", context=4321, adapters=["tuned"])) for _ in "ab"]
    triton = stage.start(TritonVllm(model="raw"))
    urls = (twins[0].url + "/v1/", twins[1].url.removeprefix("http://"), triton.url)
    arguments = [word for url in urls for word in ("--backend", url)]
    gateway = stage.gateway(None, *arguments, "--tokenizer", stage.tokenizer())
    wait_for(lambda: f"Base URL: {gateway.url}/v1" in gateway.output)
    rows = [line.split() for line in gateway.output.splitlines()]
    assert ["org/big", twins[0].url, "vllm", "chat,", "completions", "4321"] in [
        r[:6] for r in rows
    ]
    assert ["raw", triton.url, "triton-vllm", "triton"] in [row[:4] for row in rows]
    for model in ("org/big", "org/big", "tuned", "raw"):
        assert content(chat(gateway, model)) == "Hello world"
    assert all(twin.requests for twin in twins)


def test_a_backend_that_is_not_up_yet_is_waited_for(stage, tmp_path):
    replica = Vllm(model="late")
    gateway = Gateway(tmp_path, None, "--backend", replica.url)
    gateway.start(wait=False)
    stage.push(gateway)
    wait_for(lambda: f"Waiting for {replica.url}" in gateway.output)
    stage.start(replica)
    wait_for(lambda: "Base URL" in gateway.output)
    assert content(chat(gateway, "late")) == "Hello world"


def test_balance_goes_with_backend(stage, tmp_path):
    gateway = stage.gateway(None, "--backend", stage.start(Vllm()).url, "--balance", "adaptive")
    assert content(chat(gateway, "smol")) == "Hello world"
    assert gateway.http.get("/admin/status").json()["models"]["smol"]["balance"] == "adaptive"
    assert "goes with --backend" in run_command(tmp_path, "serve", "--balance", "prefix").stderr


def test_the_gateway_starts_while_its_replicas_and_redis_are_down(stage):
    config = one_model(Vllm().url) | {"redis": {"url": f"redis://127.0.0.1:{free_port()}"}}
    config["models"]["m"]["queue"] = {"wait_for_replica": "100ms"}
    answer = chat(stage.gateway(config))
    assert (answer.status_code, answer.json()["error"]["code"]) == (503, "no_replica_available")


def test_a_model_whose_download_fails_is_disabled_alone(stage):
    url = stage.start(Vllm()).url
    config = one_model(url)
    config["models"]["broken"] = {"backends": [url], "tokenizer": "nobody/not-downloaded"}
    gateway = stage.gateway(config)
    assert content(chat(gateway)) == "Hello world"
    answer = chat(gateway, "broken")
    assert answer.status_code == 503
    assert "nobody/not-downloaded" in answer.text


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ((), "config.yaml: cannot read the file"),
        (("--backend", "ftp://x"), "http or https URL"),
        (("--backend", "x", "--config", "y"), "not both"),
        (("--tokenizer", "x"), "goes with --backend"),
    ],
)
def test_a_wrong_start_is_explained(run, arguments, said):
    result = run("serve", *arguments)
    assert result.returncode != 0
    assert said in result.output


def test_a_port_in_use_is_explained(run):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = run("serve", "--port", port, config=one_model(Vllm().url))
    assert result.returncode == 1
    assert f"Cannot listen on 127.0.0.1:{port}: Address already in use" in result.output


def test_check_lists_every_fault_of_the_file(run):
    config = "models:\n  m:\n    backends: ['${NO_SUCH_URL}']\n    balanse: prefix\n"
    result = run("check", config=config)
    assert result.returncode == 1
    assert "config.yaml:3" in result.output
    assert "config.yaml:4" in result.output
    assert "balance" in result.output


def test_check_reports_what_it_finds_without_generating(run, stage):
    replica, redis = stage.start(LlamaCpp()), stage.start(RedisServer())
    config = one_model(replica.url, api="completions", tokenizer=stage.tokenizer())
    result = run("check", config=config | {"redis": {"url": redis.url}})
    assert result.returncode == 0, result.output
    for fact in ("llama.cpp (completions)", "Chat template from", "Tool format", "Redis"):
        assert fact in result.output
    assert not replica.requests


def test_check_fails_on_what_is_down_and_offline_contacts_nothing(run, stage):
    up, down = stage.start(Vllm()), Vllm()
    redis = {"redis": {"url": f"redis://:hush@127.0.0.1:{free_port()}"}}
    config = one_model(up.url, down.url) | redis
    assert run("check", "--offline", config=config).returncode == 0
    assert up.accepted == 0
    result = run("check")
    assert result.returncode == 1
    assert "Faults: 2" in result.output
    assert "hush" not in result.output


def test_check_knows_that_ollama_would_apply_the_template_twice(run, stage):
    config = one_model(stage.start(Ollama()).url, api="completions", tokenizer=stage.tokenizer())
    result = run("check", config=config)
    assert result.returncode == 1
    assert "not raw" in result.output


def test_check_warns_of_markers_that_would_be_stripped(run, stage):
    template = (ROOT / "tests/real/hermes.jinja").read_text()
    replica = stage.start(TritonEnsemble())
    for special, warned in ((["<tool_call>", "</tool_call>"], True), ([], False)):
        tokenizer = stage.tokenizer(template=template)
        vocabulary = tokenizer_json(special=[*SPECIAL_IDS, *special])
        Path(tokenizer, "tokenizer.json").write_text(json.dumps(vocabulary))
        result = run("check", config=one_model(replica.url, tokenizer=tokenizer))
        assert "Tool format: hermes" in result.output
        assert ("skip_special_tokens" in result.output) == warned


def test_check_warns_of_answers_with_markup_that_cannot_be_read(run, stage):
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        "{% if m.reasoning_content %}<why>{{ m.reasoning_content }}</why>{% endif %}<|im_end|>"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    config = one_model(Vllm().url, tokenizer=stage.tokenizer(template=template))
    result = run("check", "--offline", config=config)
    [warning] = (line for line in result.output.splitlines() if line.startswith("  warning"))
    assert "cannot read, such as <why>" in warning
    assert result.returncode == 0


def test_check_says_why_an_ensemble_gets_no_token_ids(run, stage):
    tokenizer = stage.tokenizer()
    cases = {
        "sound": (TritonTensorRT(), {}),
        "off": (TritonTensorRT(sentencepiece_json()), {"triton": {"token_ids": False}}),
        "other ids than `tokenizer`": (TritonTensorRT(sentencepiece_json()), {}),
        "other text than `tokenizer`": (TritonTensorRT(rewrite=str.upper), {}),
        "not NVIDIA's": (TritonTensorRT(extra_steps=["guard"]), {}),
        "tokenizer.json": (TritonTensorRT(), {"tokenizer": None}),
    }
    models = {
        name: {"backends": [stage.start(replica).url], "tokenizer": tokenizer, **settings}
        for name, (replica, settings) in cases.items()
    }
    sections = run("check", config={"models": models}).stdout.split("\nModel ")[1:]
    found = dict(section.split("\n", 1) for section in sections)
    assert "token ids" not in found.pop("sound") + found.pop("off")
    assert [reason in findings for reason, findings in found.items()] == [True] * 4, found


def test_explain_shows_the_request_that_is_then_sent(run, stage):
    replica = stage.start(TritonVllm())
    config = one_model(replica.url, tokenizer=stage.tokenizer(), drop_params=["logit_bias"])
    config["models"]["m"] |= {"system_prompt": "Be brief.", "defaults": {"temperature": 0}}
    request = {"model": "m", "messages": HI, "logit_bias": {"5": 1}}
    result = run("explain", "--json", "request.json", config=config, request=request)
    explained = json.loads(result.stdout)
    assert explained["dropped"] == ["logit_bias"]
    assert explained["cache_key"]
    assert "Be brief." in explained["prompt"]
    assert explained["prompt"] in run("explain", "request.json", request=request).stdout
    assert not replica.requests

    gateway = stage.gateway(config)
    assert gateway.http.post("/admin/explain", json=request).json() == explained
    content(gateway.http.post("/v1/chat/completions", json=request))
    [upstream] = explained["requests"]
    assert upstream["body"] == replica.last.json
    assert upstream["url"] == replica.url + replica.last.path


def test_explain_goes_by_the_config_where_a_replica_is_down(run, stage):
    config = one_model(Vllm().url, api="completions", tokenizer=stage.tokenizer())
    result = run("explain", "request.json", config=config, request={"model": "m", "messages": HI})
    assert result.returncode == 0
    assert "/v1/completions" in result.stdout
    assert "goes by the config alone" in result.stdout


def test_explain_gives_the_refusal_that_a_client_would_get(run, stage):
    config = one_model(stage.start(TritonVllm()).url)
    result = run("explain", "request.json", config=config, request={"model": "m", "messages": HI})
    assert result.returncode == 1
    assert "`tokenizer` or `chat_template`" in result.output
