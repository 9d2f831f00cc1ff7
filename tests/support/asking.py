"""Short ways to ask a gateway, for tests that are about something else."""

import contextlib
import json

HI = [{"role": "user", "content": "hi"}]


def chat(gateway, model="m", headers=None, **fields):
    body = {"model": model, "messages": HI, **fields}
    return gateway.http.post("/v1/chat/completions", json=body, headers=headers)


def content(response):
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["message"]["content"]


@contextlib.contextmanager
def open_stream(gateway, model="m", **fields):
    """Yields the parsed events, which are read only when asked for."""
    body = {"model": model, "messages": HI, "stream": True, **fields}
    with gateway.http.stream("POST", "/v1/chat/completions", json=body) as response:
        assert response.status_code == 200, response.read()
        lines = response.iter_lines()
        yield (json.loads(line[6:]) for line in lines if line.startswith("data: {"))


def streamed_text(events):
    """Of a stream that must end well."""
    choices = [event["choices"][0] for event in events]
    assert choices[-1]["finish_reason"] == "stop"
    return "".join(choice["delta"].get("content", "") for choice in choices)
