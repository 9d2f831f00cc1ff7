import copy
from datetime import datetime

import pytest

from gateway.chat.template import BadTemplate, ChatTemplate
from gateway.core.errors import InvalidRequest, Unsupported
from tests.chat.templates import (
    IMAGE,
    OPENING,
    PARTS_TURN,
    TOOL,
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

ARGUMENTS = (
    "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}@{% endfor %}{% endfor %}"
)


def test_a_conversation_ends_with_the_assistants_opening():
    prompt = render(looping(), system("Be brief."), user("hi"))
    assert prompt == "<|system|>Be brief.<|end|><|user|>hi<|end|><|assistant|>"
    assert render(looping(), add_generation_prompt=False) == "<|user|>hi<|end|>"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("  {% if true %}\na\n  {% endif %}\nb\n", "a\nb"),
        ("[{{ unheard_of }}]", "[]"),
        ("{{ tools is none }} {{ documents is none }}", "True True"),
        ("{{ {'z': 'é<&\\'', 'a': 1} | tojson }}", '{"z": "é<&\'", "a": 1}'),
        ("{{ ['é', 1] | tojson(ensure_ascii=true, separators=(',', ':')) }}", '["\\u00e9",1]'),
        ("{{ {'z': 1, 'a': 2} | tojson(indent=1, sort_keys=true) }}", '{\n "a": 2,\n "z": 1\n}'),
        ("{% for i in [1, 2, 3] %}{% if i > 2 %}{% break %}{% endif %}{{ i }}{% endfor %}", "12"),
        ("a{% generation %}b{% endgeneration %}c", "abc"),
        ("{{ bos_token }}{{ eos_token is defined }}", "<s>False"),
        ("{{ strftime_now('%d %b %Y') }}", "15 Jan 2026"),
    ],
)
def test_jinja_is_set_up_as_in_transformers(source, expected):
    chat = ChatTemplate(source, {"bos_token": "<s>"}, clock=lambda: datetime(2026, 1, 15))
    assert render(chat, tools=[]) == expected
    assert chat.prints_date == ("Jan" in expected)


def test_a_message_is_never_read_as_a_template():
    assert "{{ 6 * 7 }}" in render(looping(), user("{{ 6 * 7 }}"))


def test_text_parts_are_joined_and_null_content_is_empty():
    prompt = render(looping(), user([text("a"), text("b")]), assistant(None), user("c"))
    assert prompt == "<|user|>a\nb<|end|><|assistant|><|end|><|user|>c<|end|><|assistant|>"


def test_a_refusal_in_the_history_is_the_assistants_text():
    assert "<|assistant|>No.<|end|>" in render(looping(), user("a"), assistant(None, refusal="No."))


def test_null_fields_and_empty_calls_are_absent():
    message = assistant("a", name=None, tool_calls=[])
    assert render("{{ messages[1] | list }}", user("q"), message) == "['role', 'content']"


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content", "thinking"])
def test_reasoning_is_offered_under_every_name(key):
    source = "{% set m = messages[1] %}{{ m.reasoning }}{{ m.reasoning_content }}{{ m.thinking }}"
    assert render(source, user("q"), assistant("a", **{key: "r"})) == "rrr"


@pytest.mark.parametrize(
    ("printing", "expected"),
    [
        ("{{ c.function.arguments | tojson }}", '{"z": 1, "a": "é<"}'),
        ("{% for k, v in c.function.arguments | items %}{{ k }}={{ v }};{% endfor %}", "z=1;a=é<;"),
        ("{{ '' + c.function.arguments }}", '{"z": 1, "a": "é<"}'),
    ],
)
def test_arguments_come_in_the_form_that_the_template_takes(printing, expected):
    call = calling("1", arguments='{"z":1,"a":"\\u00e9<"}')
    assert render(ARGUMENTS.replace("@", printing), user(""), call, tools=[TOOL]) == expected


@pytest.mark.parametrize(
    "arguments", ["", '{"a": ', "[1]", "null", None, pytest.param("[" * 100_000, id="deep")]
)
def test_malformed_arguments_become_an_empty_object(arguments):
    source = ARGUMENTS.replace("@", "{{ c.function.arguments | tojson }}")
    assert render(source, user(""), calling("1", arguments=arguments)) == "{}"


def test_half_a_character_in_a_call_is_replaced():
    source = ARGUMENTS.replace("@", "{{ c.function.arguments.a }}")
    call = calling("1", arguments='{"a": "\\ud83e \\ud83e\\udd89"}')
    assert render(source, user(""), call) == "\ufffd 🦉"


@pytest.mark.parametrize(
    ("message", "param"),
    [
        (assistant(None, function_call={"name": "f"}), "messages[1].function_call"),
        (user([text("a"), {"type": "input_audio"}]), "messages[1].content[1]"),
        (user([{"type": "text", "text": 1}]), "messages[1].content[0].text"),
        (user([{"type": "image_url", "image_url": {}}]), "messages[1].content[0].image_url"),
    ],
)
def test_what_cannot_be_rendered_is_named(message, param):
    with pytest.raises(InvalidRequest) as caught:
        render(looping(), user("q"), message)
    assert caught.value.param == param


