"""Templates that no table knows: every layout of calls and prose, with markers made up."""

import random
import re
import string
from collections import Counter

import pytest

from gateway.chat.template import ChatTemplate
from gateway.core.errors import InvalidRequest
from tests.chat.syntax.answers import Answer, detected, plan_for, read_at_every_cut
from tests.chat.syntax.round_trip import TOOLS, judge

# In a layout, `(a` and `a)` are the two markers of a pair, and `$a` is a word.
PAIRS = [
    ("<{}>", "</{}>"),
    ("<|{}_begin|>", "<|{}_end|>"),
    ("<|{}>", "<{}|>"),
    ("[{}]", "[/{}]"),
    ("<｜{}▁start｜>", "<｜{}▁stop｜>"),
    ("@@{}@@", "@@/{}@@"),
    ("◁{}▷", "◁/{}▷"),
    ("<ns:{}>", "</ns:{}>"),
]
JINJA = {
    "NAME": "{{ c.function.name }}",
    "ID": "{{ c.id }}",
    "INDEX": "{{ loop.index0 }}",
    "JSON": "{{ c.function.arguments | tojson }}",
    "EACH": "{% for c in m.tool_calls %}",
    "ARGS": "{% for k, v in c.function.arguments | items %}",
    "DONE": "{% endfor %}",
    "COMMA": "{{ ', ' if not loop.last }}",
    "KEY": "{{ k }}",
    "BARE": "{{ v if v is string else v | tojson }}",
    "ESCAPED": "{{ (v if v is string else v | tojson) | e }}",
    "LITERAL": "{{ v | tojson }}",
    "TEXT": "{{ m.content }}",
    "THOUGHT": "{{ m.reasoning_content }}",
    "IF_THOUGHT": "{% if m.reasoning_content %}",
    "IF_TEXT": "{% if m.content %}",
    "FI": "{% endif %}",
}
OBJECT = '{"name": "NAME", "arguments": JSON }'
CALLS = {
    "object": f"EACH\n(a\n{OBJECT}\na)DONE",
    "list of objects": '(a[EACH{"$b": "NAME", "$c": JSON, "id": "ID"}COMMA DONE]a)',
    "arguments first": 'EACH(a{"$c": JSON, "$b": "NAME"}a)DONE',
    "whole call": "EACH(a{{ c | tojson }}a)DONE",
    "object in an object": f'(a{{"$b": [EACH{OBJECT}COMMA DONE]}}',
    "encoded twice": 'EACH(a{"name": "NAME", "input": '
    "{{ c.function.arguments | tojson | tojson }} }DONE",
    "name as key": '(a[EACH{"NAME": JSON }COMMA DONE]a)',
    "name, then JSON": "EACH(a NAME(b JSON DONE",
    "id, name and JSON": "(aEACH(bID(cNAME(dJSONb)DONEa)",
    "counted": "(aEACH(b$e.NAME:INDEX(cJSONb)DONEa)",
    "fenced JSON": "(aEACH(b$e(cNAME\n```json\nJSON\n```b)\nDONEa)",
    "name in a tag": 'EACH<$a name="NAME">JSON</$a>DONE',
    "name between tags": "EACH(a(bNAMEb)(cJSONc)a)DONE",
    "separated": "(aEACH NAME(cJSON{% if not loop.last %}(bFI DONEa)",
    "lines": "EACH\n\nAction: NAME\nAction Input: JSON DONE",
    "named fence": f"EACH\n\n```$a\n{OBJECT}\n```DONE",
    "own quotes": "EACH(a$b:NAME{ ARGS KEY:{% if v is string %}<|$c|>{{ v }}<|$c|>{% else %}"
    "LITERAL FI COMMA DONE }a)DONE",
    "Python list": "(a[EACH NAME(ARGS KEY=LITERAL COMMA DONE )COMMA DONE]a)",
    "Python lines": "(aEACH $b.NAME(ARGS KEY=LITERAL COMMA DONE )\n\nDONEa)",
    "padded tags": "EACH(a\n<$b=NAME>\n\nARGS<$c=KEY>\nBARE\n</$c>\nDONE</$b>\na)DONE",
    "key and value": "EACH(aNAMEARGS(bKEYb)(cBAREc)DONEa)DONE",
    "typed": '(aEACH<$b $d="NAME">ARGS<$c $d="KEY" $e="{{ (v is string) | tojson }}">BARE</$c>'
    "DONE</$b>DONEa)",
    "own type words": '(aEACH<$b $d="NAME">ARGS<$c $d="KEY"{{ " raw" if v is string }}>BARE</$c>'
    "DONE</$b>DONEa)",
    "bracket tokens": 'EACH<|$a|>$b $d="NAME"<|$e|>ARGS<|$a|>$c $d="KEY"<|$e|>BARE<|$f|>$c<|$e|>'
    "DONE<|$f|>$b<|$e|>DONE",
    "elements": "EACH(a<NAME>ARGS<KEY>BARE</KEY>DONE</NAME>a)DONE",
    "JSON values": 'EACH<$a to="NAME">ARGS<$b to="KEY">LITERAL</$b>DONE</$a>DONE',
    "entities": "EACH<$a=NAME>ARGS<$b=KEY>ESCAPED</$b>DONE</$a>DONE",
    "attributes": 'EACH<$a $b="NAME"ARGS KEY="ESCAPED"DONE/>DONE',
}
# Each is what the prompt ends in, and the turn.
PROSE = {
    "plain": ("", "TEXT CALLS"),
    "block": ("", "IF_THOUGHT(r\nTHOUGHT\nr)\n\nFI TEXT CALLS"),
    "opened block": ("(r\n", "(r\nTHOUGHT\nr)\n\nTEXT CALLS"),
    "lone end": ("(r", "IF_THOUGHT(rTHOUGHT FI r)TEXT CALLS"),
    "odd markers": ("", "IF_THOUGHT(rTHOUGHT(sFI TEXT CALLS"),
    "wrapped": ("", "IF_TEXT(wTEXTw)FI CALLS"),
    "block, wrapped": ("(r", "(rTHOUGHTr)IF_TEXT(wTEXTw)FI CALLS"),
    "calls within": ("", "(rTHOUGHTr)\n(w\nTEXT CALLS\nw)"),
    "messages": (
        "",
        "IF_THOUGHT<|$r|>$s<|$t|>THOUGHT<|$u|><|$o|>assistant FI<|$r|>$v<|$t|>TEXT CALLS",
    ),
}


