import typing

import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.cache.entry import Recording, read_answer, seal
from gateway.core.events import (
    Arguments,
    CallStart,
    Event,
    Extra,
    Finish,
    Logprobs,
    Reasoning,
    Text,
    Usage,
    collect,
)
from tests.support.cache import END, Client, Numbering, model_of, until

EVENTS = [
    Extra(0, "chat", "envelope", {"system_fingerprint": "fp"}),
    Reasoning(0, "hm"),
    Logprobs(1, [{"token": "é", "logprob": -0.5, "bytes": [195, 169], "top_logprobs": []}]),
    Text(1, "é"),
    CallStart(0, 0, "call_1", "f"),
    Arguments(0, 0, '{"a":1}'),
    Finish(0, "tool_calls"),
    Finish(1, "stop", "END"),
    Usage(3, 4, {"prompt_tokens_details": {"cached_tokens": 2}}),
]
VERSION_1 = (
    'v1:c3c6540f:{"dropped":["top_a"],"events":['
    '["x",0,"chat","envelope",{"system_fingerprint":"fp"}],["r",0,"hm"],'
    '["l",1,[{"token":"é","logprob":-0.5,"bytes":[195,169],"top_logprobs":[]}]],["t",1,"é"],'
    '["c",0,0,"call_1","f"],["a",0,0,"{\\"a\\":1}"],["f",0,"tool_calls",null],["f",1,"stop","END"],'
    '["u",3,4,{"prompt_tokens_details":{"cached_tokens":2}}]]}'
).encode()


def entry_of(events, dropped=()):
    recording = Recording(2**24)
    for event in events:
        recording.add([event])
    return recording.to_entry(list(dropped))


def meaning(events):
    reply = collect(events)
    choices = [
        (c.text, c.reasoning, c.logprobs, c.finish, [(x.id, x.arguments) for x in c.calls.values()])
        for c in reply.choices
    ]
    return choices, reply.usage, reply.extras


def test_version_1_is_read_by_every_release():
    assert read_answer(VERSION_1) == (EVENTS, ["top_a"])


def test_every_kind_of_event_is_written():
    assert {type(event) for event in EVENTS} == set(typing.get_args(Event))
    assert entry_of(EVENTS, ["top_a"]) == VERSION_1


def test_any_cut_or_flipped_bit_is_noticed():
    for at in range(len(VERSION_1)):
        assert read_answer(VERSION_1[:at]) is None
        assert (
            read_answer(VERSION_1[:at] + bytes([VERSION_1[at] ^ 1]) + VERSION_1[at + 1 :]) is None
        )


@pytest.mark.parametrize(
    "payload",
    [b"\0", b"[]", b"{}", b'{"dropped":[],"events":[]}', b'{"dropped":[],"events":[["?",0]]}'],
)
def test_a_sound_entry_that_is_no_answer_is_refused(payload):
    assert read_answer(seal(payload)) is None


def test_a_long_answer_takes_little_more_than_its_text():
    assert len(entry_of([Text(0, "word ")] * 100_000 + END)) < 550_000


def test_what_json_cannot_carry_is_not_stored():
    assert entry_of([Text(0, "\ud800"), *END]) is None


choices = st.integers(0, 1)
texts = st.builds(str.__mul__, st.text(min_size=1, max_size=4), st.sampled_from([1, 1, 400]))
tokens = st.lists(st.fixed_dictionaries({"token": st.text(max_size=3)}), min_size=1, max_size=12)
pieces = st.one_of(
    st.builds(Text, choices, texts),
    st.builds(Reasoning, choices, texts),
    st.builds(Arguments, choices, st.just(0), texts),
    st.builds(Logprobs, choices, tokens),
    st.builds(Extra, choices, st.just("chat"), st.just("message"), st.just({"refusal": "no"})),
)


@settings(max_examples=50, deadline=None, derandomize=True, database=None)
@given(st.lists(pieces, max_size=80), st.booleans())
async def test_a_hit_means_the_same_as_the_answer(middle, stream):
    starts = [CallStart(0, 0, "a", "f"), CallStart(1, 0, "b", "g")]
    events = [*starts, *middle, Finish(1, "length"), *END]
    model = model_of()
    await Client(model, Numbering(events))
    hit = await Client(model, Numbering(), stream=stream)
    assert hit.log.cache == "hit"
    assert meaning(hit.events) == meaning(events)


async def test_a_whole_answer_is_replayed_in_small_batches_with_text_after_its_logprobs():
    token = {"token": "word ", "logprob": -1.0, "top_logprobs": [{"token": "x" * 50}] * 20}
    events = [Logprobs(0, [token] * 500), Text(0, "word " * 500), Text(1, "猫" * 100_000), *END]
    model = model_of()
    await Client(model, Numbering(events), stream=False)
    hit = await Client(model, Numbering())
    assert meaning(hit.events) == meaning(events)
    assert max(len(orjson.dumps(batch)) for batch in hit.batches) < 64_000
    assert hit.events[:2] == [Logprobs(0, [token] * 4), Text(0, "word " * 4)]


async def test_a_replay_waits_for_its_reader():
    model = model_of()
    await Client(model, Numbering([Text(0, "x" * 100_000), *END]))
    slow = Client(model, Numbering())
    slow.stall()
    await until(lambda: slow.batches)
    await Client(model, Numbering())
    assert len(slow.batches) == 1
    slow.resume()
    assert (await slow).text == "x" * 100_000
