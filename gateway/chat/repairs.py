"""Changes that let a template print an ordinary conversation that it would refuse or cut short.

Text stays where it was said, so the prompt of one turn remains the start of the next one's, and
the replica's prefix cache keeps working.
"""

import hashlib
import json
from collections import deque
from itertools import chain, groupby

from gateway.chat.messages import REASONING_KEYS, as_parts
from gateway.chat.traits import CallIds, TemplateTraits
from gateway.core.errors import InvalidRequest
from gateway.core.parameters import Json

_INSTRUCTIONS = ("system", "developer")
_INPUTS = ("user", "tool")


def rename_developer(messages: list[Json], traits: TemplateTraits, known: bool) -> list[Json]:
    """Make system messages of those `developer` messages that the template would not print."""
    leading = _count_leading(messages)
    merge = False
    for index, message in enumerate(messages):
        if message["role"] != "developer":
            continue
        if index >= leading:
            printed = traits.late_developer
        elif index == 0:
            printed = traits.first_developer
        else:
            printed = traits.second_developer and index == 1 and messages[0]["role"] == "system"
            printed = printed or traits.late_developer
        if not (known and printed):
            message["role"] = "system"
            merge = merge or index < leading
    return _merge_leading(messages) if merge else messages


def repair(messages: list[Json], traits: TemplateTraits, has_tools: bool) -> list[Json]:
    """`messages` are normalised copies, and are changed in place."""
    roles = [message["role"] for message in messages]
    if traits.only_roles is not None and not traits.only_roles.issuperset(roles):
        _refuse_unprinted(roles, traits.only_roles, has_tools)
    if "system" in roles:
        messages = _place_system(messages, traits, roles.count("system"))
    if not (traits.repeated_user and traits.repeated_assistant and traits.user_after_tool):
        messages = _merge_turns(messages, traits)
    if not traits.text_and_reasoning_in_call:
        _move_text_into_reasoning(messages)
    if traits.call_ids != "any":
        _reshape_call_ids(messages, traits.call_ids)
    if traits.text_arguments:
        for message in messages:
            for call in message.get("tool_calls", ()):
                function = call["function"]
                function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    if traits.needs_parts:
        for message in messages:
            message["content"] = as_parts(message["content"])
    return messages


def for_unseen_template(messages: list[Json]) -> list[Json]:
    """For a replica's chat route, whose template may want one system message, and turns in turn."""
    messages = _merge_leading(messages)
    messages = _fold_system(messages, _count_leading(messages))
    return [
        # Some releases of vLLM read only this name.
        message | {"reasoning": message["reasoning_content"]}
        if "reasoning_content" in message
        else message
        for message in _merge_turns(messages, TemplateTraits(repeated_user=False))
    ]


def _refuse_unprinted(roles: list[str], printed: frozenset[str], has_tools: bool) -> None:
    for index, role in enumerate(roles):
        # Whether a template can serve a request with tools is for the tool format to say.
        if role not in printed and not (role == "tool" and has_tools):
            raise InvalidRequest(
                f"The model's chat template has no place for the role {role[:40]!r}.",
                param=f"messages[{index}].role",
            )


def _place_system(messages: list[Json], traits: TemplateTraits, count: int) -> list[Json]:
    if count > 1 or messages[0]["role"] != "system":
        if not traits.several_systems:
            messages = _merge_leading(messages)
        if not traits.late_system or (count > 1 and not traits.several_systems):
            messages = _fold_system(messages, _count_leading(messages))
    if messages[0]["role"] != "system":
        return messages
    if not traits.first_system or (len(messages) == 1 and not traits.lone_system):
        return _fold_system(messages, 0)
    if not traits.system_in_tool_loop and messages[-1]["role"] != "user":
        # Such a template prints it at the head of the last user message, while that ends the list.
        for message in reversed(messages):
            if message["role"] == "user":
                message["content"] = _joined([messages[0]["content"], message["content"]])
                return messages[1:]
    return messages


def _count_leading(messages: list[Json]) -> int:
    others = (i for i, message in enumerate(messages) if message["role"] not in _INSTRUCTIONS)
    return next(others, len(messages))


