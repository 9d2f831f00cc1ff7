"""A call that the model only shows is text. One that it makes near such text is still made."""

import pytest

from gateway.chat.syntax.prompting import write_calls
from gateway.chat.syntax.scanner import Scanner
from gateway.config.tool_formats import FORMATS, ToolFormatConfig
from gateway.core.events import CallStart, Text
from tests.chat.syntax.answers import Answer, plan_for, read, read_at_every_cut, syntax_of
from tests.chat.syntax.invariants import TOOLS, plan_of

F = ("f", {"s": "x"})
OBJECT = '{"name": "f", "arguments": {"s": "x"}}'
CALL = f"<tool_call>{OBJECT}</tool_call>"
every_format = pytest.mark.parametrize("name", [name for name in FORMATS if name != "harmony"])
QUOTES = [
    "Like so:\n\n```xml\nCALL\n```\n\nI have not done it.",
    "Like so:\n````\nCALL\n````",
    "Like so:\n~~~\n# An example\nCALL\n~~~\n",
    "Write ``CALL`` for that.",
]


def read_both_ways(name, text, **options):
    answer = read(plan_of(name), [text], **options)
    assert read(plan_of(name), text, **options) == answer
    return answer


@every_format
def test_a_call_in_code_is_text_and_the_call_after_it_is_made(name):
    example = write_calls(FORMATS[name], [("g", {})])
    for quote in QUOTES:
        text = quote.replace("CALL", example)
        assert read_both_ways(name, text) == Answer(text)
        answer = read_both_ways(name, f"{text}\n{write_calls(FORMATS[name], [F])}")
        assert (answer.content, answer.values) == (text.rstrip(), [F])


@pytest.mark.parametrize(
    "text",
    [
        f"`{CALL}`",
        f"```\n{CALL}\n```",
        f"```json\n{OBJECT}\n```\nThat would do it.",
        f"So:\n```json\n{OBJECT}\n```",
        f"So: ```{CALL}``` it is.",
        f"So:\n```xml\n{CALL}",
        f"It`s so: `{CALL}`.",
        f"```md\n```sh\nls\n```\n{CALL}\n```",
    ],
)
def test_what_is_quoted_is_content(text):
    assert read_at_every_cut(plan_of("hermes"), text) == Answer(text)


@pytest.mark.parametrize(
    "before",
    [
        "It`s time.",
        "It`s time.\n",
        "Run `ls`",
        "A fence is ``` in Markdown.\n",
        "I use `<tool_call>` now.",
        "```python\nprint(1)\n",
        '```\n<tool_call>{"name": "g", "arguments": {"s": "…\n```\n',
    ],
)
def test_backticks_before_a_call_do_not_hide_it(before):
    answer = read_at_every_cut(plan_of("hermes"), before + CALL.replace("x", "`x`"))
    assert (answer.content, answer.values) == (before.rstrip(), [("f", {"s": "`x`"})])


def test_a_call_in_code_that_was_cut_off_is_text():
    text = f"```\n# An example\n{CALL}"
    assert read_both_ways("hermes", text, reason="length") == Answer(text, finish="length")


def test_an_example_after_a_call_is_not_a_second_call():
    answer = read_at_every_cut(plan_of("hermes"), f"{CALL}\n```\n{CALL}\n```")
    assert (answer.content, answer.values) == (f"```\n{CALL}\n```", [F])


def test_a_call_after_code_still_streams():
    events = plan_of("hermes").parser("", 0).feed([Text(0, f"`a`\n```\nb\n```\n{CALL[:45]}")])
    assert any(isinstance(event, CallStart) for event in events)


def test_a_format_may_be_a_code_block_itself():
    plan = plan_for(syntax_of(ToolFormatConfig(around_each=["```json\n{call}\n```"])), TOOLS)
    data = '```json\n{"name": "Ada"}\n```'
    answer = read_at_every_cut(plan, f"{data}\n```json\n{OBJECT}\n```")
    assert (answer.content, answer.values) == (data, [F])


