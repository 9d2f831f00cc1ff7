import json

import jsonschema
import pytest

from gateway.chat.syntax.prompting import write_calls
from gateway.config.known_formats import FORMATS
from gateway.core.errors import InvalidRequest
from tests.chat.syntax.answers import Answer, plan_for, read, read_at_every_cut, syntax_of, tool
from tests.chat.syntax.invariants import TOOLS, plan_of, reasoning_of

HERMES = syntax_of("hermes", "think")
TWO_CALLS = write_calls(FORMATS["hermes"], [("f", {"s": "x"}), ("g", {})])


def naming(name):
    return {"type": "function", "function": {"name": name}}


def fits(value, plan):
    return jsonschema.Draft202012Validator(plan.json_schema).is_valid(value)


def test_auto_shows_the_tools_and_constrains_nothing():
    plan = plan_for(HERMES, TOOLS)
    assert (plan.fields["tools"], plan.json_schema) == (TOOLS, None)
    assert plan.prompt_suffix("<think>\n") == ""
    assert {"<tool_call>", "</tool_call>", "</think>"} <= set(plan.markers)


def test_none_hides_the_tools_and_reads_no_calls():
    plan = plan_for(HERMES, TOOLS, tool_choice="none")
    assert "tools" not in plan.fields
    assert read(plan, TWO_CALLS) == Answer(TWO_CALLS)


def test_a_model_with_nothing_to_read_needs_no_parser_and_no_special_tokens():
    plan = plan_for(syntax_of("hermes"), None)
    assert (plan.parser("", 0), plan.markers) == (None, ())


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("choice", "text"),
    [("named", ' {"s": "x"}\n'), ("required", '[{"name": "f", "parameters": {"s": "x"}}]')],
)
def test_what_guided_decoding_allows_is_read_as_a_call(name, choice, text):
    plan = plan_of(name, choice)
    assert fits(json.loads(text), plan)
    opened = "assistant<think>" if reasoning_of(name) == "think" else "assistant"
    answer = read_at_every_cut(plan, text, prompt=opened + plan.prompt_suffix(opened))
    assert answer == Answer(calls=[("f", '{"s": "x"}')], finish="tool_calls")


def test_required_allows_only_calls_of_the_requests_tools():
    plan = plan_for(HERMES, TOOLS, tool_choice="required")
    f, g = {"name": "f", "parameters": {"s": "x"}}, {"name": "g", "parameters": {}}
    assert fits([f, g], plan)
    assert not any(fits(wrong, plan) for wrong in ([], [g | {"name": "h"}], [g | {"name": "f"}]))
    single = plan_for(HERMES, TOOLS, tool_choice="required", parallel_tool_calls=False)
    assert fits([f], single) and not fits([f, g], single)


def test_references_of_different_tools_stay_apart():
    tools = [tool(name, v={"$ref": "#/$defs/V"}, next={"$ref": "#"}) for name in "fg"]
    for each, kind in zip(tools, ["string", "integer"], strict=True):
        each["function"]["parameters"]["$defs"] = {"V": {"type": kind}}
    plan = plan_for(HERMES, tools, tool_choice="required")
    assert fits([{"name": "f", "parameters": {"v": "a", "next": {"v": "b"}}}], plan)
    assert fits([{"name": "g", "parameters": {"v": 1}}], plan)
    assert not fits([{"name": "f", "parameters": {"next": {"v": 1}}}], plan)


def test_a_named_tool_without_parameters_gets_an_empty_object():
    plan = plan_for(HERMES, [{"function": {"name": "g"}}], tool_choice=naming("g"))
    assert fits({}, plan) and not fits({"a": 1}, plan)


def test_without_parallel_calls_only_the_first_is_made():
    answer = read_at_every_cut(plan_for(HERMES, TOOLS, parallel_tool_calls=False), TWO_CALLS)
    assert answer == Answer(calls=[("f", '{"s": "x"}')], finish="tool_calls")


@pytest.mark.parametrize(
    ("tools", "choice", "cause"),
    [(None, "required", "no tools"), ([], naming("f"), "no tools"), (TOOLS, naming("h"), "'h'")],
)
def test_a_choice_that_cannot_be_met_is_refused(tools, choice, cause):
    with pytest.raises(InvalidRequest, match=cause) as refusal:
        plan_for(HERMES, tools, tool_choice=choice)
    assert refusal.value.param == "tool_choice"


@pytest.mark.parametrize(
    "fields", [{"response_format": {"type": "json_object"}}, {"guided_json": {"type": "object"}}]
)
@pytest.mark.parametrize(
    ("reasoning", "prompt", "suffix"),
    [
        ("think", "assistant\n<think>\n", "\n</think>\n\n"),
        ("think", "assistant\n", ""),
        ("harmony", "<|start|>assistant", "<|channel|>final<|message|>"),
    ],
)
def test_constrained_output_starts_in_the_answer(fields, reasoning, prompt, suffix):
    plan = plan_for(syntax_of("hermes", reasoning), None, **fields)
    assert plan.prompt_suffix(prompt) == suffix
    assert read_at_every_cut(plan, '{"a": 1}', prompt=prompt + suffix) == Answer('{"a": 1}')
