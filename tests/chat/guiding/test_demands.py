import pytest

from gateway.chat.guiding.demands import fault
from gateway.core.errors import InvalidRequest
from tests.chat.guiding.steered import demands
from tests.chat.syntax.invariants import TOOLS

COUNT = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


def strict(parameters):
    return [{"function": {"name": "f", "parameters": parameters, "strict": True}}]


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"tools": TOOLS},
        {"tools": TOOLS, "parallel_tool_calls": False},
        {"tools": strict(COUNT), "tool_choice": "none"},
        {"response_format": {"type": "text"}, "guided_json": None},
    ],
)
def test_the_usual_request_demands_nothing(fields):
    assert demands(**fields) is None


@pytest.mark.parametrize(
    "guide",
    [
        {"response_format": {"type": "json_schema", "json_schema": {"schema": COUNT}}},
        {"response_format": {"type": "json_object", "schema": COUNT}},
        {"structured_outputs": {"json": COUNT}},
        {"guided_json": COUNT},
        {"guided_json": '{"required": ["n"], "properties": {"n": {"type": "integer"}}}'},
    ],
)
def test_every_spelling_of_a_schema_is_checked(guide):
    check = demands(**guide).answer_fault
    assert check(' {"n": 1}\n') is None
    assert check('{"n": "one"}') == 'at /n, "one" is not of type "integer"'
    assert check("Hello") == check('{"n": NaN}') == check("") == "it is not JSON"


def test_choices_are_checked_and_regular_expressions_are_left_to_the_replica():
    check = demands(guided_choice=["yes", "no"]).answer_fault
    assert (check("no"), check("maybe")) == (None, "it is none of the choices")
    assert demands(guided_regex="a+").answer_fault("b") is None


def test_an_answer_that_may_repeat_the_clients_text_is_not_checked():
    prefilled = [{"role": "user", "content": "Well?"}, {"role": "assistant", "content": "So: "}]
    assert demands(True, guided_json=COUNT, messages=prefilled).answer_fault("So: 1") is None


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"properties": {"n": {"type": "int"}}}, "at /properties/n/type"),
        ({"properties": {"n": {"$ref": "#/$defs/missing"}}}, "missing"),
        ({"properties": {"n": {"$ref": "urn:example:other"}}}, "urn:example:other"),
        ({"anyOf": [{"$ref": "#"}] * 1001}, "more than 1000 references"),
    ],
)
def test_a_schema_that_cannot_be_checked_is_refused_only_for_a_strict_tool(schema, cause):
    with pytest.raises(InvalidRequest, match=cause) as refusal:
        demands(tools=strict(schema))
    assert refusal.value.param == "tools"
    assert (fault('{"n": 1}', schema), fault("n", schema)) == (None, "it is not JSON")


def test_a_reference_to_a_file_is_not_followed(tmp_path):
    (tmp_path / "other.json").write_text('{"type": "integer"}')
    with pytest.raises(InvalidRequest, match="cannot be enforced"):
        demands(tools=strict({"properties": {"n": {"$ref": (tmp_path / "other.json").as_uri()}}}))


def test_older_drafts_are_checked_without_being_named():
    assert fault("[1]", {"items": [{"type": "string"}]})
    assert fault("1", {"minimum": 1, "exclusiveMinimum": True})


def test_schemas_with_exponentially_many_paths_are_checked():
    levels = {f"d{n}": {"anyOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(60)}
    schema = {"$ref": "#/$defs/d0", "$defs": levels | {"d60": {"type": "string"}}}
    assert (fault('"a"', schema), fault("1", schema)) == (None, "it does not fit the schema")
    assert fault(f'"{"a" * 60}b"', {"pattern": r"^(a+)+\1$"})


def test_half_a_character_is_a_fault_and_no_crash():
    assert fault('{"s": "\\ud83d"}', {"properties": {"s": {"pattern": "x"}}})
