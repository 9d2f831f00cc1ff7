"""Derives a model's markers, for calls and for reasoning, from turns that its template wrote.

In each sample, the name, key and value that we chose become placeholders. What is left is markup.
A sample with two arguments shows which of it belongs to each argument, and one with two calls
shows which belongs to each call. The result is only a guess until it has read other turns.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise, takewhile
from typing import NamedTuple

from pydantic import ValidationError

from gateway.chat.syntax.grammar import is_tag
from gateway.chat.syntax.probe import (
    CALL,
    CONTENT,
    ID_PREFIX,
    KEY,
    NAME,
    REASONING,
    VALUE,
    Call,
    Probe,
    Sample,
    units,
)
from gateway.chat.syntax.reasoning import Block, Channels, ReasoningFormat, Wrapped
from gateway.chat.syntax.scanner import MARKER
from gateway.config.tool_formats import ToolFormatConfig
from gateway.core.parameters import Json

# While we work, each placeholder is one private character, which no markup can be mistaken for.
_FIELDS = ("name", "id", "arguments", "object", "key", "value")
_NAME, _ID, _ARGUMENTS, _OBJECT, _KEY, _VALUE = _PRIVATE = [chr(0xE000 + i) for i in range(6)]
_SPELLED = {ord(private): f"{{{field}}}" for private, field in zip(_PRIVATE, _FIELDS, strict=True)}
_IN_CALL = _NAME + _ID + _ARGUMENTS + _OBJECT

# A marker is one token, unless it has a whole value in it.
_TOKEN = re.compile(
    rf"(?:(?![<\[][^<>\]]*[{_ARGUMENTS}{_OBJECT}{_VALUE}])(?:{MARKER.pattern})|\w+|\S)\s*|\s+"
)
_COUNTER = re.compile(r"(?<![\w.])[012](?![\w.])|(?<=_)[012](?!\w)")
_JSON_ARGUMENTS = re.compile(
    rf"""\{{\s*(?P<quote>\S*?){_KEY}(?P=quote)\s*:\s*(?P<string>\S+?){_VALUE}(?P=string)\s*\}}"""
)
_PYTHON_ARGUMENTS = re.compile(rf"""(?<={_NAME}\()\s*{_KEY}\s*=\s*(["']){_VALUE}\1\s*(?=\))""")
_FLAT_OBJECT = rf"\{{(?=[^{{}}]*{_NAME})(?=[^{{}}]*{_ARGUMENTS})[^{{}}]*\}}"
_CALL_OBJECT = re.compile(
    rf"""\{{[^{{}}]*["']function["']:\s*{_FLAT_OBJECT}[^{{}}]*\}}|{_FLAT_OBJECT}"""
)
# Values of the other types, each with how it may be printed.
_OTHER_VALUES: Sequence[tuple[object, str]] = (
    (4711, "4711"),
    (47.5, r"47\.5"),
    (False, "(?i:false)(?!.*(?i:false))"),
    ([4711], r"\[\s*4711\s*\]"),
    ({"inner": 4711}, r"""\{\s*["']inner["']:\s*4711\s*\}"""),
    ("a<b&\nc", "a<b&\nc"),
)


class _Series(NamedTuple):
    """A text in which one item stands twice: `before`, item, `separator`, item, `after`."""

    before: str
    item: str
    separator: str
    after: str


def derive_calls(probe: Probe, reasoning: ReasoningFormat | None) -> Iterator[ToolFormatConfig]:
    """Descriptions that may fit, the likeliest first."""
    writer = _CallWriter(probe, reasoning)
    for text, settings in _with_arguments_found(writer):
        anchor = _OBJECT if _OBJECT in text else _ARGUMENTS
        series = _series(text, anchor, _IN_CALL)
        if series is None:
            continue
        series = series._replace(separator=writer.unwrapped(series.separator))
        if re.search(rf"functions\.{_NAME}:{_ID}", text):
            settings = {**settings, "call_id": "indexed"}
        for parts in _divisions(series.item, writer.write(CALL), "argument" in settings):
            with suppress(ValidationError):  # No description can say what this template does.
                yield ToolFormatConfig(**_patterns(series, *parts), **settings)


class _CallWriter:
    """Turns with only calls, with placeholders, and without the markup that any turn has."""

    def __init__(self, probe: Probe, reasoning: ReasoningFormat | None) -> None:
        self._probe = probe
        self._channels = reasoning if isinstance(reasoning, Channels) else None
        markers = reasoning.markers if reasoning else ()
        markers = self._channels.ends if self._channels else markers
        either = "|".join(re.escape(m) for m in sorted(markers, key=len, reverse=True) if m)
        self._edges = re.compile(rf"\A(?:\s*(?:{either}))*|(?:(?:{either})\s*)*\Z")
        one, two = (probe.write(Sample(calls=[CALL] * count)) for count in (1, 2))
        self._counts_calls = len(set(_COUNTER.findall(two)) - set(_COUNTER.findall(one))) == 1

    def write(self, *calls: Call) -> str:
        text = self._probe.write(Sample(calls=calls))
        text = re.sub(rf"{ID_PREFIX}\d", _ID, text).replace(NAME, _NAME)
        text = re.sub(rf"{KEY}2?", _KEY, text).replace(VALUE, _VALUE)
        if self._counts_calls:
            text = _COUNTER.sub(_ID, text)
        if (channels := self._channels) and channels.tool_prefix is None:
            # The body of each message is a whole call, so its head adds nothing.
            end = "|".join(map(re.escape, channels.ends))
            text = re.sub(rf"(?:\A|{end}).*?{re.escape(channels.body)}", "", text)
        return self.unwrapped(text)

    def unwrapped(self, text: str) -> str:
        return self._edges.sub("", text).strip()

    def calls(self) -> str:
        """Two calls, or one if the template takes no more."""
        two = self.write(CALL, CALL)
        return two if two.count(_VALUE) == 2 else self.write(CALL)


def _with_arguments_found(writer: _CallWriter) -> Iterator[tuple[str, Json]]:
    """The calls with one placeholder for their arguments, and the settings that read those."""
    text = writer.calls()
    if found := _JSON_ARGUMENTS.search(text):
        # Arguments that are encoded twice are a string, whose quotes go with them.
        around = '"' if found["string"] == '\\"' else ""
        text = text.replace(around + found[0] + around, _ARGUMENTS)
        settings = {} if found["string"] in ('"', "'", '\\"') else {"quote": found["string"]}
        name_key, arguments_key = (
            re.search(rf"""["'](\w+)["']:\s*["']?{field}""", text) for field in (_NAME, _ARGUMENTS)
        )
        objects = _CALL_OBJECT.sub(_OBJECT, text)
        if name_key and arguments_key and _NAME not in objects:
            yield objects, {**settings, "name_key": name_key[1], "arguments_key": arguments_key[1]}
        # The spaces tell JSON in brackets from a Python call.
        yield text.replace(f"({_ARGUMENTS})", f"( {_ARGUMENTS} )"), settings
        return
    if _PYTHON_ARGUMENTS.search(text):
        yield _PYTHON_ARGUMENTS.sub(_ARGUMENTS, text), {}
    series = _series(writer.write((NAME, {KEY: VALUE, f"{KEY}2": VALUE})), _VALUE, _KEY + _VALUE)
    if series:
        text = text.replace(series.item, _ARGUMENTS).replace(series.item.strip(), _ARGUMENTS)
        for settings in _tagged_settings(writer, series):
            yield text, settings


def _tagged_settings(writer: _CallWriter, series: _Series) -> Iterator[Json]:
    """Compares how a string is written as an argument with how the other types are."""
    string = series.item
    before, _, after = writer.write(CALL).partition(string.strip())
    padding = string[len(string.rstrip()) :]
    others, nested = [], False
    for value, printed in _OTHER_VALUES:
        text = writer.write((NAME, {KEY: value})).removeprefix(before).removesuffix(after)
        pattern, count = re.subn(printed, _VALUE, text, count=1)
        if count and _NAME not in pattern:
            others.append(pattern.strip() + padding)
        nested |= isinstance(value, dict) and not count and "inner" in text

    def settings(spellings: list[str], encoding: str) -> Json:
        # A spelling that begins with another one has to be tried first.
        ordered = sorted(dict.fromkeys(spellings), key=lambda each: -each.index(_VALUE))
        separated = [each + series.separator for each in ordered if series.separator]
        argument = [each.translate(_SPELLED) for each in separated + ordered]
        return {"argument": argument, "nested": nested, "encoding": encoding}

    unquoted = string.replace(f'"{_VALUE}"', _VALUE)
    if unquoted != string and string not in others:
        yield settings(_with_stated_type(unquoted, others), "json")
    for encoding in ("text", "xml"):
        yield settings(_with_stated_type(string, others), encoding)


def _with_stated_type(string: str, others: list[str]) -> list[str]:
    """One pattern for all types, if they differ only in a word that states the type."""
    for word, field in (("string", "{type}"), ("str", "{type}"), ("true", "{is_string}")):
        for found in re.finditer(rf"(?<={_KEY})([^{_VALUE}]*)\b{word}\b", string):
            before, after = string[: found.end(1)], string[found.end() :]
            fits = re.compile(rf"{re.escape(before)}\w+{re.escape(after)}").fullmatch
            if all(map(fits, others)) and set(others) - {string}:
                return [before + field + after]
    return [string, *others]


def _series(text: str, anchor: str, fields: str) -> _Series | None:
    """Finds the item that holds `anchor`. All of it is one item if it has the anchor only once.

    An item reaches at least from its first placeholder of `fields` to its last. It goes on for as
    long as the text after both items is the same, and likewise before them.
    """
    tokens = _TOKEN.findall(text)
    anchors = [index for index, token in enumerate(tokens) if anchor in token]
    if len(anchors) != 2:
        return _Series("", text, "", "") if len(anchors) == 1 else None
    held = [index for index, token in enumerate(tokens) if not set(fields).isdisjoint(token)]
    period = anchors[1] - anchors[0]
    first_start, second_end = held[0], held[-1] + 1
    first_end, second_start = second_end - period, first_start + period
    between = tokens[first_end:second_start]
    closing = _shared(between, tokens[second_end:])
    opening = _shared(between[::-1], tokens[:first_start][::-1])
    if closing + opening > len(between):  # Both sides claim some tokens, so cut between markers.
        cuts = range(len(between) - opening, closing + 1)
        closing = next((cut for cut in cuts if _is_edge(tokens, first_end + cut)), cuts[0])
        opening = len(between) - closing
    start, end = first_start - opening, first_end + closing
    parts = (tokens[:start], tokens[start:end], tokens[end : second_start - opening])
    before, item, separator = map("".join, parts)
    last = "".join(tokens[second_end + closing - 1 :])
    return _Series(before, item, separator, last[len(tokens[second_end + closing - 1].rstrip()) :])


def _shared(one: list[str], other: list[str]) -> int:
    """How many tokens both begin with."""
    pairs = zip(one, other, strict=False)
    return len(list(takewhile(lambda pair: pair[0].strip() == pair[1].strip(), pairs)))


def _is_edge(tokens: list[str], index: int) -> bool:
    before = tokens[index - 1]
    return before[-1].isspace() or bool(MARKER.match(before) and not tokens[index][0].isalnum())


def _divisions(item: str, whole: str, is_tagged: bool) -> Iterator[tuple[str, str, str]]:
    """Ways to cut one call into its opening marker, itself and its closing marker.

    The reader forgives a missing opener or closer, so it is better to know them. `whole` is a turn
    with one call.
    """
    item = item.strip()
    held = [index for index, character in enumerate(item) if character in _IN_CALL]
    if _OBJECT in item:
        yield item.partition(_OBJECT)
        return
    # A token that stands in several places is only a part of longer markers.
    own = [marker for marker in MARKER.finditer(item) if whole.count(marker[0]) <= 1]
    start = next((m.end() for m in own if m.start() == 0 and m.end() <= held[0]), 0)
    end = next((m.start() for m in own if m.end() == len(item) and m.start() > held[-1]), len(item))
    if is_tagged and not start:  # Then the last marker closes the tag that holds the name.
        end = len(item)
    inner = item[start:end]
    start, end = end - len(inner.lstrip()), start + len(inner.rstrip("\n"))
    python_end = held[-1] + 2 if f"({_ARGUMENTS})" in item else None
    for left, right in dict.fromkeys([(start, end), (0, len(item)), (held[0], held[-1] + 1)]):
        right = python_end or right
        yield item[:left], item[left:right], item[right:]


def _patterns(series: _Series, opener: str, call: str, closer: str) -> Json:
    before, after = series.before, series.after
    if not series.separator and opener.rstrip().endswith("[") and closer.lstrip().startswith("]"):
        before, after, opener, closer = before + opener, closer + after, "", ""
    around_each = [f"{opener}{{call}}{closer}"]
    if series.separator not in ("", ",", ";"):
        around_each.append(series.separator + around_each[0])
    patterns = {
        "around_all": [re.sub(r"\[\s*\{calls\}\s*\]", "[{calls}]", f"{before}{{calls}}{after}")],
        "around_each": around_each,
        "call": [call],
    }
    return {key: [each.translate(_SPELLED) for each in value] for key, value in patterns.items()}


_TAG = f"(?:{MARKER.pattern})"
# The head of a message, such as `<|channel|>final<|message|>` or `to=user<|message|>`.
_MESSAGE_HEAD = re.compile(rf"\s*(?P<kind>{_TAG}|\w+[=:])(?P<name>\w+)(?P<body>{_TAG})\s*")
_NEXT_MESSAGE = re.compile(rf"\s*(?P<end>{_TAG})\s*(?P<start>{_TAG})(?P<role>\w+)")
_RECIPIENT = re.compile(rf"(?<![\w|])(\w+[=:])([\w.]*){NAME}")
# How a template cuts earlier reasoning out of the history.
_SPLIT = re.compile(rf"""split\(\s*["']({_TAG})["'][^()]*\)\s*(?:\[-?1\]|\|\s*last|-?%)""")
_THINKING = re.compile("think|thought|reason", re.IGNORECASE)
_CALLING = re.compile("tool|call|func", re.IGNORECASE)
_SIDES = frozenset({"start", "begin", "open", "prefix", "end", "close", "suffix"})
_NEARBY = 50


def derive_reasoning(
    probe: Probe, source: str, mentioned: Block | None
) -> Iterator[ReasoningFormat]:
    """Formats that may fit, the likeliest first. `mentioned` is a known one that `source` names."""
    if channels := _channels(probe):
        yield channels
    lead, found, tail = probe.write(Sample(CONTENT)).partition(CONTENT)
    closers = _leading_markers(tail)
    block = (
        _block_in_turns(probe, lead)
        or _block_in_prompts(probe, source, lead, closers)
        or mentioned
        or _block_in_source(probe, source)
    )
    for marker in (block.start, block.end) if block else ():
        lead = lead.lstrip().removeprefix(marker)
    # A plain word needs the space after it, or it would be cut off any word that it begins.
    opener = (lead.strip() if is_tag(lead.strip()) else lead.lstrip()) if found else ""
    wrappers = [opener, *closers, *filter(None, block.wrappers if block else ())]
    if block and (opener or closers):
        yield replace(block, wrappers=tuple(dict.fromkeys(wrappers)), always_wraps=True)
    elif block:
        yield block
    elif opener or closers:
        yield Wrapped(tuple(wrappers))


def _leading_markers(text: str) -> list[str]:
    """Those before any prose, which a template may add after the last turn."""
    return list(takewhile(lambda unit: is_tag(unit) or " " not in unit, units(text)))


def _channels(probe: Probe) -> Channels | None:
    """Reasoning and answer are messages whose heads differ in one word."""
    lead, _, rest = probe.write(Sample(CONTENT, REASONING)).partition(REASONING)
    between, _, tail = rest.partition(CONTENT)
    thought, restart = _MESSAGE_HEAD.fullmatch(lead), _NEXT_MESSAGE.match(between)
    answer = restart and _MESSAGE_HEAD.fullmatch(between, restart.end())
    if not (thought and restart and answer):
        return None
    if thought.group("kind", "body") != answer.group("kind", "body"):
        return None
    head, _, body = probe.write(Sample(calls=[CALL])).partition(answer["body"])
    after_call = units(body.partition(VALUE)[2])[-1:] if NAME not in body else []
    ends = [restart["end"], *units(tail), *filter(is_tag, after_call), *probe.turn_ends]
    channels = Channels(
        signs=(),
        ends=tuple(dict.fromkeys(ends)),
        reasoning=thought["name"],
        answer_header=answer[0],
        start=restart["start"],
        role=restart["role"],
        body=answer["body"],
    )
    if recipient := _RECIPIENT.search(head):
        prefix = None if NAME in body else recipient[2]
        channels = replace(channels, recipient=recipient[1], tool_prefix=prefix)
    kind = answer["kind"]
    return replace(channels, channel=kind) if is_tag(kind) else replace(channels, recipient=kind)


def _block_in_turns(probe: Probe, answer_lead: str) -> Block | None:
    """The markers on both sides of the reasoning, where the template prints it."""
    for turn, following in (
        (Sample(CONTENT, REASONING), CONTENT),
        (Sample("", REASONING, [CALL]), NAME),
    ):
        lead, _, rest = probe.write(turn).partition(REASONING)
        between, is_first, _ = rest.partition(following)
        if not (is_first and between.strip()):
            continue
        before_answer = between.rstrip().removesuffix(answer_lead.strip())
        end, *others = units(before_answer) or units(between)
        # The start may be in the prompt, which then opens the reasoning.
        opened = probe.header + probe.openings[1].partition(end)[0]
        start = lead.strip() or "".join(units(opened)[-1:])
        if start and not (probe.header + answer_lead).rstrip().endswith(start):
            return Block(start, end, ("", *others) if others and following == CONTENT else ())
    return None


def _block_in_prompts(
    probe: Probe, source: str, answer_lead: str, closers: list[str]
) -> Block | None:
    """The markers with which a prompt opens the reasoning, or skips it."""
    default, on, off = openings = [units(opening) for opening in probe.openings]
    added = [unit for opening in (*openings, units(answer_lead)) for unit in opening]
    splits = [marker for marker in _SPLIT.findall(source) if not _CALLING.search(marker)]
    for end in (*added, *splits):
        for start in (*added, *units(probe.header)[-1:], *MARKER.findall(source)):
            if _is_pair(start, end) and not any(_is_pair(start, closer) for closer in closers):
                return Block(start, end)
    if len(off) == 2 and all(map(is_tag, off)) and on in ([], off[:1]):
        return Block(off[0], off[1])
    opened = (on or default)[-1:]
    if opened and opened[0] not in (*answer_lead.split(), *splits):
        if splits:
            return Block(opened[0], splits[0])
        if re.fullmatch(r"<[\w:]+>", opened[0]):
            return Block(opened[0], f"</{opened[0][1:]}")
    closed = next((marker for marker in splits if marker[1] == "/"), None)
    return Block(closed.replace("/", "", 1), closed) if closed else None


def _block_in_source(probe: Probe, source: str) -> Block | None:
    """Two markers that the template's text names in one breath with thinking."""
    printed = probe.header + probe.write(Sample(CONTENT, calls=[CALL]))
    pairs = [
        (start, end)
        for start, end in pairwise(MARKER.finditer(source))
        if end.start() - start.end() < _NEARBY
        and _is_pair(start[0], end[0])
        and not re.search(r"""[\s'"{]""", start[0])
        and not (start[0] in printed or _CALLING.search(start[0]))
    ]
    for index, (start, end) in enumerate(pairs):
        if _THINKING.search(source, max(start.start() - _NEARBY, 0), end.start()):
            # An instruction may go on to name the markers of the answer.
            for opener, closer in pairs[index + 1 : index + 2]:
                if re.fullmatch(
                    r"[\w ,.]*(answer|response)[\w ]*", source[end.end() : opener.start()]
                ):
                    return Block(start[0], end[0], (opener[0], closer[0]), always_wraps=False)
            return Block(start[0], end[0])
    return None


def _is_pair(start: str, end: str) -> bool:
    """Whether `end` reads as the closing form of `start`, like `</a>`, `<a|>` or `[END_A]`."""
    if start == end or not (is_tag(start) and is_tag(end)) or _closes(start) or not _closes(end):
        return False
    named, closed = (set(re.findall(r"[^\W_]+", tag.lower())) - _SIDES for tag in (start, end))
    return bool(closed) and closed <= named


def _closes(marker: str) -> bool:
    return bool(re.search(r"/|^<\w+\|>|(?<![a-z])(end|close|suffix)(?![a-z])", marker.lower()))