def _merge_leading(messages: list[Json]) -> list[Json]:
    count = _count_leading(messages)
    return [_merged(messages[0], messages[:count]), *messages[count:]] if count > 1 else messages


def _fold_system(messages: list[Json], start: int) -> list[Json]:
    """Put system text into the user or tool message before it, else after it, else on its own."""
    groups: list[list[Json]] = []
    for message in messages[start:]:
        last = groups[-1] if groups else None
        if message["role"] == "system":
            joins = last is not None and last[-1]["role"] in (*_INPUTS, "system")
        else:
            waiting = last is not None and all(m["role"] == "system" for m in last)
            joins = waiting and message["role"] in _INPUTS
        if last is not None and joins:
            last.append(message)
        else:
            groups.append([message])
    hosts = (
        next((m for m in group if m["role"] != "system"), {"role": "user"}) for group in groups
    )
    return [*messages[:start], *map(_merged, hosts, groups)]


def _merge_turns(messages: list[Json], traits: TemplateTraits) -> list[Json]:
    allowed = {
        ("user", "user"): traits.repeated_user,
        ("assistant", "assistant"): traits.repeated_assistant,
        ("tool", "user"): traits.user_after_tool,
    }
    groups = [[messages[0]]]
    for message in messages[1:]:
        last = groups[-1]
        if "tool_calls" in last[-1] or allowed.get((last[0]["role"], message["role"]), True):
            groups.append([message])
        else:
            last.append(message)
    return [_merged_turn(group) for group in groups]


def _merged_turn(group: list[Json]) -> Json:
    if len(group) == 1:
        return group[0]
    host = {key: value for message in group for key, value in message.items()} | group[0]
    for key in host.keys() & REASONING_KEYS:
        host[key] = "\n\n".join(str(message[key]) for message in group if message.get(key))
    return _merged(host, group)


def _move_text_into_reasoning(messages: list[Json]) -> None:
    for message in messages:
        if "tool_calls" in message and message.get("reasoning") and message["content"]:
            joined = _joined([str(message["reasoning"]), message["content"]])
            message.update(dict.fromkeys(REASONING_KEYS, joined), content="")


def _merged(host: Json, group: list[Json]) -> Json:
    return host | {"content": _joined([message["content"] for message in group])}


def _joined(contents: list[str | list[Json]]) -> str | list[Json]:
    if len(contents) == 1:
        return contents[0]
    texts = [content for content in contents if isinstance(content, str)]
    if len(texts) == len(contents):
        return "\n\n".join(filter(None, texts))
    # Templates trim each part, so a blank line survives only inside one.
    parts: list[Json] = []
    every_part = chain.from_iterable(map(as_parts, contents))
    for is_text, group in groupby(every_part, key=lambda part: "text" in part):
        run = list(group)
        parts += as_parts("\n\n".join(part["text"] for part in run)) if is_text else run
    return parts


def _reshape_call_ids(messages: list[Json], shape: CallIds) -> None:
    # By the client's id, which some clients leave out or give to every call.
    unanswered: dict[str | None, deque[str]] = {}
    number = 0
    for message in messages:
        if "tool_calls" in message:
            unanswered = {}
            for call in message["tool_calls"]:
                given = call.get("id") or None
                if shape == "named":
                    call["id"] = _named_id(given, call["function"]["name"], number)
                else:
                    call["id"] = _short_id(given or str(number))
                unanswered.setdefault(given, deque()).append(call["id"])
                number += 1
        elif message["role"] == "tool":
            given = message.get("tool_call_id") or None
            if unanswered.get(given):
                message["tool_call_id"] = unanswered[given].popleft()
            elif given and shape == "nine_characters":
                message["tool_call_id"] = _short_id(given)


def _short_id(given: str) -> str:
    if len(given) == 9:
        return given
    return hashlib.sha256(given.encode(errors="replace")).hexdigest()[:9]


def _named_id(given: str | None, name: str, number: int) -> str:
    stem, _, count = (given or "").rpartition(":")
    fits = stem == f"functions.{name}" and count.isdecimal()
    return f"functions.{name}:{count if fits else number}"
