"""A stream survives its replica's death, or ends in an error where it could not go on soundly."""

import json

import pytest

from tests.fronts.streams import read_message, read_response
from tests.support.answers import user
from tests.support.fleet import HERMES, preferred
from tests.support.pending import Pending, connect
from tests.support.process import wait_for
from tests.support.replicas import (
    CUT,
    END,
    HANG,
    Fail,
    Gate,
    LlamaCpp,
    Ollama,
    Raw,
    TritonEnsemble,
    TritonLlmApi,
    TritonVllm,
    Vllm,
)
from tests.support.stories import TOOLS, Story

STORY = Story(length=40, snag=15)
WORDS = STORY.words()
SCHEMA = {"type": "json_schema", "json_schema": {"name": "any", "schema": {"type": "object"}}}


def prompt_of(request):
    return request.json.get("text_input") or request.json["prompt"]


def limit_of(request):
    return getattr(request, "options", request.json)["max_tokens"]


@pytest.mark.parametrize(
    ("kind", "front"), [(TritonVllm, "chat"), (Vllm, "completions"), (Vllm, "triton")]
)
def test_a_stream_outlives_a_killed_replica(fleet, transport, victim, teller, kind, front):
    first, second = victim(kind), teller(kind)
    model = fleet.serve(preferred(first), second)
    ask = {"prompt": STORY.prompt, "front": front, "max_tokens": 100, "temperature": 0}
    pending = model.send(True, **ask).read_until("\n\n", STORY.snag)
    first.kill()
    answer = pending.answer()
    assert answer.outcome == (WORDS, "stop")
    resumed = second.last
    log = model.log_of(pending)
    assert (log["resumes"], log.get("retries"), log["unstorable"]) == (1, None, "resumed")

    whole = model.ask(True, **ask)
    assert whole.headers["x-gateway-cache"] == "miss"
    assert (answer.outcome, answer.usage) == (whole.outcome, whole.usage)
    told = prompt_of(resumed).removeprefix(prompt_of(second.last))
    assert told and WORDS.startswith(told)
    assert limit_of(resumed) == 100 - len(told)


def test_a_stream_outlives_a_frozen_replica(fleet, transport, victim, teller):
    first = victim(TritonVllm)
    health = {"interval": 0.1, "timeout": 0.5}
    model = fleet.serve(preferred(first), teller(TritonVllm), health=health)
    model.until("state", "healthy", "healthy")
    pending = model.send(True, STORY.prompt).read_until("\n\n", STORY.snag)
    first.freeze()
    assert pending.answer().outcome == (WORDS, "stop")
    assert model.each("state")[0] == "frozen"


def test_a_tool_call_is_resumed_at_any_character(fleet, transport, victim, teller):
    first = victim(TritonVllm)
    model = fleet.serve(preferred(first), teller(TritonVllm))
    story = Story(length=8, call=1)
    snags = range(len(story.text()))
    # Each stream hangs at another character, and one kill breaks them all.
    streams = [model.send(True, Story(0, 8, 1, 0, snag).prompt, tools=TOOLS) for snag in snags]
    wait_for(lambda: first.in_flight == len(streams))
    streams[-1].read_until("arguments")
    first.kill()
    for pending in streams:
        answer = pending.answer()
        [call] = answer.only.calls
        assert (call["name"], json.loads(call["arguments"])) == ("note", {"text": story.words()})
        assert answer.outcome == ("", "tool_calls")
        assert answer.usage[1] == len(story.text())
    assert model.log_of(streams[-1])["resumes"] == 1


@pytest.mark.parametrize("kind", [TritonVllm, TritonEnsemble, TritonLlmApi, Vllm, LlamaCpp])
@pytest.mark.parametrize(
    "end", [CUT, Fail(), Raw(b"data: {nonsense\n\n")], ids=["cut", "error", "junk"]
)
def test_every_raw_backend_resumes_after_every_kind_of_break(fleet, teller, kind, end):
    first, second = teller(kind), teller(kind)
    api = "completions" if kind in (Vllm, LlamaCpp) else "triton"
    model = fleet.serve(preferred(first), second, api=api)
    unbroken = model.ask(True, STORY.prompt)
    first.script(*WORDS[:9], end, HANG)
    answer = model.ask(True, STORY.prompt)
    assert (answer.outcome, answer.usage) == ((WORDS, "stop"), unbroken.usage)
    assert prompt_of(second.last) == prompt_of(first.last) + WORDS[:9]


@pytest.mark.parametrize("kind", [Vllm, TritonVllm, TritonLlmApi])
def test_a_clean_end_without_the_promised_finish_is_a_break(fleet, teller, kind):
    first = teller(kind)
    model = fleet.serve(preferred(first), teller(kind))
    first.script(*WORDS[:9], END)
    assert model.ask(True, STORY.prompt, "completions", max_tokens=99).outcome == (WORDS, "stop")


