"""Every client's way of asking for more or less thought, on every template's way of taking it."""

import pytest

from gateway.chat.thinking import LEVELS
from tests.chat.templates import looping, prompter, refusing, system, user

REASONING = looping("<|{{ m.role }}|><think>{{ m.reasoning }}</think>{{ m.content }}<|end|>")
SWITCHES = [
    "{{ 'OFF' if enable_thinking is false }}",
    "{{ 'OFF' if not thinking | default(true) }}",
    "{{ 'OFF' if disable_reasoning }}",
    "{{ 'OFF' if thinking_mode == 'disabled' }}",
    "{{ 'OFF' if thinking_budget == 0 }}",
    "{{ {'none': 'OFF', 'high': ''}[reasoning_effort or 'high'] }}",
    "{{ 'OFF' if reasoning_effort == 'no_think' else 'a lot' if reasoning_effort == 'high' }}",
    "{{ 'OFF' if '/no_think' in messages[0].content }}",
]
OFF = [
    {"reasoning_effort": "none"},
    {"chat_template_kwargs": {"enable_thinking": False}},
    {"chat_template_kwargs": {"thinking": False}},
    {"chat_template_kwargs": {"thinking": False}, "reasoning_effort": "high"},
    {"enable_thinking": False},
    {"thinking": {"type": "disabled"}},
    {"think": False},
    {"reasoning": {"enabled": False}},
    {"reasoning": {"effort": "none"}},
    {"thinking_budget": 0},
]
ON = [{}, {"reasoning_effort": "low"}, {"thinking": {"type": "enabled"}}, {"think": True}]


def ask(model, **fields):
    return model.prompt({"messages": [system("S"), user("hi")], **fields})


@pytest.mark.parametrize("switch", SWITCHES)
def test_every_way_of_switching_off_reaches_every_switch(switch):
    model = prompter(switch + REASONING)
    assert [fields for fields in OFF if "OFF" not in ask(model, **fields).text] == []
    assert [fields for fields in ON if "OFF" in ask(model, **fields).text] == []
    assert [ask(model, **fields).dropped for fields in OFF] == [()] * len(OFF)


def test_a_switch_that_the_model_lacks_is_named():
    assert ask(prompter(REASONING), enable_thinking=False).dropped == ("enable_thinking",)
    assert ask(prompter(looping()), enable_thinking=False).dropped == ()


def test_only_what_was_honoured_whole_is_consumed():
    model = prompter(SWITCHES[0] + REASONING)
    assert ask(model, think=False, thinking_budget=0).consumed == ("thinking_budget", "think")
    assert ask(model, thinking={"type": "enabled", "budget_tokens": 9}).consumed == ()


def test_a_variable_that_the_client_sets_is_left_alone():
    model = prompter("{{ thinking_mode if thinking_mode in ['disabled', 'own'] }}" + looping())
    options = {"thinking_mode": "own"}
    assert ask(model, think=False, chat_template_kwargs=options).text.startswith("own<")


def test_what_only_concerns_the_history_is_no_switch():
    model = prompter("{{ 'KEPT' if preserve_thinking and messages | length > 1 }}" + looping())
    assert "KEPT" not in ask(model, think=True).text


def strict(name, *levels):
    return refusing(f"{name} is defined and {name} not in {list(levels)}") + f"{{{{ {name} }}}}"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (
            strict("reasoning_effort", "low", "medium", "xhigh"),
            "low low low medium xhigh xhigh xhigh",
        ),
        (strict("reasoning_effort", "none", "high"), "none high high high high high high"),
        (strict("thinking_effort", "low", "high", "max"), "low low low high high max max"),
        ("{{ reasoning_strength }}", "low low low medium high high high"),
        ("{{ 'max' if reasoning_effort == 'max' else '-' }}", "- - - - - max max"),
        (
            "{{ reasoning_effort if reasoning_effort in ['low', 'high'] else 'max' }}",
            "low low low high high max max",
        ),
    ],
)
def test_each_level_becomes_the_nearest_that_the_template_takes(source, expected):
    model = prompter(source + looping())
    prompts = [ask(model, reasoning_effort=level).text for level in LEVELS]
    assert " ".join(prompt.partition("<")[0] for prompt in prompts) == expected


def test_with_a_switch_none_is_not_sent_as_a_level():
    model = prompter(strict("reasoning_effort", "low", "high") + SWITCHES[0] + looping())
    assert ask(model, reasoning_effort="none").text.startswith("OFF<")
