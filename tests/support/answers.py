"""Asks in any of the three text APIs, checks the answer's form, and reads it into one shape."""

import json
from dataclasses import dataclass, field

import httpx

FRONTS = ["chat", "completions", "triton"]
_REPORTS = ("return_finish_reason", "return_num_input_tokens", "return_num_output_tokens")


def user(text):
    return {"role": "user", "content": text}


def question(front, model, stream, prompt="Hi", **options):
    """The path and the body. For chat, `messages` among the options replaces `prompt`."""
    if front == "triton":
        path = f"/v2/models/{model}/{'generate_stream' if stream else 'generate'}"
        return path, {"text_input": prompt, **dict.fromkeys(_REPORTS, True), **options}
    body = {"messages": [user(prompt)]} if front == "chat" else {"prompt": prompt}
    if stream:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    path = "/v1/chat/completions" if front == "chat" else "/v1/completions"
    return path, {"model": model, **body, **options}


def ask(gateway, front, model, stream=False, prompt="Hi", **options):
    path, body = question(front, model, stream, prompt, **options)
    return Answer(gateway.http.post(path, json=body), front)


def ask_directly(url, route, model, **options):
    """A real server's own answer, as in `Answer.summary`. Its form is not ours to check."""
    path, body = question(route, model, stream=False, **options)
    answer = httpx.post(url + path, json=body, timeout=150).raise_for_status().json()
    [choice], usage = answer["choices"], answer["usage"]
    text = choice["message"]["content"] if route == "chat" else choice["text"]
    return text, choice["finish_reason"], (usage["prompt_tokens"], usage["completion_tokens"])


@dataclass
class Choice:
    text: str = ""
    reasoning: str = ""
    calls: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)  # Each chunk's, as the API writes them.
    finish_reason: str | None = None


class Answer:
    def __init__(self, response, front):
        self.status, self.headers = response.status_code, response.headers
        self.choices = {}
        self.usage = None  # Prompt tokens and completion tokens.
        self.error = self.param = self.code = None
        self.documents = _documents(response, front)
        for document in self.documents:
            assert self.error is None, "something follows an error"
            if "error" in document:
                self._read_error(document["error"], front)
            else:
                (self._read_triton if front == "triton" else self._read_openai)(document)

    def __repr__(self):
        return f"<{self.status} {self.documents}>"

    @property
    def only(self):
        assert (self.status, self.error, list(self.choices)) == (200, None, [0]), self
        return self.choices[0]

    @property
    def text(self):
        return self.only.text

    @property
    def outcome(self):
        return self.only.text, self.only.finish_reason

    @property
    def summary(self):
        return *self.outcome, self.usage

    @property
    def texts(self):
        assert (self.status, self.error) == (200, None), self
        assert all(choice.finish_reason for choice in self.choices.values()), self
        return [self.choices[index].text for index in range(len(self.choices))]

    def _read_error(self, error, front):
        if front == "triton":
            assert isinstance(error, str)
            self.error = error
        else:
            assert error.keys() == {"message", "type", "param", "code"}
            self.error, self.param, self.code = error["message"], error["param"], error["code"]

    def _read_openai(self, document):
        assert document["id"] == self.documents[0]["id"], "a stream has one id"
        for part in document["choices"]:
            choice = self.choices.setdefault(part["index"], Choice())
            assert choice.finish_reason is None, "something follows a choice's finish"
            message = part.get("message") or part.get("delta") or part
            choice.text += message.get("text") or message.get("content") or ""
            choice.reasoning += message.get("reasoning_content") or ""
            for call in message.get("tool_calls") or ():
                _add_call(choice.calls, call, streamed="delta" in part)
            choice.logprobs += [part["logprobs"]] if part["logprobs"] else []
            choice.finish_reason = part["finish_reason"]
        if usage := document.get("usage"):
            self.usage = usage["prompt_tokens"], usage["completion_tokens"]
            assert usage["total_tokens"] == sum(self.usage)

    def _read_triton(self, document):
        def output(name, index, absent):
            value = document.get(name, absent)
            return value[index] if isinstance(value, list) else value

        texts = document["text_output"]
        for index in range(len(texts) if isinstance(texts, list) else 1):
            choice = self.choices.setdefault(index, Choice())
            choice.text += output("text_output", index, "")
            choice.reasoning += output("reasoning_output", index, "")
            choice.logprobs += json.loads(output("logprobs", index, "null")) or []
            if (reason := output("finish_reason", index, "None")) != "None":
                choice.finish_reason = reason
        if "num_input_tokens" in document:
            self.usage = document["num_input_tokens"], document["num_output_tokens"]


def _documents(response, front):
    text = response.content.decode()  # Strictly: half a character is a failure.
    if not response.headers["content-type"].startswith("text/event-stream"):
        return [json.loads(text)]
    assert text.endswith("\n\n")
    events = [event for event in text.split("\n\n") if event and not event.startswith(":")]
    if front != "triton":
        assert events.pop() == "data: [DONE]"
    return [json.loads(event.removeprefix("data: ")) for event in events]


def _add_call(calls, part, streamed):
    """As strict as the strictest client: the first delta of a call says all but its arguments."""
    function = part["function"]
    if not streamed or part["index"] == len(calls):
        assert part["type"] == "function"
        assert part["id"] not in (None, "", *(call["id"] for call in calls))
        calls.append({"id": part["id"], "name": function["name"], "arguments": ""})
    calls[part.get("index", -1)]["arguments"] += function["arguments"]
