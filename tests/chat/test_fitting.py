"""Whatever an agent puts in a history reaches the prompt, whatever the template's habits."""

import copy
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.chat.fitting import Fitter
from gateway.chat.repairs import for_unseen_template
from gateway.chat.template import ChatTemplate, RenderTooSlow
from gateway.config.schema import Limits
from gateway.core.errors import InvalidRequest
from tests.chat.templates import (
    IMAGE,
    PARTS_TURN,
    TOOL,
    TURN,
    assistant,
    calling,
    looping,
    refusing,
    result,
    system,
    text,
    user,
)

TOOLS = "{{ tools | tojson if tools }}"
CALL = "[{{ c.function.name }} {{ c.function.arguments | tojson }}]"
WITH_CALLS = TURN.replace("<|end|>", "{% for c in m.tool_calls %}" + CALL + "{% endfor %}<|end|>")
PREVIOUS = "(loop.previtem if not loop.first else {})"


def only_if(condition, turn=WITH_CALLS):
    return "{% if " + condition + " %}" + turn + "{% endif %}"


HABITS = {
    "takes anything": looping(WITH_CALLS),
    "refuses parallel calls": looping(refusing("(m.tool_calls or []) | length > 1") + WITH_CALLS),
    "prints the first call": looping(
        WITH_CALLS.replace("m.tool_calls", "(m.tool_calls or [])[:1]")
    ),
    "needs a question": refusing("'user' not in messages | map(attribute='role')")
    + looping(WITH_CALLS),
    "needs the user first": refusing("messages[0].role != 'user'") + looping(WITH_CALLS),
    "drops a result after a result": looping(
        only_if(f"m.role != 'tool' or {PREVIOUS}.role != 'tool'")
    ),
    "drops a result without a call": looping(
        only_if(f"m.role != 'tool' or {PREVIOUS}.tool_calls or {PREVIOUS}.role == 'tool'")
    ),
    "needs every result": looping(
        refusing(f"{PREVIOUS}.tool_calls and m.role != 'tool'") + WITH_CALLS
    ),
    "refuses empty turns": looping(refusing("not m.content and not m.tool_calls") + WITH_CALLS),
    "knows no calls": looping(only_if("m.role != 'tool'", TURN)),
    "only alternates": looping(refusing("m.role != ['user', 'assistant'][loop.index0 % 2]") + TURN),
}
FITTERS = {name: Fitter(ChatTemplate(TOOLS + source)) for name, source in HABITS.items()}


def fit(source, *messages, **fields):
    return Fitter(ChatTemplate(source)).render({"messages": list(messages), **fields})


def turns(habit, *messages):
    prompt = FITTERS[habit].render({"messages": list(messages)}).text
    return re.findall(r"<\|(\w+)\|>(.*?)<\|end\|>", prompt, re.DOTALL)


@st.composite
def histories(draw):
    """Any order of messages. Each text and each call's arguments has a number of its own."""
    messages = []
    kinds = ["system", "user", "answer", "empty", "call", "calls", "result a", "result b"]
    for n, kind in enumerate(draw(st.lists(st.sampled_from(kinds), min_size=1, max_size=8))):
        if kind.startswith("call"):
            message = calling(*"ab"[: len(kind) - 3])
            for k, call in enumerate(message["tool_calls"]):
                call["function"] = {"name": "look_up", "arguments": json.dumps({"n": f"({n}{k})"})}
        elif kind.startswith("result"):
            message = result(kind[-1], f"({n})")
        else:
            say = {"system": system, "user": user}.get(kind, assistant)
            message = say("" if kind == "empty" else f"({n})")
        messages.append(message)
    return messages


@pytest.mark.parametrize("habit", HABITS)
@settings(deadline=None, max_examples=60)
@given(histories(), st.sampled_from([None, [TOOL]]))
def test_every_text_call_and_result_is_printed_once(habit, messages, tools):
    fields = {"messages": messages, "tools": tools}
    before = copy.deepcopy(fields)
    rendered = FITTERS[habit].render(fields)
    said = re.findall(r"\(\d+\)", json.dumps(messages))
    assert sorted(re.findall(r"\(\d+\)", rendered.text)) == sorted(said)
    assert fields == before


@pytest.mark.parametrize("habit", ["refuses parallel calls", "prints the first call"])
def test_parallel_calls_are_shown_one_after_another_each_with_its_result(habit):
    calls = calling("a", "b") | {"content": "Both."}
    assert turns(habit, user("q"), calls, result("b", "B"), result("a", "A"))[1:] == [
        ("assistant", "Both.[f {}]"),
        ("tool", "A"),
        ("assistant", "[f {}]"),
        ("tool", "B"),
    ]


def test_a_history_without_a_user_gets_one_only_where_the_template_needs_it():
    compacted = [system("S"), calling("a"), result("a")]
    assert turns("needs a question", *compacted)[:2] == [("system", "S"), ("user", "Continue.")]
    assert len(turns("takes anything", *compacted)) == 3


def test_a_template_that_changes_text_is_left_to_do_so():
    source = looping("<|{{ m.role }}|>{{ m.content.split('</think>')[-1] | replace('x', 'y') }}")
    source = source.replace("'x', 'y'", "'!', '.'")
    rendered = fit(source, user("a!"), assistant("<think>b</think>c"), user("d"))
    assert rendered.text == "<|user|>a.<|assistant|>c<|user|>d<|assistant|>"


def test_a_message_that_no_form_brings_into_the_prompt_is_named():
    source = looping(only_if("loop.revindex <= 3", TURN))
    with pytest.raises(InvalidRequest, match=r"leaves messages\[0\] out") as caught:
        fit(source, user("one"), assistant("two"), user("three"), assistant("four"), user("five"))
    assert caught.value.param == "messages[0]"


