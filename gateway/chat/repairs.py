"""Changes that let a template print an ordinary conversation that it would refuse or cut short.

Text stays where it was said, so the prompt of one turn remains the start of the next one's, and
the replica's prefix cache keeps working.
"""

import hashlib
import json
from collections import deque
from contextlib import suppress

import orjson

from gateway.chat.messages import REASONING_KEYS, arguments_object, as_parts, joined
from gateway.chat.traits import CallIds, TemplateTraits
from gateway.core.errors import InvalidRequest
from gateway.core.large_json import TooDeep, load_nested
from gateway.core.parameters import Json

_INSTRUCTIONS = ("system", "developer")
_INPUTS = ("user", "tool")
_OPENING = "Continue."
_EMPTY = "(Empty.)"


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


def repair(messages: list[Json], traits: TemplateTraits) -> list[Json]:
    """Make the changes that `traits` call for. `messages` are copies, and are changed in place."""
    roles = [message["role"] for message in messages]
    if traits.only_roles is not None and not traits.only_roles.issuperset(roles):
        _refuse_unprinted(roles, traits.only_roles)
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


def open_with_user(messages: list[Json]) -> list[Json]:
    """Give the user the first turn, which compaction may have cut away."""
    leading = _count_leading(messages)
    if leading < len(messages) and messages[leading]["role"] == "user":
        return messages
    return [*messages[:leading], {"role": "user", "content": _OPENING}, *messages[leading:]]


def without_empty_turns(messages: list[Json]) -> list[Json]:
    """Leave out answers with nothing in them, and give every other empty message a word."""
    kept = []
    for message in messages:
        if message.get("content") or message.get("tool_calls"):
            kept.append(message)
        elif message["role"] != "assistant":
            kept.append(message | {"content": _EMPTY})
    return kept or messages


def alternate_roles(messages: list[Json], user_after_tool: bool = True) -> list[Json]:
    """At most one system message, and never the user or the assistant twice in a row."""
    messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
    strict = TemplateTraits(
        repeated_user=False, repeated_assistant=False, user_after_tool=user_after_tool
    )
    return _merge_turns(_one_system(messages), strict)


def for_unseen_template(messages: list[Json]) -> list[Json]:
    """For a replica's chat route, whose template may want one system message, and turns in turn."""
    messages = _merge_turns(_one_system(messages), TemplateTraits(repeated_user=False))
    if any(message["role"] == "tool" for message in messages) and not any(
        message["role"] == "user" for message in messages
    ):
        messages = open_with_user(messages)
    return [_for_a_server(m) if m["role"] == "assistant" else m for m in messages]


def _for_a_server(message: Json) -> Json:
    if "reasoning_content" in message:
        # Some releases of vLLM read only this name.
        message = message | {"reasoning": message["reasoning_content"]}
    if calls := message.get("tool_calls"):
        message = message | {"tool_calls": [_with_valid_arguments(call) for call in calls]}
    return message


def _with_valid_arguments(call: Json) -> Json:
    """Servers parse the arguments of earlier calls, and refuse the request if that fails."""
    function = call["function"]
    with suppress(orjson.JSONDecodeError, TooDeep):
        if isinstance(load_nested(function["arguments"]), dict):
            return call
    arguments = json.dumps(arguments_object(function), ensure_ascii=False)
    return call | {"function": function | {"arguments": arguments}}


def _one_system(messages: list[Json]) -> list[Json]:
    messages = _merge_leading(messages)
    return _fold_system(messages, _count_leading(messages))


def _refuse_unprinted(roles: list[str], printed: frozenset[str]) -> None:
    for index, role in enumerate(roles):
        # A result can be shown in other ways: see `tool_rewrites`.
        if role not in printed and role != "tool":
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
                message["content"] = joined([messages[0]["content"], message["content"]])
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
        if last[-1].get("tool_calls") or allowed.get((last[0]["role"], message["role"]), True):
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
            both = joined([str(message["reasoning"]), message["content"]])
            message.update(dict.fromkeys(REASONING_KEYS, both), content="")


def _merged(host: Json, group: list[Json]) -> Json:
    if group == [host]:
        return host
    return host | {"content": joined([message.get("content") or "" for message in group])}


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
