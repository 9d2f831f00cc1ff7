"""Where a stream's bytes are cut never matters, and no document crashes a decoder."""

import itertools

import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.config.schema import Limits
from gateway.core.errors import GatewayError, ReplicaError
from gateway.core.events import collect
from gateway.core.sse import EventReader
from gateway.fronts import chat, completions, triton
from tests.backends.reading import decoder_for, read_stream
from tests.support.replicas.server import encode

UNTIMED = settings(deadline=None)
LINE_ENDS = st.sampled_from([b"\n", b"\r\n", b"\r"])
TEXTS = st.text(st.sampled_from('ab \n"\\é猫😀\u2028'), max_size=30)


def cut(data, whole):
    places = sorted(data.draw(st.lists(st.integers(0, len(whole)), max_size=12)))
    return [whole[start:end] for start, end in itertools.pairwise([0, *places, len(whole)])]


def framed(documents):
    return b"".join(b"data: %b\n\n" % encode(document) for document in documents)


def events_in(pieces):
    reader = EventReader(2**20)
    return [event for piece in pieces for event in reader.feed(piece)], reader.unfinished


@UNTIMED
@given(st.data(), st.lists(TEXTS), LINE_ENDS, st.sampled_from([b"", b"\xef\xbb\xbf"]))
def test_events_come_out_as_they_went_in(data, texts, line_end, bom):
    lines = []
    for text in texts:
        lines += [b"data: " + line for line in text.encode().split(b"\n")]
        lines += [b": comment", b"id: 1", b""]
    stream = bom + b"".join(line + line_end for line in lines)
    assert events_in(cut(data, stream)) == ([text.encode() for text in texts], b"")


@UNTIMED
@given(
    st.data(), st.lists(st.sampled_from([b"data", b":", b" ", b"\r", b"\n", b"x", b"\xef\xbb\xbf"]))
)
def test_any_bytes_give_the_same_events_however_they_are_cut(data, parts):
    stream = b"".join(parts)
    assert events_in(cut(data, stream)) == events_in([stream])


@pytest.mark.parametrize("stream", [b"\xef\xbb\xbfdata: x", b": hello\ndata:x"])
def test_an_unfinished_event_is_read_like_any_other(stream):
    assert events_in([stream]) == ([], b"x")


@pytest.mark.parametrize(
    "pieces", [[b"data: " + b"x" * 99], [b"data: x\n"] * 99, [b"x"] * 99, [b":" * 99 + b"\n"]]
)
def test_an_event_that_never_ends_is_bounded(pieces):
    reader = EventReader(64)
    with pytest.raises(ReplicaError, match="max_event"):
        for piece in pieces:
            reader.feed(piece)


@UNTIMED
@given(st.data(), TEXTS, st.sampled_from(["chat", "completions"]))
def test_openais_text(data, text, api):
    parts = [{"delta": {"content": p}} if api == "chat" else {"text": p} for p in cut(data, text)]
    parts[-1]["finish_reason"] = "stop"
    stream = framed([*({"choices": [part]} for part in parts), b"[DONE]"])

    [choice] = read_stream(decoder_for(api, "generic", True), cut(data, stream)).choices
    assert (choice.text, choice.finish.reason) == (text, "stop")


@UNTIMED
@given(st.data(), TEXTS, st.sampled_from(["triton-vllm", "triton-trtllm", "triton-llmapi"]))
def test_tritons_text_even_if_events_split_its_characters(data, text, engine):
    pieces = cut(data, text.encode())
    if engine == "triton-llmapi":
        pieces = itertools.accumulate(pieces)
    stream = framed({"text_output": p.decode("utf-8", "surrogateescape")} for p in pieces)
    decoder = decoder_for("triton", engine, True)

    reply = read_stream(decoder, cut(data, stream))
    assert ("".join(choice.text for choice in reply.choices), decoder.damaged) == (text, False)


NAMES = st.sampled_from(
    [
        *("choices", "index", "delta", "message", "content", "text", "reasoning", "finish_reason"),
        *("tool_calls", "function", "name", "arguments", "id", "logprobs", "tokens", "token"),
        *("token_logprobs", "top_logprobs", "logprob", "usage", "prompt_tokens", "error", "code"),
        *("completion_tokens", "text_output", "num_output_tokens", "num_input_tokens"),
    ]
)
VALUES = st.recursive(
    st.sampled_from([None, True, 0, 1, -1, 0.5, "", "x", "[1]", "stop"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=6,
)
TOKEN = {"token": "a", "logprob": -1, "top_logprobs": [{"token": "a", "logprob": -1}]}
CALL = {"index": 0, "id": "c", "function": {"name": "f", "arguments": "{}"}}
USAGE = {"prompt_tokens": 1, "completion_tokens": 1}
SCORES = {"tokens": ["a"], "token_logprobs": [-1], "top_logprobs": [{"a": -1}], "text_offset": [0]}
SOUND = {
    "chat": {
        "choices": [
            {
                "index": 0,
                "delta": {"content": "a", "tool_calls": [CALL]},
                "logprobs": {"content": [TOKEN]},
                "finish_reason": "stop",
            }
        ],
        "usage": USAGE,
    },
    "completions": {
        "choices": [{"text": "a", "logprobs": SCORES, "finish_reason": "stop"}],
        "usage": USAGE,
    },
    "triton": {
        "text_output": "a",
        "finish_reason": "stop",
        "num_input_tokens": 1,
        "num_output_tokens": 1,
        "logprobs": '[{"1":{"logprob":-1,"decoded_token":"a"}}]',
    },
}


def spoiled(data, value):
    """The value, with one part of it replaced."""
    if not isinstance(value, dict | list) or data.draw(st.integers(0, 7)) == 7:
        return data.draw(VALUES)
    place = data.draw(
        st.sampled_from(list(value if isinstance(value, dict) else range(len(value))))
    )
    changed = value.copy()
    changed[place] = spoiled(data, value[place])
    return changed


@settings(deadline=None, max_examples=500)
@given(st.data(), st.sampled_from(list(SOUND)))
def test_a_spoiled_answer_is_either_the_replicas_error_or_fit_for_every_front(data, api):
    decoder = decoder_for(api, "triton-vllm" if api == "triton" else "generic", True)
    try:
        events = decoder.decode(orjson.dumps(spoiled(data, SOUND[api])))
    except GatewayError:
        return
    if any(getattr(event, "choice", 0) for event in events):
        return  # A generation refuses a choice that was not asked for.
    collect(events)
    for front, body in [
        (chat.FRONT, {"model": "m", "messages": [{"role": "user"}]}),
        (completions.FRONT, {"model": "m", "prompt": "x"}),
        (triton.front("m", "1", True, Limits()), {"text_input": "x", "return_logprobs": True}),
    ]:
        _, encoder = front.decode(body)
        assert (encoder.feed(events) + encoder.finish()).endswith(b"\n\n")