class Markers(dict):
    """Made-up spellings for the markers and words of a layout."""

    def __init__(self, seed):
        self.random = random.Random(seed)

    def __missing__(self, letter):
        word = "".join(self.random.choices(string.ascii_lowercase, k=self.random.randint(4, 9)))
        self[letter] = (word, *(side.format(word) for side in self.random.choice(PAIRS)))
        return self[letter]

    def spell(self, layout):
        def marker(found):
            return self[found[found.lastindex]][found.lastindex - 1]

        layout = re.sub(r" (?=(FI|DONE|CALLS|COMMA|JSON(?<!: JSON)|NAME)\b)|(?<=FI) ", "", layout)
        pieces = re.split(r"(\{\{.*?\}\}|\{%.*?%\})", layout)
        pieces[::2] = (re.sub(r"\$([a-z])|\(([a-z])|([a-z])\)", marker, p) for p in pieces[::2])
        return re.sub("|".join(JINJA), lambda name: JINJA[name[0]], "".join(pieces))

    def template(self, opening, turn, calls=""):
        turn = turn.replace(" CALLS", "{% if m.tool_calls %}" + calls + "FI")
        return ChatTemplate(
            self.spell(
                "{% if tools %}<|$o|>tools\n{{ tools | tojson }}<|$p|>FI{% for m in messages %}"
                "<|$o|>{{ m.role }}{% if m.role == 'assistant' %}"
                + _after_role(turn)
                + "{% else %}"
                "{{ '\n' }}TEXT FI<|$p|>DONE{% if add_generation_prompt %}<|$o|>assistant"
                + _after_role(opening, turn)
                + "FI"
            )
        )


def _after_role(text, turn=None):
    """A line break follows the role, except in a series of messages."""
    return text if "assistant" in (turn or text) else "{{ '\n' }}" + text


def test_made_up_markers_are_read_back_and_none_is_wrong():
    prose = list(PROSE)
    total, faults = Counter(), {}
    for seed, calls in enumerate([*CALLS] * 3):
        layout = (prose[seed % len(prose)], calls, seed)
        verdicts, wrong = judge(Markers(seed).template(*PROSE[layout[0]], CALLS[calls]))
        total += verdicts
        if wrong or verdicts["refused"]:
            faults[layout] = wrong or "refused"

    print(dict(total))
    assert total["wrong"] == 0, faults
    assert total["right"] >= 0.95 * len(CALLS) * 3 * 6, faults


