"""Sees to it that every message, call, result and tool of a request reaches the prompt.

`repairs` mends what a template is known to refuse. This is for the rest: the prompt is checked, and
if the template failed or left something out, the request is rewritten in ever plainer forms.
"""

import json
import secrets
from collections.abc import Callable, Iterator
from contextlib import suppress
from time import monotonic

from gateway.chat import tool_rewrites
from gateway.chat.messages import joined
from gateway.chat.repairs import alternate_roles, open_with_user, without_empty_turns
from gateway.chat.template import ChatTemplate, Rendered, RenderTooSlow, Unprintable
from gateway.chat.traits import SAMPLE_TOOL
from gateway.core.errors import InvalidRequest, UnreadableAttachment
from gateway.core.parameters import Json

# Each is applied on top of those before it, and the mildest come first.
_REORDERINGS: tuple[Callable[[list[Json]], list[Json]], ...] = (
    tool_rewrites.pair_results,
    open_with_user,
    without_empty_turns,
    tool_rewrites.move_images_to_user,
    tool_rewrites.answer_every_call,
    tool_rewrites.one_call_a_turn,
    alternate_roles,
)
_REWRITES = (
    *_REORDERINGS,
    tool_rewrites.results_as_text,
    tool_rewrites.calls_as_text,
    alternate_roles,
)
_QUESTION = {"role": "user", "content": "Hello"}
_TAIL = 48  # The characters of a text by which it is looked for in the prompt.
_MARK = f"Mark{secrets.token_hex(4)}x{{}}x{{}}x"
_SCHEMA_MARK = "sample_mark"
# A template that writes schemas in a notation of its own may pass over these keywords, or mistake
# parameters of these names for keywords.
_KEYWORDS = ("$defs", "definitions", "anyOf", "oneOf", "allOf")
_KEYWORD_NAMES = ("type", "description", "properties", "required", "items", "enum", "nullable")
_FAILURES = (Unprintable, UnreadableAttachment)

_Render = Callable[[Json], Rendered]


class Fitter:
    """Renders whole requests with one template. Immutable, and safe to share between threads."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._prints_tools = False
        self._one_call_a_turn = False
        self._prints_questions = False
        self._lost_keywords: frozenset[str] = frozenset()
        self._lost_names: frozenset[str] = frozenset()
        with suppress(InvalidRequest):
            self._prints_questions = all(
                _first_lost(template.render, {"messages": messages}) is None
                for messages in ([_QUESTION], [_QUESTION | {"role": "system"}, _QUESTION])
            )
        with suppress(InvalidRequest):
            self._prints_tools = _shows(template.render, {}, SAMPLE_TOOL)
            self._one_call_a_turn = self._prints_calls(1) and not self._prints_calls(2)
            if self._prints_tools and not self._loses("key"):
                self._lost_keywords = frozenset(filter(self._loses_keyword, _KEYWORDS))
                self._lost_names = frozenset(filter(self._loses, _KEYWORD_NAMES))

    def render(self, fields: Json, deadline_seconds: float | None = None) -> Rendered:
        """Raises `InvalidRequest`, or `RenderTooSlow` once `deadline_seconds` have passed."""
        if self._prints_questions and _is_a_question(fields):
            return self._template.render(fields, deadline_seconds)  # It was checked at load.
        if self._one_call_a_turn:
            fields = fields | {"messages": tool_rewrites.one_call_a_turn(fields["messages"])}
        if (self._lost_keywords or self._lost_names) and fields.get("tools"):
            fields = fields | {"tools": [self._in_full(tool) for tool in fields["tools"]]}
        started = monotonic()
        limit = deadline_seconds or self._template.render_time

        def render(fields: Json) -> Rendered:
            return self._template.render(fields, started + limit - monotonic())

        try:
            return self._check(self._template.render(fields, deadline_seconds), fields, render)
        except _FAILURES as error:
            refusal = error
        except RenderTooSlow:
            if deadline_seconds:
                raise
            raise self._template.too_slow() from None
        try:
            for plainer in self._plainer_forms(fields, render):
                with suppress(*_FAILURES):
                    return self._check(render(plainer), plainer, render)
        except RenderTooSlow:
            if deadline_seconds:
                raise
        raise refusal

    def _plainer_forms(self, fields: Json, render: _Render) -> Iterator[Json]:
        if self._prints_tools and fields.get("tools"):
            tools = [_printable_form(render, fields, tool) for tool in fields["tools"]]
            if tools != fields["tools"]:
                fields = fields | {"tools": tools}
                yield fields
        for rewrite in _REWRITES:
            messages = rewrite(fields["messages"])
            if messages != fields["messages"]:
                fields = fields | {"messages": messages}
                yield fields

    def _check(self, rendered: Rendered, fields: Json, render: _Render) -> Rendered:
        prompt = rendered.text
        if self._prints_tools:
            at = 0
            for index, tool in enumerate(fields.get("tools") or ()):
                name = tool["function"]["name"]
                if (at := _find(prompt, name, at)) < 0 and (at := _find(prompt, name, 0)) < 0:
                    raise _left_out(f"tools[{index}]")
        found_all, lost_preamble = _search(prompt, fields["messages"])
        if not found_all and (lost := _first_lost(render, fields)) is not None:
            raise _left_out(f"messages[{lost}]")
        if lost_preamble:
            # As a turn of its own, it would teach the model to announce a call and then stop.
            rendered.dropped = ("messages.content",)
        return rendered

    def _in_full(self, tool: Json) -> Json:
        schema = tool["function"].get("parameters") or {}
        names = schema.get("properties")
        is_lost = not self._lost_keywords.isdisjoint(schema) or (
            isinstance(names, dict) and not self._lost_names.isdisjoint(names)
        )
        return tool_rewrites.with_schema_in_description(tool) if is_lost else tool

    def _loses(self, name: str, **keywords: object) -> bool:
        """Whether the mark is left out: that in `keywords`, or else that of a parameter `name`."""
        parameter = {"type": "string", "description": "A key." if keywords else _SCHEMA_MARK}
        schema = {"type": "object", "properties": {name: parameter}, "required": [name], **keywords}
        tool = SAMPLE_TOOL | {"function": SAMPLE_TOOL["function"] | {"parameters": schema}}
        try:
            prompt = self._template.render({"messages": [_QUESTION], "tools": [tool]}).text
        except Unprintable:
            return False  # A failure is seen, and mended, in each request.
        return _SCHEMA_MARK not in prompt

    def _loses_keyword(self, keyword: str) -> bool:
        inner = {"type": "object", "properties": {_SCHEMA_MARK: {"type": "string"}}}
        return self._loses("key", **{keyword: [inner] if keyword.endswith("Of") else {"A": inner}})

    def _prints_calls(self, count: int) -> bool:
        function = {"name": SAMPLE_TOOL["function"]["name"]}
        ids = [f"sample{number:03}" for number in range(count)]
        calls = [{"id": each, "type": "function", "function": function} for each in ids]
        results = [{"role": "tool", "tool_call_id": each, "content": "Done"} for each in ids]
        messages = [_QUESTION, {"role": "assistant", "tool_calls": calls}, *results]
        try:
            fields = {"messages": messages, "tools": [SAMPLE_TOOL]}
            return _first_lost(self._template.render, fields) is None
        except Unprintable:
            return False


def for_strict_template(messages: list[Json]) -> list[Json]:
    """For a replica whose own template has refused `messages`. They stay if nothing may help."""
    reordered = messages
    for rewrite in _REORDERINGS:
        reordered = rewrite(reordered)
    return reordered if reordered != messages else alternate_roles(messages, user_after_tool=False)


def _is_a_question(fields: Json) -> bool:
    """Whether it is the commonest request: a user's text, perhaps after a system message."""
    *before, last = fields["messages"][:3]
    return (
        last["role"] == "user"
        and (not before or (len(before) == 1 and before[0]["role"] == "system"))
        and bool(last.get("content"))
        and not fields.get("tools")
    )