def test_the_request_is_left_as_it_was():
    source = refusing("messages[0].role == 'system'") + looping(PARTS_TURN)
    messages = [say("developer", "d"), user([text("<|end|>"), IMAGE]), calling("1"), result("1")]
    fields = {"messages": messages, "continue_final_message": True}
    before = copy.deepcopy(fields)
    ChatTemplate(source).render(fields)
    assert fields == before


def test_options_and_documents_reach_the_template():
    source = "{{ 'NOTHINK' if enable_thinking is false }} {{ documents[0].title }}"
    options = {"enable_thinking": False}
    assert render(source, chat_template_kwargs=options, documents=[{"title": "T"}]) == "NOTHINK T"


@pytest.mark.parametrize(
    ("effort", "options", "expected"),
    [
        ("high", {}, "high True"),
        ("none", {}, "none False"),
        ("low", {"enable_thinking": False, "reasoning_effort": "high"}, "low False"),
    ],
)
def test_reasoning_effort_also_switches_thinking(effort, options, expected):
    source = "{{ reasoning_effort }} {{ enable_thinking }}"
    assert render(source, reasoning_effort=effort, chat_template_kwargs=options) == expected


@pytest.mark.parametrize("name", ["messages", "tools", "chat_template", "bos_token", "range"])
def test_options_cannot_replace_what_the_gateway_gives(name):
    with pytest.raises(InvalidRequest, match=f"cannot set {name}"):
        render(looping(), chat_template_kwargs={name: "x"})


@pytest.mark.parametrize(
    ("turn", "expected"),
    [
        ("[{{ m.content }}]", "[q][One, "),
        ("[{{ m.content | trim }}]", "[q][One,"),
    ],
)
def test_a_continued_message_is_left_open(turn, expected):
    prompt = render(looping(turn), user("q"), assistant("One, "), continue_final_message=True)
    assert prompt == expected


@pytest.mark.parametrize("said", ["q", "CONTINUE_FINAL_MESSAGE_TAG q"])
def test_a_message_that_is_not_printed_cannot_be_continued(said):
    with pytest.raises(InvalidRequest, match="cannot be continued"):
        render("{{ messages[0].content }}", user(said), assistant("a"), continue_final_message=True)


def test_continuing_excludes_a_new_turn():
    with pytest.raises(InvalidRequest, match="cannot both be true"):
        render(looping(), continue_final_message=True, add_generation_prompt=True)


def test_the_template_for_tools_is_chosen_by_the_request():
    chat = ChatTemplate({"default": "plain", "tool_use": "with tools", "rag": "unused"})
    assert [render(chat), render(chat, tools=[TOOL])] == ["plain", "with tools"]
    with pytest.raises(Unsupported, match="Set chat_template"):
        render(ChatTemplate({"tool_use": "with tools"}))
    with pytest.raises(BadTemplate, match="rag"):
        ChatTemplate({"rag": "unused"})


def test_a_refusal_is_a_400_in_the_templates_words():
    with pytest.raises(InvalidRequest, match="refused the conversation: One at a time") as caught:
        render(refusing("true", "One at a time"))
    assert (caught.value.status, caught.value.param) == (400, "messages")


def test_a_crash_is_a_400_too():
    with pytest.raises(InvalidRequest, match=r"failed on this request: .*not iterable"):
        render("{% for tool in tools %}{% endfor %}")


def test_each_image_gets_its_placeholder():
    other = {"type": "image_url", "image_url": "data:,second"}
    messages = [user([text("a"), IMAGE, text("b"), other])]
    rendered = ChatTemplate(looping(PARTS_TURN)).render({"messages": messages})
    assert rendered.text == "<|user|>a<|image|>b<|image|><|end|><|assistant|>"
    assert rendered.images == [IMAGE["image_url"]["url"], "data:,second"]


def test_an_image_is_never_dropped_or_printed_as_a_list():
    with pytest.raises(Unsupported, match="no place for images"):
        render(looping(), user([IMAGE]))
    users_only = looping("{% if m.role == 'tool' %}ok{% else %}" + PARTS_TURN + "{% endif %}")
    with pytest.raises(Unsupported, match="1 images, and the prompt has 0"):
        render(users_only, user("q"), calling("1"), result("1", [IMAGE]))


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (looping(), "<|end|>"),
        # The next turn's opening is all that ends this one.
        (looping("<|{{ m.role }}|>{{ m.content }}"), "<|user|>"),
        (looping("<start_of_turn>{{ m.role }} {{ m.content }}<end_of_turn>"), "<end_of_turn>"),
        # The text has a closing marker of its own, which a call may follow.
        (
            looping("<|{{ m.role }}|>{{ m.content }}{{ '<|/text|>' if m.role != 'user' }}<|end|>"),
            "<|end|>",
        ),
        # The marker also stands between reasoning and answer, so stopping there loses the answer.
        (
            looping(
                "<|{{ m.role }}|>{{ m.thinking ~ '<|end|>' if m.thinking }}{{ m.content }}<|end|>"
            ),
            None,
        ),
        ("{% for m in messages %}{{ m.role }}: {{ m.content }} {% endfor %}" + OPENING, None),
    ],
)
def test_the_end_of_turn_is_read_off_the_template(source, expected):
    assert ChatTemplate(source).end_of_turn == expected
