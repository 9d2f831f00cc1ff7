"""Turns a model's formats into the markers that each reader looks for. Built once, at load."""

import re
from collections.abc import Iterable, Sequence

from gateway.chat.syntax.literals import Quote
from gateway.chat.syntax.reasoning import Block, Channels, ReasoningFormat
from gateway.chat.syntax.scanner import END_OF_TEXT, MARKER, SPACE, Markers, Pattern, exact, loose
from gateway.config.tool_formats import PLACEHOLDER, ToolFormatConfig

TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
_FENCE = re.compile(r"```(?:json)?(?!\w)")
_NAMED_FENCE = re.compile(r"```(?!json\b)\w")
_OPTIONAL_ATTRIBUTE = re.compile(r' \w+="\{(?:id|type|is_string)\}"')
_TWO_FIELDS = re.compile(rf"{PLACEHOLDER.pattern}\s*{PLACEHOLDER.pattern}")
_NEWLINE = exact("\n")
_OPTIONAL_NEWLINE = Pattern((r"\n?",), closed=False)
ENTITIES = ("&amp;", "&lt;", "&gt;", "&quot;", "&apos;", "&#34;", "&#39;", "&#x27;")


def _sides(patterns: Iterable[str], placeholder: str) -> list[tuple[str, str]]:
    """What stands before and after `placeholder`, less the fences that any format may have."""
    unfenced = (each if _NAMED_FENCE.search(each) else _FENCE.sub("", each) for each in patterns)
    split = (pattern.partition(placeholder) for pattern in unfenced)
    return [(before.strip(), after.strip()) for before, _, after in split]


def _distinct(texts: Iterable[str]) -> list[str]:
    return [text for text in dict.fromkeys(texts) if text]


def _patterns(texts: Iterable[str]) -> list[Pattern]:
    return [loose(text) for text in texts]


def is_tag(text: str) -> bool:
    """Whether a pattern is markup that ordinary prose would not have: signs, and a fixed word."""
    starts_with_sign = re.match(r"""[^\w\s{"']""", text)
    return bool(starts_with_sign and re.search(r"\w", PLACEHOLDER.sub("", text)))


def _with_a_part_missing(heads: Sequence[str]) -> list[str]:
    """Each head without one of its markers or attributes, where it is still clear what is what."""
    heads = _distinct([*heads, *(_OPTIONAL_ATTRIBUTE.sub("", head) for head in heads)])
    shortened = (
        f"{head[: marker.start()]} {head[marker.end() :]}".strip()
        for head in heads
        for marker in MARKER.finditer(head)
        if not PLACEHOLDER.search(marker[0])
    )
    return [head for head in _distinct([*heads, *shortened]) if not _TWO_FIELDS.search(head)]


def words(*patterns: str) -> list[str]:
    """The fixed text of patterns, cut at whitespace and placeholders."""
    unlisted = (pattern.replace("[{calls}]", " ") for pattern in patterns)
    return [word for pattern in unlisted for word in PLACEHOLDER.sub(" ", pattern).split()]


class Shape:
    """A format's patterns, cut into the pieces that are read one by one."""

    def __init__(self, config: ToolFormatConfig) -> None:
        self.config = config
        self.is_list = "[{calls}]" in config.around_all[0]
        self.is_object = config.call == ["{object}"]
        self.is_python = "({arguments})" in config.call[0] and not config.argument
        around_all = (pattern.replace("[{calls}]", "{calls}") for pattern in config.around_all)
        around = _sides(around_all, "{calls}") + _sides(config.around_each, "{call}")
        calls = [] if self.is_object else _sides(config.call, "{arguments}")
        self.openers = _distinct(before for before, _ in around)
        self.closers = _distinct(after for _, after in around)
        self.heads = _distinct(before for before, _ in calls)
        self.tails = _distinct(after for _, after in calls)

    @property
    def markers(self) -> list[str]:
        quote = self.config.quote or ""
        return words(
            *self.openers, *self.closers, *self.heads, *self.tails, *self.config.argument, quote
        )


