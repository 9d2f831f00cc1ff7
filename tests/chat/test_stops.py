from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.chat.stops import AnswerStops, StopMatcher
from gateway.core.events import CallStart, Finish, Logprobs, Reasoning, Text, Usage

END = "<|end|>"
LENGTH = Finish(0, "length")
# Few letters, so that stops overlap. Most mean something in a regular expression.
LETTERS = "ab^]\\-猫"


def run(chunks, stops, end_tokens=(), include=False, finish=LENGTH, batched=False):
    matcher = StopMatcher(stops, tuple(end_tokens), include)
    events = [*(Text(0, chunk) for chunk in chunks), finish]
    batches = [events] if batched else [[event] for event in events]
    *texts, last = [event for batch in batches for event in matcher.feed(batch)]
    return "".join(event.text for event in texts), last


def letter_by_letter(text, stops, end_tokens, include):
    for end in range(len(text) + 1):
        for stop in sorted([*stops, *end_tokens], key=len, reverse=True):
            if text[:end].endswith(stop):
                kept = end if include and stop in stops else end - len(stop)
                return text[:kept], Finish(0, "stop", stop if stop in stops else None)
    return text, LENGTH


stop_strings = st.text(LETTERS, min_size=1, max_size=4)


@settings(deadline=None, max_examples=400)
@given(
    stops=st.lists(stop_strings, min_size=1, max_size=3),
    end_tokens=st.lists(stop_strings, max_size=2),
    include=st.booleans(),
    batched=st.booleans(),
    data=st.data(),
)
def test_how_the_text_is_cut_never_matters(stops, end_tokens, include, batched, data):
    beginnings = [stop[:n] for stop in stops + end_tokens for n in range(1, len(stop) + 1)]
    text = "".join(data.draw(st.lists(st.sampled_from([*LETTERS, *beginnings]), max_size=10)))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)))))
    chunks = [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]
    expected = letter_by_letter(text, stops, end_tokens, include)
    assert run(chunks, stops, end_tokens, include, batched=batched) == expected


def test_a_stop_across_chunks_leaks_nothing():
    assert run(["one E", "ND two", "three"], ["END"]) == ("one ", Finish(0, "stop", "END"))


def test_held_text_is_delivered_when_the_answer_ends():
    assert run(["one E"], ["END"]) == ("one E", LENGTH)


def test_only_what_may_become_a_stop_is_held():
    matcher = StopMatcher(["END"], (), False)
    assert matcher.feed([Text(2, "Even EN")]) == [Text(2, "Even ")]
    assert matcher.feed([Text(2, "OUGH")]) == [Text(2, "ENOUGH")]


def test_the_clients_stop_can_be_included_but_an_end_token_never():
    assert run(["aEND"], ["END"], [END], include=True)[0] == "aEND"
    assert run([f"a{END}b"], ["END"], [END], include=True) == ("a", Finish(0, "stop"))


@pytest.mark.parametrize(("matched", "reported"), [("END", "END"), (END, None), (258, None)])
def test_an_end_token_that_the_replica_names_is_not_reported(matched, reported):
    _, finish = run(["a"], ["END"], [END], finish=Finish(0, "stop", matched))
    assert finish == Finish(0, "stop", reported)


def test_other_events_pass():
    events = [Logprobs(0, []), Text(0, "a"), LENGTH, Usage(1, 1)]
    assert StopMatcher(["END"], (), False).feed(events) == events


def answer_stopped(*events):
    stage = AnswerStops(["END"], include=False)
    return [passed for event in events for passed in stage.feed([event])]


def test_stops_after_the_parser_leave_reasoning_alone():
    events = answer_stopped(Reasoning(0, "END"), Text(0, "a E"), Text(0, "ND b"), Finish(0, "stop"))
    assert events == [Reasoning(0, "END"), Text(0, "a "), Finish(0, "stop", "END")]


def test_a_call_releases_held_text_and_stays_a_call():
    call = CallStart(0, 0, "1", "f")
    assert answer_stopped(Text(0, "E"), call, Text(0, "END")) == [
        Text(0, "E"),
        call,
        Finish(0, "tool_calls", "END"),
    ]
