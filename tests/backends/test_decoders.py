"""Oddities that servers write."""

import orjson
import pytest

from gateway.backends.failures import openai_failure, triton_failure
from gateway.core.errors import ContextOverflow, InvalidRequest, ReplicaError
from gateway.core.events import LOWEST_LOGPROB, Usage
from tests.backends.reading import decoder_for, read_stream, read_whole


def stream_of(*documents):
    return [b"data: %b\n\n" % orjson.dumps(document) for document in documents]


def call(name=None, arguments=None, **fields):
    return {**fields, "function": {"name": name, "arguments": arguments}}


@pytest.mark.parametrize(
    "deltas",
    [
        [
            call("f", "{", index=0, id="a"),
            call("g", "[]", index=1, id="b"),
            call(None, "}", index=0),
        ],
        [call("f", "{}", index=0, id="a"), call("g", "[]", index=0, id="b")],
        [call("f", "{"), call(None, "}"), call("g", "[]")],
        [
            call("f", "{", index=3, id="a"),
            call("f", "}", index=3, id="a"),
            call("g", "[]", index=7),
        ],
        [call(None, "{", index=0, id="a"), call("f", "}", index=0), call("g", [], index=1)],
    ],
    ids=["interleaved", "index reused", "no index", "name repeated", "name late"],
)
def test_calls_are_numbered_from_zero_however_the_server_marks_them(deltas):
    chunks = stream_of(*({"choices": [{"delta": {"tool_calls": [d]}}]} for d in deltas))
    calls = read_stream(decoder_for("chat", "generic", True), chunks).choices[0].calls

    assert {n: (c.name, c.arguments) for n, c in calls.items()} == {0: ("f", "{}"), 1: ("g", "[]")}
    assert calls[0].id != calls[1].id


def test_what_is_not_quite_json_is_read():
    scores = b'{"tokens":["a"],"token_logprobs":[-Infinity]}'
    body = b'{"choices":[{"text":"a\xff\\ud800","logprobs":%b}]}' % scores
    [choice] = read_whole(decoder_for("completions", "generic", False), body).choices
    assert (choice.text, choice.logprobs[0]["logprob"]) == ("a\ufffd\ufffd", LOWEST_LOGPROB)


def test_a_null_logprob_is_kept_only_for_an_echoed_first_token():
    scores = {
        "tokens": ["a", "b"],
        "token_logprobs": [None, None],
        "top_logprobs": [None, {"b": None}],
    }
    body = orjson.dumps({"choices": [{"text": "ab", "logprobs": scores}]})
    first, second = read_whole(decoder_for("completions", "vllm", False), body).choices[0].logprobs

    assert (first["logprob"], first["top_logprobs"]) == (None, None)
    assert second["logprob"] == second["top_logprobs"][0]["logprob"] == LOWEST_LOGPROB


def test_tgis_finish_reasons_get_openais_names():
    chunks = stream_of(
        *({"choices": [{"text": "a", "finish_reason": r}]} for r in ("", "eos_token"))
    )
    [choice] = read_stream(decoder_for("completions", "generic", True), chunks).choices
    assert (choice.text, choice.finish.reason) == ("aa", "stop")


@pytest.mark.parametrize(
    ("texts", "whole", "damaged"),
    [
        (["a", "a\ufffd", "a猫", "a猫"], "a猫", False),
        (["a猫", "a" + "\ufffd" * 4, "a猫é"], "a猫é", False),
        (["a", "", "ab"], "ab", False),
        (["a", "a\ufffd"], "a\ufffd", False),
        (["a ", "a.b"], "a .b", True),
    ],
)
def test_cumulative_text_becomes_deltas(texts, whole, damaged):
    decoder = decoder_for("triton", "triton-llmapi", True)
    reply = read_stream(decoder, stream_of(*({"text_output": text} for text in texts)))
    assert (reply.choices[0].text, decoder.damaged) == (whole, damaged)


def test_token_counts_add_up_although_the_text_accumulates():
    known = {"parameters": {"accumulate_tokens": "true"}}
    counts = {"num_input_tokens": 7, "num_output_tokens": 1}
    chunks = stream_of(*({"text_output": text, **counts} for text in ("a", "ab", "abc")))
    reply = read_stream(decoder_for("triton", "triton-trtllm", True, **known), chunks)
    assert (reply.choices[0].text, reply.usage) == ("abc", Usage(7, 3))


def test_each_of_tritons_events_holds_the_logprobs_of_its_own_tokens():
    def event(text):
        other = {"9": {"logprob": -1, "rank": 1, "decoded_token": "z"}}
        positions = [{"5": {"logprob": -2, "rank": 2, "decoded_token": t}, **other} for t in text]
        return {"text_output": text, "logprobs": orjson.dumps(positions).decode()}

    chunks = stream_of(event("ab"), event("c"), {"text_output": "", "logprobs": "null"})
    tokens = read_stream(decoder_for("triton", "triton-vllm", True), chunks).choices[0].logprobs
    assert [(token["token"], token["logprob"]) for token in tokens] == [(t, -2) for t in "abc"]


@pytest.mark.parametrize(
    ("status", "body", "kind"),
    [
        (400, {"object": "error", "message": "No.", "code": 400}, InvalidRequest),
        (422, {"error": "No.", "error_type": "validation"}, InvalidRequest),
        (422, {"detail": "No."}, InvalidRequest),
        (400, {"error": {"message": "No.", "code": "context_length_exceeded"}}, ContextOverflow),
        (200, {"error": {"message": "No.", "code": 400}}, InvalidRequest),
        (424, {"error": "No.", "error_type": "generation"}, ReplicaError),
    ],
)
def test_every_shape_of_error_keeps_its_message(status, body, kind):
    error = openai_failure(status, orjson.dumps(body))
    assert (type(error), error.message.endswith("No.")) == (kind, True)


@pytest.mark.parametrize("failure", [openai_failure, triton_failure])
@pytest.mark.parametrize(
    ("status", "said", "cause"),
    [
        (500, "CUDA out of memory while reading my diary", "ran out of memory"),
        (404, "The model `my diary` does not exist.", "does not have the model"),
        (500, "EngineDeadError: my diary", "engine has died"),
        (401, "my diary", "api_key"),
    ],
)
def test_a_summary_names_the_cause_and_quotes_nothing(failure, status, said, cause):
    summary = failure(status, b'{"error": "%b"}' % said.encode()).summary
    assert cause in summary and "diary" not in summary
