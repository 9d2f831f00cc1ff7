"""An answer is the same whole, streamed and cached, and wherever the replica cuts it."""

import itertools
import json
from dataclasses import dataclass, replace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.end_to_end.properties.fronts import (
    CONVERSING,
    FRONTS,
    MODELS,
    UNSHRUNK,
    hear,
    request_in,
)
from tests.support.replicas import HANG, Call, Finish, Raw, Think

NO_STORE = {"cache-control": "no-store"}
_QUESTIONS = itertools.count()


@dataclass
class Saying:
    reasoning: str = ""
    text: str = ""
    cities: tuple = ()  # One call for each.
    missing: int = 0  # Characters at the end that the token limit cuts off.

    @property
    def arguments(self):
        return [json.dumps({"city": city}, ensure_ascii=False) for city in self.cities]

    @property
    def raw(self):
        """As the template teaches a model to write it."""
        thought = f"<think>{self.reasoning}</think>" if self.reasoning else ""
        calls = (f'{{"name": "weather", "arguments": {given}}}' for given in self.arguments)
        text = thought + self.text + "".join(f"<tool_call>\n{c}\n</tool_call>" for c in calls)
        return text[: max(len(text) - self.missing, 0)]

    def script(self, sizes):
        def steps(request):
            ending = [Finish("length")] if self.missing else []
            if "messages" not in request.json:
                return [*cut(self.raw, sizes), *ending]
            calls = [Call("weather", given) for given in self.arguments]
            if calls and self.missing:
                calls[-1].arguments = calls[-1].arguments[: -self.missing]
            thoughts = map(Think, cut(self.reasoning, sizes))
            return [*thoughts, *cut(self.text, sizes), *calls, *ending]

        return steps


def cut(text, sizes):
    pieces, sizes = [], itertools.cycle(sizes)
    while text:
        size = next(sizes)
        pieces.append(text[:size])
        text = text[size:]
    return pieces


words = st.lists(
    st.sampled_from(
        ["a", " ", "\n", '"', "\\", "}", "猫", "😀", "\u2028", "E", "END", "<", "<tool"]
    ),
    max_size=6,
).map("".join)
sayings = st.builds(
    Saying, words, words, st.lists(words, max_size=2), st.just(0) | st.integers(1, 40)
)
sizes = st.lists(st.integers(1, 12), min_size=1, max_size=4)
stops = st.sampled_from([[], [], ["END"], ["a\n", "猫"]])


@pytest.mark.parametrize("model", MODELS)
@settings(max_examples=4, phases=UNSHRUNK)
@given(saying=sayings, sizes=sizes, stop=stops, first_streams=st.booleans())
@example(saying=Saying(), sizes=[1], stop=[], first_streams=True)
@example(saying=Saying("Hm.", "猫 <", ["}", "é"]), sizes=[1], stop=[], first_streams=True)
@example(saying=Saying("", "one END two"), sizes=[5], stop=["END"], first_streams=False)
def test_whole_streamed_and_cached_are_equal_however_it_is_cut(
    gateway, replicas, model, saying, sizes, stop, first_streams
):
    replica = replicas[model]
    for front in FRONTS:
        turns = [("user", f"Question {next(_QUESTIONS):06}")]
        options = {"temperature": 0, "max_tokens": 1000, **({"stop": stop} if stop else {})}

        def ask(stream, cache, headers=None, front=front, turns=turns, options=options):
            path, body = request_in(front, model, stream, turns, tools=True, **options)
            response = gateway.http.post(path, json=body, headers=headers)
            heard = hear(front, response, stream)
            assert response.headers["x-gateway-cache"] == cache, front
            return heard

        replica.always(saying.script(sizes))
        first = ask(first_streams, "miss")
        assert ask(not first_streams, "bypass", NO_STORE) == first, front
        assert ask(False, "hit") == ask(True, "hit") == first, front

        # A scripted replica counts each piece as a token.
        replica.always(saying.script([1000]))
        assert replace(ask(True, "bypass", NO_STORE), usage=first.usage) == first, front

        if not stop and not saying.missing:
            check_against_what_was_said(first, saying, front, "messages" in replica.last.json)


def test_usage_ends_at_a_stop_string_however_the_stream_is_read(gateway, replicas):
    chunks = [{"choices": [{"index": 0, "text": text}]} for text in ("one ", "END", " two")]
    chunks.append({"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 99}})
    events = [b"data: %b\n\n" % json.dumps(chunk).encode() for chunk in chunks]
    path, body = request_in("chat", "completions-only", False, [("user", "Hi")], stop=["END"])
    for first_read in (events, events[:3]):
        replicas["completions-only"].script(Raw(b"".join(first_read)), HANG)
        usage = gateway.http.post(path, json=body, headers=NO_STORE).json()["usage"]
        assert usage["completion_tokens"] == len("one END")


def check_against_what_was_said(heard, saying, front, on_chat_route):
    if front not in CONVERSING:
        assert heard.text == (saying.text if on_chat_route else saying.raw)
        return
    # The space around a marker belongs to the marker.
    assert heard.reasoning.strip() == saying.reasoning.strip()
    assert heard.text.strip() == saying.text.strip()
    calls = [(name, json.loads(arguments)) for name, arguments in heard.calls]
    assert calls == [("weather", {"city": city}) for city in saying.cities]
