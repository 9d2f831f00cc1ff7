"""Models with tools and reasoning behind every text API, and one way to script them all."""

import json
from pathlib import Path

from tests.end_to_end.translation.models import served_by
from tests.support.replicas import (
    Call,
    ChatOnly,
    CompletionsOnly,
    LlamaCpp,
    Think,
    TritonEnsemble,
    TritonLlmApi,
    TritonVllm,
    Vllm,
)

TEMPLATE = (
    (Path(__file__).parents[2] / "real" / "hermes.jinja")
    .read_text()
    .replace(
        '{{- message.content or "" }}',
        "{%- if message.reasoning_content %}"
        '{{ "<think>" + message.reasoning_content + "</think>" }}{% endif %}'
        '{{- message.content or "" }}',
    )
)


def templated(make, template=TEMPLATE, **settings):
    return served_by(make, tokenizer={"template": template}, **settings)


RAW = {
    "completions": templated(CompletionsOnly),
    "triton-vllm": templated(TritonVllm),
    "ensemble": templated(TritonEnsemble),
    "llmapi-coupled": templated(lambda: TritonLlmApi(decoupled=False)),
}
CHAT = {"chat": templated(ChatOnly), "vllm": templated(Vllm), "llama": templated(LlamaCpp)}
EVERY = RAW | CHAT
THREE = {name: EVERY[name] for name in ("chat", "completions", "triton-vllm")}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def saying(text="", reasoning="", calls=()):
    """A script for any replica: parts on a chat route, else the text that the template teaches."""

    def steps(request):
        if "messages" in request.json:
            thought = [Think(reasoning)] if reasoning else []
            return [*thought, *text, *(Call(name, json.dumps(given)) for name, given in calls)]
        written = (json.dumps({"name": name, "arguments": given}) for name, given in calls)
        thought = f"<think>{reasoning}</think>" if reasoning else ""
        return [*thought, *text, *"".join(f"<tool_call>\n{c}\n</tool_call>" for c in written)]

    return steps


def shown(request):
    """What the model was given, as one text."""
    body = request.json
    if "messages" in body:
        return json.dumps([body.get("tools"), body["messages"]], ensure_ascii=False)
    return body.get("text_input") or body["prompt"]
