"""A chat that is relayed to a replica's chat route survives that replica, where that is sound."""

import pytest

from tests.support.answers import user
from tests.support.fleet import preferred
from tests.support.replicas import (
    CUT,
    Call,
    ChatOnly,
    Fail,
    LlamaCpp,
    Ollama,
    SGLang,
    Tgi,
    Think,
    TritonVllm,
    Vllm,
    chatml,
)
from tests.support.stories import TOOLS, Story

STORY = Story(length=40)
WORDS = STORY.words()
ENGINES = [Vllm, SGLang, LlamaCpp, Tgi]


@pytest.fixture
def pair(fleet, teller):
    """Two replicas of a kind, of which the first gets the request, and their model."""

    def start(kind, other=None):
        first, second = teller(kind), teller(other or kind)
        return first, second, fleet.serve(preferred(first), second, retry={"floor": 100})

    return start


def assert_broken(answer, text):
    assert (answer.status, answer.code) == (200, "replica_failed"), answer
    assert (answer.choices[0].text, answer.choices[0].finish_reason) == (text, None)


@pytest.mark.parametrize("kind", ENGINES)
def test_a_break_at_any_character_gives_the_unbroken_answer(pair, kind):
    first, second, model = pair(kind)
    assert " " in WORDS
    unbroken = model.ask(True, STORY.prompt)
    for cut in range(1, len(WORDS) + 1):
        first.script(*WORDS[:cut], CUT)
        answer = model.ask(True, STORY.prompt)
        assert (answer.outcome, answer.usage) == ((WORDS, "stop"), unbroken.usage), cut
        model.ask(True, STORY.prompt)  # Three failures in a row would eject it.
    assert len(second.requests) == len(WORDS)


@pytest.mark.parametrize("limit", ["max_tokens", "max_completion_tokens"])
@pytest.mark.parametrize("cut", [9, 20])
def test_the_token_limit_covers_both_replicas(pair, limit, cut):
    first, _, model = pair(Vllm)
    first.script(*WORDS[:cut], CUT)
    answer = model.ask(True, STORY.prompt, **{limit: 20})
    assert (answer.outcome, answer.usage[1]) == ((WORDS[:20], "length"), 20)


@pytest.mark.parametrize(
    ("rest", "whole"),
    [
        (["\n\n", "Two"], "One.\n\nTwo"),
        (["\n", "\n\n  Two"], "One.\n\n\n  Two"),
        ([" Two"], "One.\n\nTwo"),
    ],
)
def test_space_that_a_template_would_trim_is_sent_once(pair, rest, whole):
    first, second, model = pair(Vllm)
    first.script("One", ".\n\n", CUT)
    second.script(*rest)
    assert model.ask(True).text == whole
    assert second.last.json["messages"][-1] == {"role": "assistant", "content": "One."}


def test_a_second_break_inside_the_space(pair):
    first, second, model = pair(Vllm)
    first.script("a", "\n", "\n", CUT)
    second.script("\n", CUT)
    first.script("\n", "\n", "b")
    answer = model.ask(True)
    assert (answer.text, answer.usage[1]) == ("a\n\nb", 4)


@pytest.mark.parametrize(("kind", "flag"), [(Vllm, True), (LlamaCpp, None)])
def test_the_clients_own_prefill_grows(pair, kind, flag):
    first, _, model = pair(kind)
    first.script(*WORDS[1:9], CUT)
    messages = [user(STORY.prompt), {"role": "assistant", "content": WORDS[0]}]
    options = {"continue_final_message": True, "add_generation_prompt": False} if flag else {}
    assert model.ask(True, messages=messages, **options).text == WORDS[1:]


def test_every_choice_is_continued(pair):
    first, _, model = pair(Vllm)
    first.script(*WORDS[:9], CUT)
    assert model.ask(True, STORY.prompt, n=2).texts == [WORDS] * 2


def test_a_call_may_follow_the_break(pair):
    first, second, model = pair(Vllm)
    first.script("I will", CUT)
    second.script(" note it.", Call("note"))
    answer = model.ask(True, tools=TOOLS)
    assert (answer.outcome, len(answer.only.calls)) == (("I will note it.", "tool_calls"), 1)


def prints_reasoning(request):
    *earlier, last = request.json["messages"]
    return chatml(earlier) + last.get("reasoning_content", "") + last["content"]


def drops_reasoning(request):
    *earlier, last = request.json["messages"]
    return chatml(earlier) + last["content"]


def with_template(replica, render):
    """Has the replica show the prompt that it would make, on its own route for that."""
    replica.route("POST", "/apply-template", lambda request: {"prompt": render(request)})
    replica.route("POST", "/tokenize", lambda request: {"tokens": list(render(request).encode())})
    replica.route("POST", "/detokenize", lambda r: {"prompt": bytes(r.json["tokens"]).decode()})


@pytest.mark.parametrize(
    ("kind", "said", "rest"),
    [
        (Vllm, [Think("Hm, so."), "One"], [" two"]),
        (LlamaCpp, [Think("Hm, so."), "One"], [" two"]),
        (LlamaCpp, [Think("Hm")], [Think(", so."), "One two"]),
    ],
)
def test_reasoning_goes_along_if_the_template_prints_it(pair, kind, said, rest):
    first, second, model = pair(kind)
    with_template(second, prints_reasoning)
    first.script(*said, CUT)
    second.script(*rest)
    answer = model.ask(True)
    assert (answer.only.reasoning, answer.text) == ("Hm, so.", "One two")
    assert second.last.json["messages"][-1]["reasoning_content"] == said[0].text


@pytest.mark.parametrize(
    ("kind", "render", "said"),
    [
        (Vllm, drops_reasoning, [Think("Hm."), "One"]),
        (LlamaCpp, drops_reasoning, [Think("Hm."), "One"]),
        (SGLang, prints_reasoning, [Think("Hm."), "One"]),
        (Vllm, prints_reasoning, [Think("Hm")]),
        (LlamaCpp, lambda request: chatml(request.json["messages"]), ["One"]),
        (Vllm, prints_reasoning, ["<think>", "Hm"]),
        (Vllm, prints_reasoning, ["One", Call("note")]),
        (Ollama, prints_reasoning, ["One"]),
        (ChatOnly, prints_reasoning, ["One"]),
    ],
)
def test_what_the_next_replica_would_not_see_gives_an_error(pair, kind, render, said):
    first, second, model = pair(kind)
    with_template(second, render)
    first.script(*said, CUT)
    assert_broken(model.ask(True), "".join(step for step in said if isinstance(step, str)))
    assert not second.requests
    assert model.each("failures") == [1, 0]


@pytest.mark.parametrize("rest", [Think("two"), Fail("No prefill here.", 400)])
def test_a_continuation_that_goes_wrong_is_not_the_clients_mistake(pair, rest):
    first, second, model = pair(Vllm)
    first.script("One", CUT)
    second.script(rest)
    answer = model.ask(True)
    assert_broken(answer, "One")
    assert not answer.choices[0].reasoning


@pytest.mark.parametrize("options", [{"seed": 1}, {"logprobs": True}, {"presence_penalty": 1}])
def test_options_that_depend_on_the_text_so_far_give_an_error(pair, options):
    first, _, model = pair(Vllm)
    first.script("One", CUT)
    assert_broken(model.ask(True, **options), "One")


def test_parsed_text_is_not_continued_as_raw_text(pair):
    first, second, model = pair(Vllm, TritonVllm)
    first.script("One", CUT)
    assert_broken(model.ask(True), "One")
    assert not second.requests
