"""What real models write, and no template does."""

import json
import re

import pytest

from gateway.chat.syntax.prompting import write_calls
from gateway.chat.syntax.scanner import MARKER
from gateway.config.tool_formats import FORMATS
from tests.chat.syntax.answers import Answer, exactly, read_at_every_cut
from tests.chat.syntax.answers import read as read_pieces
from tests.chat.syntax.invariants import plan_of

F = ("f", {"s": "x"})
G = ("g", {})
OBJECT = '{"name": "f", "arguments": {"s": "x"}}'
CALL = f"<tool_call>{OBJECT}</tool_call>"
PARAMETER = "<parameter=s>\nx\n</parameter>\n"


def read(name, text, **options):
    return read_at_every_cut(plan_of(name), text, **options)


@pytest.mark.parametrize(
    ("name", "text", "calls"),
    [
        ("hermes", f"<tool_call>{OBJECT}", [F]),
        ("hermes", f"{OBJECT}</tool_call>", [F]),
        ("hermes", OBJECT, [F]),
        ("hermes", CALL.replace("arguments", "args"), [F]),
        ("hermes", f"```json\n{OBJECT}\n```", [F]),
        ("hermes", f"<tool_call>{OBJECT}{CALL}\n\n", [F, F]),
        ("hermes", f"<tool_call>[{OBJECT}, {OBJECT}]</tool_call>", [F, F]),
        ("hermes", f"{CALL}<|end_of_turn|>", [F]),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"s": "x"}</tool_call>', [F]),
        ("hermes", '<tool_call>{"arguments": {"s": "x"}, "name": "f"}</tool_call>', [F]),
        ("hermes", f'<tool_call>{{"type": "function", "function": {OBJECT}}}</tool_call>', [F]),
        ("hermes", r'<tool_call>{"name": "f", "arguments": "{\"s\": \"x\"}"}</tool_call>', [F]),
        ("hermes", "<tool_call>{'name': 'f', 'arguments': {s: 'x',}}</tool_call>", [F]),
        ("hermes", '<tool_call>{"name": "g"}</tool_call>', [G]),
        ("hermes", '<tool_call>{"name": "g", "arguments": null}</tool_call>', [G]),
        ("hermes", '<tool_call>{"name": "h", "arguments": {}}</tool_call>', [("h", {})]),
        ("llama3_json", f"<|python_tag|>{OBJECT}; {OBJECT}", [F, F]),
        ("pythonic", "[f(s='x',), g()]", [F, G]),
        ("pythonic", 'f(s="""x""")', [F]),
        ("pythonic", "[f(a=(1, None, True))]", [("f", {"a": [1, None, True]})]),
        ("mistral_args", 'f[ARGS]{"s": "x"}', [F]),
        ("glm4", 'f\n{"s": "x"}<|assistant|>g\n{}', [F, G]),
        ("qwen_xml", f"<function=f>\n{PARAMETER}</function>", [F]),
        ("qwen_xml", f"<tool_call>\n<function=f>\n{PARAMETER}</tool_call>", [F]),
        ("qwen_xml", f"<tool_call>\n<function=f>\n{PARAMETER}", [F]),
        ("qwen_xml", "<function=f><parameter=s>x</function>", [F]),
        ("qwen_xml", CALL, [F]),
        ("qwen_xml", "<tool_call><function=g/></tool_call>", [G]),
        ("qwen_xml", '<function="f"><parameter= s >x</parameter></function>', [F]),
        ("minimax_m2", '<invoke name="g" /><invoke name=g></invoke>', [G, G]),
        ("minimax_m2", "<invoke name='f'><parameter name='s'>x</parameter></invoke>", [F]),
        ("minimax_m2", r"<invoke name=\"f\"><parameter name=\"s\">x</parameter></invoke>", [F]),
        ("minimax_m2", '<invoke name="f"><parameter name="s"/></invoke>', [("f", {"s": ""})]),
        (
            "minimax_m2",
            '<invoke name="h"><parameter name="a &amp; &quot;b&quot;">&lt;</parameter></invoke>',
            [("h", {'a & "b"': "&lt;"})],
        ),
        ("gemma4", '<|tool_call>call:f{s:x<|"|>,n:1}<tool_call|>', [("f", {"s": "x", "n": 1})]),
        ("pythonic", '[f(s="1", n="1")]', [("f", {"s": "1", "n": 1})]),
        (
            "qwen_xml",
            "<function=f>\n<parameter=s>\nx\n<parameter=n>\n1\n</parameter></function>",
            [("f", {"s": "x", "n": 1})],
        ),
        (
            "qwen_xml",
            "<function=f><parameter=s>a </parameter> b</parameter></function>",
            [("f", {"s": "a </parameter> b"})],
        ),
        (
            "harmony",
            '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"s": "x"}<|call|>',
            [F],
        ),
    ],
)
def test_a_whole_name_with_whole_arguments_is_a_call(name, text, calls):
    answer = read(name, text)
    assert exactly(answer.values) == exactly(calls)
    assert (answer.content, answer.finish) == ("", "tool_calls")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", "<tool_call>"),
        ("hermes", '<tool_call>{"name": "f'),
        ("hermes", '<tool_call>{"name": "f", "argu'),
        ("hermes", "<tool_call>I would rather not.</tool_call>"),
        ("hermes", '<tool_call>{"arguments": {"s": "x"}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "arguments": [1]}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "s": "x"}</tool_call>'),
        ("hermes", f"You could write {OBJECT} to call it."),
        ("llama3_json", '{"name": "Ada", "parameters": {"born": 1815}}'),
        ("llama3_json", '{"name": "f", "born": 1815}'),
        ("pythonic", '[f("x")]'),
        ("pythonic", "[1, 2, 3]"),
        ("pythonic", "print(end='')"),
        ("glm4", 'Example\n{"s": "x"}'),
        ("qwen_xml", "<tool_call>\n<function=f"),
        ("qwen_xml", "<function=f> is how a call begins."),
    ],
)
def test_what_is_no_call_comes_back_as_content(name, text):
    assert read(name, text) == Answer(content=text)


