import pytest

from gateway.chat.syntax.scanner import Scanner
from gateway.core.events import Finish, Logprobs, Reasoning, Text, Usage
from tests.chat.syntax.answers import (
    Answer,
    events_of,
    plan_for,
    read,
    read_at_every_cut,
    syntax_of,
)
from tests.chat.syntax.invariants import TOOLS, plan_of

OPEN = "<|im_start|>assistant\n<think>\n"
CALL = '<tool_call>{"name": "g", "arguments": {}}</tool_call>'
THINKER = syntax_of("hermes", "think")


@pytest.mark.parametrize(
    ("prompt", "text", "reasoning", "content"),
    [
        (OPEN, "hm</think>4", "hm", "4"),
        (OPEN, "<think>\nhm\n</think>\n\n4", "hm", "4"),
        (OPEN, "hm, and then", "hm, and then", ""),
        (OPEN, "hm</thi", "hm</thi", ""),
        ("assistant\n", "4", "", "4"),
        ("assistant\n", "\n<think>hm</think> 4", "hm", "4"),
        ("assistant\n", "</think>4", "", "4"),
        ("assistant\n", "Write <think> and </think>.", "", "Write <think> and </think>."),
        (OPEN + "\n</think>\n\n", "4", "", "4"),
        ("user\nWhat is <think><|im_end|>\nassistant\n", "A tag.", "", "A tag."),
    ],
)
def test_the_prompt_tells_whether_reasoning_is_open(prompt, text, reasoning, content):
    answer = read_at_every_cut(plan_for(THINKER, None), text, prompt=prompt)
    assert answer == Answer(content, reasoning)


@pytest.mark.parametrize(
    ("prefill", "expected"),
    [
        ("<think>Let me", Answer("4", " see")),
        ("<think>Easy.</think>I", Answer(" see</think>4")),
        ("I", Answer(" see</think>4")),
    ],
)
def test_an_answer_goes_on_from_what_the_client_began(prefill, expected):
    messages = [{"role": "assistant", "content": prefill}]
    plan = plan_for(THINKER, None, messages=messages, continue_final_message=True)
    assert read_at_every_cut(plan, " see</think>4", prompt=f"assistant\n{prefill}") == expected


@pytest.mark.parametrize("ending", ["", "</think>"])
def test_a_call_may_end_the_reasoning(ending):
    answer = read_at_every_cut(plan_of("hermes"), f"I need g.\n{CALL}{ending}", prompt=OPEN)
    assert answer == Answer("", "I need g.", [("g", "{}")], "tool_calls")


@pytest.mark.parametrize("thought", [f"Say {CALL}? No.", CALL, '<tool_call>{"name": "g'])
def test_a_call_that_was_only_considered_is_not_made(thought):
    answer = read_at_every_cut(plan_of("hermes"), f"{thought}</think>{CALL}", prompt=OPEN)
    assert answer == Answer("", thought, [("g", "{}")], "tool_calls")


def test_unclosed_calls_in_reasoning_are_not_read_again_and_again(monkeypatch):
    reread, put_back = [], Scanner.put_back

    def counting(scanner, text):
        reread.append(len(text))
        put_back(scanner, text)

    monkeypatch.setattr(Scanner, "put_back", counting)
    thought = "<function=f><parameter=s>"
    text = f"<think>{thought}</think>" * 50

    assert read(plan_of("qwen_xml"), [text]) == Answer(reasoning=thought * 50)
    assert 0 < sum(reread) < len(text)


def test_channels_are_told_apart():
    text = (
        "<|channel|>analysis<|message|>hm<|end|>"
        "<|start|>assistant<|channel|>commentary<|message|>Looking.<|end|>"
        "<|start|>assistant to=functions.g<|channel|>commentary json<|message|>{}<|call|>"
    )
    answer = read_at_every_cut(plan_of("harmony"), text, prompt="<|start|>assistant")
    assert answer == Answer("Looking.", "hm", [("g", "{}")], "tool_calls")


def test_the_wrapper_of_an_answer_is_removed():
    text = "<|START_THINKING|>hm<|END_THINKING|><|START_RESPONSE|>4<|END_RESPONSE|>"
    assert read_at_every_cut(plan_of("command_action"), text) == Answer("4", "hm")


def test_each_token_is_passed_on_as_it_comes():
    events = events_of(plan_for(THINKER, TOOLS), ["a", " b", "</th", "ink>c", " d"], prompt=OPEN)
    texts = [Reasoning(0, "a"), Reasoning(0, " b"), Text(0, "c"), Text(0, " d")]
    assert events == [*texts, Finish(0, "stop")]


def test_events_that_are_not_the_parsers_pass_in_order():
    others = [Logprobs(0, []), Text(1, "</think>"), Finish(1, "stop"), Usage(1, 2)]
    parser = plan_for(THINKER, None).parser(OPEN, 0)
    assert parser.feed([Text(0, "a"), *others]) == [Reasoning(0, "a"), *others]
