import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.chat.template import ChatTemplate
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
    render,
    result,
    say,
    system,
    text,
    user,
)

LATE = "m.role == 'system' and not loop.first"
NO_SYSTEM = looping(refusing("m.role == 'system'") + TURN)
REFUSES_LATE = looping(refusing(LATE) + TURN)
DROPS_LATE = looping("{% if not (" + LATE + ") %}" + TURN + "{% endif %}")
ALTERNATING = looping(
    refusing(LATE + " or (not loop.first and m.role == loop.previtem.role)", "Alternate!") + TURN
)
WITH_IDS = (
    "{% for c in m.tool_calls %}({{ c.id }} {{ c.function.name }}){% endfor %}"
    "{% if m.role == 'tool' %}({{ m.tool_call_id }}){% endif %}" + TURN
)
SHORT_IDS = looping(
    "{% for c in m.tool_calls %}" + refusing("c.id | length != 9") + "{% endfor %}" + WITH_IDS
)
NAMED_IDS = looping(
    "{% for c in m.tool_calls %}({{ c.id }}){{ c.function.arguments | tojson }}{% endfor %}"
    "{% if m.role == 'tool' %}({{ m.tool_call_id }}){% endif %}" + TURN
)


def turns(source, *messages, **fields):
    prompt = render(source, *messages, **fields)
    return re.findall(r"<\|(\w+)\|>(.*?)<\|end\|>", prompt, re.DOTALL)


def ids(source, *messages):
    return re.findall(r"\(([^ )]*)", render(source, user("q"), *messages, tools=[TOOL]))


def test_a_template_that_takes_anything_gets_the_conversation_as_it_is():
    messages = [assistant("a"), system("b"), system("c"), user("d"), user("e"), say("critic", "f")]
    assert turns(looping(), *messages) == [(m["role"], m["content"]) for m in messages]
    assert ids(looping(WITH_IDS), calling("call_1"), result("call_1")) == ["call_1"] * 2


def test_without_a_system_role_the_text_leads_the_users():
    assert turns(NO_SYSTEM, system("S"), user("U")) == [("user", "S\n\nU")]
    assert turns(NO_SYSTEM, system("S")) == [("user", "S")]


@pytest.mark.parametrize("source", [REFUSES_LATE, DROPS_LATE], ids=["refused", "dropped"])
def test_a_late_system_message_is_folded_where_it_stands(source):
    start = [system("S"), user("U")]
    assert turns(source, *start, system("L")) == [("system", "S"), ("user", "U\n\nL")]
    assert turns(source, *start, assistant("A"), system("L"), user("V"))[3:] == [("user", "L\n\nV")]
    assert turns(source, *start, assistant("A"), system("L"))[3:] == [("user", "L")]
    assert turns(source, *start, calling("1"), result("1", "R"), system("L"))[3:] == [
        ("tool", "R\n\nL")
    ]


def test_leading_system_messages_become_one():
    assert turns(REFUSES_LATE, system("S"), system("T"), user("U"))[0] == ("system", "S\n\nT")


def test_a_system_prompt_that_is_printed_with_the_last_question_survives_a_tool_loop():
    source = looping(
        "{% if m.role != 'system' %}<|{{ m.role }}|>"
        "{% if loop.last and m.role == 'user' and messages[0].role == 'system' %}"
        "{{ messages[0].content ~ '\n\n' }}{% endif %}{{ m.content }}<|end|>{% endif %}"
    )
    asked = [system("S"), user("U")]
    assert turns(source, *asked) == [("user", "S\n\nU")]
    assert turns(source, *asked, calling("1"), result("1"))[0] == ("user", "S\n\nU")


def test_repeated_roles_are_merged_where_they_must_alternate():
    messages = [user("a"), user("b"), assistant("c"), assistant("d"), user("e")]
    assert turns(ALTERNATING, *messages) == [
        ("user", "a\n\nb"),
        ("assistant", "c\n\nd"),
        ("user", "e"),
    ]


def test_merging_keeps_reasoning_and_calls():
    source = ALTERNATING.replace(TURN, "{{ m.thinking }}" + WITH_IDS)
    said, call = assistant("a", reasoning="R1"), calling("1") | {"reasoning": "R2"}
    assert "R1\n\nR2(1 f)<|assistant|>a<|end|>" in render(source, user("q"), said, call)


def test_merging_keeps_images_in_their_places():
    source = ALTERNATING.replace(TURN, PARTS_TURN)
    messages = [user([IMAGE, text("a")]), user("b"), user([IMAGE])]
    assert turns(source, *messages) == [("user", "<|image|>a\n\nb<|image|>")]


