"""What replicas should not send: answers without end, and answers in odd forms."""

import json

import pytest

from tests.end_to_end.input.routes import (
    BODIES,
    SPEECH,
    TEXT,
    Omnivore,
    capped,
    message,
    send,
)
from tests.support.answers import FRONTS, ask
from tests.support.process import wait_for
from tests.support.replicas import END, HANG, Pause, Raw, Response, TritonVllm

MEGABYTE = b"x" * 2**20
PAGE = b"<!DOCTYPE html>\r\n<html><body><h1>Bad Gateway</h1>\xff<hr>nginx</body></html>"
EVENTS = "text/event-stream"


@pytest.fixture(scope="module")
def replicas(module_stage):
    return {"m": module_stage.start(Omnivore()), "triton": module_stage.start(TritonVllm())}


@pytest.fixture(scope="module")
def replica(replicas):
    return replicas["m"]


@pytest.fixture(scope="module")
def gateway(module_stage, transport, replicas):
    models = {name: {"backends": [replica.url]} for name, replica in replicas.items()}
    models["triton"]["tokenizer"] = module_stage.tokenizer()
    config = {
        "transport": transport,
        "cache": {"mode": "off"},
        "limits": {"max_event": "2MB", "max_answer": "8MB"},
        "models": models,
    }
    yield from capped(module_stage.gateway(config))


