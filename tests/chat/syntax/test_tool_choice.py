import jsonschema
import pytest

from gateway.chat.syntax.guided import arguments_schema, calls_schema
from gateway.chat.syntax.prompting import write_calls
from gateway.config.tool_formats import FORMATS
from gateway.core.errors import InvalidRequest
from tests.chat.syntax.answers import Answer, plan_for, read, read_at_every_cut, syntax_of, tool
from tests.chat.syntax.invariants import TOOLS

HERMES = syntax_of("hermes", "think")
TWO_CALLS = write_calls(FORMATS["hermes"], [("f", {"s": "x"}), ("g", {})])


def naming(name):
    return {"type": "function", "function": {"name": name}}


def test_auto_shows_the_tools_and_keeps_their_markers():
    plan = plan_for(HERMES, TOOLS)
    assert plan.fields["tools"] == TOOLS
    assert {"<tool_call>", "</tool_call>", "</think>"} <= set(plan.markers)


def test_none_hides_the_tools_and_reads_no_calls():
    plan = plan_for(HERMES, TOOLS, tool_choice="none")
    assert "tools" not in plan.fields
    assert read(plan, TWO_CALLS) == Answer(TWO_CALLS)


def test_a_model_with_nothing_to_read_needs_no_parser_and_no_special_tokens():
    plan = plan_for(syntax_of("hermes"), None)
    assert (plan.parser("", 0), plan.markers) == (None, ())


def fits(value, schema):
    return jsonschema.Draft202012Validator(schema).is_valid(value)


def schema_of(tools, name="hermes", **options):
    parameters = {each["function"]["name"]: each["function"]["parameters"] for each in tools}
    return calls_schema(parameters, FORMATS[name], **options)


def test_a_guide_allows_only_calls_of_the_requests_tools_with_the_formats_keys():
    f, g = {"name": "f", "arguments": {"s": "x"}}, {"name": "g", "arguments": {}}
    one = schema_of(TOOLS, as_list=False)
    assert fits(f, one) and fits(g, one)
    assert not any(fits(wrong, one) for wrong in ([f], g | {"name": "h"}, g | {"name": "f"}))
    assert fits({"tool_name": "g", "parameters": {}}, schema_of(TOOLS, "command_r", as_list=False))

    many, single = (schema_of(TOOLS, as_list=True, single=single) for single in (False, True))
    assert fits([f, g], many) and not fits([], many)
    assert fits([f], single) and not fits([f, g], single)


def test_references_of_different_tools_stay_apart():
    tools = [tool(name, v={"$ref": "#/$defs/V"}, next={"$ref": "#"}) for name in "fg"]
    for each, kind in zip(tools, ["string", "integer"], strict=True):
        each["function"]["parameters"]["$defs"] = {"V": {"type": kind}}
    schema = schema_of(tools, as_list=False)
    assert fits({"name": "f", "arguments": {"v": "a", "next": {"v": "b"}}}, schema)
    assert fits({"name": "g", "arguments": {"v": 1}}, schema)
    assert not fits({"name": "f", "arguments": {"next": {"v": 1}}}, schema)


def test_a_tool_without_parameters_gets_an_empty_object():
    assert fits({}, arguments_schema(None)) and not fits({"a": 1}, arguments_schema(None))


def test_without_parallel_calls_only_the_first_is_made():
    answer = read_at_every_cut(plan_for(HERMES, TOOLS, parallel_tool_calls=False), TWO_CALLS)
    assert answer == Answer(calls=[("f", '{"s": "x"}')], finish="tool_calls")


@pytest.mark.parametrize(
    ("tools", "choice", "cause"),
    [(None, "required", "no tools"), ([], naming("f"), "no tools")],
)
def test_a_choice_that_cannot_be_met_is_refused(tools, choice, cause):
    with pytest.raises(InvalidRequest, match=cause) as refusal:
        plan_for(HERMES, tools, tool_choice=choice)
    assert refusal.value.param == "tool_choice"