class CallGrammar:
    """The markers around and between the calls of one format.

    `stops` end the message that calls stand in. `turn_ends` may follow the last call.
    """

    def __init__(self, shape: Shape, stops: list[Pattern], turn_ends: Sequence[str]) -> None:
        config = shape.config
        openers, closers = _patterns(shape.openers), _patterns(shape.closers)
        # A token that also begins one of the format's own markers says nothing by itself.
        ends_of_turn = [
            exact(text)
            for text in turn_ends
            if not any(marker.startswith(text) for marker in shape.markers)
        ]
        tagged_heads = _patterns(head for head in shape.heads if is_tag(head))
        name_first = [head for head in shape.heads if PLACEHOLDER.match(head)]

        self.is_python = shape.is_python
        # Such a format has nothing better than a bracket to mark its calls with.
        self.bracket_marks = config.around_all[0] == "[{calls}]" and shape.is_python
        # Such a format writes its calls in an ordinary code block.
        self.is_fenced = not openers and "```" in config.around_all[0] + config.around_each[0]
        # Such a format marks a call only after its name.
        self.marks_late = any(map(MARKER.search, name_first)) and not openers
        self.name_keys = {config.name_key, "name"}
        self.arguments_keys = {config.arguments_key, "arguments", "parameters", "args"}
        self.quote = Quote(config.quote) if config.quote else None

        self.marked_starts = openers + tagged_heads
        self.unmarked_starts = _unmarked_starts(shape)
        self.turn_ends = ends_of_turn
        self.framing = Markers(
            stop=stops,
            opener=openers,
            closer=closers,
            turn_end=ends_of_turn,
            marked_head=tagged_heads,
            head=_patterns(h for h in shape.heads if h not in name_first and not is_tag(h)),
            fence=[exact("```json"), exact("```")],
            punctuation=map(exact, "[],;}"),
        )
        self.name_first = Markers(head=_patterns(name_first)) if name_first else None
        damaged = (head for head in _with_a_part_missing(shape.heads) if head not in shape.heads)
        self.damaged_head = Markers(head=_patterns(damaged))
        self.tail = Markers(tail=[SPACE + tail for tail in _patterns(shape.tails)])
        self.boundary = Markers(closer=closers, other=stops + self.marked_starts + ends_of_turn)
        self.tags = None
        if config.argument:
            call_ends = _patterns(shape.tails) + closers
            breaks = stops + self.marked_starts + ends_of_turn
            self.tags = TagGrammar(config, self.marked_starts, call_ends, breaks)


def _unmarked_starts(shape: Shape) -> list[Pattern]:
    """Where a call without its opening marker may begin, in the midst of text."""
    starts = []
    for head in ['{ "'] if shape.is_object else shape.heads:
        if is_tag(head):
            continue
        if shape.is_list:
            starts.append(loose(f"[ {head}"))
        if PLACEHOLDER.match(head):
            starts.append(_NEWLINE)
        else:
            starts.append(_NEWLINE + loose(head) if head[0].isalnum() else loose(head))
    return starts


class TagGrammar:
    """The markers within a call whose arguments each have their own tags.

    `breaks` show that a call is over, although none of `call_ends` closed it.
    """

    def __init__(
        self,
        config: ToolFormatConfig,
        call_starts: list[Pattern],
        call_ends: list[Pattern],
        breaks: list[Pattern],
    ) -> None:
        sides = _sides(config.argument, "{value}")
        spellings = _distinct(before for before, _ in sides)
        readable = [head for head in _with_a_part_missing(spellings) if not head.endswith("}")]
        # A search for one that begins with its key would stop at every word.
        heads = _patterns(head for head in readable if not PLACEHOLDER.match(head))
        ends = _patterns(_distinct(after for _, after in sides))
        self.nested = config.nested
        self.encoding = config.encoding
        # The whitespace on both sides of a value that is not part of it.
        padded = re.search(r"(\s*)\{value\}(\s*)", config.argument[0])
        self.padding, padding_after = padded.groups() if padded else ("", "")

        def in_order(**kinds: list[Pattern]) -> dict[str, list[Pattern]]:
            """`</{key}>` would also match `</call>`, so the fixed one of the two goes first."""
            call_first = "{key}" in sides[0][1] and config.call[0].count("{name}") == 1
            return dict(reversed(kinds.items())) if call_first else kinds

        self.next = Markers(
            argument=[SPACE + _argument_head(head, spellings[0]) for head in readable],
            **in_order(
                value_end=[SPACE + end for end in ends if config.nested],
                call_end=[SPACE + end for end in call_ends],
            ),
            other=[SPACE + other for other in breaks],
            end_of_text=[SPACE + END_OF_TEXT],
        )
        self.value_end = Markers(value_end=[SPACE + end for end in ends])
        self.within_value = Markers(
            **in_order(
                value_end=_padded_or_not(padding_after, ends),
                call_end=_padded_or_not("\n", call_ends),
            ),
            argument=_padded_or_not("\n", heads),
            call_start=call_starts,
            entity=map(exact, ENTITIES if config.encoding == "xml" else ()),
        )