def test_a_silent_stream_resumes_when_it_times_out(fleet, teller):
    model = fleet.serve(
        preferred(teller(TritonVllm, snags=True)), teller(TritonVllm), timeouts={"idle": 1}
    )
    assert model.ask(True, STORY.prompt).outcome == (WORDS, "stop")


def test_a_stream_may_go_back_and_forth(fleet, teller):
    first, second = teller(TritonVllm), teller(TritonVllm)
    model = fleet.serve(preferred(first), second)
    for turn, replica in enumerate([first, second, first, second]):
        replica.script(*WORDS[5 * turn : 5 * turn + 5], CUT)
    answer = model.ask(True, STORY.prompt, max_tokens=30)
    assert (answer.outcome, answer.usage[1]) == ((WORDS[:30], "length"), 30)
    assert model.log_of(answer)["resumes"] == 4


def test_a_break_at_the_limit_needs_no_other_generation(fleet, teller):
    first, second = teller(TritonVllm), teller(TritonVllm)
    model = fleet.serve(preferred(first), second)
    first.script(*WORDS[:9], CUT)
    assert model.ask(True, STORY.prompt, max_tokens=9).outcome == (WORDS[:9], "length")
    assert not second.requests


def test_the_servers_own_default_limit_does_not_start_again(fleet, teller):
    first = teller(Vllm)
    model = fleet.serve(preferred(first), teller(Vllm))
    unbroken = model.ask(True, STORY.prompt, "completions")
    first.script(*WORDS[:9], CUT)
    answer = model.ask(True, STORY.prompt, "completions")
    assert answer.outcome == unbroken.outcome == (WORDS[:16], "length")


@pytest.mark.parametrize("kind", [Vllm, TritonVllm])
@pytest.mark.parametrize("limit", ["max_tokens", "max_completion_tokens"])
def test_both_token_limits_are_reduced(fleet, teller, kind, limit):
    first, second = teller(kind), teller(kind)
    model = fleet.serve(preferred(first), second, api="completions" if kind is Vllm else "triton")
    first.script(*WORDS[:9], CUT)
    answer = model.ask(True, STORY.prompt, min_tokens=12, **{limit: 20})
    assert (answer.outcome, answer.usage[1]) == ((WORDS[:20], "length"), 20)
    assert getattr(second.last, "options", second.last.json)["min_tokens"] == 3


def test_reasoning_is_resumed_at_any_character(fleet, stage):
    text = "<think>hm, é</think>It is 4."
    first, second = stage.start(TritonVllm()), stage.start(TritonVllm())
    thinking = HERMES.replace('message.content or ""', 'message.content.split("</think>")[-1]')
    tokenizer = stage.tokenizer(template=thinking)
    model = fleet.serve(preferred(first), second, tokenizer=tokenizer, retry={"floor": 100})
    gate, cuts = Gate(), range(1, len(text))
    for cut in cuts:
        first.script(*text[:cut], gate, CUT)
    second.always(lambda request: list(text.removeprefix(prompt_of(request).split("\n")[-1])))
    streams = [model.send(True) for _ in cuts]
    wait_for(lambda: gate.arrived == len(cuts))
    gate.open()
    for pending in streams:
        choice = pending.answer().only
        assert (choice.reasoning, choice.text) == ("hm, é", "It is 4.")
    assert len(second.requests) == len(cuts)


def test_a_stop_string_may_span_the_break(fleet, teller):
    first = teller(TritonVllm, heeds_stop=False)
    model = fleet.serve(preferred(first), teller(TritonVllm))
    first.script(*WORDS[:12], CUT)
    assert model.ask(True, STORY.prompt, stop=WORDS[10:15]).outcome == (WORDS[:10], "stop")


@pytest.mark.parametrize("kind", [Vllm, TritonVllm, TritonLlmApi, LlamaCpp])
@pytest.mark.parametrize("limit", [13, 20, 99])
def test_tokens_that_the_replica_held_back_count_once(fleet, teller, kind, limit):
    first = teller(kind)
    model = fleet.serve(preferred(first), teller(kind))
    # The replica dies with three tokens that might begin the stop string.
    ask = {"front": "completions", "stop": WORDS[10:13] + "!", "max_tokens": limit}
    unbroken = model.ask(True, STORY.prompt, **ask)
    first.script(*WORDS[:13], CUT)
    answer = model.ask(True, STORY.prompt, **ask)
    assert (answer.text, answer.usage) == (WORDS[:limit], unbroken.usage)
    assert model.log_of(answer)["resumes"] == 1


def test_half_a_character_before_the_break_counts_once(fleet, stage):
    first, second = stage.start(TritonVllm()), stage.start(TritonVllm())
    model = fleet.serve(preferred(first), second)
    first.script("a", b"\xc3", CUT)
    second.script(b"\xc3", b"\xa9")
    answer = model.ask(True)
    assert (answer.text, answer.usage[1]) == ("aé", 3)


