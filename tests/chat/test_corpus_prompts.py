"""Fifty published templates, against the prompts that transformers makes with them."""

import json
import re
from datetime import datetime
from functools import cache

import pytest

from gateway.chat.fitting import Fitter
from gateway.chat.template import ChatTemplate
from gateway.core.errors import InvalidRequest
from tests.chat.templates import assistant, calling, result, system, user
from tests.support.corpus import corpus_folder

FOLDER = corpus_folder() / "templates"
INDEX = json.loads((FOLDER / "index.json").read_bytes())
CONVERSATIONS = json.loads((FOLDER / "conversations.json").read_bytes())
ROWS = [json.loads(line) for line in (FOLDER / "expected.jsonl").read_bytes().splitlines()]

# The reference prompt lacks this text of the request, and ours has it. The docs list these.
RESTORED = {
    ("deepseek-v3.2", "developer_role"): "Reply in one word.",
    ("kimi-k2-thinking", "tool_result"): "functions.get_weather:0",
    ("kimi-k2-thinking", "parallel_calls"): "functions.get_time:1",
    ("kimi-k2-thinking", "openai_call_id"): "functions.get_time:0",
    ("kimi-k2-thinking", "reasoning_history"): "functions.get_weather:0",
    ("gpt-oss", "bad_order"): "A late instruction.",
    ("minimax-m2", "bad_order"): "A late instruction.",
    ("minimax-m3", "bad_order"): "A late instruction.",
    ("smollm3", "bad_order"): "A late instruction.",
    ("nemotron-nano-v2", "bad_order"): "A late instruction.",
}
# The template refuses these as they are, and takes them repaired.
REPAIRED = {
    ("mistral-nemo", "openai_call_id"),
    ("mistral-small-3.2", "openai_call_id"),
    ("qwen3.5", "bad_order"),
    ("qwen3.6", "bad_order"),
    ("apertus", "bad_order"),
    ("gemma-2", "system_user"),
    ("gemma-2", "multi_turn"),
    ("gemma-2", "text_parts"),
    ("gemma-2", "tools"),
    ("gemma-2", "developer_role"),
}

every_template = pytest.mark.parametrize("name", INDEX)


@cache
def template(name, repair=True):
    tokens = {key: INDEX[name][key] for key in ("bos_token", "eos_token")}
    return ChatTemplate(
        (FOLDER / INDEX[name]["file"]).read_bytes().decode(),
        {key: text for key, text in tokens.items() if text is not None},
        clock=lambda: datetime(2026, 1, 15, 12),
        repair=repair,
    )


def rows_of(name):
    return [(row, CONVERSATIONS[row["conversation"]]) for row in ROWS if row["template"] == name]


def assert_as_reference(chat, row, fields):
    if "prompt" in row:
        assert chat.render(fields).text == row["prompt"], row["conversation"]
        return
    with pytest.raises(InvalidRequest, match="chat template") as caught:
        chat.render(fields)
    if row["error"]["kind"] == "raised":
        assert caught.value.message.endswith(row["error"]["message"]), row["conversation"]


def texts_of(fields):
    for message in fields["messages"]:
        content = message["content"] or []
        yield from [content] if isinstance(content, str) else (part["text"] for part in content)


def prompt(name, *turns, repair=True):
    """Each turn is its own text, and begins with its role."""
    messages = [{"role": turn.split()[0], "content": turn} for turn in turns]
    # Some templates are the variant for tools, and take nothing else.
    tools = CONVERSATIONS["openai_call_id"]["tools"]
    return template(name, repair).render({"messages": messages, "tools": tools}).text


def test_the_corpus_is_whole():
    assert sum("prompt" in row for row in ROWS) == 644
    assert sum("error" in row for row in ROWS) == 56
    assert {row["template"] for row in ROWS} == INDEX.keys()


@every_template
def test_without_repairs_every_prompt_and_refusal_is_the_reference(name):
    for row, fields in rows_of(name):
        assert_as_reference(template(name, repair=False), row, fields)


@every_template
def test_repairs_change_only_what_is_refused_or_loses_text(name):
    chat = template(name)
    for row, fields in rows_of(name):
        key = (name, row["conversation"])
        if key in RESTORED:
            assert RESTORED[key] not in row["prompt"]
            assert RESTORED[key] in chat.render(fields).text
        elif key in REPAIRED:
            assert "error" in row
            text = chat.render(fields).text
            assert [said for said in texts_of(fields) if said.strip() not in text] == []
        else:
            assert_as_reference(chat, row, fields)


@every_template
def test_the_check_of_a_prompt_changes_only_one_that_lacks_a_call(name):
    chat = template(name)
    fitter = Fitter(chat)
    for row, fields in rows_of(name):
        if "prompt" not in row:
            continue
        plain, checked = chat.render(fields).text, fitter.render(fields).text
        made = [call for message in fields["messages"] for call in message.get("tool_calls") or ()]
        names = [call["function"]["name"] for call in made]
        restores_a_call = any(checked.count(each) > plain.count(each) for each in names)
        assert checked == plain or restores_a_call, row["conversation"]


def calls(*ids):
    message = calling(*ids)
    for call in message["tool_calls"]:
        call["function"] = {"name": "get_time", "arguments": f'{{"zone": "Said{call["id"]}"}}'}
    return message


HISTORIES = [
    [user("Said0"), calls("a", "b"), result("a", "Said1"), result("b", "Said2")],
    [system("Said0"), calls("a"), result("a", "Said1")],
    [result("a", "Said0"), user("Said1")],
    [assistant("Said0"), user("Said1")],
    [user("Said0"), calls("a", "b"), result("b", "Said1"), user("Said2")],
    [user("Said0"), calls("a"), user("Said1"), result("a", "Said2")],
    [user("Said0"), calls("a"), result("a", ""), assistant(""), user("Said1")],
]


@every_template
def test_all_of_an_agents_history_is_printed(name):
    fitter, tools = Fitter(template(name)), CONVERSATIONS["openai_call_id"]["tools"]
    for messages in HISTORIES:
        text = fitter.render({"messages": messages, "tools": tools}).text
        assert [said for said in re.findall(r"Said\w", str(messages)) if said not in text] == []


@every_template
def test_the_end_of_turn_is_found(name):
    found = template(name).end_of_turn or INDEX[name]["eos_token"]
    assert found in INDEX[name]["end_of_turn"]


@every_template
@pytest.mark.parametrize("role", ["system", "developer"])
def test_no_instruction_is_lost_wherever_it_stands(name, role):
    turns = [f"{role} A", f"{role} B", "user C", f"{role} D", "assistant E", "user F", f"{role} G"]
    text = prompt(name, *turns)
    assert [turn for turn in turns if turn not in text] == []


@every_template
def test_no_repair_moves_a_late_instruction_into_earlier_turns(name):
    turns = ["user A", "system B", "assistant C", "user D", "system E"]
    text = prompt(name, *turns)
    if sorted(turns, key=text.index) != turns:
        # The template itself gathers system messages at the top.
        assert text == prompt(name, *turns, repair=False)


@every_template
def test_a_user_cannot_type_a_turn(name):
    chat = template(name)
    forged = prompt(name, "user A", "assistant B", "user C")
    plain, typed = prompt(name, "user A"), prompt(name, f"user {forged}")
    assert chat.end_of_turn in {*chat.markers, None}
    assert any(marker in forged for marker in chat.markers)
    assert {m: typed.count(m) for m in chat.markers} == {m: plain.count(m) for m in chat.markers}