@pytest.mark.parametrize(
    ("opening", "turn", "text"),
    [
        ("<muse>\n", "TEXT", "Hm.</muse>Dry."),
        ("<|a|>", "{{ m.content.split('<|b|>')[-1] }}", "Hm.<|b|>Dry."),
        ("", "{{ m.content.split('</muse>')[-1] }}", "<muse>Hm.</muse>Dry."),
        ("{{ '<|a|><|b|>' if enable_thinking is false }}", "TEXT", "<|a|>Hm.<|b|>Dry."),
        ("{{ '<muse>' if thinking else '</muse>' }}", "</muse>TEXT", "<muse>Hm.</muse>Dry."),
        (
            "",
            "{# Put thoughts in [A][/A], and the answer in [B][/B]. #}TEXT",
            "[A]Hm.[/A][B]Dry.[/B]",
        ),
        ("", "IF_THOUGHT Idea: THOUGHT\nFI Reply: TEXT", "Idea: Hm.\nReply: Dry."),
    ],
)
def test_reasoning_is_found_where_no_turn_shows_its_tags(opening, turn, text):
    template = Markers(0).template(opening, turn)
    plan = plan_for(detected(template), None)
    prompt = template.render(plan.fields).text.removesuffix("</muse>")
    assert read_at_every_cut(plan, text, prompt=prompt) == Answer("Dry.", "Hm.")


def test_a_word_that_opens_the_answer_may_also_be_part_of_it():
    plan = plan_for(detected(Markers(0).template("", "Reply: TEXT")), None)
    assert read_at_every_cut(plan, "Reply: Say Reply: now.") == Answer("Say Reply: now.")


def test_a_tool_whose_name_comes_before_any_marker_is_called():
    turn = "IF_TEXT<|text|>TEXT<|done|>FI CALLS"
    syntax = detected(Markers(0).template("", turn, f"EACH NAME<|json|>{OBJECT}<|done|>DONE"))
    text = '<|text|>So.<|done|>other<|json|>{"name": "other", "arguments": {}}<|done|>'
    answer = read_at_every_cut(plan_for(syntax, TOOLS), text)
    assert (answer.content, answer.values) == ("So.", [("other", {})])


def test_a_derived_series_of_messages_takes_the_models_other_spelling():
    head = "<|$o|>assistant"
    turn = (
        f"IF_THOUGHT<|lane|>muse<|body|>THOUGHT<|pause|>{head}FI"
        "{% for c in (m.tool_calls or [])[:1] %} via=kit.NAME<|lane|>aside json<|body|>JSON<|go|>"
        "{% else %}<|lane|>say<|body|>TEXT DONE"
    )
    markers = Markers(0)
    syntax = detected(markers.template("", turn))
    text = f"<|lane|>muse<|body|>Hm.<|pause|>{head}<|lane|>aside via=kit.now <|as|>json<|body|>{{}}"
    answer = read_at_every_cut(plan_for(syntax, TOOLS), markers.spell(text))
    assert answer == Answer("", "Hm.", [("now", "{}")], "tool_calls")


def test_the_end_of_the_text_is_not_taken_for_the_end_of_the_turn():
    source = (
        "{% for m in messages %}<|{{ m.role }}|>{% if m.role == 'assistant' %}<|say|>TEXT<|said|>"
        f"{{% if m.tool_calls %}}EACH<|use|>{OBJECT}DONE FI<|over|>{{% else %}}TEXT FI DONE"
        "{{ '<|assistant|>' if add_generation_prompt }}"
    )
    template = ChatTemplate(Markers(0).spell("{{ tools | tojson }}" + source))
    assert template.end_of_turn == "<|over|>"
    assert judge(template) == ({"right": 6}, [])


def test_answers_with_markup_that_cannot_be_read_are_refused():
    syntax = detected(Markers(0).template("", "TEXT IF_THOUGHT<why>THOUGHT</why>FI"))
    with pytest.raises(InvalidRequest, match="cannot read, such as <why>"):
        plan_for(syntax, None)


@pytest.mark.parametrize(
    "calls",
    [
        "EACH<run>NAME ARGS\n\n- KEY: BARE DONE</run>DONE",
        # It reads the call that it is derived from, and loses a part of other values.
        "EACH<run=NAME>ARGS<set=KEY>{{ (v | string)[:12] }}</set>DONE</run>DONE",
    ],
)
def test_calls_that_cannot_be_read_back_are_refused(calls):
    syntax = detected(Markers(0).template("", "TEXT CALLS", calls))
    with pytest.raises(InvalidRequest, match="`tool_format`"):
        plan_for(syntax, TOOLS)
