"""From a template, and perhaps a setting, to the prompt and the reading of the answer."""

import pytest
from ruamel.yaml import YAML

from gateway.chat.template import ChatTemplate
from gateway.config.loading import ConfigError, parse_config
from gateway.core.errors import InvalidRequest
from tests.chat.syntax.answers import QUESTION, detected, plan_for, read_at_every_cut
from tests.chat.syntax.invariants import TOOLS

JSON_CALL = '{"name": "{{ c.name }}", "arguments": {{ c.arguments | tojson }}}'
TAGGED = (
    "{% for k, v in c.arguments | items %}<parameter={{ k }}>\n{{ v }}\n</parameter>{% endfor %}"
)
UNKNOWN_CALL = "<run {{ c.name }}>{{ c.arguments.values() | join }}</run>"
LOOP = [
    *QUESTION,
    {
        "role": "assistant",
        "tool_calls": [
            {"id": "a", "function": {"name": "f", "arguments": '{"s": "x"}'}},
            {"id": "b", "function": {"name": "g", "arguments": "not JSON"}},
        ],
    },
    {"role": "tool", "tool_call_id": "a", "content": "One."},
    {"role": "tool", "tool_call_id": "b", "content": "Two."},
]


def source(call="", tools="{{ tools | tojson }}", opening=""):
    return (
        "{% if tools %}<|turn|>tools\n" + tools + "<|over|>{% endif %}"
        "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}"
        "{% for c in m.tool_calls | default([]) | map(attribute='function') %}" + call + ""
        "{% endfor %}<|over|>{% endfor %}"
        "{% if add_generation_prompt %}<|turn|>assistant\n" + opening + "{% endif %}"
    )


def config_with(**settings):
    return parse_config({"models": {"m": {"backends": ["http://127.0.0.1:1"], **settings}}})


def setting(text):
    return config_with(tool_format=YAML(typ="safe").load(text)).models["m"].tool_format


def prompt_of(template, syntax, messages, **fields):
    return template.render(plan_for(syntax, TOOLS, messages=messages, **fields).fields).text


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (f"<tool_call>{JSON_CALL}</tool_call>", "hermes"),
        (f"<TOOLCALL>[{JSON_CALL}]</TOOLCALL>", "nemotron_array"),
        (JSON_CALL.replace('"arguments"', '"parameters"'), "llama3_json"),
        ("[TOOL_CALLS]{{ c.name }}[ARGS]{{ c.arguments | tojson }}", "mistral_args"),
        ("<tool_call><function={{ c.name }}>" + TAGGED + "</function></tool_call>", "qwen_xml"),
        (f"<|use|>{JSON_CALL}<|used|>", "derived"),
        (f"<|use|>[{JSON_CALL.replace('name', 'tool', 1)}]", "derived"),
    ],
)
def test_the_format_is_the_one_that_reads_what_the_template_writes(call, name):
    template = ChatTemplate(source(call))
    syntax = detected(template)
    turn = {"role": "assistant", "tool_calls": LOOP[1]["tool_calls"][:1]}
    written = prompt_of(template, syntax, [*QUESTION, turn]).split("<|turn|>assistant\n")[1]

    answer = read_at_every_cut(plan_for(syntax, TOOLS), written)

    assert syntax.tool_format == name
    assert (answer.values, answer.content) == ([("f", {"s": "x"})], "")


@pytest.mark.parametrize(
    ("instructions", "name", "earlier_call"),
    [
        ("Put JSON in <tool_call></tool_call>.", "hermes", '<tool_call>\n{"name": "f"'),
        ("Write <|tool_call|> and a list.", "granite_array", '<|tool_call|>[{"name": "f"'),
        ("List of tools: ", "lfm_pythonic", "<|tool_call_start|>[f(s='x'), g()]"),
        ("Answer as [func(key=value)].", "pythonic", "[f(s='x'), g()]"),
    ],
)
def test_a_template_that_writes_no_calls_goes_by_its_instructions(instructions, name, earlier_call):
    template = ChatTemplate(source(tools=instructions + "{{ tools | tojson }}"))
    syntax = detected(template)
    assert syntax.tool_format == name
    assert earlier_call in prompt_of(template, syntax, LOOP)


def test_a_template_whose_calls_are_messages_gets_them_as_such():
    text = source().replace("{{ m.role }}", "{{ m.role }}{{ m.metadata }}") + "{# observation #}"
    template = ChatTemplate(text)
    syntax = detected(template)
    assert syntax.tool_format == "glm4"
    assert prompt_of(template, syntax, LOOP).split("<|turn|>")[3:7] == [
        'assistantf\n{"s": "x"}<|over|>',
        "assistantg\n{}<|over|>",
        "observation\nOne.<|over|>",
        "observation\nTwo.<|over|>",
    ]