@pytest.mark.parametrize("kind", [Vllm, TritonVllm])
def test_every_choice_is_resumed(fleet, teller, kind):
    first = teller(kind)
    model = fleet.serve(preferred(first), teller(kind))
    ask = {"prompt": STORY.prompt, "front": "completions", "n": 2, "max_tokens": 99}
    unbroken = model.ask(True, **ask)
    first.always(*WORDS[:9], CUT)
    answer = model.ask(True, **ask)
    assert (answer.texts, answer.usage) == ([WORDS, WORDS], unbroken.usage)


def test_responses_and_messages_see_one_answer(fleet, teller):
    first = teller(TritonVllm)
    model = fleet.serve(preferred(first), teller(TritonVllm))

    def broken(path, **body):
        first.script(*WORDS[:9], CUT)
        body |= {"model": model.name, "stream": True}
        return Pending(connect(model.gateway), path, body).read_all().content

    response = read_response(broken("/v1/responses", input=STORY.prompt))
    assert [item["content"][0]["text"] for item in response["output"]] == [WORDS]
    message = read_message(broken("/v1/messages", messages=[user(STORY.prompt)], max_tokens=99))
    assert [block["text"] for block in message["content"]] == [WORDS]
    assert response["usage"]["output_tokens"] == message["usage"]["output_tokens"] == len(WORDS)


def assert_broken(model, answer):
    assert (answer.status, answer.code) == (200, "replica_failed")
    assert answer.choices[0].finish_reason is None
    assert "resumes" not in model.log_of(answer)


@pytest.mark.parametrize(
    "options",
    [
        {"response_format": SCHEMA},
        {"guided_regex": ".*"},
        {"tools": TOOLS, "tool_choice": "required"},
        {"logprobs": True},
        {"seed": 0},
        {"presence_penalty": 0.5},
        {"frequency_penalty": -0.5},
    ],
    ids=lambda options: list(options)[-1],
)
def test_options_that_depend_on_the_text_so_far_give_an_error(fleet, teller, options):
    first, second = teller(Vllm), teller(Vllm)
    model = fleet.serve(preferred(first), second, api="completions")
    first.script('{"name": "note", "arguments": {"text": "', "a", "b", CUT)
    assert_broken(model, model.ask(True, STORY.prompt, **options))
    assert not second.requests


@pytest.mark.parametrize(
    "options",
    [
        {"prompt": [72, 105]},
        {"logprobs": 0},
        {"echo": True},
        {"suffix": "end"},
        {"truncate_prompt_tokens": 1},
    ],
    ids=lambda options: list(options)[-1],
)
def test_a_completion_whose_prompt_cannot_grow_gives_an_error(fleet, stage, options):
    first, second = stage.start(Vllm()), stage.start(Vllm())
    model = fleet.serve(preferred(first), second)
    first.script("a", "b", CUT)
    assert_broken(model, model.ask(True, front="completions", **options))
    assert not second.requests


def test_a_stream_that_cannot_move_waits_for_its_frozen_replica(fleet, victim, teller):
    first, second, story = victim(Vllm), teller(Vllm), Story(length=60, pause=100)
    model = fleet.serve(preferred(first), second, health={"interval": 0.1, "timeout": 0.5})
    model.until("state", "healthy", "healthy")
    pending = model.send(True, story.prompt, seed=1).read_until("\n\n")
    first.freeze()
    model.until("state", "frozen", "healthy")
    first.thaw()
    assert pending.answer().outcome == (story.words(), "stop")
    assert not second.requests


@pytest.mark.parametrize(("kind", "front"), [(Ollama, "chat"), (Ollama, "completions")])
def test_a_prompt_that_the_replica_templates_gives_an_error(fleet, teller, kind, front):
    first, second = teller(kind), teller(kind)
    model = fleet.serve(preferred(first), second)
    first.script(*WORDS[:9], CUT)
    answer = model.ask(True, STORY.prompt, front)
    assert_broken(model, answer)
    assert (answer.choices[0].text, second.requests) == (WORDS[:9], [])


def test_a_lone_replicas_death_gives_an_error(fleet, transport, victim):
    only = victim(TritonVllm)
    model = fleet.serve(only, queue={"wait_for_replica": 0.1})
    pending = model.send(True, STORY.prompt).read_until("\n\n", STORY.snag)
    only.kill()
    assert_broken(model, pending.answer())


def test_an_unsound_request_is_still_retried_before_its_first_token(fleet, teller, stream):
    first = teller(Vllm)
    model = fleet.serve(preferred(first), teller(Vllm))
    first.script(*() if stream else "wrong", CUT)
    assert model.ask(stream, STORY.prompt, seed=1).outcome == (WORDS, "stop")
