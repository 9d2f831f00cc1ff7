import json

import jsonschema
import pytest

from gateway.chat.guiding import UnmetDemand
from gateway.chat.syntax import Syntax
from gateway.chat.syntax.prompting import write_calls
from gateway.config.tool_formats import FORMATS
from gateway.core.events import Arguments, CallStart, Extra, Finish, Logprobs, Text
from tests.chat.guiding.steered import Steered, guide_of, steer
from tests.chat.syntax.answers import Answer, plan_for, syntax_of, tool
from tests.chat.syntax.invariants import reasoning_of

HERMES, THINKING = syntax_of("hermes"), syntax_of("hermes", "think")
TOOLS = [tool("wait", ["minutes"], minutes="integer"), tool("say", ["text"], text="string")]
STRICT = [{"function": TOOLS[0]["function"] | {"strict": True}}, TOOLS[1]]
WAIT, SAY, FOREVER = (
    ("wait", {"minutes": 5}),
    ("say", {"text": "hi"}),
    ("wait", {"minutes": "ever"}),
)
NAMED = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "wait"}}}
REQUIRED = {"tools": TOOLS, "tool_choice": "required"}
COUNT = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
SCHEMA = {"response_format": {"type": "json_schema", "json_schema": {"schema": COUNT}}}
MARKER, HEAD = "<tool_call>\n", '<tool_call>\n{"name": "wait", "arguments":'


def written(*calls):
    return write_calls(FORMATS["hermes"], calls)


def as_object(call):
    return json.dumps({"name": call[0], "arguments": call[1]})


def relayed(*calls):
    events = []
    for number, (name, arguments) in enumerate(calls):
        events += [CallStart(0, number, f"id{number}", name)]
        events += [Arguments(0, number, each) for each in json.dumps(arguments)]
    return [*events, Finish(0, "tool_calls")]


def cut_off(text):
    return [Text(0, text), Finish(0, "length")]


def unmet(*arguments, **options):
    """The error's message, and what went out before it."""
    steered = Steered([], [])
    with pytest.raises(UnmetDemand) as error:
        steer(*arguments, into=steered, **options)
    return error.value.message, steered.events


def model_that_means(name, calls):
    """Goes on from any beginning of its own turn. Under a guide it stops where the JSON does."""
    turn = write_calls(FORMATS[name], calls)
    header = {"harmony": " ", "muse": " to=wait<|message|>"}.get(name, "")

    def reply(step):
        prefix = step.prefix.replace("to=user", "to=wait")
        assert (header + turn).startswith(prefix), "the model would not have begun so"
        rest = (header + turn).removeprefix(prefix)
        if schema := guide_of(step):
            value, end = json.JSONDecoder().raw_decode(rest.lstrip())
            jsonschema.validate(value, schema)
            return rest.lstrip()[:end]
        return rest

    return reply


@pytest.mark.parametrize("can_guide", [True, False], ids=["guided", "unguided"])
@pytest.mark.parametrize("choice", [NAMED, REQUIRED], ids=["named", "required"])
@pytest.mark.parametrize("name", FORMATS)
def test_a_forced_call_is_written_in_the_models_own_format(name, choice, can_guide):
    calls = [WAIT] if choice is NAMED or name == "harmony" else [WAIT, SAY]
    model = model_that_means(name, calls)
    syntax = syntax_of(name, reasoning_of(name))

    answer = steer(syntax, model, can_guide=can_guide, **choice).answer

    assert (answer.values, answer.content, answer.finish) == (calls, "", "tool_calls")


def test_required_guides_one_call_and_then_asks_for_more():
    steered = steer(HERMES, [as_object(WAIT), "\n" + written(SAY, WAIT)], **REQUIRED)

    assert steered.prefixes == [MARKER, written(WAIT)]
    assert [bool(guide_of(step)) for step in steered.steps] == [True, False]
    assert steered.answer.values == [WAIT, SAY, WAIT]


@pytest.mark.parametrize("after", ["", "I have called it.", written(("other", {}))])
def test_what_follows_a_required_call_is_left_out_unless_it_is_one(after):
    answer = steer(HERMES, [as_object(WAIT), after], **REQUIRED).answer
    assert (answer.values, answer.content, answer.finish) == ([WAIT], "", "tool_calls")


@pytest.mark.parametrize(
    ("name", "example", "start"),
    [
        ("deepseek_dsml", "<｜DSML｜tool_calls></｜DSML｜tool_calls>", "<｜DSML｜tool_calls>\n"),
        ("mistral_args", "f[CALL_ID]1[ARGS]", "[TOOL_CALLS]wait[CALL_ID]000000000[ARGS]"),
        ("mistral_args", "f[ARGS]", "[TOOL_CALLS]wait[ARGS]"),
    ],
)
def test_a_call_begins_in_the_spelling_that_the_template_uses(name, example, start):
    turn = plan_for(syntax_of(name, example=example), TOOLS).turn("A:")
    assert turn.begin_call("wait").startswith(start)


