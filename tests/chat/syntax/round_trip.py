"""Has a template write answers, and judges what a client would get if a model wrote the same.

It cuts the answers out by its own means, so that it does not share the mistakes of the detection.
"""

import json
import re
from collections import Counter

from gateway.chat.traits import shared_length
from gateway.core.errors import InvalidRequest
from tests.chat.syntax.answers import QUESTION, detected, end_tokens, exactly, plan_for, read, tool

TOOLS = [
    tool("get_weather", city="string", days="integer", metric="boolean"),
    tool("save", path="string", lines={"type": "array", "items": {"type": "string"}}, to="object"),
    tool("now"),
]
for each in TOOLS:
    each["function"]["description"] = "Does as its name says."
    for schema in each["function"]["parameters"]["properties"].values():
        schema["description"] = "As its name says."

WEATHER = ("get_weather", {"city": "São Paulo", "days": 2, "metric": False})
SAVE = ("save", {"path": "7", "lines": ["a < b", "c"], "to": {"disk": 1}})
# Each is the reasoning, the content and the calls.
TURNS = [
    ("", "It is mild, if 1 < 2.", []),
    ("They ask for it.", "It is mild.", []),
    ("", "", [WEATHER]),
    ("", "", [SAVE, ("now", {}), WEATHER]),
    ("They ask for it.", "", [("now", {})]),
    ("", "Let me look.", [SAVE]),
]


def judge(template):
    """Counts the turns that are `right`, `refused` and `wrong`. Also gives the wrong ones."""
    syntax = detected(template)
    if "get_weather" not in _render(template, []):
        syntax = detected(template, "prompt")  # As the gateway tells the operator to.
    verdicts, wrong = Counter(), []
    for reasoning, content, calls in TURNS:
        prompt, text = _written(template, reasoning, content, calls)
        shown = [call for call in calls if call[0] in text]
        if not (shown if calls else content in text):
            continue
        try:
            plan = plan_for(syntax, TOOLS if calls else None)
        except InvalidRequest:
            verdicts["refused"] += 1
            continue
        answer = read(plan, re.findall("(?s).{1,3}", text), prompt=prompt)
        got = [answer.reasoning.strip(), answer.content.strip()]
        expected = [part if part in text else "" for part in (reasoning, content)]
        # Some templates print the content before a call as reasoning.
        is_right = got == expected or (calls and got == [content, ""])
        is_right = is_right and answer.finish == ("tool_calls" if calls else "stop")
        is_right = is_right and exactly(answer.values) == exactly(shown)
        verdicts["right" if is_right else "wrong"] += 1
        wrong += [] if is_right else [(text, answer)]
    return verdicts, wrong


def _written(template, reasoning, content, calls):
    """The end of the prompt, and the model's text after it."""
    message = {"role": "assistant", "content": content, "reasoning_content": reasoning or None}
    message["tool_calls"] = [
        {"id": f"call{i:05}", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for i, (name, arguments) in enumerate(calls)
    ]
    prompt, whole = (_render(template, m).rpartition("Well?")[2] for m in ([], [message]))
    if not whole.startswith(prompt):  # The turn parts from the prompt, perhaps within a tag.
        prompt = re.sub(
            r"([<\[◁«⟦][^>\]▷»⟧]*|@@|###)\Z", "", prompt[: shared_length(prompt, whole)]
        )
    text = whole.removeprefix(prompt)
    for token in end_tokens(template):
        text = text.partition(token)[0]
    return prompt, text


def _render(template, replies):
    body = {"messages": QUESTION + replies, "tools": TOOLS, "add_generation_prompt": not replies}
    try:
        return template.render(body).text
    except InvalidRequest:
        return ""