def _argument_head(head: str, whole: str) -> Pattern:
    """Where the last marker of the `whole` head is missing, the line break before it remains."""
    return loose(head) + _OPTIONAL_NEWLINE if whole.startswith(head + "\n") else loose(head)


def _padded_or_not(padding: str, patterns: list[Pattern]) -> list[Pattern]:
    return [exact(padding) + pattern for pattern in patterns if padding] + patterns


class Stretch:
    """The markers that can interrupt one kind of prose."""

    def __init__(self, **kinds: Iterable[Pattern]) -> None:
        self.markers = Markers(**kinds)
        # Finds nothing in a piece of text that no reader needs to see.
        self.may_have_marker = self.markers.beginning.search


class Grammar:
    """All the markers of one model's answers, sorted by the place in which each counts."""

    def __init__(
        self,
        reasoning: ReasoningFormat | None,
        tool_format: ToolFormatConfig | None = None,
        turn_ends: Sequence[str] = (),
    ) -> None:
        self.block = block = reasoning if isinstance(reasoning, Block) else None
        self.channels = channels = reasoning if isinstance(reasoning, Channels) else None
        block_ends = [exact(block.end)] if block else []
        self.wrappers = () if reasoning is None else reasoning.wrappers
        longest_first = sorted(_distinct(self.wrappers), key=len, reverse=True)
        self._wrappers = wrappers = list(map(exact, longest_first))
        # What begins text that is the answer to the user. JSON in it is then no call, unless the
        # format has no markers, and so no other way to call.
        self.answer_start = ""
        if tool_format and any(map(MARKER.search, Shape(tool_format).markers)):
            self.answer_start = channels.answer_header if channels else "".join(self.wrappers[:1])
        message_ends = []
        if channels:
            message_ends = [exact(t) for t in (*channels.ends, channels.start, channels.channel)]
            if tool_format and channels.body in tool_format.call[0]:
                tool_format = ToolFormatConfig()  # Its calls are read with the headers.

        self.calls = None
        marked: list[Pattern] = []
        markers = list(reasoning.markers if reasoning else ())
        if tool_format:
            shape = Shape(tool_format)
            block_starts = [exact(block.start)] if block else []
            stops = block_starts + block_ends + wrappers + message_ends
            self.calls = CallGrammar(shape, stops, turn_ends)
            marked = self.calls.marked_starts
            markers += [word for word in shape.markers if len(word) > 2 and _has_markup(word)]
        tags = (tag for marker in markers for tag in TAG.findall(marker))
        self.markers = tuple(_distinct([*markers, *tags]))

        self.is_plain = not (reasoning or tool_format)  # Then there is nothing to parse.
        self.edge = Markers(start=[exact(block.start)] if block else [], end=block_ends)
        self.header = _header(channels) if channels else Markers()
        self.reasoning = Stretch(end=block_ends + message_ends, call=marked if block else [])
        self._message_ends = message_ends
        self._answers: dict[tuple[bool, ...], Stretch] = {}
        self.after_draft = Markers(
            rewritten=[end + SPACE + start for end in block_ends for start in marked],
            done=[*block_ends, *wrappers, END_OF_TEXT],
        )

    def answer(self, wrapped: bool, unmarked: bool, called: bool) -> Stretch:
        """The markers that count in content. Each set is compiled when it is first needed.

        The flags say that the answer has wrappers, that a call needs no opening marker, and that
        a call has been made.
        """
        key = (wrapped, unmarked, called)
        if key not in self._answers:
            kinds = {"end": self._message_ends, "wrapper": self._wrappers if wrapped else []}
            if calls := self.calls:
                kinds["turn_end"] = calls.turn_ends if called else []
                kinds["call"] = calls.marked_starts
                kinds["unmarked_call"] = calls.unmarked_starts if unmarked else []
                kinds["fence"] = [exact("```")] if calls.is_fenced else []
            self._answers[key] = Stretch(**kinds)
        return self._answers[key]


def _has_markup(word: str) -> bool:
    return any(bracket in word for bracket in "<>[]") or bool(MARKER.search(word))


def _header(channels: Channels) -> Markers:
    return Markers(
        body=[exact(channels.body)],
        channel=[loose(channels.channel + " {name}")],
        recipient=[loose(channels.recipient + "{name}")],
        end=map(exact, channels.ends),
        other=[
            loose(f"{channels.start} {channels.role}"),
            loose(channels.constraint + " {name}"),
            *map(exact, (channels.start, channels.channel, channels.constraint)),
            loose("<|{name}|>"),  # Such as a constraint marker that no template shows.
        ],
        content_type=[exact("json"), exact("code")],
    )
