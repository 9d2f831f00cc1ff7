"""Derives the markers around reasoning and content from what a template prints."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise, takewhile

from gateway.chat.syntax.grammar import is_tag
from gateway.chat.syntax.markers import MARKER
from gateway.chat.syntax.probe import CALL, CONTENT, NAME, REASONING, VALUE, Probe, Sample, units
from gateway.chat.syntax.reasoning import Block, Channels, ReasoningFormat, Wrapped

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