def test_one_call_takes_one_step():
    assert steer(HERMES, [as_object(WAIT)], **REQUIRED, parallel_tool_calls=False).answer.calls
    assert steer(HERMES, ['{"minutes": 5}'], **NAMED).prefixes == [HEAD]


def test_guided_arguments_stream():
    events = steer(HERMES, ['{"minutes": 5}'], **NAMED).events
    assert sum(isinstance(event, Arguments) for event in events) > 1


def test_a_model_of_unknown_format_is_guided_to_a_list():
    unknown = Syntax(reasoning_format=None, call_format=None, prints_tools=True)
    steered = steer(unknown, [f"[{as_object(WAIT)}, {as_object(SAY)}]"], **REQUIRED)
    assert guide_of(steered.steps[0])["type"] == "array"
    assert steered.answer.values == [WAIT, SAY]


def test_a_forced_call_that_no_guide_can_describe_is_checked_and_generated_again():
    wrong = "<function=wait>\n<parameter=minutes>\never\n</parameter>\n</function>\n</tool_call>"
    steered = steer(syntax_of("qwen_xml"), [wrong, '{"minutes": 5}'], **REQUIRED)
    assert steered.prefixes == [MARKER, MARKER + "<function=wait>\n"]
    assert steered.answer.values == [WAIT]


def test_a_forced_call_of_no_known_tool_is_generated_again():
    wrong = "<function=other>\n</function>\n</tool_call>"
    assert steer(syntax_of("qwen_xml"), [wrong, as_object(SAY)], **REQUIRED).answer.values == [SAY]


@pytest.mark.parametrize("can_guide", [True, False])
@pytest.mark.parametrize("choice", [NAMED, REQUIRED], ids=["named", "required"])
@pytest.mark.parametrize("reply", ["Hello!", "", cut_off("Hello there")])
def test_prose_in_place_of_a_forced_call_is_an_error(choice, reply, can_guide):
    message, sent = unmet(HERMES, [reply], can_guide=can_guide, **choice)
    assert "did not write the tool call" in message
    assert sent == []


def test_arguments_that_miss_their_guide_are_an_error():
    message, _ = unmet(HERMES, ['{"minutes": "ever"}'], **NAMED)
    assert 'at /minutes, "ever" is not of type "integer"' in message


def test_without_a_guide_only_a_strict_tool_is_held_to_its_schema():
    reply = [as_object(FOREVER)]
    assert steer(HERMES, reply, can_guide=False, **REQUIRED).answer.values == [FOREVER]
    assert unmet(HERMES, reply, can_guide=False, tools=STRICT, tool_choice="required")[1] == []


@pytest.mark.parametrize(
    ("reply", "calls"), [('{"name": "wa', []), ('{"name": "wait", "arguments": {', [("wait", "{")])]
)
def test_a_forced_call_may_reach_the_limit(reply, calls):
    answer = steer(HERMES, [cut_off(reply)], **REQUIRED).answer
    assert answer == Answer(calls=calls, finish="length")


def test_a_strict_call_that_fits_takes_one_step():
    answer = steer(HERMES, ["Sure.\n" + written(WAIT, SAY)], tools=STRICT).answer
    assert (answer.content, answer.values, answer.finish) == ("Sure.", [WAIT, SAY], "tool_calls")


def test_a_strict_call_that_misses_is_generated_again_in_its_place():
    first = "<think>\nhm\n</think>\n\nSure.\n" + written(SAY, FOREVER, SAY)
    steered = steer(THINKING, [first, '{"minutes": 5}'], tools=STRICT)

    assert steered.prefixes[1] == first[: first.index(HEAD)] + HEAD
    assert guide_of(steered.steps[1]) == TOOLS[0]["function"]["parameters"]
    answer = steered.answer
    assert (answer.reasoning, answer.content, answer.values) == ("hm", "Sure.", [SAY, WAIT, SAY])
    assert answer.finish == "tool_calls"


@pytest.mark.parametrize("again", ["Sorry.", '{"minutes": "ever"}'])
def test_wrong_strict_arguments_never_go_out(again):
    assert unmet(HERMES, [written(FOREVER), again], tools=STRICT)[1] == []


def test_a_whole_wrong_strict_call_is_not_sent_at_the_limit():
    answer = steer(HERMES, [cut_off(written(WAIT, FOREVER))], tools=STRICT).answer
    assert (answer.values, answer.finish) == ([WAIT], "length")