def _left_out(path: str) -> Unprintable:
    return Unprintable(f"The model's chat template leaves {path} out of the prompt.", param=path)


def _shows(render: _Render, fields: Json, tool: Json) -> bool:
    alone = {"messages": [_QUESTION], "tools": [tool], "continue_final_message": False}
    try:
        return _find(render(fields | alone).text, tool["function"]["name"], 0) >= 0
    except Unprintable:
        return False


def _printable_form(render: _Render, fields: Json, tool: Json) -> Json:
    if _shows(render, fields, tool):
        return tool
    return next(
        (form for form in tool_rewrites.simpler_forms(tool) if _shows(render, fields, form)), tool
    )


def _search(prompt: str, messages: list[Json]) -> tuple[bool, bool]:
    """The quick check: whether all was found in order, and whether text beside a call was not."""
    at, found_all, lost_preamble = 0, True, False
    for message in messages:
        tail = _text_of(message)[-_TAIL:].strip()
        if calls := message.get("tool_calls"):
            lost_preamble = lost_preamble or _find(prompt, tail, at) < 0
            # Ahead of all other text, the name could be that of the tool's definition.
            found_all = found_all and at > 0
            wanted = [call["function"]["name"] for call in calls]
        elif message["role"] in ("system", "developer"):
            # Templates move instructions about.
            found_all = found_all and _find(prompt, tail, 0) >= 0
            continue
        else:
            wanted = [tail]
        for text in wanted:
            end = _find(prompt, text, at)
            found_all, at = found_all and end >= 0, max(at, end)
    return found_all, lost_preamble


def _find(prompt: str, text: str, start: int) -> int:
    """Where the text ends in the prompt, as it is or as JSON; else -1."""
    if (at := prompt.find(text, start)) < 0:
        text = json.dumps(text, ensure_ascii=False)[1:-1]
        at = prompt.find(text, start)
    return at + len(text) if at >= 0 else -1


def _text_of(message: Json) -> str:
    """Its last text, if it has several."""
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return next((part["text"] for part in reversed(content) if part.get("text")), "")


def _first_lost(render: _Render, fields: Json) -> int | None:
    """The exact check, for a template that changes text: render again with a mark on everything."""
    marks: dict[str, int] = {}
    messages = []
    for index, message in enumerate(fields["messages"]):
        marked = dict(message)
        if calls := message.get("tool_calls"):
            marked["tool_calls"] = []
            for number, call in enumerate(calls):
                marks[mark := _MARK.format(index, number)] = index
                function = call["function"] | {"arguments": {"key": mark}}
                marked["tool_calls"].append(call | {"function": function})
        elif _text_of(message).strip():
            marks[mark := _MARK.format(index, 0)] = index
            marked["content"] = joined([message["content"], mark])
        messages.append(marked)
    prompt = render(fields | {"messages": messages}).text
    at = 0
    for mark, index in marks.items():
        if (at := prompt.find(mark, at)) < 0 and (at := prompt.find(mark)) < 0:
            return index
    return None