@pytest.mark.parametrize(
    ("opening", "name"), [("", None), ("<think></think>", "think"), ("[THINK][/THINK]", "mistral")]
)
def test_the_reasoning_format_is_the_one_that_the_template_mentions(opening, name):
    assert detected(ChatTemplate(source(opening=opening))).reasoning_format == name


@pytest.mark.parametrize("text", [source(tools=""), source(UNKNOWN_CALL)])
def test_tools_that_cannot_work_are_refused_with_the_setting_to_change(text):
    syntax = detected(ChatTemplate(text))
    assert syntax.tool_format is None
    with pytest.raises(InvalidRequest, match="`tool_format: prompt`"):
        plan_for(syntax, TOOLS)


def test_prompt_describes_the_tools_and_writes_the_history():
    template = ChatTemplate(source(tools=""))
    syntax = detected(template, "prompt")
    messages = [{"role": "system", "content": "Be brief."}, *LOOP]

    turns = prompt_of(template, syntax, messages).split("<|turn|>")[1:]

    system, _, calls, results, _ = turns
    assert system.startswith("system\nBe brief.\n\n# Tools") and '{"name": "g"' in system
    assert "<tool_call>" in system
    answer = read_at_every_cut(plan_for(syntax, TOOLS), calls.removeprefix("assistant\n"))
    assert answer.values == [("f", {"s": "x"}), ("g", {})]
    assert results == (
        "user\n<tool_response>\nOne.\n</tool_response>\n\n"
        "<tool_response>\nTwo.\n</tool_response><|over|>"
    )
    assert messages[0]["content"] == "Be brief."


def test_prompt_asks_for_the_templates_own_format():
    template = ChatTemplate(source(f"<TOOLCALL>[{JSON_CALL}]</TOOLCALL>", tools=""))
    assert '<TOOLCALL>[{"name": "tool_name"' in prompt_of(
        template, detected(template, "prompt"), QUESTION
    )


@pytest.mark.parametrize(
    ("description", "text"),
    [
        ("call: '<run {name}>{arguments}</run>'", '<run f>{"s": "1", "n": 1}</run>'),
        (
            "{around_all: 'CALLS: [{calls}]', name_key: tool, arguments_key: input}",
            'CALLS: [{"tool": "f", "input": {"s": "1", "n": 1}}]',
        ),
        ("{around_each: '<py>{call}</py>', call: '{name}({arguments})'}", "<py>f(s='1', n=1)</py>"),
        (
            "{call: '<do {name}>{arguments}</do>', argument: '<set {key}>{value}</set>'}",
            "<do f><set s>1</set><set n>1</set></do>",
        ),
        (
            "{call: '@@{name}\n\n{arguments}@@end', argument: '[[{key}]]{value}[[/]]'}",
            "@@f\n[[s]]1[[/]][[n]]1[[/]]@@end",
        ),
        (
            "{call: '<do {name}>{arguments}</do>', argument: '<{key}>{value}</>', encoding: json}",
            '<do f><s>"\\u0031"</><n>1</></do>',
        ),
        (
            "around_each: ['<a>{call}</a>', '<b>{call}</b>']",
            '<b>{"name": "f", "arguments": {"s": "1", "n": 1}}</b>',
        ),
    ],
)
def test_an_operator_can_describe_a_format(description, text):
    syntax = detected(ChatTemplate(source()), setting(description))
    answer = read_at_every_cut(plan_for(syntax, TOOLS), f"Sure.\n{text}")
    assert (answer.content, answer.values) == ("Sure.", [("f", {"s": "1", "n": 1})])


@pytest.mark.parametrize(
    ("description", "cause"),
    [
        ("hermez", "did you mean `hermes`"),
        ("x", "expected one of auto, prompt, hermes"),
        ("around_all: '<calls>'", "{calls} once"),
        ("around_each: '{call}{call}'", "{call} once"),
        ("call: '{arguments} {name}'", "{name} and then {arguments}"),
        ("argument: '<{key}>{value}</>'", "needs a call with {name}"),
        ("{call: '<{name}>{arguments}', argument: '{key}={value}'}", "each side of {value}"),
        ("nested: true", "nested needs an argument"),
    ],
)
def test_a_faulty_setting_is_refused_at_load(description, cause):
    with pytest.raises(ConfigError) as error:
        setting(description)
    assert str(error.value).startswith("models.m.tool_format")
    assert cause in str(error.value)
