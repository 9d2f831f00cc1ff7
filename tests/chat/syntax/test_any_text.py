"""Properties of every format, on text that Hypothesis makes up."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.chat.syntax.prompting import write_calls
from gateway.config.tool_formats import FORMATS
from tests.chat.syntax.answers import exactly, plan_for, read, syntax_of, tool
from tests.chat.syntax.invariants import check, fragments, plan_of, reasoning_of

every_format = pytest.mark.parametrize("name", FORMATS)
quickly = settings(max_examples=40, derandomize=True, deadline=None, database=None)

TEXT = st.text("ab1 \n\t<>/\"'\\{}[](),:=&é🙂\x00", max_size=12) | st.sampled_from(
    ["42", "true", "null", "None", "[1]", '{"a": 1}', "&amp;"]
)
SCALARS = TEXT | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
KEYS = st.sampled_from(["a", "name", "arguments", "größe", "long_key_2"])
VALUES = st.recursive(
    SCALARS | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=5,
)
CALLS = st.dictionaries(
    st.sampled_from(["f", "files.read-all", "name"]),
    st.dictionaries(KEYS, VALUES, max_size=3),
    min_size=1,
)


def schema_of(value):
    if isinstance(value, dict):
        return {"type": "object", "properties": {k: schema_of(v) for k, v in value.items()}}
    if isinstance(value, list):
        return {"type": "array", "prefixItems": [schema_of(item) for item in value]}
    names = {str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null"}
    return {"type": names[type(value)]}


@every_format
@quickly
@given(calls=CALLS, size=st.integers(1, 9))
def test_what_is_written_is_read_back(name, calls, size):
    if name == "harmony":  # A turn has one call, and its header comes first.
        calls = dict([calls.popitem()])
    tools = [tool(each) for each in calls]
    for each, arguments in zip(tools, calls.values(), strict=True):
        each["function"]["parameters"] = schema_of(arguments)
    text = write_calls(FORMATS[name], list(calls.items()))
    pieces = [text[start : start + size] for start in range(0, len(text), size)]

    answer = read(plan_for(syntax_of(name, reasoning_of(name)), tools), pieces)

    assert exactly(answer.values) == exactly(list(calls.items()))
    assert (answer.content, answer.finish) == ("", "tool_calls")


@every_format
@settings(quickly, max_examples=80)
@given(
    data=st.data(),
    cuts=st.lists(st.integers(0, 400), max_size=5),
    tool_choice=st.sampled_from(["auto", "auto", "named", "none"]),
    in_reasoning=st.booleans(),
    reason=st.sampled_from(["stop", "length"]),
)
def test_cuts_never_matter_and_nothing_is_lost(name, data, cuts, **options):
    text = "".join(data.draw(st.lists(st.sampled_from(fragments(name)), max_size=12)))
    check(name, text, cuts, **options)


@every_format
@quickly
@given(text=st.text("xy1 \n\t<>/\"'\\{}[](),:=`é", max_size=30))
def test_text_without_markers_is_content_to_the_letter(name, text):
    answer = read(plan_of(name), text)
    assert (answer.content, answer.calls, answer.reasoning) == (text, [], "")
