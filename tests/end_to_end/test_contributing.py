"""The examples of CONTRIBUTING.md, applied to a copy of the package."""

import json
import re
import shutil

import pytest

from tests.support.answers import ask, user
from tests.support.process import ROOT
from tests.support.replicas import Generic, LlamaCpp, Response, TritonVllm

GUIDE = (ROOT / "CONTRIBUTING.md").read_text()
TEMPLATE = """
{%- if tools %}Tools: {{ tools | tojson }}{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role + "\\n" + (message.content or "") }}
{%- for call in message.tool_calls or [] %}<|action_start|><|plugin|>
{{ {"name": call.function.name, "parameters": call.function.arguments} | tojson }}<|action_end|>
{%- endfor %}<|im_end|>{% endfor %}
{%- if add_generation_prompt %}{{ "<|im_start|>assistant\\n" }}{% endif %}
"""


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", GUIDE, re.DOTALL)


@pytest.fixture(scope="module")
def extended(tmp_path_factory):
    root = tmp_path_factory.mktemp("extended")
    shutil.copytree(ROOT / "gateway", root / "gateway")
    (root / "gateway/backends/llama_native.py").write_text(*blocks("python"))
    for name, hunk in re.findall(r"--- (\S+)\n((?:(?!---).*\n)+)", "".join(blocks("diff"))):
        lines = hunk.splitlines(keepends=True)
        old, new = ("".join(line[1:] for line in lines if line[0] != side) for side in "+-")
        source = (root / name).read_text()
        assert source.count(old) == 1, f"the example no longer applies to {name}"
        (root / name).write_text(source.replace(old, new))
    return {"PYTHONPATH": str(root)}


def complete(request):
    end = {"stop": True, "stop_type": "limit", "tokens_evaluated": 7, "tokens_predicted": 2}
    if not request.json["stream"]:
        return end | {"content": "Hello"}
    chunks = [{"content": "He", "stop": False}, {"content": "llo", "stop": False}]
    events = "".join(f"data: {json.dumps(each)}\n\n" for each in [*chunks, end | {"content": ""}])
    return Response(200, events.encode(), "text/event-stream")


@pytest.mark.parametrize("settings", [{}, {"engine": "acme"}], ids=["recognised", "configured"])
def test_a_server_is_one_row(stage, extended, settings):
    replica = Generic()
    replica.owner = "someone" if settings else "acme-inc"
    replica.route("GET", "/ping", lambda _: {})
    replica.route("GET", "/health", lambda _: Response(500))
    replica.route("POST", "/api/rank", lambda _: {"results": [{"index": 0, "score": 0.25}]})
    model = {"backends": [stage.start(replica).url], **settings}
    gateway = stage.gateway({"models": {"m": model}}, env=extended)

    options = {"n": 2, "extra_body": {"repetition_penalty": 1.5}}
    answer = gateway.openai.chat.completions.create(model="m", messages=[user("hi")], **options)
    assert len(answer.choices) == 2
    assert [sent.json["repeat_penalty"] for sent in replica.requests] == [1.5, 1.5]
    assert "acme cannot honour it" in ask(gateway, "chat", "m", False, min_p=0.1).error
    ranking = gateway.http.post("/rerank", json={"model": "m", "query": "q", "documents": ["a"]})
    assert ranking.json()["results"][0]["relevance_score"] == 0.25


def test_the_backend(stage, extended):
    replica, sent = LlamaCpp(), []
    replica.route("POST", "/completion", lambda asked: sent.append(asked.json) or complete(asked))
    model = {"backends": [stage.start(replica).url], "api": "llama-native"}
    config = {"models": {"m": model | {"tokenizer": stage.tokenizer()}}}
    gateway = stage.gateway(config, env=extended)

    for front in ("chat", "completions"):
        for stream in (False, True):
            assert ask(gateway, front, "m", stream, max_tokens=2).outcome == ("Hello", "length")
            assert sent[-1]["n_predict"] == 2
    answer = gateway.openai.chat.completions.create(model="m", messages=[user("hi")], n=2)
    assert [choice.message.content for choice in answer.choices] == ["Hello"] * 2
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (7, 4)
    assert sent[-1]["prompt"].endswith("assistant\n")
    assert "'min_p' is not supported" in ask(gateway, "chat", "m", False, min_p=0.1).error


def test_the_tool_format(stage, extended, tmp_path):
    triton = stage.start(TritonVllm())
    (tmp_path / "actions.jinja").write_text(TEMPLATE)
    model = {"backends": [triton.url], "chat_template": tmp_path / "actions.jinja"}
    gateway = stage.gateway({"models": {"m": model}}, env=extended)
    triton.script(*blocks("text")[0].strip())

    tools = [{"type": "function", "function": {"name": "get_weather"}}]
    answer = gateway.openai.chat.completions.create(model="m", messages=[user("hi")], tools=tools)
    [call] = answer.choices[0].message.tool_calls
    assert call.function.name == "get_weather"
    assert json.loads(call.function.arguments) == {"city": "Lima"}
    assert not answer.choices[0].message.content
    assert '"tool_format":"action_plugin"' in gateway.http.get("/admin/status").text