@pytest.mark.parametrize("reason", ["stop", "length"])
@pytest.mark.parametrize(
    ("name", "text", "arguments"),
    [
        ("hermes", '<tool_call>{"name": "f", "arguments": {"s": "rm -rf /t', '{"s": "rm -rf /t'),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"n": 1', '{"n": 1'),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"n": 1 2}}</tool_call>', '{"n": 1 2}}'),
        ("pythonic", '[f(s="x", n=1', '{"s": "x", "n": 1'),
        ("qwen_xml", "<function=f>\n<parameter=s>\nrm -rf /t", '{"s": "rm -rf /t'),
        ("qwen_xml", "<function=f>\n<parameter=n>\n1\n</parameter>\n", '{"n": 1'),
    ],
)
def test_broken_arguments_are_never_completed(name, text, arguments, reason):
    assert read(name, text, reason=reason) == Answer(calls=[("f", arguments)], finish=reason)


@pytest.mark.parametrize(
    ("ending", "arguments", "finish"),
    [
        ({"reason": "length"}, '{"s": "x"', "length"),
        ({"matched": "zzz"}, '{"s": "x"', "stop"),
        ({"matched": "</tool_call>"}, '{"s": "x"}', "tool_calls"),
    ],
)
def test_more_arguments_may_have_been_cut_off(ending, arguments, finish):
    answer = read("qwen_xml", f"<tool_call><function=f>{PARAMETER}", **ending)
    assert answer == Answer(calls=[("f", arguments)], finish=finish)


def test_text_around_and_between_calls_is_kept():
    answer = read("hermes", f"First.\n{CALL} Then. {CALL}\nDone.\n")
    assert answer.content.split() == ["First.", "Then.", "Done."]
    assert answer.values == [F, F]


@pytest.mark.parametrize(
    ("text", "content"),
    [
        (f"<tool_call>{OBJECT[:-1]}\nDone now.", "Done now."),
        (f'{OBJECT[:-1]} "Done', '"Done'),
        (f'<tool_call>{OBJECT[:-1]}, "n": 1}}</tool_call>', '"n": 1'),
        (f'<tool_call>{{"why": "To see.", {OBJECT[1:]}</tool_call>', '"why": "To see."'),
        (f'<tool_call>{OBJECT[:-1]}, "id": "abc"}}</tool_call>', ""),
    ],
)
def test_what_strays_into_a_calls_object_is_kept(text, content):
    answer = read("hermes", text)
    assert (answer.content, answer.values) == (content, [F])


def test_a_call_without_markers_counts_where_it_ends_the_answer():
    answer = read("llama3_json", f"Let me look. {OBJECT}\n")
    assert (answer.content, answer.values) == ("Let me look.", [F])


def written(name, arguments):
    calls = [("f", arguments)] if name == "harmony" else [("f", arguments), G]
    return calls, write_calls(FORMATS[name], calls)


def outcome(name, text):
    answer = read_pieces(plan_of(name), text)
    assert answer == read_pieces(plan_of(name), [text])
    return answer.whole_calls, answer.content, answer.finish


@pytest.mark.parametrize("name", FORMATS)
def test_a_key_may_have_spaces_and_signs(name):
    calls, text = written(name, {"search text": "x", "max-n €": 1, "s": "x"})
    assert outcome(name, text) == (calls, "", "tool_calls")


@pytest.mark.parametrize("name", FORMATS)
def test_whitespace_may_stand_around_any_marker(name):
    calls, text = written(name, {"n": 1, "a": [1]} if name != "minimax_m3" else {"n": 1})
    assert outcome(name, MARKER.sub(r" \n\g<0> ", text)) == (calls, "", "tool_calls")


# In `kimi_k3`, several tokens make up one marker.
@pytest.mark.parametrize("name", [name for name in FORMATS if name not in ("kimi_k3", "harmony")])
def test_one_marker_may_be_missing(name):
    calls, text = written(name, {"n": 1, "s": "x"})
    for marker in MARKER.finditer(text):
        holds_a_name = re.search(r"\b[fgns]\b", marker[0]) and "</" not in marker[0]
        if not holds_a_name and marker[0] not in ('<|"|>', "<|assistant|>"):
            damaged = text[: marker.start()] + text[marker.end() :].removeprefix("\n")
            assert outcome(name, damaged) == (calls, "", "tool_calls"), damaged


@pytest.mark.parametrize(
    ("text", "value"),
    [(r"a\ud83e b", "a\ufffd b"), (r"\udd8a\ud83e\udd8a", "\ufffd🦊"), (r"\\ud83e", r"\ud83e")],
)
def test_half_a_character_is_replaced(text, value):
    answer = read("hermes", CALL.replace('"x"', f'"{text}"'))
    assert json.loads(answer.calls[0][1]) == {"s": value}