def test_a_question_after_a_result_joins_it_if_it_cannot_follow_it():
    after_tool = "m.role == 'user' and not loop.first and loop.previtem.role == 'tool'"
    source = looping(refusing(after_tool) + TURN)
    assert turns(source, user("q"), calling("1"), result("1", "R"), user("U"))[2:] == [
        ("tool", "R\n\nU")
    ]


def test_what_no_repair_fits_is_refused_in_the_templates_words():
    with pytest.raises(InvalidRequest, match="Alternate!"):
        render(ALTERNATING, user("q"), calling("1", "2"), result("1"), result("2"))


def test_developer_is_system_unless_the_template_knows_it():
    messages = [say("developer", "D"), system("S"), user("U"), say("developer", "L")]
    assert turns(looping(), *messages) == [("system", "D\n\nS"), ("user", "U"), ("system", "L")]
    knowing = looping("{% if m.role in ['developer', 'system', 'user'] %}" + TURN + "{% endif %}")
    assert turns(knowing, *messages) == [(m["role"], m["content"]) for m in messages]


def test_developer_is_system_where_the_template_names_it_and_drops_it():
    source = looping("{% if m.role != 'developer' %}" + TURN + "{% endif %}")
    assert turns(source, say("developer", "D"), user("U")) == [("system", "D"), ("user", "U")]


def test_a_role_that_would_vanish_is_refused():
    source = looping("{% if m.role in ['user', 'assistant'] %}" + TURN + "{% endif %}")
    with pytest.raises(InvalidRequest, match="the role 'critic'") as caught:
        render(source, user("q"), say("critic", "x"))
    assert caught.value.param == "messages[1].role"


def test_a_template_that_reads_only_parts_gets_parts():
    source = looping("<|{{ m.role }}|>{% for p in m.content %}{{ p.text }}{% endfor %}<|end|>")
    assert turns(source, user("U"), assistant("A")) == [("user", "U"), ("assistant", "A")]


def test_ids_are_shortened_the_same_way_every_turn():
    first = [calling("call_long_one", "123456789"), result("123456789"), result("call_long_one")]
    shortened, kept, *answered = ids(SHORT_IDS, *first)
    assert re.fullmatch(r"[a-z0-9]{9}", shortened)
    assert kept == "123456789"
    assert answered == [kept, shortened]
    assert ids(SHORT_IDS, *first, calling("next"))[:4] == [shortened, kept, *answered]


def test_ids_carry_the_name_where_the_template_prints_no_other():
    messages = [calling("a", "functions.f:7"), result("functions.f:7"), result("a")]
    assert ids(NAMED_IDS, *messages) == [f"functions.f:{n}" for n in (0, 7, 7, 0)]


@pytest.mark.parametrize("source", [SHORT_IDS, NAMED_IDS], ids=["short", "named"])
def test_results_without_ids_answer_the_calls_in_order(source):
    one, two, *answered = ids(source, calling(None, None), result(None), result(None))
    assert one != two
    assert answered == [one, two]


STRICT = [ChatTemplate(source) for source in (NO_SYSTEM, REFUSES_LATE, DROPS_LATE, ALTERNATING)]
roles = st.lists(st.sampled_from(["system", "developer", "user", "assistant"]), max_size=6)


@settings(deadline=None)
@given(st.sampled_from(STRICT), roles, st.sampled_from(["user", "system"]), roles)
def test_repairs_keep_all_text_in_order_and_each_prompt_a_prefix(chat, history, last, later):
    asked = [*history, last]
    messages = [say(role, f"({n})") for n, role in enumerate([*asked, "assistant", *later])]
    first, second = render(chat, *messages[: len(asked)]), render(chat, *messages)
    assert re.findall(r"\(\d+\)", second) == [message["content"] for message in messages]
    assert second.startswith(first)


def test_a_calls_text_joins_its_reasoning_if_the_template_takes_only_one():
    either = refusing("m.tool_calls and m.content and m.thinking")
    turn = "[{{ m.thinking }}]" + WITH_IDS
    call = calling("a") | {"content": "Looking.", "reasoning_content": "Hm."}

    prompt = render(looping(either + turn), user("Go"), call, result("a"))
    assert "[Hm.\n\nLooking.](a f)<|assistant|><|end|>" in prompt
    prompt = render(looping(turn), user("Go"), call, result("a"))
    assert "[Hm.](a f)<|assistant|>Looking.<|end|>" in prompt
