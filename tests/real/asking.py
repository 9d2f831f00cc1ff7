"""One question in any of the three text APIs, and its answer in one shape."""

import json
from dataclasses import dataclass

import httpx

FRONTS = ["chat", "completions", "triton"]


@dataclass
class Answer:
    status: int
    text: str = ""
    finish_reason: str | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    error: str | None = None


def ask(url, front, model, stream, prompt="Hi", **options):
    """For chat, `messages` among the options takes the place of `prompt`."""
    if front == "triton":
        path = f"/v2/models/{model}/{'generate_stream' if stream else 'generate'}"
        reports = ("return_finish_reason", "return_num_input_tokens", "return_num_output_tokens")
        body = {"text_input": prompt, "parameters": options} | dict.fromkeys(reports, True)
    else:
        path = "/v1/chat/completions" if front == "chat" else "/v1/completions"
        messages = [{"role": "user", "content": prompt}]
        body = {"messages": messages} if front == "chat" else {"prompt": prompt}
        body |= {"model": model, "stream": stream, **options}
        if stream:
            body["stream_options"] = {"include_usage": True}
    response = httpx.post(url + path, json=body, timeout=150)
    answer = Answer(response.status_code)
    for document in _documents(response, streamed=stream and response.is_success):
        (_read_triton if front == "triton" else _read_openai)(document, answer)
    return answer


def _documents(response, streamed):
    text = response.content.decode()  # Strictly: half a character is a failure.
    if not streamed:
        return [json.loads(text)]
    return [json.loads(line[6:]) for line in text.split("\n") if line.startswith("data: {")]


def _read_openai(document, answer):
    if "error" in document:
        answer.error = document["error"]["message"]
    for choice in document.get("choices", []):
        message = choice.get("message") or choice.get("delta") or {}
        answer.text += choice.get("text") or message.get("content") or ""
        answer.finish_reason = choice.get("finish_reason") or answer.finish_reason
    if usage := document.get("usage"):
        answer.prompt_tokens = usage["prompt_tokens"]
        answer.completion_tokens = usage["completion_tokens"]


def _read_triton(document, answer):
    answer.error = document.get("error")
    answer.text += document.get("text_output", "")
    if document.get("finish_reason", "None") != "None":
        answer.finish_reason = document["finish_reason"]
    answer.prompt_tokens = document.get("num_input_tokens", answer.prompt_tokens)
    answer.completion_tokens = document.get("num_output_tokens", answer.completion_tokens)
