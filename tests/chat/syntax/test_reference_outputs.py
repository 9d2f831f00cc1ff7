"""Published templates, each with the text that it writes for known answers."""

import json
import random
import re
from functools import cache, partial

import pytest

from gateway.chat.syntax import detect_syntax
from gateway.chat.syntax.scanner import MARKER
from scripts.models_table import REPORT, Model, index, models_table, with_table
from tests.chat.syntax.answers import (
    QUESTION,
    end_tokens,
    exactly,
    plan_for,
    read,
    read_at_every_cut,
    tool,
)
from tests.support.corpus import corpus_folder

CORPUS = corpus_folder()
INDEX = index(CORPUS)
# These have a format, although they do not print `tool_calls`.
UNWRITTEN = {"glm-4": "glm4", "granite-3.3": "granite_array"}
WORD = re.compile("[A-Za-z]{3,}")

TIDES = tool("get_tide", port={"type": "string", "description": "A harbour"})
TIDES["function"]["description"] = "Looks up tides"


@cache
def model(name):
    return Model(CORPUS, name)


@pytest.mark.parametrize("name", INDEX)
def test_the_format_is_found_in_the_template(name):
    expected = INDEX[name]["tool_format"] or UNWRITTEN.get(name, "hermes")
    assert model(name).with_tools.tool_format == expected


@pytest.mark.parametrize("name", INDEX)
def test_only_a_template_that_ignores_tools_needs_a_setting(name):
    body = {"messages": QUESTION, "tools": [TIDES]}
    prints_tools = "get_tide" in model(name).template.render(body).text
    assert (model(name).syntax.tool_format is not None) == prints_tools


@pytest.mark.parametrize("name", INDEX)
def test_every_output_is_read_at_every_cut(name):
    for row in model(name).rows("outputs.jsonl"):
        plan = plan_for(model(name).with_tools, row["tools"])
        answer = read_at_every_cut(plan, row["raw"], prompt=row["prompt_tail"])

        expected = row["expected"]
        calls = [(call["name"], call["arguments"]) for call in expected["tool_calls"]]
        assert exactly(answer.values) == exactly(calls), row["case"]
        assert answer.content.strip() == (expected["content"] or "").strip(), row["case"]
        assert answer.reasoning.strip() == (expected["reasoning"] or "").strip(), row["case"]
        assert answer.finish == ("tool_calls" if calls else "stop"), row["case"]


@pytest.mark.parametrize("name", INDEX)
def test_an_output_that_is_cut_off_never_gives_other_arguments(name):
    for row in model(name).rows("outputs.jsonl"):
        plan = plan_for(model(name).with_tools, row["tools"])
        calls = [(call["name"], call["arguments"]) for call in row["expected"]["tool_calls"]]
        for end in range(len(row["raw"])):
            answer = read(plan, [row["raw"][:end]], prompt=row["prompt_tail"], reason="length")
            whole = answer.whole_calls
            assert exactly(whole) == exactly(calls[: len(whole)]), row["raw"][:end]
            assert answer.finish == "length"


@pytest.mark.parametrize("name", INDEX)
def test_a_tool_loop_reaches_the_prompt(name):
    template, syntax = model(name).template, model(name).with_tools
    function = {"name": "get_tide", "arguments": '{"port": "Valparaiso"}'}
    call = {"id": "call_1", "type": "function", "function": function}
    messages = [
        {"role": "user", "content": "When is high water?"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": "At 14:05"},
    ]

    prompt = template.render(plan_for(syntax, [TIDES], messages=messages).fields).text

    assert "Looks up tides" in prompt
    assert prompt.index("high water") < prompt.index("Valparaiso") < prompt.index("At 14:05")


def test_no_output_is_left_out():
    assert sum(len(model(name).rows("outputs.jsonl")) for name in INDEX) == 505


def test_the_table_of_models_is_current():
    page = REPORT.read_text("utf-8")
    table = models_table([model(name) for name in INDEX])
    assert page == with_table(page, "models", table), "run scripts/models_table.py"


def renaming(name):
    """A function that gives every word in the markers of this template's format a new spelling."""
    syntax = model(name).with_tools
    rng = random.Random(name)
    taken = json.dumps([row["tools"] for row in model(name).rows("outputs.jsonl")])
    words = sorted({word for marker in syntax.markers for word in WORD.findall(marker)})
    new = {word: "".join(rng.choices("bcdfgklmpqrvwz", k=6)) for word in words if word not in taken}

    def rename_words(marker):
        return WORD.sub(lambda word: new.get(word[0], word[0]), marker[0])

    return lambda text: MARKER.sub(rename_words, text)


@pytest.mark.parametrize("name", INDEX)
def test_every_output_is_read_with_its_markers_renamed(name):
    template, rename = model(name).template, renaming(name)
    syntax = detect_syntax(
        lambda fields: rename(template.render(fields).text),
        rename(template.source),
        "auto" if model(name).syntax.tool_format else "prompt",
        [rename(token) for token in end_tokens(template)],
    )
    for row in model(name).rows("outputs.jsonl"):
        expected = json.loads(json.dumps(row["expected"]), object_hook=partial(renamed, rename))
        calls = [(call["name"], call["arguments"]) for call in expected["tool_calls"]]
        plan = plan_for(syntax, row["tools"] if calls or syntax.tool_format else None)
        answer = read(plan, rename(row["raw"]), prompt=rename(row["prompt_tail"]))

        assert exactly(answer.values) == exactly(calls), row["case"]
        assert answer.content.strip() == (expected["content"] or "").strip(), row["case"]
        assert answer.reasoning.strip() == (expected["reasoning"] or "").strip(), row["case"]


def renamed(rename, members):
    return {key: rename(each) if isinstance(each, str) else each for key, each in members.items()}