@pytest.mark.parametrize(
    ("name", "opening"),
    [
        ("harmony", "<|channel|>final<|message|>"),
        ("muse", " to=user<|message|>"),
        ("command_action", "<|START_RESPONSE|>"),
    ],
)
@pytest.mark.parametrize("text", [OBJECT, f"See: {OBJECT}", f"```json\n{OBJECT}\n```"])
def test_json_in_the_answer_channel_is_the_answer(name, opening, text):
    assert read_both_ways(name, opening + text) == Answer(text)
    assert read_both_ways(name, text, prompt=opening) == Answer(text)


def test_unclosed_examples_are_not_read_again_and_again(monkeypatch):
    reread, put_back = [], Scanner.put_back
    monkeypatch.setattr(Scanner, "put_back", lambda s, t: (reread.append(len(t)), put_back(s, t)))
    text = "```xml\n<function=f><parameter=s>\n```\n" * 200

    assert read(plan_of("qwen_xml"), [text]) == Answer(text)
    assert 0 < sum(reread) < 2 * len(text)


def test_code_is_remembered_through_a_long_answer():
    words = ["```xml\n", *["some", " code", "\n"] * 200, CALL, "\n```\n", *[" and", "\n"] * 200]
    answer = read(plan_of("hermes"), [*words, CALL])
    assert (answer.content, answer.values) == ("".join(words).rstrip(), [F])


@pytest.mark.parametrize(
    "before", ["Run ```ls``` first.", "Run ```ls -l```", "```sh\nls\n``` Done.", "```a``` ```b```"]
)
def test_code_that_has_ended_hides_no_call(before):
    answer = read_both_ways("hermes", f"{before}\n{CALL}")
    assert (answer.content, answer.values) == (before, [F])


@pytest.mark.parametrize(
    "text", [f"<think>I could say {CALL}\n", f"For example {OBJECT}\n", f"```json\n{OBJECT}\n```"]
)
def test_an_example_is_no_call_because_the_limit_follows_it(text):
    plan = plan_for(syntax_of("hermes", "think"), TOOLS)
    assert read_at_every_cut(plan, text).values == [F]
    answer = read_at_every_cut(plan, text, reason="length")
    assert (answer.reasoning + answer.content, answer.calls) == (text.removeprefix("<think>"), [])


@pytest.mark.parametrize("name", ["pythonic", "lfm_pythonic"])
def test_a_sentence_that_begins_with_a_function_is_no_call(name):
    assert read_both_ways(name, "g() is what you want.") == Answer("g() is what you want.")
    assert read_both_ways(name, "g()\n").values == [("g", {})]


@pytest.mark.parametrize(
    "name", [name for name, config in FORMATS.items() if config.argument and not config.nested]
)
@pytest.mark.parametrize("example", [("g", {}), ("other", {"a": "1", "key": "2", "n": 3})])
def test_a_call_that_is_quoted_in_an_argument_stays_in_it(name, example):
    quoted = write_calls(FORMATS[name], [example])
    for value in (f"Write:\n{quoted}\nand wait.", f"Write:\n{quoted}"):
        calls = [("f", {"s": value}), ("g", {})]
        answer = read_both_ways(name, write_calls(FORMATS[name], calls))
        assert (answer.content, answer.values) == ("", calls)


def test_only_its_own_name_closes_a_call():
    tags = ToolFormatConfig(
        call="<{name}>\n{arguments}</{name}>", argument="<{key}>{value}</{key}>"
    )
    answer = read_at_every_cut(plan_for(syntax_of(tags), TOOLS), "<f>\n<s>x</b>\n</s></f>")
    assert (answer.content, answer.values) == ("", [("f", {"s": "x</b>\n"})])


@pytest.mark.parametrize("value", ["<tool_call>", "<function=g>", "<parameter=key>", "</function>"])
def test_a_lone_tag_in_an_argument_hides_no_later_argument(value):
    calls = [("f", {"s": f"See {value} here", "n": 3})]
    assert read_both_ways("qwen_xml", write_calls(FORMATS["qwen_xml"], calls)).values == calls