def test_strict_tools_leave_prose_and_other_calls_as_they_are():
    other = ("other", {"a": 1})
    assert steer(HERMES, ["Hi."], tools=STRICT).events[:2] == [Text(0, "H"), Text(0, "i")]
    assert steer(HERMES, [written(other)], tools=STRICT).answer.values == [other]


def test_beside_a_schema_the_model_may_call():
    steered = steer(HERMES, ["Let me see.\n" + written(WAIT, SAY)], tools=TOOLS, **SCHEMA)
    assert steered.steps[0].applied_to(SCHEMA) == {}
    assert (steered.answer.values, steered.answer.content) == ([WAIT, SAY], "")


@pytest.mark.parametrize(
    "first", [['{"n": 3}'], ["Three.", '{"n": 3}'], [cut_off("So"), '{"n": 3}']]
)
def test_beside_tools_an_answer_fits_the_schema(first):
    steered = steer(HERMES, first, tools=TOOLS, **SCHEMA)
    assert steered.answer == Answer('{"n": 3}')
    assert all(step.applied_to(SCHEMA) == SCHEMA for step in steered.steps[1:])


def test_log_probabilities_of_discarded_text_are_discarded():
    def saying(text):
        return [Logprobs(0, [{"token": text}]), Text(0, text)]

    events = steer(HERMES, [saying("Three."), saying('{"n": 3}')], tools=TOOLS, **SCHEMA).events
    assert events == [*saying('{"n": 3}'), Finish(0, "stop")]


@pytest.mark.parametrize("syntax", [HERMES, None], ids=["rendered", "relayed"])
def test_an_answer_that_misses_its_schema_is_an_error_unless_the_client_cut_it(syntax):
    assert "does not fit 'response_format'" in unmet(syntax, ['{"m": 1}'], **SCHEMA)[0]
    assert steer(syntax, [cut_off('{"n"')], **SCHEMA).answer == Answer('{"n"', finish="length")
    stopped = [Text(0, '{"n"'), Finish(0, "stop", ":")]
    assert steer(syntax, [stopped], stop=":", **SCHEMA).answer.content == '{"n"'
    unmet(syntax, [stopped], **SCHEMA)


@pytest.mark.parametrize(
    ("reasoning", "prompt", "thought", "closing"),
    [
        ("think", "A:<think>\n", "hm\n</think>", "\n\n"),
        ("think", "A:", "<think>hm</think>", ""),
        ("command", "A:", "<|START_THINKING|>hm<|END_THINKING|>", "<|START_RESPONSE|>"),
        ("granite", "A:", "<think>hm</think>", "<response>"),
        (
            "harmony",
            "<|start|>assistant",
            "<|channel|>analysis<|message|>hm<|end|>",
            "<|start|>assistant<|channel|>final<|message|>",
        ),
    ],
)
def test_the_model_reasons_before_it_is_guided(reasoning, prompt, thought, closing):
    steered = steer(syntax_of("hermes", reasoning), [thought, '{"n": 3}'], prompt=prompt, **SCHEMA)

    assert steered.prefixes == ["", thought + closing]
    assert [step.applied_to(SCHEMA) for step in steered.steps] == [{}, SCHEMA]
    assert (steered.answer.reasoning.strip(), steered.answer.content) == ("hm", '{"n": 3}')


def test_the_model_reasons_before_a_forced_call():
    steered = steer(THINKING, ["<think>\nhm\n</think>", '{"minutes": 5}'], **NAMED)
    assert steered.prefixes[1] == "<think>\nhm\n</think>\n\n" + HEAD
    assert (steered.answer.reasoning.strip(), steered.answer.values) == ("hm", [WAIT])


def test_a_model_that_does_not_reason_is_guided_from_its_first_word():
    steered = steer(THINKING, ["Well, three.", '{"n": 3}'], **SCHEMA)
    assert (steered.prefixes, steered.answer) == (["", ""], Answer('{"n": 3}'))


def test_a_good_unguided_answer_is_kept_for_a_client_that_does_not_stream():
    assert steer(THINKING, ['{"n": 3}'], streams=False, **SCHEMA).answer == Answer('{"n": 3}')
    assert steer(THINKING, [written(WAIT)], streams=False, **REQUIRED).answer.values == [WAIT]


def test_reasoning_that_the_prompt_has_closed_takes_no_step():
    assert steer(THINKING, ['{"n": 3}'], prompt="<think>\n\n</think>\n\n", **SCHEMA).prefixes == [
        ""
    ]


