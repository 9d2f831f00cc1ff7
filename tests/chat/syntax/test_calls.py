"""Calls as they reach the client: their deltas, their ids and the types of their values."""

import re

import pytest

from gateway.chat.stops import StopMatcher
from gateway.chat.syntax.prompting import write_calls
from gateway.config.tool_formats import FORMATS
from gateway.core.events import Arguments, CallStart, Finish, Text, collect
from tests.chat.syntax.answers import (
    events_of,
    exactly,
    plan_for,
    read_at_every_cut,
    syntax_of,
    tool,
)
from tests.chat.syntax.invariants import TOOLS, plan_of

TWO_CALLS = [("f", {"s": "x"}), ("g", {})]


def starts(plan, text):
    return [event for event in events_of(plan, text) if isinstance(event, CallStart)]


@pytest.mark.parametrize("stops", [[], ["zzz"], ['"}x']])
def test_stop_strings_that_hold_text_back_change_nothing(stops):
    text = '<tool_call>{"name":"f","arguments":{"s":"}"}}</tool_call>'
    for cut in range(len(text) + 1):
        stopper, parser = (
            StopMatcher(stops, ("<|im_end|>",), False),
            plan_of("hermes").parser("", 0),
        )
        given = [Text(0, text[:cut]), Text(0, text[cut:]), Finish(0, "stop")]
        (choice,) = collect(e for each in given for e in parser.feed(stopper.feed([each]))).choices

        assert [(call.name, call.arguments) for call in choice.calls.values()] == [
            ("f", '{"s":"}"}')
        ]
        assert (choice.text, choice.finish.reason) == ("", "tool_calls")


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("hermes", "call_[0-9a-f]{24}"),
        ("mistral_array", "[a-zA-Z0-9]{9}"),
        ("kimi_k2", r"functions\.[fg]:[01]"),
    ],
)
def test_each_call_has_its_index_and_an_id_of_the_formats_shape(name, shape):
    first, second = starts(plan_of(name), write_calls(FORMATS[name], TWO_CALLS))
    assert [(first.call, first.name), (second.call, second.name)] == [(0, "f"), (1, "g")]
    assert first.id != second.id
    assert re.fullmatch(shape, first.id) and re.fullmatch(shape, second.id)


def test_indexed_ids_count_through_the_conversation():
    earlier = {"role": "assistant", "tool_calls": [{}, {}, {}]}
    plan = plan_for(syntax_of("kimi_k2"), TOOLS, messages=[earlier])
    made = starts(plan, write_calls(FORMATS["kimi_k2"], TWO_CALLS))
    assert [start.id for start in made] == ["functions.f:3", "functions.g:4"]


@pytest.mark.parametrize("name", FORMATS)
def test_a_long_argument_streams_as_it_arrives(name):
    before, _, _ = write_calls(FORMATS[name], [("f", {"s": "HERE"})]).partition("HERE")
    parser = plan_of(name).parser("", 0)
    assert isinstance(parser.feed([Text(0, before + "Once")])[0], CallStart)
    for _ in range(50):
        assert parser.feed([Text(0, " more")]) == [Arguments(0, 0, " more")]


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ("string", "42", "42"),
        ("string", "true", "true"),
        ("string", '{"a": 1}', '{"a": 1}'),
        ("string", "  &amp;\n", "  &amp;\n"),
        ("string", "", ""),
        ("integer", "42", 42),
        ("integer", '"42"', 42),
        ("integer", "many", "many"),
        ("integer", "9" * 30, int("9" * 30)),
        ("number", "-1.5e3", -1500.0),
        ("number", "NaN", "NaN"),
        ("boolean", "True", True),
        ("object", "{'a': None}", {"a": None}),
        ("object", r'"{\"a\": 1}"', {"a": 1}),
        ("array", "", []),
        (["string", "null"], "null", None),
        (["string", "null"], "42", "42"),
        ({"anyOf": [{"type": "integer"}, {"type": "string"}]}, "42", 42),
        ({"anyOf": [{"type": "integer"}, {"type": "string"}]}, "042", "042"),
        ({"type": "string", "nullable": True}, "None", None),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"const": 1}, "1", 1),
        ({"$ref": "#/$defs/zip"}, "10115", "10115"),
        ({"$ref": "#/properties/v"}, "7", 7),
        ({"type": 5, "anyOf": "x", "enum": None}, "[1]", [1]),
        ({}, "[1] or so", "[1] or so"),
    ],
)
def test_the_schema_types_a_bare_value(schema, written, value):
    offered = tool("f", v=schema)
    offered["function"]["parameters"]["$defs"] = {"zip": {"type": "string"}}
    text = f"<function=f>\n<parameter=v>\n{written}\n</parameter>\n</function>"
    answer = read_at_every_cut(plan_for(syntax_of("qwen_xml"), [offered]), text)
    assert exactly(answer.values) == exactly([("f", {"v": value})])


@pytest.mark.parametrize("keyword", ["prefixItems", "items"])
def test_the_items_of_a_tuple_are_typed_by_position(keyword):
    pair = {"type": "array", keyword: [{"type": "string"}, {"type": "integer"}]}
    calls = [("f", {"v": ["1", 1]})]
    plan = plan_for(syntax_of("minimax_m3"), [tool("f", v=pair)])
    assert read_at_every_cut(plan, write_calls(FORMATS["minimax_m3"], calls)).values == calls


def test_a_token_that_only_begins_a_marker_ends_no_call():
    plan = plan_for(syntax_of("kimi_k3", turn_ends=["<|close|>"]), [tool("f", o="object")])
    text = '<|open|>call tool="f"<|sep|><|open|>argument key="o"<|sep|>{}<|close|>'
    assert read_at_every_cut(plan, text, reason="length").calls == [("f", '{"o": {}')]