def flood(piece, content_type=EVENTS, status=200, first=b""):
    """A script that sends more than the gateway has memory for."""

    def steps(request):
        request.begin(status, content_type)
        # The pause lets the replica notice that the gateway has hung up.
        pieces = [Raw(piece), Pause(0)] * (2**31 // len(piece))
        return [*([Raw(first)] if first else []), *pieces, HANG]

    return steps


def chunk(text, finish=b"null", more=b""):
    """For chat and completions alike. `text` is spliced in as it is."""
    choice = b'"text":"%b","delta":{"content":"%b"},"finish_reason":%b' % (text, text, finish)
    return b'{"choices":[{"index":0,%b%b}]}' % (choice, more)


def assert_fails(answer, cause):
    assert (answer.status_code, cause in message(answer)) == (502, True), answer.text


@pytest.mark.parametrize("route", BODIES)
@pytest.mark.parametrize("status", [200, 500])
def test_an_answer_without_end(gateway, replica, route, status):
    replica.always(flood(MEGABYTE, "application/json", status))
    assert_fails(send(gateway, route), "limits.max_answer")
    wait_for(lambda: not replica.in_flight)


@pytest.mark.parametrize("route", BODIES)
def test_too_many_headers(gateway, replica, route):
    replica.always(Response(headers={f"x-{number}": "x" * 1000 for number in range(500)}))
    assert_fails(send(gateway, route), "limits.max_headers")


@pytest.mark.parametrize("route", [*TEXT, SPEECH])
@pytest.mark.parametrize("piece", [MEGABYTE, b"data: %b\n" % MEGABYTE], ids=["line", "lines"])
def test_an_event_without_end(gateway, replica, route, piece):
    replica.always(flood(piece, first=b"data: "))
    assert_fails(send(gateway, route, stream=True), "limits.max_event")
    wait_for(lambda: not replica.in_flight)


@pytest.mark.parametrize("route", [*TEXT, SPEECH])
@pytest.mark.parametrize(
    ("piece", "cause"),
    [(MEGABYTE, "max_event"), (b": %b\n\n" % MEGABYTE, "max_answer")],
    ids=["event", "comments"],
)
def test_a_stream_that_has_begun_ends_in_an_error(gateway, replica, route, piece, cause):
    replica.always(flood(piece, first=b"data: %b\n\n" % chunk(b"Hello")))
    answer = send(gateway, route, stream=True)
    assert answer.status_code == 200
    assert f"limits.{cause}" in answer.text.partition("Hello")[2]
    line = gateway.wait_for_log(request_id=answer.headers["x-request-id"])
    assert (line["level"], line["error"]) == ("error", "replica_failed")


@pytest.mark.parametrize("stream", [False, True])
def test_a_triton_event_without_end(gateway, replicas, stream):
    replicas["triton"].always(flood(MEGABYTE, first=b"data: "))
    answer = ask(gateway, "chat", "triton", stream)
    assert (answer.status, "limits.max_event" in answer.error) == (502, True)


@pytest.mark.parametrize("route", BODIES)
def test_an_error_page(gateway, replica, route):
    replica.always(Response(502, PAGE, "text/html"))
    assert_fails(send(gateway, route), "Bad Gateway \ufffd nginx")


NONSENSE = {
    "page": Response(200, PAGE, "text/html"),
    "empty": Response(200),
    "cut": Response(200, b'{"choices": [{"te'),
    "binary": Response(200, bytes(range(256))),
    "null": Response(200, b"null"),
    "list": Response(200, b"[1]"),
    "deep": Response(200, b"[" * 100_000),
    "odd error": Response(500, b'{"error": {"message": "\\ud83d", "code": [], "param": 1}}'),
    "redirect": Response(302, b"", headers={"location": "/elsewhere"}),
}


@pytest.mark.parametrize("name", NONSENSE)
def test_nonsense_is_the_replicas_failure(gateway, replicas, name):
    for replica in replicas.values():
        replica.always(NONSENSE[name])
    asked = [(route, "m", False) for route in BODIES if route != SPEECH]
    asked += [(route, "m", True) for route in TEXT]
    asked += [(route, "triton", stream) for route in TEXT for stream in (False, True)]
    statuses = {case: send(gateway, *case).status_code for case in asked}
    assert {case: status for case, status in statuses.items() if status != 502} == {}


@pytest.mark.parametrize("front", FRONTS)
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("broken", [b"\xff", b"\\ud83d"])
def test_broken_text_is_replaced(gateway, replica, front, stream, broken):
    body = chunk(b"a%bb" % broken, b'"stop"')
    replica.always(Response(200, b"data: %b\n\n" % body if stream else body, EVENTS))
    assert ask(gateway, front, "m", stream).outcome == ("a\ufffdb", "stop")


@pytest.mark.parametrize("front", FRONTS)
@pytest.mark.parametrize("broken", [b"\xff", b"\\ud83d"])
def test_broken_text_from_triton_is_replaced(gateway, replicas, front, broken):
    event = b'data: {"text_output":"a%bb","finish_reason":"stop"}\n\n' % broken
    replicas["triton"].always(Raw(event), END)
    assert ask(gateway, front, "triton", stream=True).outcome == ("a\ufffdb", "stop")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("lowest", [b"-Infinity", b"null", b"-3.4e38", b"-1e999", b"NaN"])
def test_the_lowest_log_probability_is_clamped(gateway, replica, stream, lowest):
    def answer(front, written, **options):
        body = chunk(b"a", b'"stop"', b',"logprobs":' + written.replace(b"@", lowest))
        replica.always(Response(200, b"data: %b\n\n" % body if stream else body, EVENTS))
        return ask(gateway, front, "m", stream, **options).only.logprobs[0]

    entries = b'{"content":[{"token":"a","logprob":@,"top_logprobs":[{"token":"b","logprob":@}]}]}'
    [token] = answer("chat", entries, logprobs=True, top_logprobs=1)["content"]
    assert token["logprob"] == token["top_logprobs"][0]["logprob"] == -9999
    lists = b'{"tokens":["a"],"token_logprobs":[@],"top_logprobs":[{"a":@}]}'
    found = answer("completions", lists, logprobs=1)
    assert (found["token_logprobs"], found["top_logprobs"]) == ([-9999], [{"a": -9999}])
    assert answer("triton", lists, return_logprobs=True)["a"]["logprob"] == -9999


def test_tritons_lowest_log_probability_is_clamped(gateway, replicas):
    logprobs = json.dumps([{"97": {"logprob": float("-inf"), "rank": 1, "decoded_token": "a"}}])
    event = json.dumps({"text_output": "a", "logprobs": logprobs, "finish_reason": "stop"})
    replicas["triton"].always(Raw(f"data: {event}\n\n".encode()), END)
    [found] = ask(gateway, "completions", "triton", logprobs=1).only.logprobs
    assert found["token_logprobs"] == [-9999]


@pytest.mark.parametrize("model", ["m", "triton"])
@pytest.mark.parametrize("line_end", [b"\n", b"\r\n", b"\r"])
def test_every_form_of_event_stream(gateway, replicas, model, line_end):
    first, last = chunk(b"Hel"), chunk("lö".encode(), b'"stop"')
    if model == "triton":
        first, last = b'{"text_output":"Hel"}', '{"text_output":"lö"}'.encode()
    stream = (
        b"\xef\xbb\xbf: ping\n\nretry: 5\n\nevent: message\nid: 1\ndata:%b\n\n\n"
        b"data: {\n: between\ndata: %b\n\n: bye\n\n" % (first, last[1:])
    ).replace(b"\n", line_end)
    replicas[model].always(*(Raw(bytes([byte])) for byte in stream), END)
    assert ask(gateway, "chat", model, stream=True).text == "Hellö"


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n", b"\r"])
def test_audio_events_pass_whatever_their_line_ends(gateway, replica, line_end):
    event = b"data: " + MEGABYTE + line_end * 2
    replica.always(*[Raw(event)] * 3)
    assert send(gateway, SPEECH, stream_format="sse").content == event * 3