def test_a_refusal_that_no_form_avoids_is_the_first_one():
    with pytest.raises(InvalidRequest, match="Has 2"):
        fit("{{ raise_exception('Has ' ~ messages | length) }}", calling("a"), result("a"))


def test_text_beside_a_call_that_the_template_omits_is_reported():
    source = looping(WITH_CALLS.replace("m.content", "m.content if not m.tool_calls"))
    history = [user("q"), calling("a") | {"content": "Let me look."}, result("a")]
    assert fit(source, *history).dropped == ("messages.content",)
    assert fit(looping(WITH_CALLS), *history).dropped == ()


def test_an_image_in_a_result_moves_to_the_user_if_only_users_may_show_one():
    turn = "{% if m.role == 'user' %}" + PARTS_TURN + "{% else %}" + WITH_CALLS + "{% endif %}"
    rendered = fit(looping(turn), user("q"), calling("a"), result("a", [text("Shot"), IMAGE]))
    assert rendered.text.endswith("next message.)<|end|><|user|><|image|><|end|><|assistant|>")
    assert rendered.images == [IMAGE["image_url"]["url"]]


# Reads every member as if it had to be there, and as if a type were always one word.
NAIVE = (
    "{% for t in tools or [] if t.type == 'function' %}"
    "{{ t.function.name + ': ' + t.function.description }}"
    "{% for name, p in t.function.parameters.properties.items() %}"
    "{{ ' (' + name + ' ' + p.type + ' ' + p.description + ')' }}"
    "{% if p.type == 'array' %}{{ p['items'].type + '[]' }}{% endif %}{% endfor %}{% endfor %}"
) + looping()


@pytest.mark.parametrize(
    ("schema", "shown"),
    [
        ({"type": "integer"}, "(x integer )"),
        ({"type": ["null", "number"]}, '(x number JSON Schema: {"type": ["null", "number"]})'),
        ({"anyOf": [{"type": "null"}, {"type": "boolean"}]}, "(x boolean JSON Schema: {"),
        ({"$ref": "#/$defs/A", "description": "An A."}, "(x integer An A. JSON Schema: {"),
        ({"$ref": "#/properties/x"}, "(x string JSON Schema: {"),
        ({"type": "array"}, "(x array )string[]"),
        (True, "(x string )"),
    ],
)
def test_any_valid_schema_is_shown(schema, shown):
    parameters = {"properties": {"x": schema}, "$defs": {"A": {"type": "integer"}}}
    tool = {"type": "function", "function": {"name": "ping", "parameters": parameters}}
    assert shown in fit(NAIVE, user("q"), tools=[tool]).text


def test_a_bare_tool_is_shown_and_its_neighbours_stay_as_they_are():
    parameters = {"properties": {"x": {"type": "string", "description": "X.", "enum": ["a"]}}}
    whole = {"name": "whole", "description": "W.", "parameters": parameters}
    tools = [{"type": "function", "function": whole}, {"function": {"name": "bare"}}]
    assert fit(NAIVE, user("q"), tools=tools).text.startswith("whole: W. (x string X.)bare: <|")


def test_all_the_forms_share_one_time_limit():
    slow = "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}"
    source = refusing("messages[0].role != 'user'") + only_if("messages[1:2][0].tool_calls", slow)
    source = source.replace("messages[1:2][0].tool_calls", "messages[0].content == 'Continue.'")
    fitter = Fitter(ChatTemplate(source + looping(WITH_CALLS), limits=Limits(render_time=0.2)))
    with pytest.raises(RenderTooSlow):
        fitter.render({"messages": [assistant("a")]}, 0.01)
    with pytest.raises(InvalidRequest, match="Not so!"):
        fitter.render({"messages": [assistant("a")]})


@pytest.mark.parametrize(
    ("written", "sent"),
    [
        pytest.param('{"a":' * 100_000, "{}", id="deep"),
        ('{"a":1}', '{"a":1}'),
        ('{"a": ', "{}"),
        ("", "{}"),
        ('{"a": "\\ud83e"}', '{"a": "\ufffd"}'),
    ],
)
def test_a_replicas_own_template_gets_a_user_and_valid_arguments(written, sent):
    opening, call, _ = for_unseen_template([calling("a", arguments=written), result("a")])
    assert opening["role"] == "user"
    assert call["tool_calls"][0]["function"]["arguments"] == sent


OWN_NOTATION = (
    "{% for t in tools or [] %}{{ t.function.name }}: {{ t.function.description }}"
    "{% for k, p in (t.function.parameters.properties or {}) | items if k != 'description' %}"
    " ({{ k }} {{ p.description }}){% endfor %}{% endfor %}"
) + looping(WITH_CALLS)
ADDRESS = {"type": "object", "properties": {"street": {"type": "string"}}}


@pytest.mark.parametrize(
    "parameters",
    [
        {"properties": {"to": {"$ref": "#/$defs/Address"}}, "$defs": {"Address": ADDRESS}},
        {"anyOf": [ADDRESS, {"type": "object"}]},
        {"properties": {"description": {"type": "string", "description": "The street."}}},
    ],
)
def test_a_schema_that_the_template_would_cut_is_written_into_the_description(parameters):
    def prompt(source, parameters):
        tool = {"function": {"name": "send", "description": "Sends.", "parameters": parameters}}
        return fit(source, user("q"), tools=[tool]).text

    assert json.dumps(parameters) in prompt(OWN_NOTATION, parameters)
    assert "JSON Schema" not in prompt(OWN_NOTATION, ADDRESS)
    assert "JSON Schema" not in prompt(TOOLS + looping(WITH_CALLS), parameters)