@pytest.mark.parametrize("demand", [SCHEMA, NAMED])
def test_reasoning_may_reach_the_limit(demand):
    answer = steer(THINKING, [cut_off("<think>hm")], **demand).answer
    assert answer == Answer(reasoning="hm", finish="length")


def test_a_chat_route_that_obeys_is_relayed_unchanged():
    reply = [Text(0, "Sure."), *relayed(WAIT, SAY)]
    steered = steer(None, [reply], **REQUIRED)
    assert (steered.events, steered.steps[0].fields) == (reply, None)


@pytest.mark.parametrize("ignoring", ["Hello!", relayed(SAY), cut_off("Hello")])
def test_a_chat_route_that_ignores_the_choice_is_given_a_schema(ignoring):
    steered = steer(None, [ignoring, '{"minutes": 5}'], **NAMED)
    assert steered.answer == Answer(calls=[("wait", '{"minutes": 5}')], finish="tool_calls")
    assert steered.steps[1].fields["tool_choice"] == "none"
    assert unmet(None, [ignoring, "Hello!"], **NAMED)[1] == []


def test_a_chat_route_can_generate_only_its_first_call_again():
    assert steer(None, [relayed(FOREVER), '{"minutes": 5}'], tools=STRICT).answer.values == [WAIT]
    unmet(None, [relayed(SAY, FOREVER)], tools=STRICT)


def test_a_chat_route_is_held_to_one_call():
    answer = steer(None, [relayed(WAIT, SAY)], tools=TOOLS, parallel_tool_calls=False).answer
    assert answer.values == [WAIT]


def test_a_chat_route_is_held_to_no_call():
    assert steer(None, ["Hi."], tools=TOOLS, tool_choice="none").answer == Answer("Hi.")
    message, sent = unmet(None, [relayed(WAIT)], tools=TOOLS, tool_choice="none")
    assert "tool_choice: none" in message and sent == []


def test_a_refusal_is_no_miss():
    refusal = Extra(0, "chat", "message", {"refusal": "No."})
    assert steer(None, [[refusal]], **SCHEMA).events == [refusal, Finish(0, "stop")]


@pytest.mark.parametrize(
    ("guide", "unguided", "guided"),
    [
        ({"response_format": {"type": "json_object"}}, "42", '{"n": 42}'),
        ({"guided_json": {"properties": {"n": {"type": "int"}}}}, '{"n": "x"}', '{"n": 42}'),
        ({"guided_choice": ["yes", "no"]}, " yes\n", "yes"),
    ],
    ids=["no object", "a schema that only the replica reads", "nearly a choice"],
)
def test_an_unguided_answer_is_kept_only_if_it_certainly_fits(guide, unguided, guided):
    assert steer(HERMES, [unguided, guided], tools=TOOLS, **guide).answer == Answer(guided)


def test_no_call_is_read_out_of_a_guided_answer():
    text = json.dumps({"n": 1, "how": "<tool_call><function=say></function></tool_call>"})
    assert steer(syntax_of("qwen_xml"), ["No.", text], tools=TOOLS, **SCHEMA).answer == Answer(text)


def test_a_strict_call_is_generated_again_if_the_client_stops_at_its_closing_marker():
    end = "</tool_call>"
    stopped = [Text(0, written(FOREVER).removesuffix(end)), Finish(0, "stop", end)]
    assert steer(HERMES, [stopped, '{"minutes": 5}'], tools=STRICT, stop=end).answer.values == [
        WAIT
    ]


def test_mending_one_call_does_not_make_a_garbled_one_whole():
    garbled = written(SAY).replace('"hi"', "hi there")
    answer = steer(HERMES, [written(FOREVER) + garbled, '{"minutes": 5}'], tools=STRICT).answer
    assert (answer.whole_calls, len(answer.calls), answer.finish) == ([WAIT], 2, "stop")


def test_a_repeated_call_is_left_out_and_its_neighbour_is_not():
    quoted = written(("wait", json.dumps(WAIT[1])))
    answer = steer(HERMES, [quoted, "\n" + written(WAIT, SAY)], tools=STRICT).answer
    assert (answer.values, answer.finish) == ([WAIT, SAY], "tool_calls")


def test_a_strict_call_without_arguments_has_valid_json():
    reply = [CallStart(0, 0, "id", "now"), Finish(0, "tool_calls")]
    tools = [{"function": {"name": "now", "strict": True}}]
    assert steer(None, [reply], tools=tools).answer.calls == [("now", "{}")]


def test_a_further_call_that_the_limit_cuts_off_shows_in_the_finish_reason():
    answer = steer(HERMES, [as_object(WAIT), cut_off(f'\n{MARKER}{{"name"')], **REQUIRED).answer
    assert (answer.values, answer.finish) == ([WAIT], "length")
